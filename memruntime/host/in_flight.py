"""The host arrays that transfers are still reading or writing, for all managers of the process."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from memruntime.layout.dtypes import Array
from memruntime.layout.spans import Spans
from memruntime.locking import locked


class User(Protocol):
    @property
    def has_left_array(self) -> bool: ...

    def wait_for_array(self) -> None:
        """Wait until it has done with its host array. This takes no manager's lock."""


class Use:
    """A transfer's use of an array, which lies at the addresses from `start` to `stop`."""

    __slots__ = ("array", "start", "stop", "user", "write")

    def __init__(self, user: Any, array: Array, write: bool) -> None:
        self.start, self.stop = byte_bounds(array)
        self.array = array
        self.user: User = user
        self.write = write


readers: Spans[Use] = Spans()
writers: Spans[Use] = Spans()
_lock = threading.RLock()
_MOST_COMPARED = 32  # beyond so many, uses are ordered by their addresses alone
_MOST_WORK = 1000
_NUMBERS = {int, float}


def conflicts(use: Use) -> list[Use]:
    """The uses that must end before this one begins."""
    near = locked(_lock, _conflicts, use.start, use.stop, use.write)
    if 0 < len(near) <= _MOST_COMPARED:
        return [each for each in near if _share(each.array, use.array)]
    return near


def wait_for(array: Array, write: bool) -> None:
    _wait(conflicts(Use(None, array, write)))


def wait_for_values(values: Sequence[Any]) -> None:
    """Before reading Python values, among which may be arrays, or records that are views of one."""
    if writers.classes and not set(map(type, values)) <= _NUMBERS:
        for value in values:
            if isinstance(value, (list, tuple)):
                wait_for_values(value)
            elif isinstance(value, (np.ndarray, np.void, memoryview)):
                wait_for(np.asarray(value), write=False)


def wait_for_addresses(start: int, stop: int, write: bool) -> None:
    _wait(locked(_lock, _conflicts, start, stop, write))


def _wait(uses: list[Use]) -> None:
    for use in uses:
        use.user.wait_for_array()
        end(use)


def begin(use: Use, after: list[Use]) -> None:
    """A write stands for the earlier uses that it covers and follows, which keeps searches short."""
    locked(_lock, (writers if use.write else readers).add, use)
    for earlier in after if use.write else ():
        if _covers(use, earlier):
            end(earlier)


def end(use: Use) -> None:
    discard: Callable[[Use], None] = (writers if use.write else readers).discard
    locked(_lock, discard, use)


def _covers(use: Use, other: Use) -> bool:
    if use.array.flags.forc:
        return use.start <= other.start and other.stop <= use.stop
    return use.array.__array_interface__ == other.array.__array_interface__


def _share(first: Array, second: Array) -> bool:
    """Of two whose addresses overlap."""
    if first.flags.forc and second.flags.forc:
        return True
    try:
        solve: Any = np.shares_memory
        return bool(solve(first, second, max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _conflicts(start: int, stop: int, write: bool) -> list[Use]:
    return writers.overlapping(start, stop) + (readers.overlapping(start, stop) if write else [])
