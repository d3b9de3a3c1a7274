"""Lanes become workflow files."""
