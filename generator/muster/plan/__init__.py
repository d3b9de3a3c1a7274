"""Suites become cells, and cells lanes, with their deadlines and cost."""
