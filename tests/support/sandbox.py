"""Moves the test run into network, mount and PID namespaces of its own.

There is no route out, so no SDK can reach a cloud or a metadata service. Every process and mount ends with the run,
also when it is killed.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys

_MARK = "MUSTER_TEST_SANDBOX"
_NEW_MOUNTS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x20000000, 0x40000000
_RECURSIVELY_PRIVATE = 0x4000 | 0x40000
_SET_PARENT_DEATH_SIGNAL = 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def inside():
    return _MARK in os.environ


def enter():
    """Returns in a grandchild, inside; this process waits and exits with its code. Does nothing without the right."""
    if inside() or sys.platform != "linux":
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNTS | _NEW_PIDS | _NEW_NETWORK):
        return
    sys.stdout.flush()
    _fork_and_wait()
    # This is now process 1, whose end ends all the others.
    libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if libc.mount(None, b"/", None, _RECURSIVELY_PRIVATE, None) or libc.mount(b"proc", b"/proc", b"proc", 0, None):
        raise OSError(ctypes.get_errno(), "cannot mount the sandbox's /proc")
    _fork_and_wait()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ[_MARK] = "1"


def _fork_and_wait():
    child = os.fork()
    if not child:
        return
    # A terminal sends Ctrl-C to the child as well.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while (ended := os.wait())[0] != child:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
