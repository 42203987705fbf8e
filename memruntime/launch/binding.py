"""Showing views to a kernel, each as a buffer or an image of exactly its elements.

A view that can have no such handle gets a dense stand-in, which is copied back if it is written.
"""

import contextlib
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.allocators.blocks import Request
from memruntime.device import driver
from memruntime.device.kernels import Bound, KernelStock, enqueue
from memruntime.errors import ArgumentError
from memruntime.launch.handles import check_writes
from memruntime.launch.signature import POINTER, SCALAR, Parameter, overlap_remedy
from memruntime.layout.layout import Layout
from memruntime.layout.overlap import share_bytes
from memruntime.storage.commands import resolved
from memruntime.storage.heap import Scratch
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View
from memruntime.transfer.actions import copy_blocks
from memruntime.transfer.bounds import image_in_place

_COUNT = struct.Struct("=Q").pack


class Promises(NamedTuple):
    """What the caller says of a program's kernels: see `MemoryManager.compile`."""

    larger_images: bool = False
    any_alignment: bool = False


class _Use:
    """A view in its block, every parameter that it is passed for, and what the kernel is shown."""

    def __init__(self, view: View, block: Any, parameter: Parameter) -> None:
        self.view, self.block, self.parameters = view, block, [parameter]
        self.shown: tuple[Any, Layout] = block, view.layout
        self.must_copy = False

    @property
    def written(self) -> bool:
        return any(parameter.written for parameter in self.parameters)


