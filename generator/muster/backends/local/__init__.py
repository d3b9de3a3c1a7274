"""Runs each node as processes on this machine, in a folder of its own."""
