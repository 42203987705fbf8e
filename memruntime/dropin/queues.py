"""Knowing when no queue of a context can still be using a buffer that the program has dropped.

A kernel can take a buffer on any queue without our seeing it, so every queue is known instead.

- While there is one, and it runs in order, a buffer can be used again at once: `ordered`.
- Otherwise it waits, without holding anything up, until markers on all of them have passed.
- A queue that comes later starts behind what was queued while there was one. That must not be
  work which waits for the program itself, so the first user event ends `ordered` for good.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.host import forking
from memruntime.locking import locked

OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


def unfinished(events: Iterable[Any]) -> list[Any]:
    return [event for event in events if event.get_info(_STATUS) > 0]


class Queue:
    """Hung on each of the program's objects for one queue, and gone with the last of them."""

    def __init__(self, handle: cl.CommandQueue, queues: Queues, pool: Any) -> None:
        self.handle = handle
        self.in_order = not handle.properties & OUT_OF_ORDER
        self.pool = pool
        self._queues = queues

    def mark(self) -> cl.Event:
        marker: cl.Event = driver.marker(self.handle)
        self.handle.flush()
        return marker

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and not forking.inherited():
            with contextlib.suppress(cl.Error, AttributeError):
                self._queues.retire(self)


class Queues:
    def __init__(self) -> None:
        self.ordered = True
        self.in_use = False  # a buffer has been lent
        self.known: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
        self._gated = False
        self._before: list[cl.Event] = []  # end all work from the times when it was ordered
        self._retired: list[cl.Event] = []  # end the work of queues that the program has dropped
        self._lock = threading.RLock()

    def add(self, queue: Queue) -> None:
        def add() -> None:
            self._end_order()
            self._before = unfinished(self._before)
            if self._before:
                driver.barrier(queue.handle, self._before)
            self.known[queue.handle.int_ptr] = queue
            self._resume_order()

        locked(self._lock, add)

    def gate(self) -> None:
        """The program has made a user event."""
        self._gated = True
        locked(self._lock, self._end_order)

    def retire(self, queue: Queue) -> None:
        """A finaliser calls this, so it takes no lock."""
        marker = queue.mark()
        self._retired.append(marker)
        if self.ordered:
            self.ordered = False
            self._before.append(marker)

    def fence(self) -> list[cl.Event]:
        """Events that end all work so far on the queues that the program still has."""
        return [queue.mark() for queue in list(self.known.values())]

    def dropped_are_done(self) -> bool:
        """Whether no dropped queue has work left. With one other, it is then `ordered` again."""
        if self._retired:
            locked(self._lock, self._resume_order)
        return not self._retired

    def _end_order(self) -> None:
        was_ordered, self.ordered = self.ordered, False
        if was_ordered and self.in_use:
            self._before += [queue.mark() for queue in list(self.known.values())]

    def _resume_order(self) -> None:
        queues = list(self.known.values())
        for marker in self._retired[:]:
            if not unfinished([marker]):
                self._retired.remove(marker)
        alone = len(queues) == 1 and queues[0].in_order
        self.ordered = alone and not self._retired and not self._gated
