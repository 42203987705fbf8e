"""Host copies that go on while the caller does something else.

No queue ever waits for them: pyopencl holds the GIL through some of its own waits, so a queue that
waited for a Python thread could hang the process. And whoever needs them done can do them, so it
does not matter if the threads are held up.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from memruntime.host.workers import Inbox, Work, new_thread
from memruntime.locking import locked


class Background:
    """Does `step(item)` for each item once `wait_until_ready()` has returned. A step may repeat."""

    def __init__(
        self,
        step: Callable[[Any], None],
        items: list[Any],
        threads: int,
        wait_until_ready: Callable[[], None] | None,
    ) -> None:
        self.failure: BaseException | None = None
        self._step: Any = step
        self._undone = dict(enumerate(items))
        self._wait_until_ready = wait_until_ready
        self._work = Work(self._do, list(self._undone), threads)
        self._finishing = threading.RLock()

    def start(self) -> None:
        """Call it once this is stored where an interrupted caller can find it."""
        if self._wait_until_ready is None:
            self._work.start()
        elif inbox := _waiter():
            inbox.put(self._start_when_ready)

    @property
    def done(self) -> bool:
        return not self._undone or self.failure is not None

    def finish(self) -> None:
        """Help, until all is done or has failed."""
        try:
            self._ready()
            locked(self._finishing, self._finish)
        except BaseException:  # an interrupt does not cancel it, and may have cost it an item
            if inbox := _waiter():
                inbox.put(self.finish)
            raise

    def _finish(self) -> None:
        self._do(self._work.draw())
        self._work.stop()
        self._do(iter(list(self._undone)))
        self._undone.clear()
        self._step = None

    def _ready(self) -> None:
        try:
            if (wait := self._wait_until_ready) is not None:
                wait()
        except Exception as error:
            self.failure = error
        self._wait_until_ready = None

    def _start_when_ready(self) -> None:
        self._ready()
        self._work.start()

    def _do(self, indices: Iterator[int]) -> None:
        try:
            for index in indices:
                if self.failure is None:
                    self._step(self._undone[index])
                del self._undone[index]
        except Exception as error:
            self.failure = error


@functools.cache
def _waiter() -> Inbox | None:
    return new_thread()
