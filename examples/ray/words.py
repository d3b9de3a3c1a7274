"""Counts words in Ray's workers."""

import os
from collections import Counter

import ray


@ray.remote
def count(text):
    """Returns the node that did the work, and the counts."""
    counts = Counter(text.split())
    return int(os.environ["MUSTER_NODE_RANK"]), counts


@ray.remote
class Tally:
    def __init__(self):
        self._counts = Counter()

    def add(self, text):
        self._counts.update(text.split())
        return int(os.environ["MUSTER_NODE_RANK"]), self._counts
