"""OpenCL does not survive a fork: in the child its threads are gone, and a command waits for ever."""

import ctypes
import os
import weakref
from typing import Protocol

from memruntime.errors import StateError

REFUSAL = (
    "OpenCL was started before this process was forked, and cannot run in the child; "
    'start workers with multiprocessing.get_context("spawn")'
)


class ForkAware(Protocol):
    def before_fork(self) -> None: ...

    def forked(self, child: bool) -> None: ...


watchers: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_started = False
_inherited = False


def starting_opencl() -> None:
    global _started
    if _inherited:
        raise StateError(REFUSAL)
    _started = True


def inherited() -> bool:
    """Whether this is the child of a fork from a process that had started OpenCL."""
    return _inherited


def keep_for_ever(driver_objects: object) -> None:
    """Even releasing a driver object can hang in the child, at exit too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(driver_objects))


def _before_fork() -> None:
    for watcher in () if _inherited else list(watchers):
        watcher.before_fork()


def _after_fork(child: bool) -> None:
    global _inherited
    if child:
        _inherited = _started
    for watcher in list(watchers):
        watcher.forked(child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_child=lambda: _after_fork(True),
        after_in_parent=lambda: _after_fork(False),
    )
