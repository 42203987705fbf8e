"""The threads of one call. The first failure on any of them stops them all.

They meet only at `SimpleQueue`s. Futures and conditions take locks in Python code, which an
interrupt can leave held.
"""

import contextvars
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

Reply = SimpleQueue[Any]


class Stopped(BaseException):
    """Unwinds a thread after another's failure."""


class Crew:
    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        self._inboxes: dict[str, SimpleQueue[Any]] = {}
        self._threads: dict[str, threading.Thread] = {}

    def hire(self, name: str) -> None:
        if name not in self._inboxes:
            inbox = self._inboxes[name] = SimpleQueue()
            thread = threading.Thread(
                target=self._serve,
                name=f"memruntime-tiles-{name}",
                args=(inbox,),
                daemon=True,
                context=contextvars.copy_context(),
            )
            self._threads[name] = thread
            thread.start()

    def submit(self, name: str, work: Callable[..., Any], *arguments: Any) -> Reply:
        """Each thread does its work in the order given. Pass the reply to `result`."""
        reply: Reply = SimpleQueue()
        self._inboxes[name].put((reply, work, arguments))
        return reply

    def result(self, reply: Reply) -> Any:
        value = reply.get()
        self.check()
        return value

    def check(self) -> None:
        if self.failures:
            raise Stopped

    def dismiss(self) -> None:
        """Wait until all have ended. The last hired go first, as they give work to the others."""
        for name, thread in reversed(self._threads.items()):
            self._inboxes[name].put(None)
            if thread.is_alive():
                thread.join()

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        while self._do(inbox.get()):
            pass

    def _do(self, task: Any) -> bool:
        if task is None:
            return False
        (reply, work, arguments), value = task, None
        try:
            self.check()
            value = work(*arguments)
        except BaseException as error:
            self.failures.append(error)
        reply.put(value)
        return True
