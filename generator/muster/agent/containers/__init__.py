"""Starts a node's agent in a container, on whichever machine has the engine. It is not used inside one."""
