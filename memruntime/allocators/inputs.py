"""Reading the files that `stats` and `plan` take, within limits. A pickle is never loaded."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable
from typing import Any

from memruntime.errors import FileError

MAX_JSON_BYTES = 2 << 30

_PICKLE_SUFFIXES = (".pickle", ".pkl", ".pt", ".pth")
_PICKLE = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)  # or torch.save
_BARE_QUOTE = re.compile(r' *"name": "[^"\n]*"(?!,).*",\r?\n')
_GZIP = b"\x1f\x8b"
_PIECE_BYTES = 1 << 20


def is_json(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".json", ".json.gz"))


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            if name.lower().endswith(_PICKLE_SUFFIXES) or _PICKLE.match(file.peek(512)):
                raise FileError(
                    f"{name}: this is a pickle, which could run code and is never loaded; record "
                    "with torch.profiler.profile(profile_memory=True), and save with its "
                    'export_chrome_trace("trace.json")'
                )
            return _read(file, os.fstat(file.fileno()).st_size, limit, name)
    except OSError as error:
        raise FileError(f"{name}: cannot read: {error.strerror}") from error


def _read(file: io.BufferedIOBase, size: int, limit: int, name: str) -> bytes:
    """A pipe has no size to ask for, so the read is capped as well."""
    content = io.BytesIO()
    while max(size, content.tell()) <= limit:
        if not content.write(file.read(_PIECE_BYTES)):
            return content.getvalue()
    raise FileError(f"{name}: the file is over the limit of {limit >> 20:,} MiB")


def read_json(
    path: str | os.PathLike[str], object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    """It may be compressed with gzip. Any fault is a FileError of one line."""
    name, content = os.fspath(path), read_bytes(path, MAX_JSON_BYTES)
    try:
        if content.startswith(_GZIP):
            content = _read(gzip.GzipFile(fileobj=io.BytesIO(content)), 0, MAX_JSON_BYTES, name)
        if not content or content.isspace():
            raise FileError(f"{name}, row 1: the file is empty")
        return json.loads(content, object_hook=object_hook)
    except FileError:
        raise
    except json.JSONDecodeError as error:
        if _BARE_QUOTE.match(error.doc, error.pos - error.colno + 1):
            raise FileError(
                f"{name}, row {error.lineno}: a name holds a quotation mark, which PyTorch's "
                "profiler does not escape; take it out of the record_function label"
            ) from None
        raise FileError(
            f"{name}, row {error.lineno}: the JSON is cut short or malformed at column "
            f"{error.colno} ({error.msg}); save it again"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"{name}: the gzip is cut short or damaged ({error})") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name}: not a usable snapshot or trace: {error}") from None
