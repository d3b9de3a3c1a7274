"""pytest fixtures for tests that drive pools themselves: muster's only public Python API. See docs/pytest.md.

pytest imports this package in every project that has muster installed, so it imports nothing itself.
"""
