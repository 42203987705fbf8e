"""The process in which `memruntime run` and `memruntime stats --run` start a program.

It imports neither pyopencl nor NumPy before the program does, since a program may first set the
environment variables that they read. So it imports nothing of memruntime's at the start either.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

FINISHED = "finished"

_TOOLS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class _AfterImport:
    """A finder that calls `ready` once, when the program has imported pyopencl or memruntime."""

    def __init__(self, ready: Callable[[], None]) -> None:
        self._ready = ready
        self._importing = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = None
        if name == "memruntime":  # this very copy
            root = os.path.dirname(os.path.dirname(_TOOLS))
            spec = importlib.machinery.PathFinder.find_spec(name, [root])
        elif name == "pyopencl":
            others = (finder for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None and not self._importing:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        if self._importing or self not in sys.meta_path:
            return execute(module)
        try:
            self._importing = True
            execute(module)
            self._ready()
            sys.meta_path.remove(self)
        finally:
            self._importing = False


def _share_import_lock() -> None:
    """`ready` imports more of both packages, so no other thread may be halfway through a part."""
    bootstrap: Any = importlib.import_module("importlib._bootstrap")
    lock_of = bootstrap._get_module_lock
    bootstrap._get_module_lock = lambda name: lock_of(
        "pyopencl" if name.partition(".")[0] in ("pyopencl", "memruntime") else name
    )


def command_line(
    job: str, settings: Sequence[object], program: str, arguments: Sequence[str], is_module: bool
) -> list[str]:
    """`job` is "install" or "watch". Python's own options, such as -W and -X, are passed on."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    plan = json.dumps([job, settings, is_module])
    return [sys.executable, *options, __file__, plan, program, *arguments]


def _installing(limit: str | None) -> Callable[[], None]:
    def begin() -> None:
        from memruntime.dropin.installation import install

        install(limit)

    return begin


def _watching(folder: str, traces: bool) -> Callable[[], None]:
    process = os.getpid()

    def unwatched() -> None:
        if os.getpid() == process:
            open(os.path.join(folder, FINISHED), "wb").close()

    def watch() -> None:
        from memruntime.tools.stats.watcher import start

        atexit.unregister(unwatched)
        start(folder, FINISHED, process, traces)

    atexit.register(unwatched)
    return watch


def _main(plan: str, program: str, *arguments: str) -> int:
    job, settings, is_module = json.loads(plan)
    ready = _installing(*settings) if job == "install" else _watching(*settings)
    _share_import_lock()
    sys.meta_path.insert(0, _AfterImport(ready))
    spec: Any = importlib.util.spec_from_file_location("scripts", f"{_TOOLS}/scripts.py")
    spec.loader.exec_module(scripts := importlib.util.module_from_spec(spec))
    return int(scripts.run_as_main(program, arguments, is_module))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
