"""A kernel's parameters, and what may be passed for each."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import compiler
from memruntime.device.formats import access_suffix
from memruntime.errors import ArgumentError, ArgumentTypeError, DeviceError, DTypeError, ScopeError
from memruntime.launch.cltypes import CLType, TypeFinder
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.dtypes import DType, can_be_normalized
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL, TEXTURE_SCOPES

SCALAR, POINTER, IMAGE, OTHER = range(4)

_IMAGE_SCOPES = {
    "image2d_t": TEXTURE_SCOPES,
    "image3d_t": ("global.texture-3d",),
    "image2d_array_t": ("global.texture-array",),
}
_RAW_CLASSES = {"sampler_t": "Sampler", "queue_t": "CommandQueue", "pipe": "Pipe"}
_SPACES, _ACCESSES = cl.kernel_arg_address_qualifier, cl.kernel_arg_access_qualifier
_PIPE = 1 << 3  # CL_KERNEL_ARG_TYPE_PIPE, which pyopencl lacks where it is built for OpenCL 1.2


class Parameter:
    """`written` is whether the kernel may write it: as `declared_written`, or by dropping const."""

    def __init__(
        self,
        kernel: str,
        index: int,
        declared: compiler.Declaration,
        text: SourceText,
        types: TypeFinder,
    ) -> None:
        self.index = index
        self.name, self.type_name, space, access, qualifiers = declared
        self.label = f"parameter {self.name!r} ({self.type_name}) of kernel {kernel}"
        self.accepted: object = None  # the last form that passed `check`, and is not empty
        self.wants: type = cl.LocalMemory  # for the kind OTHER
        self.declared_written = self.written = False
        self._kernel, self._text, self._types = kernel, text, types
        if qualifiers & _PIPE:
            self._type = CLType(opaque="pipe")
        elif space == _SPACES.LOCAL:
            self._type = CLType()
        else:
            self._type = types.find(self.type_name, is_image=access != _ACCESSES.NONE)
        if self._type.opaque in _RAW_CLASSES:
            self.kind = OTHER
            self.wants = getattr(cl, _RAW_CLASSES[self._type.opaque])
        elif self._type.opaque:
            self.kind = IMAGE
            self.declared_written = self.written = access != _ACCESSES.READ_ONLY
        elif space == _SPACES.GLOBAL:
            self.kind = POINTER
            self.declared_written = not qualifiers & cl.kernel_arg_type_qualifier.CONST
            self.written = self.declared_written or text.may_drop_const(kernel, self.name)
        else:
            by_value = OTHER if space == _SPACES.LOCAL else SCALAR
            self.kind = POINTER if space == _SPACES.CONSTANT else by_value
        self.item_bytes = 1 if self.type_name.rstrip("* ") == "void" else self._type.size
        self.is_constant = space == _SPACES.CONSTANT
        # Raises for all but a plain number of a known type; `pack` then does the rest.
        self.pack_number = struct.Struct(f"={self._type.code * (self._type.width == 1)}").pack

    def pack(self, value: Any) -> bytes:
        """A scalar argument as the declared type."""
        size, code, width, _ = self._type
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
        size = self._type.size
        if size and not isinstance(value, bytes) and value.dtype.names and value.size == 1:
            right, same_fields = self._types.fit(self.type_name, value.dtype)
            if not same_fields:
                raise self._wrong_struct(value.dtype, right)
            if right != value.dtype:
                moved = np.zeros(value.shape, right)
                moved[...] = value
                value = moved
        packed: bytes = value if isinstance(value, bytes) else value.tobytes()
        if size not in (None, len(packed)):
            raise DTypeError(
                f"{self.label} is {size} bytes, not {len(packed)}; "
                "pass one NumPy scalar whose dtype has the struct's fields"
            )
        return packed

    def check(self, layout: Layout) -> None:
        """Raise unless a tensor of this layout suits the parameter."""
        self._check_scope(layout.scope)
        if self.kind == IMAGE:
            self._check_texture(layout)
        elif self._type.code:
            self._check_buffer(layout, np.dtype(self._type.code), self._type.width)
        elif (size := self._type.size) and layout.dtype.names:
            right, _ = self._types.fit(self.type_name, layout.dtype)
            if right != layout.dtype:
                raise self._wrong_struct(layout.dtype, right)
        elif size and layout.nbytes % size:
            raise DTypeError(
                f"{self.label} has items of {size} bytes, and shape {layout.shape} of "
                f"{layout.dtype} is no row of those; use a dtype with the struct's fields"
            )
        if layout.size:
            self.accepted = layout.form

    def refusal(self, value: Any, wanted: str) -> ArgumentTypeError:
        if self.kind == IMAGE and self._type.opaque not in _IMAGE_SCOPES:
            wanted = "a cl.Image"
        given = type(value).__name__.lstrip("_")
        article = "an" if given[0].lower() in "aeio" else "a"
        return ArgumentTypeError(f"{self.label} needs {wanted}, not {article} {given}")

    def _wrong_struct(self, given: DType, right: DType) -> DTypeError:
        return DTypeError(
            f"{self.label} has items of {right.itemsize} bytes that the compiler lays out otherwise "
            f"than dtype {given}; make the data with np.{right!r}"
        )

    def _check_scope(self, scope: str) -> None:
        scopes = (GLOBAL,) if self.kind == POINTER else _IMAGE_SCOPES.get(self._type.opaque)
        if scopes is None:
            raw = "Image" if self.kind == IMAGE else self.wants.__name__
            raise ScopeError(
                f"{self.label} takes no tensor, in any scope; pass a cl.{raw}, or declare it as a "
                f"global pointer or one of {', '.join(_IMAGE_SCOPES)}"
            )
        if scope not in scopes:
            wanted = "a texture scope, " * (len(scopes) > 1) or "scope "
            fitting = next((name for name in _IMAGE_SCOPES if scope in _IMAGE_SCOPES[name]), None)
            raise ScopeError(
                f"{self.label} needs a tensor in {wanted}{' or '.join(map(repr, scopes))}, not "
                f"{scope!r}; use .view(scope=...), or declare the parameter as "
                f"{fitting or 'a global pointer'}"
            )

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
        device = self._types.device
        writes_3d = self.written and self._type.opaque == "image3d_t"
        if writes_3d and not compiler.writes_3d_images(device):
            raise DeviceError(f"{self.label} is written, but {compiler.no_3d_writes(device)}")
        if not layout.size:
            raise ArgumentError(
                f"{self.label} got an empty texture, which has no image; skip the launch"
            )
        fitting = access_suffix(layout.dtype, layout.normalized)
        if calls := self._text.unfitting_image_calls(self._kernel, self.name, fitting):
            used = " and ".join(sorted(f"image{suffix}" for suffix in calls))
            can_normalize = "f" in calls and can_be_normalized(layout.dtype)
            raise DTypeError(
                f"{self.label} is read or written with {used} calls, which OpenCL leaves undefined "
                f"for a {'normalized ' * layout.normalized}{layout.dtype} texture; use "
                f"read_image{fitting} and its write{', or pass normalized=True' * can_normalize}"
            )


def overlap_remedy(parameters: Sequence[Parameter]) -> str:
    """What to do when the arguments of these overlap, and one is written."""
    could_be_const = all(each.declared_written for each in parameters) and any(
        each.kind == POINTER for each in parameters
    )
    return "pass a .copy()" + ", or declare inputs const" * could_be_const
