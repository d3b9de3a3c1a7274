"""Runs shell scripts on other machines, through the system's ssh, or on this one in the same way."""
