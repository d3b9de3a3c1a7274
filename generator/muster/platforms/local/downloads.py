"""Keeps the folders in which a lane's cells share their downloads on this machine.

They belong to a job without nodes, which has the lane's tags, so every layer of cleanup removes it with its lane.
"""

from __future__ import annotations

from muster.core import ownership
from muster.model.backend import Launch
from muster.platforms.local.jobs import LocalJob


def holder_of(launch: Launch) -> LocalJob:
    return LocalJob(launch.downloads_name)


def make_folders(launch: Launch) -> LocalJob:
    """Makes a folder for each node, unless an earlier cell has, and returns their holder."""
    holder = holder_of(launch)
    holder.tag({key: value for key, value in launch.tags.items() if key != ownership.JOB})
    for node in range(launch.spec.max_nodes):
        holder.downloads(node).mkdir(exist_ok=True)
        # For whichever user a container has. No other user of this machine can get this far.
        holder.downloads(node).chmod(0o777)
    return holder
