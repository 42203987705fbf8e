"""Running a script for `memruntime stats --run`.

It gets a process of its own, so that its output, exit, crash or change of folder leaves the report
alone. That process saves a snapshot of each allocator in a folder, for this one to read.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import memruntime
from memruntime.allocator import Allocator, observers
from memruntime.allocators import snapshot
from memruntime.errors import Error, FileError
from memruntime.tools.scripts import check_script, run_as_main

_FINISHED = "finished"
_UNSAVED = "unsaved"
# The child imports this very copy of the package, and then restores the path.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from memruntime.tools.stats.script import _child; del sys.path[0]; _child()"
)


def run_script(
    script: Path, arguments: Sequence[str], silence_stdout: bool
) -> tuple[int, list[snapshot.Snapshot] | None]:
    """The exit status as a shell gives it, and the snapshots: None if the process was cut short."""
    check_script(str(script))
    root = Path(memruntime.__file__).parent.parent
    with tempfile.TemporaryDirectory() as folder:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, root, folder, script, *arguments],
            env={**os.environ, "MEMRUNTIME_RECORD": "1"},
            stdout=sys.__stderr__ if silence_stdout else None,
        )
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the script gets it too, and then ends
                child.wait()
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        if Path(folder, _UNSAVED).exists():
            raise FileError(
                f"{Path(folder).parent}: cannot write the record of the run; "
                "set TMPDIR to a folder with room"
            )
        if not Path(folder, _FINISHED).exists():
            return status, None
        return status, [snapshot.load(path) for path in sorted(Path(folder).glob("*.json"))]


class _Watched:
    """An allocator's books. Holding the allocator itself would keep its idle memory reserved."""

    def __init__(self, allocator: Allocator, path: Path) -> None:
        pool = self._pool = allocator.pool
        self.allocator = weakref.ref(allocator, lambda _: pool.trim())
        self._runtime = allocator.runtime
        self._recorder = allocator.recorder
        self._source = allocator.source
        self._path = path

    def save(self) -> None:
        try:
            self._source.settle()
        except Error as error:  # debug mode checks the last guards here
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        device = self._runtime.device
        stats = dataclasses.replace(self._pool.stats(), host_bytes=self._runtime.host.reserved)
        traffic = dataclasses.asdict(self._runtime.traffic)
        data = snapshot.capture(self._pool, stats, device.name, traffic, self._recorder)
        snapshot.save(data, self._path)


class _Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = os.getpid()
        self._numbers = itertools.count()
        self._watched: dict[int, _Watched] = {}
        self._unsaved = False

    def add(self, allocator: Allocator) -> None:
        if os.getpid() != self._process:
            return
        for number, watched in self._watched.copy().items():
            if watched.allocator() is None and self._watched.pop(number, None) is watched:
                self._save(watched)  # and let go of its context
        number = next(self._numbers)
        self._watched[number] = _Watched(allocator, self._folder / f"{number:09}.json")

    def finish(self) -> None:
        if os.getpid() != self._process:
            return
        gc.collect()
        for watched in self._watched.copy().values():
            self._save(watched)
        with contextlib.suppress(OSError):
            (self._folder / (_UNSAVED if self._unsaved else _FINISHED)).touch()

    def _save(self, watched: _Watched) -> None:
        """A full disk is no reason to stop the script."""
        try:
            watched.save()
        except FileError:
            self._unsaved = True


def _child() -> None:
    """Do what `python script.py` does."""
    watcher = _Watcher(Path(sys.argv[1]))
    observers.append(watcher.add)
    # This runs after the script's threads and exit handlers, while its globals are still alive.
    atexit.register(watcher.finish)
    sys.exit(run_as_main(sys.argv[2], sys.argv[3:], False))
