"""Waiting on conditions."""

import time

# Generous: it only bounds a test that is failing anyway.
DEADLINE = 120


def wait_for(condition, what=None, seconds=DEADLINE):
    """Returns the first true value of `condition()`. `what` is text, or a function that gives it, for the failure."""
    deadline = time.monotonic() + seconds
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = what() if callable(what) else what or condition.__qualname__
            raise AssertionError(f"waited {seconds} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value
