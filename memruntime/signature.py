"""A kernel's parameters, and what may be passed for each."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.dtypes import DType
from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.layout import Layout
from memruntime.scopes import GLOBAL
from memruntime.sourcetext import SourceText

SCALAR, POINTER, IMAGE, OTHER = range(4)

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
_NUMBER_TYPE = re.compile(rf"({'|'.join(_CODES)})(2|3|4|8|16)?")
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|signed|(?:__)?(?:global|constant|local))\b")
_READS_AS = {"f": "read_imagef", "i": "read_imagei", "ui": "read_imageui"}


def number_type(name: str) -> tuple[str, int] | None:
    """The `struct` code and the vector width of a built-in number type."""
    plain = _QUALIFIERS.sub("", name).replace("*", "").replace("unsigned", "u")
    plain = re.sub(r"(?<=short)int|(?<=long)int", "", "".join(plain.split()))
    match = _NUMBER_TYPE.fullmatch("uint" if plain == "u" else plain)
    return None if match is None else (_CODES[match[1]], int(match[2] or 1))


class Parameter:
    """`resolve` gives the number type behind a typedef, or None."""

    def __init__(
        self,
        kernel: Any,
        index: int,
        text: SourceText,
        resolve: Callable[[str], tuple[str, int] | None],
    ) -> None:
        def info(what: str) -> Any:
            return kernel.get_arg_info(index, getattr(cl.kernel_arg_info, what))

        self.index = index
        self.type_name: str = info("TYPE_NAME")
        self.name: str = info("NAME")
        self.label = f"parameter {self.name!r} ({self.type_name}) of kernel {kernel.function_name}"
        self.accepted: Layout | None = None  # the last layout that passed `check`
        space, access = info("ADDRESS_QUALIFIER"), info("ACCESS_QUALIFIER")
        spaces, accesses = cl.kernel_arg_address_qualifier, cl.kernel_arg_access_qualifier
        self.wants: type = cl.LocalMemory if space == spaces.LOCAL else cl.Sampler
        self.written = False
        if "image" in self.type_name and "*" not in self.type_name and space != spaces.PRIVATE:
            self.kind = IMAGE
        elif space in (spaces.GLOBAL, spaces.CONSTANT):
            self.kind = POINTER if access == accesses.NONE else IMAGE
        elif space == spaces.LOCAL or self.type_name == "sampler_t":
            self.kind = OTHER
        else:
            self.kind = IMAGE if self.type_name.startswith("image") else SCALAR
        self._calls: set[str] = set()
        self._number = None
        if self.kind == IMAGE:
            self.written = access != accesses.READ_ONLY
            self._calls = text.image_calls(kernel.function_name, index)
        elif self.kind != OTHER:
            self._number = number_type(self.type_name) or resolve(self.type_name.strip("* "))
            is_const = info("TYPE_QUALIFIER") & cl.kernel_arg_type_qualifier.CONST
            self.written = self.kind == POINTER and space == spaces.GLOBAL and not is_const
        # Raises for all but a plain number of a known type; `pack` then does the rest.
        self.pack_number: Callable[[Any], bytes] = struct.Struct("").pack
        if self._number is not None and self._number[1] == 1:
            self.pack_number = struct.Struct(f"={self._number[0]}").pack

    def pack(self, value: Any) -> bytes:
        """A scalar argument as the declared type."""
        try:
            if self._number is not None and self._number[1] == 1:
                try:
                    return self.pack_number(value)
                except struct.error:
                    if not isinstance(value, np.bool_ | np.ndarray) or value.ndim:
                        raise
                    return self.pack_number(value.item())
            if self._number is not None:
                return self._pack_vector(value, *self._number)
        except (struct.error, OverflowError, TypeError) as error:
            if isinstance(value, int | np.integer) or isinstance(error, OverflowError):
                raise ArgumentError(f"{self.label} cannot hold {value!r}") from None
            raise self.refusal(value, "a number of that type, or a tuple for a vector") from None
        if not isinstance(value, np.generic | np.ndarray | bytes):
            raise self.refusal(value, "a NumPy scalar, since the layout of that type is not known")
        return value if isinstance(value, bytes) else value.tobytes()

    @staticmethod
    def _pack_vector(value: Any, code: str, width: int) -> bytes:
        if isinstance(value, np.void | np.ndarray) and value.dtype.names:  # from pyopencl.cltypes
            value = value.item()[:width]
        elif isinstance(value, complex):
            value = value.real, value.imag
        return struct.pack(f"={width}{code}", *value) + bytes(
            struct.calcsize(f"={code}") * (width == 3)
        )

    def check(self, layout: Layout) -> None:
        """Raise unless a tensor of this layout suits the parameter."""
        if (layout.scope == GLOBAL) != (self.kind == POINTER):
            wanted = "scope 'global'" if self.kind == POINTER else "a texture scope"
            raise _ScopeError(
                f"{self.label} needs a tensor in {wanted}, not {layout.scope!r}; "
                "view its Storage in that scope"
            )
        if self.kind == IMAGE:
            self._check_texture(layout)
        elif self._number is not None:
            self._check_buffer(layout, np.dtype(self._number[0]), self._number[1])
        self.accepted = layout

    def refusal(self, value: Any, wanted: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{self.label} needs {wanted}, not a {type(value).__name__}")

    def _check_buffer(self, layout: Layout, declared: DType, width: int) -> None:
        dtype, count = layout.dtype, layout.size
        if dtype.kind == "c":
            dtype, count = np.dtype(f"f{dtype.itemsize // 2}"), 2 * count
        stored = 4 if width == 3 else width
        if dtype.kind not in "iuf":  # OpenCL has no name for it, so any integer of its size will do
            if dtype.itemsize == declared.itemsize * stored and (
                declared.kind != "f" or dtype.names
            ):
                return
        elif (dtype.kind, dtype.itemsize) == (declared.kind, declared.itemsize):
            if width == 3 and (layout.shape[-1:] == (3,) or count % 4):
                raise DTypeError(
                    f"{self.label} steps by {4 * declared.itemsize} bytes, as four channels would, "
                    f"but shape {layout.shape} is packed; declare a scalar pointer and use vload3, "
                    "or pad the last axis to 4"
                )
            if count % stored:
                raise DTypeError(
                    f"{self.label} needs a multiple of {width} elements, and shape {layout.shape} "
                    f"has {count}; pad it, or declare a scalar pointer"
                )
            return
        raise DTypeError(
            f"{self.label} needs dtype {declared}, not {layout.dtype}; convert the data, "
            "or reinterpret it with .view(dtype)"
        )

    def _check_texture(self, layout: Layout) -> None:
        if self.type_name.startswith("image") and "image2d_t" not in self.type_name:
            raise _ScopeError(f"{self.label} cannot take a texture; declare it image2d_t")
        if not layout.size:
            raise ArgumentError(
                f"{self.label} got an empty texture, which has no image; skip the launch"
            )
        kind = layout.dtype.kind
        fitting = "f" if layout.normalized or kind == "f" else "i" if kind == "i" else "ui"
        if self._calls and fitting not in self._calls:
            used = " and ".join(sorted(f"image{suffix}" for suffix in self._calls))
            can_normalize = "f" in self._calls and layout.dtype.itemsize <= 2
            raise DTypeError(
                f"{self.label} is read or written with {used} calls, which OpenCL leaves undefined "
                f"for a {'normalized ' * layout.normalized}{layout.dtype} texture; use "
                f"{_READS_AS[fitting]} and its write{', or pass normalized=True' * can_normalize}"
            )


class _ScopeError(ArgumentTypeError, ArgumentError):
    pass
