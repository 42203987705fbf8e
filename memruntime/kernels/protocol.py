"""Kernels that declare their memory in `setup`, and get it ready-made in `run`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError, Error
from memruntime.kernels import shortcuts
from memruntime.kernels.batch import Batch, Operand, Spec, allocate, layouts, samples
from memruntime.kernels.checker import check_kernel
from memruntime.kernels.context import KernelContext
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, is_dense, layout_of, share_bytes
from memruntime.storage.allocator import Allocator
from memruntime.tensor import Tensor


class Requirements:
    """`outputs` has a Layout for each tensor, or a list of them for a batch.

    `scratch` has Layouts, or numbers of bytes. Strides and offsets are ignored: all is dense.
    """

    __slots__ = ("outputs", "scratch")

    def __init__(
        self,
        outputs: Layout | Sequence[Layout | Sequence[Layout]],
        scratch: int | Layout | Sequence[int | Layout] = (),
    ) -> None:
        self.outputs: list[Spec] = [
            tuple(map(_dense, each)) if isinstance(each, list | tuple) else _dense(each)
            for each in as_list(outputs)
        ]
        self.scratch = [
            _dense(each) if isinstance(each, Layout) else layout_of(each, BYTE)
            for each in as_list(scratch)
        ]

    def __repr__(self) -> str:
        return f"Requirements(outputs={self.outputs}, scratch={self.scratch})"


class Kernel:
    """The base of kernels. Define two methods, with the same further parameters:

    - `setup(self, context, inputs, ...)` sees the inputs' layouts, and returns `Requirements`.
    - `run(self, context, outputs, inputs, ...)` fills the outputs, which are dense and overlap no
      input. It leaves the inputs as they are, and keeps none of the tensors.
    """

    setup: Callable[..., Requirements]
    run: Callable[..., None]

    # Promises that the requirements hold for smaller inputs too: see `Graph.upload`.
    takes_any_size: ClassVar[bool] = False

    _repeats = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_checked" not in vars(cls):
            check_kernel(cls)
            cls._repeats = cls.__module__.startswith("memruntime.kernels.")  # not their subclasses
            cls._checked = True
        return super().__new__(cls)

    def __call__(self, inputs: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Set up, allocate and run. `inputs` and `out` are each one operand, or a list of them.

        Returns the output, or a tuple if there are several.
        """
        inputs = as_list(inputs)
        key = None
        if self._repeats and 0 < len(inputs) <= shortcuts.MOST_INPUTS:
            key = shortcuts.key_of(self, inputs, args, *kwargs.items())
            if key and (result := shortcuts.take(key, inputs, out)) is not None:
                return result
        given = None if out is None else as_list(out)
        allocator = _common_allocator(self, inputs, given)
        context = KernelContext(allocator)
        needs = requirements_of(self, context, [each.layout for each in inputs], args, kwargs)
        if given is None:
            given = outputs = [allocate(allocator, spec) for spec in needs.outputs]
        else:
            _check_outputs(self, needs, given)
            outputs = [
                each if _is_writable_in_place(each, inputs, given) else allocate(allocator, spec)
                for each, spec in zip(given, needs.outputs, strict=True)
            ]
        scratch = context._scratch = [allocator.empty(layout) for layout in needs.scratch]
        context._operands = (inputs[0], outputs[0]) if key else None
        try:
            self.run(context, outputs, inputs, *args, **kwargs)
        finally:
            for piece in scratch:
                piece.storage.release()
        if key and context._repeat:
            shortcuts.remember(allocator, key, context._repeat, inputs, outputs[0])
        for wanted, written in zip(given, outputs, strict=True):
            if wanted is not written:
                wanted.copy_from(written)
        return given[0] if len(given) == 1 else tuple(given)

    def __repr__(self) -> str:
        return type(self).__name__


def as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def only_input(kernel: Kernel, inputs: list[Spec]) -> Spec:
    if len(inputs) != 1:
        raise ArgumentError(f"{kernel} takes one input, not {len(inputs)}; make several a Batch")
    return inputs[0]


def requirements_of(
    kernel: Kernel,
    context: KernelContext,
    inputs: list[Spec],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Requirements:
    try:
        needs = kernel.setup(context, inputs, *args, **kwargs)
    except Error:
        raise
    except TypeError:
        signature = inspect.signature(kernel.setup)
        try:
            signature.bind(context, inputs, *args, **kwargs)
        except TypeError as error:
            names = ", ".join(list(signature.parameters)[2:]) or "nothing"
            raise ArgumentTypeError(
                f"{kernel}: {error}; after its inputs it takes {names}"
            ) from None
        raise
    if not isinstance(needs, Requirements):
        raise ArgumentTypeError(
            f"{kernel}.setup returned a {type(needs).__name__}; return Requirements(outputs, scratch)"
        )
    return needs


def _dense(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise ArgumentTypeError(
            f"an output is declared as Layout(shape, dtype, scope), not as {layout!r}"
        )
    return layout if layout.contiguous and not layout.offset else layout.dense()


def _common_allocator(kernel: Kernel, inputs: list[Any], outputs: list[Any] | None) -> Allocator:
    first: Allocator | None = None
    for index, operand in enumerate(inputs if outputs is None else inputs + outputs):
        if isinstance(operand, (Tensor, Batch)):
            storage = operand.storage
            if storage._block is None:
                storage._check_usable()
            first = first or storage.allocator
            if storage.allocator is first or storage.allocator.runtime is first.runtime:
                continue
        name = f"input {index}" if index < len(inputs) else "out"
        if isinstance(operand, (Tensor, Batch)):
            raise ArgumentError(
                f"{kernel}: {name} is of another manager; use manager.asarray on it"
            )
        raise ArgumentTypeError(
            f"{kernel}: {name} is a {type(operand).__name__}, not a tensor; use manager.asarray"
        )
    if first is None:
        raise ArgumentError(f"{kernel} got no tensors; pass at least one")
    first.device.check_open()
    return first


def _check_outputs(kernel: Kernel, needs: Requirements, given: list[Operand]) -> None:
    if len(given) != len(needs.outputs):
        raise ArgumentError(f"{kernel} has {len(needs.outputs)} outputs, and out has {len(given)}")
    for index, (operand, spec) in enumerate(zip(given, needs.outputs, strict=True)):
        name = f"out[{index}]" if len(given) > 1 else "out"
        if _form(operand.layout) != _form(spec):
            raise ArgumentError(
                f"{kernel} gives {_form(spec)}, and {name} is {_form(operand.layout)}"
            )
        for found, wanted in zip(layouts(operand.layout), layouts(spec), strict=True):
            for what in ("shape", "dtype", "scope", "normalized"):
                if getattr(found, what) != getattr(wanted, what):
                    raise (DTypeError if what == "dtype" else ArgumentError)(
                        f"{kernel} gives {what} {getattr(wanted, what)}, and {name} has "
                        f"{getattr(found, what)}; pass one that matches, or leave out= out"
                    )


def _form(spec: Spec) -> str:
    return f"a batch of {len(spec)}" if isinstance(spec, tuple) else "a tensor"


def _is_writable_in_place(output: Operand, inputs: list[Operand], outputs: list[Operand]) -> bool:
    storage, written = output.storage, layouts(output.layout)
    others = inputs + [each for each in outputs if each is not output]
    return all(map(is_dense, written)) and not any(
        share_bytes(layout, sample.layout)
        for other in others
        if storage._shares_memory_with(other.storage)
        for sample in samples(other)
        for layout in written
    )
