"""Multi-node tests from GitHub Actions."""

__version__ = "0.1.0"
