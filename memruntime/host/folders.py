"""Where the library keeps files of its own."""

import contextlib
import os
import stat
from pathlib import Path


def cache_folder() -> Path:
    import platformdirs  # it is slow to import

    return platformdirs.user_cache_path("memruntime", appauthor=False)


def can_write(folder: Path) -> bool:
    nearest = next((each for each in (folder, *folder.parents) if os.path.lexists(each)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def private_folder() -> Path:
    """On POSIX. The same one each time, unless somebody else could have put code there."""
    import tempfile

    folder = Path(tempfile.gettempdir(), f"memruntime-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    is_ours = found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode)
    return folder if is_ours and not found.st_mode & 0o077 else Path(tempfile.mkdtemp())