class Binder:
    """The action of one kernel.

    A command's detail is the grids, the parameter of each view, what `driver.set_bytes` takes, and the
    other parameters with their values: raw objects, and variables.
    """

    def __init__(
        self,
        runtime: Runtime,
        kernels: KernelStock,
        name: str,
        parameters: list[Parameter],
        promises: Promises,
        shifted: Callable[[], KernelStock | None],
    ) -> None:
        self._runtime = runtime
        self._device = runtime.device
        self._kernels = kernels
        self._name = name
        self._larger_images, self._any_alignment = promises
        self._shifted = shifted
        self._constant_bytes = runtime.device.cl.max_constant_buffer_size
        pointers = [each for each in parameters if each.kind == POINTER]
        self._shift_places = {each: at for at, each in enumerate(pointers, len(parameters))}

    def run(self, blocks: list[Any], views: Sequence[View], detail: Any) -> cl.Event:
        try:
            bound = self.bind(blocks, views, detail)
            if bound is not None:
                return enqueue(self._device.queue, bound)
            return self._run_with_stand_ins(blocks, views, detail)
        except cl.Error as error:
            if "INVALID_WORK" in str(error):
                raise ArgumentError(
                    f"kernel {self._name} cannot run with local size {detail[0][0][1]}; its groups "
                    f"have at most {self._kernels.group_limit} items on this device ({error})"
                ) from error
            if "INVALID_ARG_SIZE" in str(error):
                message = f"an argument of kernel {self._name} has the wrong size ({error})"
                raise ArgumentError(message) from error
            raise

    def bind(
        self,
        blocks: list[Any],
        views: Sequence[View],
        detail: Any,
        lacking: list[int] | None = None,
    ) -> Bound | None:
        """None if a view needs a stand-in. With `lacking`, which is told of it, all else is checked."""
        grids, viewed, numbers, others = detail
        kernels, whole = self._kernels, self._any_alignment
        if lacking is None:
            runtime = self._runtime
            if runtime.stand_ins or (others and runtime.in_use):
                check_writes(runtime, zip(viewed, views, blocks, strict=True), others)
            if runtime.debug or not grids:
                return None
            memories = []
            for view in views:
                memory = view.storage.block or view.storage.replicas
                if memory in memories:
                    if any(use.must_copy for use in self._uses(blocks, views, viewed)):
                        return None
                    break
                memories.append(memory)
            else:  # a view that is alone in its block, and at its start, can take the block's buffer
                whole = True
        if self._any_alignment and (shifts := self._shifts(viewed, views)):
            kernels, numbers = self._shifted() or kernels, numbers + shifts
        kernel, handles, at = kernels.borrow(), [], 0
        for block in blocks:
            layout, parameter = views[at].layout, viewed[at]
            if parameter.kind != POINTER:
                shape = self._device.images.of(layout.form)
                handle = image_in_place(block, layout, shape, self._larger_images)
            elif not layout.contiguous:
                handle = None
            elif (
                whole
                and (not layout.offset or self._is_shifted(kernels, parameter, layout))
                and not (parameter.is_constant and self._is_too_large(block, layout))
            ):
                handle = block.slab.handle(block, 0, block.length)
            elif self._any_alignment:  # a part's sub-buffer would overlap the others' whole one
                handle = None
            else:
                handle = block.slab.handle(block, layout.offset, layout.nbytes)
            if handle is None:
                kernels.idle.append(kernel)
                if lacking is not None:
                    lacking.append(at)
                return None
            kernel.set_arg(parameter.index, handle)
            handles.append(handle)
            at += 1  # noqa: SIM113 - it is faster
        if numbers:
            driver.set_bytes(kernel, numbers)
        return kernels, kernel, grids, handles, _set_others(kernel, others) if others else None

    def _is_too_large(self, block: Any, layout: Layout) -> bool:
        """For constant memory, where the whole buffer counts and not only the view."""
        return bool(layout.nbytes <= self._constant_bytes < block.length)

    def _is_shifted(self, kernels: KernelStock, parameter: Parameter, layout: Layout) -> bool:
        size = parameter.item_bytes
        return kernels is not self._kernels and bool(size) and not layout.offset % (size or 1)

    def _shifts(self, parameters: list[Parameter], views: Sequence[View]) -> tuple[Any, ...]:
        """The further arguments of the shifted kernel; none if no pointer needs it."""
        items = {
            parameter: view.layout.offset // (parameter.item_bytes or 1)
            for parameter, view in zip(parameters, views, strict=True)
            if view.layout.offset and parameter.kind == POINTER
        }
        shifts: tuple[Any, ...] = ()
        for parameter, place in self._shift_places.items() if items else ():
            shifts += place, _COUNT(items.get(parameter, 0))
        return shifts

    def _uses(
        self, blocks: list[Any], views: Sequence[View], viewed: list[Parameter]
    ) -> list[_Use]:
        """The distinct views. Refuses overlaps on which drivers would disagree."""
        uses: list[_Use] = []
        overlapping: list[tuple[_Use, _Use]] = []
        for block, view, parameter in zip(blocks, views, viewed, strict=True):
            near = [use for use in uses if view.storage.same_memory(use.view.storage)]
            if same := next((use for use in near if _are_one_buffer(use, parameter, view)), None):
                same.parameters.append(parameter)
                continue
            uses.append(new := _Use(view, block, parameter))
            overlapping += [(use, new) for use in near if share_bytes(use.view.layout, view.layout)]
        for first, second in overlapping:
            both = first.parameters + second.parameters
            if any(parameter.declared_written for parameter in both):
                raise ArgumentError(
                    f"{first.parameters[0].label} overlaps {second.parameters[0].label}, and one "
                    f"is written, so drivers would disagree; {overlap_remedy(both)}"
                )
            lone = not (self._device.memory.sub_buffers.may_overlap or self._any_alignment)
            if lone and not first.must_copy:
                second.must_copy |= both[0].kind == both[-1].kind == POINTER
        return uses

    def _run_with_stand_ins(
        self, blocks: list[Any], views: Sequence[View], detail: Any
    ) -> cl.Event:
        if not detail[0]:
            return driver.marker(self._device.queue)  # type: ignore[no-any-return]
        uses = self._uses(blocks, views, detail[1])
        with contextlib.ExitStack() as stack:
            return self._run_shown(uses, detail, stack)

    def _run_shown(self, uses: list[_Use], detail: Any, stack: contextlib.ExitStack) -> cl.Event:
        for use in uses:
            if use.must_copy:
                self._stand_in(use, detail[3], stack)
        each = [use for use in uses for _ in use.parameters]
        detail = detail[0], [one for use in uses for one in use.parameters], *detail[2:]
        # An allocation can move a block to where an image can no longer lie over it.
        lacking: list[int] = []
        while not (bound := self._bind_shown(each, detail, lacking)):
            self._stand_in(each[lacking.pop()], detail[3], stack)
        try:
            event = enqueue(self._device.queue, bound)
        finally:
            bound[3].clear()  # its handles may not outlive a later one that overlaps them
        for use in uses:
            heap = use.view.storage.allocator
            if use.written and heap.debugger and use.shown[0] in heap.debugger.sites:
                heap.debugger.check(use.shown[0], use.parameters[0].label)
            if use.written and use.shown[0] is not use.block:
                self._copy(use, use.block, use.view.layout, *use.shown)
        return event

    def _bind_shown(self, uses: list[_Use], detail: Any, lacking: list[int]) -> Bound | None:
        views = [View(None, use.shown[1]) for use in uses]
        return self.bind([use.shown[0] for use in uses], views, detail, lacking)

    def _stand_in(self, use: _Use, others: Any, stack: contextlib.ExitStack) -> None:
        if others:
            check_writes(self._runtime, [(each, use.view, None) for each in use.parameters], others)
        layout, heap = use.view.layout, use.view.storage.allocator
        request: Any = Request(0, layout.nbytes)
        if use.parameters[0].kind != POINTER:
            request = heap.texture_request(self._device.images.of(layout.form), 0)
        use.shown = stack.enter_context(Scratch(heap, request, request.length)), layout.dense()
        use.must_copy = False
        self._copy(use, *use.shown, use.block, layout)

    def _copy(self, use: _Use, into: Any, to: Layout, out_of: Any, of: Layout) -> None:
        copy_blocks(use.view.storage.allocator, into, to, out_of, of)
        layout = use.view.layout
        misaligned = layout.contiguous and layout.offset % self._device.memory.alignment > 0
        avoidable = misaligned and use.parameters[0].kind == POINTER and not self._any_alignment
        self._runtime.traffic.add_hidden("copied_bytes", to.nbytes, avoidable)


def _set_others(kernel: Any, others: Sequence[tuple[Parameter, Any]]) -> Callable[[], None] | None:
    """The result sets the variables among them anew."""
    for parameter, value in others:
        if parameter.kind != SCALAR:
            kernel.set_arg(parameter.index, value)
    variables = [each for each in others if each[0].kind == SCALAR]
    _set_variables(kernel, variables)
    return partial(_set_variables, kernel, variables) if variables else None


def _set_variables(kernel: Any, variables: list[tuple[Parameter, Any]]) -> None:
    for parameter, value in variables:
        number = resolved(value)
        try:
            packed = parameter.pack_number(number)
        except Exception:
            packed = parameter.pack(number)
        driver.set_bytes(kernel, (parameter.index, packed))


def _are_one_buffer(use: _Use, parameter: Parameter, view: View) -> bool:
    """Whether two views of one Storage are the same elements in order, and so share a handle."""
    first, second = use.view.layout, view.layout
    return (
        parameter.kind == use.parameters[0].kind == POINTER
        and (first.offset, first.nbytes) == (second.offset, second.nbytes)
        and ((first.contiguous and second.contiguous) or first == second)
    )
