"""Keeping host memory alive until the commands that may use it have run, without waiting for them.

`clEnqueueSVMFree` is meant for this, but PoCL 3.0 reads its list of pointers after the call returns.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.host import forking


class Parking:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._context = queue.context  # Intel's queue does not retain it
        self._parked: deque[list[Any]] = deque()  # of [marker, memory]
        self._sub_buffers: deque[Any] = deque()
        self._closed = False

    def park(self, memory: object) -> None:
        """Drop `memory` once all that is queued now has run."""
        if forking.inherited():
            forking.keep_for_ever(memory)
            return
        entry: list[Any] = [None, memory]
        self._parked.append(entry)
        with contextlib.suppress(cl.Error):  # with no marker, it stays until the next `finish`
            entry[0] = driver.marker(self._queue)
            self._queue.flush()
        if self._closed:
            self.close()
        else:
            self.collect()

    def release_last(self, sub_buffer: Any) -> None:
        """PoCL 7 aborts if its own thread frees one while a command on the parent is enqueued."""
        self._sub_buffers.append(sub_buffer)
        self._drop_sub_buffers()

    def _drop_sub_buffers(self) -> None:
        with contextlib.suppress(IndexError):
            while (oldest := self._sub_buffers.popleft()).reference_count == 1:
                pass
            self._sub_buffers.appendleft(oldest)

    def collect(self) -> None:
        """Drop what is no longer in use."""
        self._drop_sub_buffers()
        with contextlib.suppress(IndexError):
            while True:
                marker, _ = entry = self._parked.popleft()
                if marker is None or marker.command_execution_status > 0:
                    self._parked.appendleft(entry)
                    return

    def finish(self) -> None:
        """Wait for the queue, which frees all that was parked."""
        if not (self._parked or self._sub_buffers):
            self._queue.finish()
            return
        waiting = []
        with contextlib.suppress(IndexError):
            while True:
                waiting.append(self._parked.popleft())
        try:
            self._queue.finish()
        except BaseException:
            self._parked.extend(waiting)
            raise
        self._drop_sub_buffers()

    def close(self) -> None:
        """From now on nobody would come to collect, so parking waits."""
        self._closed = True
        if not forking.inherited():
            with contextlib.suppress(cl.Error):
                self.finish()

    def __del__(self) -> None:
        self._closed = True
        if self._parked:
            self.close()
