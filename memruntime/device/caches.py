"""PoCL and pyopencl fail where their caches cannot be written, as in many containers."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
from pathlib import Path

from memruntime.device import driver


@functools.cache
def avoid_unwritable_caches() -> None:
    """PoCL reads its variable once, when its devices are first asked for."""
    if sys.platform == "win32":
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not (_can_write(home / "pytools") and _can_write(home / "pyopencl")):
        driver.stop_caching()
    if not _can_write(Path(os.environ.get("POCL_CACHE_DIR") or home / "pocl" / "kcache")):
        with contextlib.suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = _private_folder()


def _can_write(folder: Path) -> bool:
    nearest = next((each for each in (folder, *folder.parents) if os.path.lexists(each)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _private_folder() -> str:
    """The same one each time, unless somebody else could have put code there."""
    import tempfile

    folder = Path(tempfile.gettempdir(), f"memruntime-pocl-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    is_ours = found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode)
    return str(folder) if is_ours and not found.st_mode & 0o077 else tempfile.mkdtemp()
