"""Runs on the nodes: Python 3.9, the standard library and relative imports only."""
