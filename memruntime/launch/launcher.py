"""Launching one of the caller's kernels on tensors."""

from __future__ import annotations

import struct
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.compiler import Kernels
from memruntime.device.memory import handle_of
from memruntime.errors import ArgumentError, ArgumentTypeError, Error
from memruntime.launch.binding import dense_stand_in, handle_for, lies_in_place
from memruntime.launch.grid import Part, plan_grid
from memruntime.launch.signature import IMAGE, OTHER, POINTER, SCALAR, Parameter, overlap_remedy
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.layout import share_bytes
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import BUFFER, READ, UPDATE, Access, View
from memruntime.storage.storage import IMAGE as IMAGE_SIDE
from memruntime.transfer import copying


class _Use:
    """A view, and every parameter that it is passed for."""

    __slots__ = ("parameters", "shown", "view", "written")

    def __init__(self, view: View, parameter: Parameter) -> None:
        self.view = self.shown = view
        self.parameters = [parameter]
        self.written = parameter.written


class Launcher:
    """`launcher(global_size, *args, local_size=None)` enqueues the kernel and returns its event."""

    def __init__(
        self, runtime: Runtime, kernels: Kernels, parameters: list[Parameter], text: SourceText
    ) -> None:
        self._runtime = runtime
        self._device = device = runtime.device
        self._kernels = kernels
        self._parameters = parameters
        kernel, info = kernels.borrow(), cl.kernel_work_group_info
        self.name: str = kernel.function_name
        self._required = tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device.cl))
        free_choice = device.paths.fixed_local_sizes and not text.uses_groups(self.name)
        limit = kernel.get_work_group_info(info.WORK_GROUP_SIZE, device.cl)
        self._grid_rules = limit if free_choice else 0, not text.uses_grid(self.name)
        kernels.idle.append(kernel)

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> cl.Event:
        device = self._device
        if device.refusal or len(args) != len(self._parameters):
            self._refuse(args)
        if local_size is None and self._required[0]:
            local_size = self._required[: len(plan_grid(global_size, None, 0, False)[0][0])]
        parts = plan_grid(global_size, local_size, *self._grid_rules)
        kernel = self._kernels.borrow()
        try:
            with device.lock:
                handles = self._bind(kernel, args)
                if handles is not None and parts:
                    for size, local, offset in parts:
                        event: cl.Event = driver.launch(device.queue, kernel, size, local, offset)
                    return event
                del handles
                return self._launch_generally(kernel, args, parts)
        except cl.Error as error:
            raise self._explain(error, parts) from error
        finally:
            self._kernels.idle.append(kernel)

    def _bind(self, kernel: Any, args: tuple[Any, ...]) -> list[Any] | None:
        """Check every argument. If no view needs more than its own handle, set and return them."""
        runtime = self._runtime
        complete = not runtime.debug
        handles = []
        images: tuple[object, ...] = ()
        for parameter in self._parameters:
            value = args[parameter.index]
            if parameter.kind == SCALAR:
                try:
                    packed = parameter.pack_number(value)
                except (struct.error, OverflowError, TypeError):
                    packed = parameter.pack(value)
                driver.set_bytes(kernel, parameter.index, packed)
                continue
            if not isinstance(value, View):
                self._bind_raw(kernel, parameter, value)
                continue
            layout, storage = value.layout, value.storage
            if layout is not parameter.accepted:
                self._check(parameter, value)
            if storage.allocator.runtime is not runtime:
                raise ArgumentError(
                    f"{parameter.label} got a tensor of another manager; use manager.asarray(tensor)"
                )
            block = storage._block
            if block is not None:
                if complete and layout.contiguous and 0 < layout.nbytes == block.length:
                    handles.append(handle := block.handle or handle_of(block))
                    kernel.set_arg(parameter.index, handle)
                    continue
            elif (mirror := value._lone_image()) and mirror not in images and value._own_image():
                images += (mirror,)
                kernel.set_arg(parameter.index, mirror.image)
                continue
            complete = False
        return handles if complete else None

    def _launch_generally(self, kernel: Any, args: tuple[Any, ...], parts: list[Part]) -> cl.Event:
        uses, copied_back = self._gather(kernel, args, bool(parts)), False
        event = self._enqueue(kernel, uses, 0, parts)
        for use in uses:
            if use.written and self._runtime.debug:
                self._check_guard(use)
            if use.written and use.shown is not use.view:
                copying.copy(use.view, use.shown)
                copied_back = True
        last: cl.Event = driver.marker(self._device.queue) if copied_back or not event else event
        return last

    def _enqueue(self, kernel: Any, uses: list[_Use], done: int, parts: list[Part]) -> Any:
        """Launch inside an access to each view. Sub-buffers live just that long."""
        if done == len(uses):
            event = None
            for part in parts:
                event = driver.launch(self._device.queue, kernel, *part)
            return event
        use = uses[done]
        side = IMAGE_SIDE if use.parameters[0].kind == IMAGE else BUFFER
        with Access(use.shown, UPDATE if use.written else READ, side) as access:
            handle = handle_for(access, use.shown)
            try:
                for parameter in use.parameters:
                    kernel.set_arg(parameter.index, handle)
                return self._enqueue(kernel, uses, done + 1, parts)
            finally:
                del handle  # a traceback would keep it

    def _gather(self, kernel: Any, args: tuple[Any, ...], runs: bool) -> list[_Use]:
        """The distinct views, each with what the kernel is shown of it. Refuses before it copies."""
        uses: list[_Use] = []
        overlapping: list[tuple[_Use, _Use]] = []
        for parameter in self._parameters:
            view = args[parameter.index]
            if not isinstance(view, View):
                continue
            storage = view.storage
            storage._check_usable()
            if not view.layout.size:
                kernel.set_arg(parameter.index, None)
                continue
            new = _Use(view, parameter)
            for use in uses:
                if storage._shares_memory_with(use.view.storage):
                    if _are_one_buffer(use, parameter, view):
                        use.parameters.append(parameter)
                        use.written |= parameter.written
                        break
                    if share_bytes(use.view.layout, view.layout):
                        overlapping.append((use, new))
            else:
                uses.append(new)
        for first, second in overlapping:
            both = first.parameters + second.parameters
            if second in uses and any(parameter.declared_written for parameter in both):
                raise ArgumentError(
                    f"{first.parameters[0].label} overlaps {second.parameters[0].label}, and one "
                    f"is written, so drivers would disagree; {overlap_remedy(both)}"
                )
        if not runs:
            return []
        for use in uses:
            if not lies_in_place(use.view) or (overlapping and self._must_yield(use, overlapping)):
                use.shown = dense_stand_in(use.view)
        return uses

    def _must_yield(self, use: _Use, overlapping: list[tuple[_Use, _Use]]) -> bool:
        """Whether its sub-buffer would overlap another, on a driver that cannot have that."""
        return self._device.paths.lone_sub_buffers and any(
            second is use
            and first.shown is first.view
            and first.parameters[0].kind == second.parameters[0].kind == POINTER
            for first, second in overlapping
        )

    def _check(self, parameter: Parameter, view: View) -> None:
        if parameter.kind == OTHER:
            raise parameter.refusal(view, f"a cl.{parameter.wants.__name__}")
        parameter.check(view.layout)

    def _bind_raw(self, kernel: Any, parameter: Parameter, value: Any) -> None:
        if parameter.kind == OTHER:
            if not isinstance(value, parameter.wants):
                raise parameter.refusal(value, f"a cl.{parameter.wants.__name__}")
        elif isinstance(value, cl.Image) != (parameter.kind == IMAGE) or not isinstance(
            value, cl.MemoryObjectHolder | None
        ):
            raise parameter.refusal(value, "a tensor (see manager.asarray and manager.adopt)")
        kernel.set_arg(parameter.index, value)

    def _check_guard(self, use: _Use) -> None:
        storage = use.shown.storage
        block = storage._block or (storage._tracker and storage._tracker.block)
        debugger = storage.allocator.debugger
        if block and debugger and use.parameters[0].kind == POINTER:
            debugger.check(block, use.parameters[0].label)

    def _refuse(self, args: tuple[Any, ...]) -> None:
        self._device.check_open()
        wanted = len(self._parameters)
        missing = f"; {self._parameters[len(args)].label} is missing" if len(args) < wanted else ""
        names = ", ".join(parameter.name for parameter in self._parameters)
        raise ArgumentTypeError(
            f"kernel {self.name} takes the global size and then {wanted} arguments ({names}), "
            f"not {len(args)}{missing}"
        )

    def _explain(self, error: cl.Error, parts: list[Part]) -> Error:
        if "INVALID_WORK" in str(error):
            return ArgumentError(
                f"kernel {self.name} cannot run with local size {parts[0].local_size}; groups on "
                f"this device have at most {self._device.max_group} items ({error})"
            )
        if "INVALID_ARG_SIZE" in str(error):
            return ArgumentError(f"an argument of kernel {self.name} has the wrong size ({error})")
        return driver.translate(error)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _are_one_buffer(use: _Use, parameter: Parameter, view: View) -> bool:
    """Whether two views of one Storage are the same elements in order, and so share a handle."""
    first, second = use.view.layout, view.layout
    return (
        parameter.kind == use.parameters[0].kind == POINTER
        and (first.offset, first.nbytes) == (second.offset, second.nbytes)
        and ((first.contiguous and second.contiguous) or first == second)
    )
