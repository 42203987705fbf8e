"""Kernels that declare their memory in `setup`, and get it ready-made in `run`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, ClassVar

from memruntime.allocator import Allocator
from memruntime.capture.keys import is_array
from memruntime.capture.nests import contents
from memruntime.errors import ArgumentError, ArgumentTypeError, DTypeError, Error
from memruntime.introspection import signature_of
from memruntime.kernels import direct, purity
from memruntime.kernels.batch import Batch, Operand, Spec, allocate, layouts
from memruntime.kernels.checker import check_kernel
from memruntime.kernels.context import KernelContext
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, is_dense, layout_of
from memruntime.storage.storage import View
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
    run: Callable[..., Any]

    # Promises that the requirements hold for smaller inputs too: see `Graph.upload`.
    takes_any_size: ClassVar[bool] = False

    # Promises that this class's own methods depend only on their arguments, and on the layouts and
    # attributes they see. Plain code needs no such promise: see `purity`.
    repeatable: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_checked" not in vars(cls):
            check_kernel(cls)
            cls._checked = True
        return super().__new__(cls)

    def __call__(self, inputs: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Set up, allocate and run. `inputs` and `out` are each one operand, or a list of them.

        Returns the output, or a tuple if there are several.
        """
        inputs = [inputs] if isinstance(inputs, View) else as_list(inputs)
        key = direct.key_of(self, inputs, args, kwargs)
        if key is None:
            return _call(self, inputs, out, args, kwargs)
        allocator = inputs[0].storage.allocator
        runtime, known = allocator.runtime, allocator.known_calls.get(key)
        if runtime.recorders and runtime.recorder():
            return _call(self, inputs, out, args, kwargs)
        if (
            type(known) is direct.Known
            and (not known.guards or purity.hold(known.guards, self))
            and (out is None or _is_apart(out, known.output, inputs))
        ):
            operands = [allocator.empty(known.output) if out is None else out, *inputs]
            for action, positions, intents, detail in known.commands:
                views = (
                    operands if positions is None else list(map(operands.__getitem__, positions))
                )
                runtime.submit(action, views, intents, detail)
            return operands[0]
        result = _call(self, inputs, out, args, kwargs)
        again = partial(_call, self, out=None, args=args, kwargs=kwargs)
        direct.note(allocator, key, self, inputs, again)
        return result

    def writes_in_place(self, output: Operand, others: list[Operand]) -> bool:
        """Whether `run` can be given the caller's `out` itself, beside these other operands."""
        runtime = output.storage.allocator.runtime
        return all(map(is_dense, layouts(output.layout))) and not any(
            runtime.may_overlap(_whole(output), _whole(other)) for other in others
        )

    def __repr__(self) -> str:
        return type(self).__name__


def run_checked(
    kernel: Kernel,
    context: KernelContext,
    outputs: list[Any],
    inputs: list[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    given = outputs[:]
    returned: Any = kernel.run(context, given, inputs[:], *args, **kwargs)
    if returned is None and all(map(is_, given, outputs, strict=False)):
        return
    for each in contents([given[: len(outputs)], returned]):
        is_data = isinstance(each, Tensor | Batch) or is_array(each) or hasattr(each, "base_data")
        if is_data and not any(_is_all_of(each, output) for output in outputs):
            raise ArgumentError(
                f"{kernel}.run returned a tensor or an array, or put one in `outputs`, that is not "
                "one of its outputs, whole and in order; fill those, as with "
                "outputs[0].copy_from(...), and return nothing"
            )


def _is_all_of(value: Any, output: Operand) -> bool:
    if value is output or getattr(value, "storage", None) is not output.storage:
        return value is output
    whole, other = _whole(output).layout, _whole(value).layout
    return other == whole or (
        other.contiguous and (other.start, other.stop) == (whole.start, whole.stop)
    )


def _call(kernel: Kernel, inputs: list[Any], out: Any, args: Any, kwargs: Any) -> Any:
    given = None if out is None else as_list(out)
    allocator = _common_allocator(kernel, inputs, given)
    context = KernelContext(allocator)
    specs = [each.layout for each in inputs]
    needs = requirements_of(kernel, context, specs, args, kwargs)
    if given and (implied := _implied_by(given[0], needs, kernel, len(args), kwargs)):
        kwargs = kwargs | implied
        needs = requirements_of(kernel, context, specs, args, kwargs)
    if given is None:
        given = outputs = [allocate(allocator, spec) for spec in needs.outputs]
    else:
        _check_outputs(kernel, needs, given)
        outputs = [
            each
            if kernel.writes_in_place(each, [*inputs, *given[:index], *given[index + 1 :]])
            else allocate(allocator, spec)
            for index, (each, spec) in enumerate(zip(given, needs.outputs, strict=True))
        ]
    scratch = [allocator.empty(layout) for layout in needs.scratch]
    try:
        context = KernelContext(allocator, scratch) if scratch else context
        run_checked(kernel, context, outputs, inputs, args, kwargs)
    finally:
        for piece in scratch:
            piece.storage.release()
    for wanted, written in zip(given, outputs, strict=True):
        if wanted is not written:
            wanted.copy_from(written)
    return given[0] if len(given) == 1 else tuple(given)


def _implied_by(
    out: Operand, needs: Requirements, kernel: Kernel, positional: int, named: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments that the caller has left out, and without which `out` would not suit."""
    return {
        name: getattr(found, name)
        for spec in needs.outputs[:1]
        for found, wanted in zip(layouts(out.layout)[:1], layouts(spec), strict=False)
        for name in ("scope", "normalized")
        if getattr(found, name) != getattr(wanted, name)
        and name not in named
        and named.get("scope", found.scope) == found.scope
        and name in list(signature_of(kernel.setup).parameters)[2 + positional :]
    }


def _is_apart(out: Any, layout: Layout, inputs: list[Tensor]) -> bool:
    """Whether `out` is just like a new output, and in another Storage than the inputs."""
    if not (
        isinstance(out, Tensor) and out.layout.form is layout.form and out.layout.offset % 32 == 0
    ):
        return False
    storage = out.storage
    for each in inputs:
        if each.storage.allocator is not storage.allocator or storage.same_memory(each.storage):
            return False
    return True


def _whole(operand: Operand) -> View:
    return operand if isinstance(operand, Tensor) else operand.as_bytes()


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
        signature = signature_of(kernel.setup)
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
            if storage.block is None:
                storage.check_usable()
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
