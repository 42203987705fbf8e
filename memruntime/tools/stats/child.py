"""The process in which `memruntime run` and `memruntime stats --run` start a program.

It imports neither pyopencl nor NumPy before the program does, since a program may first set the
environment variables that they read. So it imports nothing of memruntime's at the start either.
"""

import atexit
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

FINISHED, UNSAVED = "finished", "unsaved"

_TOOLS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class _StandardLibrary:
    """A finder that gives our imports the standard modules which the program's own would hide."""

    def __init__(self) -> None:
        self._path = sys.path[:]
        # Named now: with lazy imports, the first use inside `find_spec` would come back to it.
        self._thread, self._find = threading.get_ident, importlib.machinery.PathFinder.find_spec
        self._hidden: dict[int, set[str]] = {}  # by the thread that is importing for us

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        hidden = name in self._hidden.get(self._thread(), ())
        return self._find(name, self._path) if hidden else None

    @contextlib.contextmanager
    def first(self) -> Iterator[None]:
        """Afterwards those names are the program's again, whether or not it has imported them."""
        folders = [folder for folder in sys.path if folder not in self._path]
        hidden = {name for name in sys.stdlib_module_names if _is_from(folders, name)}

        def take() -> dict[str, Any]:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in hidden]
            return {name: sys.modules.pop(name) for name in names}

        theirs, self._hidden[threading.get_ident()] = take(), hidden
        try:
            yield
        finally:
            self._hidden.clear()
            take()
            sys.modules.update(theirs)


def _is_from(folders: list[str], name: str) -> bool:
    """Whether the module is in one of the folders, and no other of that name has been imported."""
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.origin is None:
        return False
    return name not in sys.modules or getattr(sys.modules[name], "__file__", None) == spec.origin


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
    if getattr(sys.__stdout__, "write_through", False):  # the only trace that -u leaves
        options.append("-u")
    plan = json.dumps([job, settings, is_module])
    return [sys.executable, *options, __file__, plan, program, *arguments]


def _installing(limit: str | None) -> Callable[[], None]:
    def begin() -> None:
        from memruntime.dropin.installation import install

        install(limit)

    return begin


def _watching(folder: str, traces: bool) -> Callable[[], None]:
    process = os.getpid()
    save: Callable[[], bool] | None = None

    def watch() -> None:
        from memruntime.tools.stats.watcher import start

        nonlocal save
        save = start(folder, process, traces)

    # The first handler runs last: after the program's own, while its globals are still alive.
    @atexit.register
    def finish() -> None:
        if os.getpid() == process:
            outcome = FINISHED if save is None or save() else UNSAVED
            with contextlib.suppress(OSError):
                open(os.path.join(folder, outcome), "wb").close()
            if any(name.startswith("multiprocessing.popen_") for name in list(sys.modules)):
                print("Child processes are not watched; their memory is left out.", file=sys.stderr)

    return watch


def _main(plan: str, program: str, *arguments: str) -> int:
    job, settings, is_module = json.loads(plan)
    ready = _installing(*settings) if job == "install" else _watching(*settings)
    _share_import_lock()
    standard = _StandardLibrary()
    sys.meta_path[:0] = _AfterImport(standard.first()(ready)), standard
    spec: Any = importlib.util.spec_from_file_location("scripts", f"{_TOOLS}/scripts.py")
    spec.loader.exec_module(scripts := importlib.util.module_from_spec(spec))
    return int(scripts.run_as_main(program, arguments, is_module))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
