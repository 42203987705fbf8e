"""Keeping things until the commands that may use them have run, without waiting for those.

`clEnqueueSVMFree` is meant for this, but PoCL 3.0 reads its list of pointers after the call returns.
"""

import contextlib
import time
from collections import Counter, deque
from dataclasses import dataclass

import pyopencl as cl

from memruntime.device import driver
from memruntime.host import forking

_IDLE_SECONDS = 0.1


@dataclass(slots=True)
class _Held:
    thing: object
    account: object
    nbytes: int
    marker: cl.Event | None = None


class Releases:
    """`hold` may be called anywhere. `collect`, and `hold` with an account, need the lock."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.held: deque[_Held] = deque()
        self.lingering: Counter[object] = Counter()  # bytes that the driver still has, by account
        self._queue = queue
        self._context = queue.context  # Intel's queue does not retain it
        self._closed = False

    def hold(self, thing: object, account: object = None, nbytes: int = 0) -> None:
        """Drop `thing` once all that is queued now has run."""
        if forking.inherited():
            forking.keep_for_ever(thing)
        elif self._closed:  # nobody would come to collect
            self._wait()
        else:
            entry = _Held(thing, account, nbytes)
            self.held.append(entry)
            if nbytes:
                self.lingering[account] += nbytes
            self._mark(entry)

    def collect(self, finished: int = 0) -> None:
        """Drop what is no longer in use. The queue is known to have passed the first `finished`."""
        held = self.held
        while held:
            entry = held[0]
            if finished <= 0 and not self._has_passed(entry):
                return
            held.popleft()
            self.lingering[entry.account] -= entry.nbytes
            entry.thing, finished = None, finished - 1
        self.lingering.clear()  # it is off only if an interrupt fell between two lines above

    def wait(self) -> None:
        """Wait for the queue, and drop all."""
        count = len(self.held)
        if count:
            self._queue.finish()
        self.collect(count)

    def wait_if_idle(self) -> None:
        """As `wait`, but for no longer than an idle queue takes to pass the markers."""
        deadline = time.monotonic() + _IDLE_SECONDS
        self.collect()
        while self.held and self.held[0].marker is not None and time.monotonic() < deadline:
            time.sleep(0.001)
            self.collect()

    def close(self) -> None:
        self._closed = True
        if not forking.inherited():
            self._wait()
            self.collect(len(self.held))

    def __del__(self) -> None:
        self._closed = True
        if self.held:
            self.close()

    def _wait(self) -> None:
        with contextlib.suppress(cl.Error):
            self._queue.finish()

    def _mark(self, entry: _Held) -> None:
        with contextlib.suppress(cl.Error):  # the next look tries again
            entry.marker = driver.marker(self._queue)
            self._queue.flush()

    def _has_passed(self, entry: _Held) -> bool:
        if entry.marker is None:
            self._mark(entry)
        return entry.marker is not None and entry.marker.command_execution_status <= 0
