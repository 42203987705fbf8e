"""What probes found out about each build of a driver, kept in the user's cache folder.

Each verdict is a file of its own that states the whole question, and is replaced in one step. So
processes need no lock, and a file that is missing, damaged or out of date only costs a probe.
"""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

import pyopencl as cl

from memruntime.host.folders import cache_folder

_known: dict[bytes, bool] = {}


def remembered(
    device: cl.Device, name: str, probe: Callable[[], bool], *, version: object = 1
) -> bool:
    """The result of `probe()`, which runs once for each driver build, `name` and `version`.

    A probe raises if it cannot tell, as when a driver call fails. Nothing is then remembered.
    """
    question = _question(device, name, version)
    if question not in _known:
        file = _file(question)
        verdict = _load(file, question) if file else None
        if verdict is None:
            verdict = bool(probe())
            if file:
                _store(file, _record(question, verdict))
        _known[question] = verdict
    return _known[question]


def forget(device: cl.Device, name: str, *, version: object = 1) -> None:
    question = _question(device, name, version)
    _known.pop(question, None)
    if file := _file(question):
        with contextlib.suppress(OSError):
            file.unlink()


def _question(device: cl.Device, name: str, version: object) -> bytes:
    platform = device.platform
    facts = name, version, platform.name, platform.version, device.name, device.version
    return ascii((*facts, device.driver_version, device.type, device.extensions)).encode()


def _file(question: bytes) -> Path | None:
    try:
        folder = cache_folder()
    except OSError, RuntimeError:  # a user with no home
        return None
    return folder / f"{zlib.crc32(question):08x}.verdict" if folder.is_absolute() else None


def _record(question: bytes, verdict: bool) -> bytes:
    return question + (b"\npassed\n" if verdict else b"\nfailed\n")


def _load(file: Path, question: bytes) -> bool | None:
    try:
        with file.open("rb") as stream:
            text = stream.read(2 * len(question))
    except OSError:
        return None
    return {_record(question, verdict): verdict for verdict in (True, False)}.get(text)


def _store(file: Path, record: bytes) -> None:
    draft = file.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    with contextlib.suppress(OSError):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(record)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
