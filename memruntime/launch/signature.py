"""A kernel's parameters, and what may be passed for each."""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device.formats import access_suffix
from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError
from memruntime.launch.cltypes import CLType, TypeFinder
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.dtypes import DType
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL

SCALAR, POINTER, IMAGE, OTHER = range(4)

_IMAGE_TYPE = re.compile(r"\bimage[123]d\w*_t\b")


class Parameter:
    def __init__(self, kernel: Any, index: int, text: SourceText, types: TypeFinder) -> None:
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
        names = {self.type_name, *text.typedefs(self.type_name)}
        if access != accesses.NONE or any(map(_IMAGE_TYPE.search, names)):
            self.kind = IMAGE
        elif space in (spaces.GLOBAL, spaces.CONSTANT):
            self.kind = POINTER
        else:
            self.kind = OTHER if space == spaces.LOCAL or "sampler_t" in names else SCALAR
        self._calls: set[str] = set()
        self._type = CLType()
        if self.kind == IMAGE:
            self.written = access != accesses.READ_ONLY
            self._calls = text.image_calls(kernel.function_name, index)
        elif self.kind != OTHER:
            self._type = types.find(self.type_name)
            is_const = info("TYPE_QUALIFIER") & cl.kernel_arg_type_qualifier.CONST
            self.written = self.kind == POINTER and space == spaces.GLOBAL and not is_const
        # Raises for all but a plain number of a known type; `pack` then does the rest.
        self.pack_number = struct.Struct(f"={self._type.code * (self._type.width == 1)}").pack

    def pack(self, value: Any) -> bytes:
        """A scalar argument as the declared type."""
        size, code, width = self._type
        if not code:
            return self._pack_struct(value)
        numbers = (
            value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
        )
        if width == 1:
            numbers = [numbers]
        elif isinstance(numbers, complex):
            numbers = numbers.real, numbers.imag
        elif width == 3 and isinstance(value, np.void | np.ndarray) and value.dtype.names:
            numbers = numbers[:3]  # pyopencl.cltypes shows the padding
        try:
            return struct.pack(f"={width}{code}", *numbers).ljust(size or 0, b"\0")
        except (struct.error, OverflowError, TypeError) as error:
            if isinstance(error, OverflowError) or (width == 1 and isinstance(numbers[0], int)):
                raise ArgumentError(f"{self.label} cannot hold {value!r}; widen its type") from None
        kind = "number" if code in "efd" else "integer"
        raise self.refusal(value, f"one {kind}" if width == 1 else f"a tuple of {width} {kind}s")

    def _pack_struct(self, value: Any) -> bytes:
        if not isinstance(value, np.generic | np.ndarray | bytes):
            raise self.refusal(value, "a NumPy scalar with its layout")
        if not isinstance(value, bytes) and not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
        packed: bytes = value if isinstance(value, bytes) else value.tobytes()
        if self._type.size not in (None, len(packed)):
            raise DTypeError(
                f"{self.label} is {self._type.size} bytes, not {len(packed)}; "
                "match its fields, with np.dtype(..., align=True)"
            )
        return packed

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
        elif self._type.code:
            self._check_buffer(layout, np.dtype(self._type.code), self._type.width)
        elif (size := self._type.size) and (
            layout.nbytes % size or (layout.dtype.names and layout.dtype.itemsize != size)
        ):
            raise DTypeError(
                f"{self.label} has items of {size} bytes, and shape {layout.shape} of "
                f"{layout.dtype} is no row of those; match its fields, with align=True"
            )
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
        fitting = access_suffix(layout.dtype, layout.normalized)
        if self._calls and fitting not in self._calls:
            used = " and ".join(sorted(f"image{suffix}" for suffix in self._calls))
            can_normalize = "f" in self._calls and layout.dtype.itemsize <= 2
            raise DTypeError(
                f"{self.label} is read or written with {used} calls, which OpenCL leaves undefined "
                f"for a {'normalized ' * layout.normalized}{layout.dtype} texture; use "
                f"read_image{fitting} and its write{', or pass normalized=True' * can_normalize}"
            )


class _ScopeError(ArgumentTypeError, ArgumentError):
    pass
