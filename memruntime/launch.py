"""Launching one of the caller's kernels on tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from memruntime import copying, driver
from memruntime.binding import dense_stand_in, handle_for, lies_in_place
from memruntime.compiler import Kernels
from memruntime.errors import ArgumentError, ArgumentTypeError, Error
from memruntime.grid import Part, plan_grid
from memruntime.layout import share_bytes
from memruntime.memory import handle_of
from memruntime.runtime import Runtime
from memruntime.signature import IMAGE, OTHER, POINTER, SCALAR, Parameter
from memruntime.sourcetext import SourceText
from memruntime.storage import BUFFER, READ, UPDATE, Access, View
from memruntime.storage import IMAGE as IMAGE_SIDE

_cached_grid = functools.lru_cache(maxsize=1024)(plan_grid)


@dataclass(eq=False)
class _Use:
    """A view, and every parameter that it is passed for."""

    view: View
    parameters: list[Parameter]
    shown: View

    @property
    def written(self) -> bool:
        return any(parameter.written for parameter in self.parameters)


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
        free_choice = device.paths.fixed_local_sizes and not text.uses_groups
        limit = kernel.get_work_group_info(info.WORK_GROUP_SIZE, device.cl)
        self._grid_rules = limit if free_choice else 0, not text.uses_grid
        kernels.idle.append(kernel)

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> cl.Event:
        device = self._device
        if device.refusal or len(args) != len(self._parameters):
            self._refuse(args)
        if local_size is None and self._required[0]:
            local_size = self._required[: len(plan_grid(global_size, None, 0, False)[0][0])]
        try:
            parts = _cached_grid(global_size, local_size, *self._grid_rules)
        except TypeError:
            parts = plan_grid(global_size, local_size, *self._grid_rules)
        kernel = self._kernels.borrow()
        try:
            with device.lock:
                if parts and self._bind_simply(kernel, args):
                    return self._enqueue(kernel, parts)
                return self._launch_generally(kernel, args, parts)
        except cl.Error as error:
            raise self._explain(error, parts) from error
        finally:
            self._kernels.idle.append(kernel)

    def _bind_simply(self, kernel: Any, args: tuple[Any, ...]) -> bool:
        """Set the arguments if all are numbers, whole plain buffers, or distinct lone images."""
        runtime = self._runtime
        images: tuple[object, ...] = ()
        for parameter, value in zip(self._parameters, args, strict=False):
            if parameter.kind == SCALAR:
                driver.set_bytes(kernel, parameter.index, parameter.pack(value))
                continue
            if not isinstance(value, View):
                self._bind_raw(kernel, parameter, value)
                continue
            layout, storage = value.layout, value.storage
            if layout is not parameter.accepted:
                self._check(parameter, value)
            whole = layout.contiguous and layout.nbytes == storage.nbytes
            if storage.allocator.runtime is not runtime or runtime.debug or not whole:
                return False
            block, tracker = storage._block, storage._tracker
            if block is not None and layout.size:
                kernel.set_arg(parameter.index, block.handle or handle_of(block))
                continue
            if (
                tracker is None
                or tracker.block is not None
                or tracker.exposures
                or tracker.mapped
                or tracker.dead
            ):
                return False
            mirror = value._own_image()
            if mirror is None or mirror in images:
                return False
            images += (mirror,)
            kernel.set_arg(parameter.index, mirror.image)
        return True

    def _launch_generally(self, kernel: Any, args: tuple[Any, ...], parts: list[Part]) -> cl.Event:
        uses = self._gather(kernel, args)
        if not parts:
            return cl.enqueue_marker(self._device.queue)
        for use in uses:
            if not lies_in_place(use.view):
                use.shown = dense_stand_in(use.view)
        with contextlib.ExitStack() as stack:
            handles = []  # sub-buffers must live until the command is enqueued
            for use in uses:
                side = IMAGE_SIDE if use.parameters[0].kind == IMAGE else BUFFER
                access = stack.enter_context(
                    Access(use.shown, UPDATE if use.written else READ, side)
                )
                handles.append(handle_for(access, use.shown))
                for parameter in use.parameters:
                    kernel.set_arg(parameter.index, handles[-1])
            event = self._enqueue(kernel, parts)
        written = [use for use in uses if use.written]
        for use in written if self._runtime.debug else ():
            self._check_guard(use)
        if all(use.shown is use.view for use in written):
            return event
        for use in written:
            if use.shown is not use.view:
                copying.copy(use.view, use.shown)
        return cl.enqueue_marker(self._device.queue)

    def _gather(self, kernel: Any, args: tuple[Any, ...]) -> list[_Use]:
        """Check every argument before anything moves, and set those that are no memory of ours."""
        uses: list[_Use] = []
        for parameter, value in zip(self._parameters, args, strict=True):
            if parameter.kind == SCALAR:
                driver.set_bytes(kernel, parameter.index, parameter.pack(value))
                continue
            if not isinstance(value, View):
                self._bind_raw(kernel, parameter, value)
                continue
            self._check(parameter, value)
            value.storage._check_usable()
            if value.storage.allocator.runtime is not self._runtime:
                raise ArgumentError(
                    f"{parameter.label} got a tensor of another manager; use manager.asarray(tensor)"
                )
            twin = next((use for use in uses if _are_one_buffer(use, parameter, value)), None)
            if not value.layout.size:
                kernel.set_arg(parameter.index, None)
            elif twin is None:
                uses.append(_Use(value, [parameter], value))
            else:
                twin.parameters.append(parameter)
        for first, second in itertools.combinations(uses, 2):
            if (
                first.view.storage._shares_memory_with(second.view.storage)
                and (first.written or second.written)
                and share_bytes(first.view.layout, second.view.layout)
            ):
                raise ArgumentError(
                    f"{first.parameters[0].label} overlaps {second.parameters[0].label}, and one "
                    "is written, so drivers would disagree; pass a .copy(), or declare inputs const"
                )
        return uses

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

    def _enqueue(self, kernel: Any, parts: list[Part]) -> cl.Event:
        for part in parts:
            event: cl.Event = driver.launch(self._device.queue, kernel, *part)
        return event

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
    """The same elements in the same order, as in an in-place call. They then share a handle."""
    first, second = use.view.layout, view.layout
    return (
        parameter.kind == use.parameters[0].kind == POINTER
        and use.view.storage._shares_memory_with(view.storage)
        and (first.offset, first.nbytes) == (second.offset, second.nbytes)
        and ((first.contiguous and second.contiguous) or first == second)
    )
