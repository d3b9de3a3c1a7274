"""Counts words in Dask's workers."""

import os
from collections import Counter


def count(text):
    """Returns the node that did the work, and the counts."""
    counts = Counter(text.split())
    return int(os.environ["MUSTER_NODE_RANK"]), counts
