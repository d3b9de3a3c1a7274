"""Builds the commands by which a pod's container gets its payload, and comes to run the agent."""

from __future__ import annotations

from pathlib import Path

from muster.agent import receiver
from muster.agent.boot import FIND_PYTHON, LAYOUT, ROOT, agent_arguments, container_command

__all__ = ["LAYOUT", "ROOT", "agent_arguments", "container_command", "receive_command"]


def receive_command() -> list[str]:
    """Returns a command that runs agent/receiver.py, which then becomes the agent's `follow`."""
    source = Path(receiver.__file__).read_text()
    script = FIND_PYTHON + 'exec "$python" "$@"'
    return ["sh", "-c", script, "muster", "-I", "-S", "-c", source, ROOT, *agent_arguments("follow")]
