"""Waiting on conditions."""

import time

# Generous: it only bounds a test that is failing anyway.
DEADLINE = 120


def wait_for(condition, what=None, seconds=DEADLINE):
    """Returns the first true value of `condition()`. `what` is text, or a function that gives it, for the failure."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            what = what() if callable(what) else what or condition.__qualname__
            raise AssertionError(f"waited {seconds} s in vain for {what}")
        # Many conditions start a kubectl, so a long wait asks less often.
        time.sleep(min(0.01 + waited / 2, max(0.25, min(waited / 10, 1))))
    return value
