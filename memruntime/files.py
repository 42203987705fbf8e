"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import secrets
import stat
import sys

from memruntime.errors import FileError

_STANDARD_STREAMS = (1, 2)


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Give `path` this content, or raise a FileError of one line and leave it as it was.

    A file keeps its permissions, and a link keeps leading to it. A pipe, a device or this
    process's own output cannot be replaced, so it is written in place.
    """
    try:
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        if old and (descriptor := _standard_stream(old)):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            # Opening it anew would truncate `>> log`, and later prints would overwrite the data.
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
        elif old and not (stat.S_ISREG(old.st_mode) and old.st_nlink):
            with open(path, "wb") as file:
                file.write(data)
        else:
            _replace(os.path.realpath(path), data, old)
    except OSError as error:
        raise FileError(f"{os.fspath(path)}: cannot write: {error.strerror}") from error


def _standard_stream(file: os.stat_result) -> int | None:
    for descriptor in _STANDARD_STREAMS:
        with contextlib.suppress(OSError):  # it is closed
            if file.st_ino and os.path.samestat(file, os.fstat(descriptor)):
                return descriptor
    return None


def _replace(target: str, data: bytes, old: os.stat_result | None) -> None:
    if old and not os.access(target, os.W_OK):  # a rename asks only the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = os.path.join(os.path.dirname(target), f".memruntime-{secrets.token_hex(8)}.tmp")
    mode = stat.S_IMODE(old.st_mode) if old else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            _inherit(draft, old)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _inherit(draft: str, old: os.stat_result) -> None:
    """Only root may give a file away, and some file systems have neither owners nor modes."""
    for owner in (old.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(draft, owner, old.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(draft, stat.S_IMODE(old.st_mode))
