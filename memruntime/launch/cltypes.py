"""What an OpenCL C type name stands for. Where the text does not plainly say, the compiler is asked."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.device import driver
from memruntime.errors import BuildError
from memruntime.launch.sourcetext import SourceText

_CODES = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "half": "e",
    "float": "f",
    "double": "d",
}
_WIDTHS = "", "2", "3", "4", "8", "16"
_NUMBER = re.compile(rf"({'|'.join(_CODES)})({'|'.join(_WIDTHS)})")
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|signed|(?:__)?(?:global|constant|local))\b")
_PROBE = "memruntime_type_probe"


class CLType(NamedTuple):
    """A number type has a `struct` code and a vector width. Of others, the size may be known."""

    size: int | None = None
    code: str = ""
    width: int = 1


def builtin_type(name: str) -> CLType | None:
    plain = _QUALIFIERS.sub("", name).replace("*", "").replace("unsigned", "u")
    plain = re.sub(r"(?<=short)int|(?<=long)int", "", "".join(plain.split()))
    match = _NUMBER.fullmatch("uint" if plain == "u" else plain)
    if match is None:
        return None
    code, width = _CODES[match[1]], int(match[2] or 1)
    return CLType(struct.calcsize(f"={code}") * (4 if width == 3 else width), code, width)


class TypeFinder:
    """`build(extra)` compiles the program with more source after it."""

    def __init__(
        self, text: SourceText, queue: cl.CommandQueue, build: Callable[[str], Any]
    ) -> None:
        self._text = text
        self._queue = queue
        self._build = build
        self._found: dict[str, CLType] = {"void": CLType()}

    def find(self, name: str) -> CLType:
        name = " ".join(_QUALIFIERS.sub("", name).replace("*", "").split())
        if name not in self._found:
            candidates = {builtin_type(target) for target in self._text.typedefs(name) or [name]}
            plain = builtin_type(name)
            if len(candidates) == 1 and not self._text.has_conditions:
                plain = candidates.pop()
            self._found[name] = plain or self._ask_compiler(name)
        return self._found[name]

    def _ask_compiler(self, name: str) -> CLType:
        queue, device = self._queue, self._queue.device
        missing = {"double": not device.double_fp_config, "half": "fp16" not in device.extensions}
        known = [
            base + width
            for base in _CODES
            for width in _WIDTHS
            if not missing.get(base) or base + width == "half"
        ]
        choice = "".join(
            f"__builtin_types_compatible_p({name}, {each}) ? {index} : "
            for index, each in enumerate(known)
        )
        pragmas = "".join(
            f"#pragma OPENCL EXTENSION {extension} : enable\n"
            for extension in ("cl_khr_fp16", "cl_khr_fp64")
            if extension in device.extensions
        )
        body = f"out[0] = sizeof({name}); out[1] = {choice}-1;"
        try:
            program = self._build(
                f"\n{pragmas}kernel void {_PROBE}(global long *out) {{ {body} }}\n"
            )
        except BuildError:  # an incomplete type, or a compiler that is not Clang
            return CLType()
        answer = np.zeros(2, np.int64)
        buffer = driver.create_buffer(queue.context, cl.mem_flags.READ_WRITE, answer.nbytes)
        cl.Kernel(program, _PROBE)(queue, (1,), (1,), buffer)
        driver.read_buffer(queue, buffer, answer)
        size, index = answer.tolist()
        return (index >= 0 and builtin_type(known[index])) or CLType(size)
