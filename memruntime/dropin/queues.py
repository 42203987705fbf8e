"""Knowing when no queue of a context can still be using a buffer that the program has dropped.

A kernel can take a buffer on any queue without our seeing it, so every queue is known instead.

- While there is one, and it runs in order, a buffer can be used again at once: `ordered`.
- Otherwise it waits, without holding anything up, until markers on all of them have passed.
- A queue that comes later starts behind what was queued while there was one. That must not be
  work which waits for the program itself, so the first user event ends `ordered` for good.
"""

import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.host import forking
from memruntime.locking import locked

OUT_OF_ORDER = int(cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
PROPERTIES = cl.command_queue_info.PROPERTIES
queue_info: Any = cl.CommandQueue.get_info  # a subclass may have other uses for the attributes
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


def _is_running(event: Any) -> bool:
    running: bool = event.get_info(_STATUS) > 0
    return running


def unfinished(events: Iterable[Any]) -> list[Any]:
    return list(filter(_is_running, events))


class Queue:
    """Hung on each of the program's objects for one queue, and gone with the last of them."""

    __slots__ = ("__weakref__", "_queues", "handle", "in_order", "pool")

    def __init__(self, handle: cl.CommandQueue, queues: Queues, pool: Any) -> None:
        self.handle = handle
        self.in_order = not queue_info(handle, PROPERTIES) & OUT_OF_ORDER
        self.pool = pool
        self._queues = queues

    def mark(self) -> cl.Event:
        marker: cl.Event = driver.marker(self.handle)
        self.handle.flush()
        return marker

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and not forking.inherited():
            try:  # noqa: SIM105 - `suppress` takes as long as making a queue
                self._queues.retire(self)
            except cl.Error, AttributeError:
                pass


class Queues:
    def __init__(self) -> None:
        self.ordered = True
        self.in_use = False  # a buffer has been lent
        # By address. Dead ones leave under the lock: a WeakValueDictionary is slow to go through.
        self.known: dict[int, weakref.ref[Queue]] = {}
        self._gated = False
        self._before: list[cl.Event] = []  # end all work from the times when it was ordered
        self._retired: list[cl.Event] = []  # end the work of queues that the program has dropped
        self._lock = threading.RLock()

    def find(self, address: int) -> Queue | None:
        reference = self.known.get(address)
        return reference() if reference else None

    def add(self, queue: Queue) -> None:
        locked(self._lock, self._add, queue)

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
        return [queue.mark() for each in list(self.known.values()) if (queue := each())]

    def dropped_are_done(self) -> bool:
        """Whether no dropped queue has work left. With one other, it is then `ordered` again."""
        if self._retired:
            locked(self._lock, self._resume_order)
        return not self._retired

    def _add(self, queue: Queue) -> None:
        self._end_order()
        if self._before:
            self._before = unfinished(self._before)
        if self._before:
            driver.barrier(queue.handle, self._before)
        self.known[queue.handle.int_ptr] = weakref.ref(queue)
        self._resume_order()

    def _end_order(self) -> None:
        was_ordered, self.ordered = self.ordered, False
        if was_ordered and self.in_use:
            self._before += self.fence()

    def _resume_order(self) -> None:
        queues = []  # held, so that none retires unseen from here on
        for address, reference in self.known.copy().items():
            if queue := reference():
                queues.append(queue)
            elif self.known.get(address) is reference:  # a finaliser may have made a queue
                del self.known[address]
        for marker in self._retired[:]:
            if not _is_running(marker):
                self._retired.remove(marker)
        alone = len(queues) == 1 and queues[0].in_order
        self.ordered = alone and not self._retired and not self._gated
