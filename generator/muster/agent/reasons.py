"""The words that result.json uses for how a cell or a process ended, and why."""

from __future__ import annotations

import signal
from enum import Enum


class Word(str, Enum):
    """An enum whose members print as their values, like the `StrEnum` that Python 3.9 lacks."""

    def __str__(self) -> str:
        return str(self.value)


class Outcome(Word):
    """How a cell ended."""

    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    INFRASTRUCTURE = "infrastructure"
    CANCELLED = "cancelled"


class Reason(Word):
    """Why a cell ended as it did. Each reason belongs to one outcome."""

    OK = "ok"

    EXIT_CODE = "exit-code"
    EARLY_EXIT = "early-exit"
    TEST_FAILED = "test-failed"
    NO_TESTS = "no-tests"
    TESTS_DIFFER = "tests-differ"
    SETUP = "setup"
    VERSION_MISMATCH = "version-mismatch"
    WRONG_CODE = "wrong-code"
    RANKS_APART = "ranks-apart"
    UNPROVEN = "unproven"
    LAUNCHER = "launcher"
    SERVICE = "service"
    OUT_OF_MEMORY = "out-of-memory"
    EXPECTATION = "expectation"
    CONTROLLER = "controller"
    IMAGE_BUILD = "image-build"
    PREPARE = "prepare"
    CONTAINER_ARGS = "container-args"

    TIMEOUT = "timeout"
    SILENCE = "silence"

    NODE_LOST = "node-lost"
    EVICTED = "evicted"
    NETWORK = "network"
    IMAGE_PULL = "image-pull"
    IMAGE_UNFIT = "image-unfit"
    NO_DEVICES = "no-devices"
    UNSCHEDULABLE = "unschedulable"
    POD_REFUSED = "pod-refused"
    POD_CONFIG = "pod-config"
    START_TIMEOUT = "start-timeout"
    NO_OPERATOR = "no-operator"
    NO_CAPACITY = "no-capacity"
    QUOTA = "quota"
    PERMISSION = "permission"
    PROVIDER = "provider"
    UNREACHABLE = "unreachable"
    NO_EVIDENCE = "no-evidence"

    CANCELLED = "cancelled"

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES.get(self, Outcome.INFRASTRUCTURE)

    @property
    def may_pass_on_retry(self) -> bool:
        """Says whether `infra-retries` applies. A wrong image or a missing right is just as wrong the next time."""
        return self in (Reason.NODE_LOST, Reason.EVICTED, Reason.NETWORK, Reason.NO_EVIDENCE)


_OUTCOMES = {
    Reason.OK: Outcome.PASSED,
    Reason.EXIT_CODE: Outcome.FAILED,
    Reason.EARLY_EXIT: Outcome.FAILED,
    Reason.TEST_FAILED: Outcome.FAILED,
    Reason.NO_TESTS: Outcome.FAILED,
    Reason.TESTS_DIFFER: Outcome.FAILED,
    Reason.SETUP: Outcome.FAILED,
    Reason.VERSION_MISMATCH: Outcome.FAILED,
    Reason.WRONG_CODE: Outcome.FAILED,
    Reason.RANKS_APART: Outcome.FAILED,
    Reason.UNPROVEN: Outcome.FAILED,
    Reason.LAUNCHER: Outcome.FAILED,
    Reason.SERVICE: Outcome.FAILED,
    Reason.OUT_OF_MEMORY: Outcome.FAILED,
    Reason.EXPECTATION: Outcome.FAILED,
    Reason.CONTROLLER: Outcome.FAILED,
    Reason.IMAGE_BUILD: Outcome.FAILED,
    Reason.PREPARE: Outcome.FAILED,
    Reason.CONTAINER_ARGS: Outcome.FAILED,
    Reason.TIMEOUT: Outcome.TIMED_OUT,
    Reason.SILENCE: Outcome.TIMED_OUT,
    Reason.CANCELLED: Outcome.CANCELLED,
}


def signal_of(exit_code: int) -> signal.Signals | None:
    """Returns the signal that an exit code stands for, if any. A shell reports one as 128 plus its number."""
    number = -exit_code if exit_code < 0 else exit_code - 128
    return signal.Signals(number) if 0 < number < 16 else None


def how_it_ended(exit_code: int) -> str:
    if number := signal_of(exit_code):
        return f"was killed by {number.name}"
    return f"exited with code {exit_code}"
