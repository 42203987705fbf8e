"""Compiled programs on disk. Whatever goes wrong here only means that the source is built again.

A file is a SHA-256 of its name and the rest, then a line of JSON, then the driver's binary.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device.includes import Includes
from memruntime.host.folders import cache_folder

MAX_BYTES = 128 << 20
MAX_FILES = 1024
_FORMAT = 1
_DIGEST_BYTES = 32


def worth_keeping(device: cl.Device) -> bool:
    """Only Intel's CPU runtime is known to gain. PoCL and NVIDIA have caches of their own."""
    return bool(device.type & cl.device_type.CPU) and device.platform.name.startswith("Intel")


def entry_for(device: cl.Device, source: str, options: str, includes: Includes) -> Path | None:
    """Where this build is kept, if it may be."""
    if not (includes.traceable and worth_keeping(device)):
        return None
    driver = device.platform.version, device.name, device.version, device.driver_version
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    settings += [("", value) for value in includes.environment]
    identity = _FORMAT, driver, device.extensions, settings, source, options, includes.files
    folder = cache_folder() / "programs"
    return folder / hashlib.sha256(ascii(identity).encode()).hexdigest()


def load(entry: Path) -> tuple[bytes, Any] | None:
    """The binary, and the notes that were stored with it."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    body = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != _digest(entry, body):  # a driver may crash on a damaged binary
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    notes, _, binary = body.partition(b"\n")
    return binary, json.loads(notes)


def store(entry: Path, binary: bytes, notes: Any) -> None:
    body = json.dumps(notes).encode() + b"\n" + binary
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=entry.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(entry, body) + body)
            os.replace(draft, entry)
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim(entry.parent)


def _digest(entry: Path, body: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + body).digest()


def _trim(folder: Path) -> None:
    """Keep what was used last."""
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
        total += size
        if count >= MAX_FILES or total > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
