"""Checking a call of one of the caller's kernels, and lowering it to a command."""

from __future__ import annotations

import struct
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.kernels import KernelStock
from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.launch.binding import Binder
from memruntime.launch.grid import plan_grid
from memruntime.launch.signature import IMAGE, OTHER, POINTER, SCALAR, Parameter
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.strides import integers
from memruntime.storage.commands import ANY_LARGER, AS_IMAGE, READ, UPDATE, Action, holds_late
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View


class Launcher:
    """`launcher(global_size, *args, local_size=None, global_offset=None, wait_for=None)`.

    It enqueues the kernel and returns its event. `max_work_group_size` is this kernel's own limit.
    """

    def __init__(
        self,
        runtime: Runtime,
        kernels: KernelStock,
        parameters: list[Parameter],
        text: SourceText,
        larger_images: bool = False,
    ) -> None:
        self._runtime, device = runtime, runtime.device
        self._parameters = parameters
        kernel, info = kernels.borrow(), cl.kernel_work_group_info
        self.name: str = kernel.function_name
        self.max_work_group_size = kernels.group_limit
        self._required = tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device.cl))
        kernels.idle.append(kernel)
        free_choice = device.paths.fixed_local_sizes and not text.uses_groups(self.name)
        self._group_limit = kernels.group_limit if free_choice else 0
        # One event cannot time a launch in two parts.
        self._splittable = free_choice and not device.profiling and not text.uses_grid(self.name)
        image = AS_IMAGE | ANY_LARGER * larger_images
        self._intents = [
            (UPDATE if each.written else READ) | image * (each.kind == IMAGE) for each in parameters
        ]
        binder = Binder(runtime, kernels, self.name, larger_images)
        self._action = Action(self.name, binder.run, bind=binder.bind)

    def __call__(
        self,
        global_size: Any,
        *args: Any,
        local_size: Any = None,
        global_offset: Any = None,
        wait_for: Any = None,
    ) -> cl.Event:
        runtime = self._runtime
        if len(args) != len(self._parameters):
            self._refuse(args)
        if local_size is None and self._required[0]:
            rank = len(integers(global_size, "the global size"))
            local_size = self._required[:rank]
        grids = plan_grid(global_size, local_size, self._group_limit, self._splittable)
        if global_offset is not None:
            grids = _shifted(grids, global_size, global_offset)
        views, intents, viewed, numbers, others = [], [], [], [], []
        for parameter in self._parameters:
            index = parameter.index
            value = args[index]
            if parameter.kind == SCALAR:
                try:
                    numbers.append((index, parameter.pack_number(value)))
                except (struct.error, OverflowError, TypeError):
                    if holds_late(value):
                        others.append((parameter, value))
                    else:
                        numbers.append((index, parameter.pack(value)))
            elif not isinstance(value, View):
                others.append((parameter, _checked_raw(parameter, value)))
            else:
                layout = value.layout
                if layout.form is not parameter.accepted:
                    parameter.check(layout)
                if value.storage.allocator.runtime is not runtime:
                    raise ArgumentError(
                        f"{parameter.label} got a tensor of another manager; "
                        "use manager.asarray(tensor)"
                    )
                if layout.size and grids:
                    views.append(value)
                    intents.append(self._intents[index])
                    viewed.append(parameter)
                else:
                    value.storage.check_usable()
                    others.append((parameter, None))
        if wait_for is not None:
            self._wait_for(wait_for)
        event: cl.Event = runtime.submit(
            self._action, views, intents, (grids, viewed, numbers, others)
        )
        return event

    def _wait_for(self, given: Any) -> None:
        """Before the launch and whatever it needs first, such as a sync."""
        device = self._runtime.device
        events = list(given) if isinstance(given, list | tuple) else [given]
        for event in events:
            if not isinstance(event, cl.Event):
                raise ArgumentTypeError(
                    f"wait_for takes a list of cl.Event, not of {type(event).__name__}; "
                    "the library's own calls are in order without it"
                )

        def enqueue() -> None:
            for event in events:
                if event.context != device.context:
                    raise ArgumentError("an event in wait_for is of another context; wait() for it")
                if event.command_type != cl.command_type.USER:
                    event.command_queue.flush()
            driver.barrier(device.queue, events)

        if events:
            self._runtime.perform(enqueue)

    def _refuse(self, args: tuple[Any, ...]) -> None:
        self._runtime.device.check_open()
        wanted = len(self._parameters)
        missing = f"; {self._parameters[len(args)].label} is missing" if len(args) < wanted else ""
        names = ", ".join(parameter.name for parameter in self._parameters)
        raise ArgumentTypeError(
            f"kernel {self.name} takes the global size and then {wanted} arguments ({names}), "
            f"not {len(args)}{missing}"
        )

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _checked_raw(parameter: Parameter, value: Any) -> Any:
    if parameter.kind == OTHER:
        if not isinstance(value, parameter.wants):
            raise parameter.refusal(value, f"a cl.{parameter.wants.__name__}")
    elif isinstance(value, cl.Image) == (parameter.kind == POINTER) or not isinstance(
        value, cl.MemoryObjectHolder | None
    ):
        raise parameter.refusal(value, "a tensor (see manager.asarray and manager.adopt)")
    return value


def _shifted(grids: list[Any], global_size: Any, given: Any) -> list[Any]:
    offset = integers(given, "the global offset")
    if len(offset) != len(integers(global_size, "the global size")) or not (
        0 <= min(offset) <= max(offset) < 1 << 62
    ):
        raise ArgumentError(
            f"global offset {offset} must be one number of 0 or more for each axis of the global size"
        )
    return [
        (size, local, tuple(a + b for a, b in zip(offset, own or (0, 0, 0), strict=False)))
        for size, local, own in grids
    ]
