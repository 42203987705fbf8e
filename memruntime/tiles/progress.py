"""A progress bar for long work, where someone is there to see it."""

import contextlib
import sys
import threading
from time import monotonic
from typing import Any

from memruntime.locking import locked

QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_MOST_COLUMNS = 79


class ProgressBar:
    """One line that a carriage return redraws, which terminals and notebooks both understand."""

    def __init__(self, total: int, wanted: bool) -> None:
        self._total, self._done = total, 0
        self._watched = wanted and _is_watched()
        self._due = monotonic() + QUIET_SECONDS
        self._lock = threading.RLock()
        self._bar: Any = None

    def advance(self, amount: int) -> None:
        if self._watched:
            locked(self._lock, self._advance, amount)

    def close(self) -> None:
        if self._bar is not None:
            self._draw("\n")

    def _advance(self, amount: int) -> None:
        self._done += amount
        if monotonic() >= self._due and self._done < self._total:
            self._draw("")
            self._due = monotonic() + _REDRAW_SECONDS

    def _draw(self, end: str) -> None:
        if self._bar is None:
            from rich.console import Console  # slow to import, and short work does without
            from rich.progress import Progress

            console = Console(stderr=True, force_terminal=True, force_jupyter=False)
            console.width = min(console.width - 1, _MOST_COLUMNS)
            self._bar = Progress(console=console)
            self._bar.add_task("map_tiles", total=self._total)
        self._bar.update(self._bar.task_ids[0], completed=self._done)
        with self._bar.console.capture() as line:
            self._bar.console.print(self._bar.get_renderable())
        with contextlib.suppress(OSError):  # a closed terminal must not end hours of work
            print("\r" + line.get().rstrip("\n"), end=end, file=sys.stderr, flush=True)


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or bool(getattr(sys.stderr, "isatty", bool)())
