"""The caller's arrays, from .npy and .npz files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from memruntime.errors import FileError
from memruntime.layout.dtypes import Array, device_dtype

_DAMAGE = (
    ValueError,
    TypeError,
    OverflowError,
    MemoryError,
    SyntaxError,
    EOFError,
    RuntimeError,  # an archive that is encrypted, or compressed in an unknown way
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_arrays(file: Path) -> dict[str, Array]:
    """Each array under a name for its cases: the file's, or `file/key` in an archive."""
    name = str(file)
    try:
        with file.open("rb") as stream:
            if file.suffix.lower() != ".npz":
                return {name: _read(stream)}
            arrays = {}
            with zipfile.ZipFile(stream) as archive:
                for member in archive.namelist():
                    if member.endswith(".npy"):
                        name = f"{file}/{member.removesuffix('.npy')}"
                        with archive.open(member) as inner:
                            arrays[name] = _read(inner)
            if not arrays:
                raise ValueError("it holds no arrays")
            return arrays
    except OSError as error:
        raise FileError(f"{name}: cannot read: {error.strerror or error}") from error
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise FileError(
            f"{name}: not a usable array ({cause}); save numbers as .npy with numpy.save, "
            "or as .npz with numpy.savez"
        ) from error


def _read(stream: IO[bytes]) -> Array:
    array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    device_dtype(array.dtype)
    return array
