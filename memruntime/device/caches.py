"""PoCL and pyopencl fail where their caches cannot be written, as in many containers."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from memruntime.device import driver
from memruntime.host.folders import can_write, private_folder


@functools.cache
def avoid_unwritable_caches() -> None:
    """PoCL reads its variable once, when its devices are first asked for."""
    if sys.platform == "win32":
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not (can_write(home / "pytools") and can_write(home / "pyopencl")):
        driver.stop_caching()
    if not can_write(Path(os.environ.get("POCL_CACHE_DIR") or home / "pocl" / "kcache")):
        with contextlib.suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = str(private_folder())
