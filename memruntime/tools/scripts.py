"""Running a user's program in this process, as `python` would.

`stats/child.py` loads this file by its path, before the package may be imported.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

_INTERRUPTED = 130


def check_script(script: str) -> None:
    """Raise a FileError unless it is a file, or a folder, that can be read."""
    try:
        if not os.path.isdir(script):
            open(script, "rb").close()
    except OSError as error:
        from memruntime.errors import FileError

        raise FileError(f"{script}: cannot read: {error.strerror}") from error


def run_as_main(script_or_module: str, arguments: Sequence[str], is_module: bool) -> int:
    """Do what `python script.py` or `python -m module` does, and give the exit status.

    It becomes `__main__` for good: its threads and exit handlers run when this process ends.
    """
    if not is_module:
        check_script(script_or_module)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv[:] = ["-m" if is_module else script_or_module, *arguments]
    try:
        if is_module:
            _search_first(os.getcwd())
            runpy._run_module_as_main(script_or_module)  # type: ignore[attr-defined]
        else:
            _run_path(os.path.abspath(script_or_module), main)
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.last_value = error.with_traceback(frames)  # what the failed calls held stays live
        sys.excepthook(type(error), error, frames)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run_path(path: str, main: types.ModuleType) -> None:
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        _search_first(path, always=True)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    content = Path(path).read_bytes()
    vars(main).update(__file__=path, __cached__=None)
    if content.startswith(importlib.util.MAGIC_NUMBER):
        main.__loader__ = loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        exec(loader.get_code("__main__") or "", vars(main))
    else:
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(content, path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str, always: bool = False) -> None:
    """In place of the entry that Python made for this tool, unless it was told to make none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)
