"""Checking a call of one of the caller's kernels, and lowering it to a command."""

import struct
from collections.abc import Callable, Container
from itertools import compress
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.kernels import Grid, KernelStock
from memruntime.errors import ArgumentError, ArgumentTypeError
from memruntime.host import in_flight
from memruntime.launch.binding import Binder, Promises
from memruntime.launch.grid import is_plain, plan_grid
from memruntime.launch.signature import IMAGE, OTHER, POINTER, SCALAR, Parameter
from memruntime.launch.sourcetext import SourceText
from memruntime.layout.strides import integers
from memruntime.storage.commands import ANY_LARGER, AS_IMAGE, READ, UPDATE, Action, Late, holds_late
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
        promises: Promises,
        shifted: Callable[[], KernelStock | None],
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
        self._last_range: tuple[Any, Any, list[Grid]] = object(), None, []
        self._scalars = [
            (each.index, each.pack_number) for each in parameters if each.kind == SCALAR
        ]
        self._raw = [each for each in parameters if each.kind == OTHER]
        self._memories = [each for each in parameters if each.kind in (POINTER, IMAGE)]
        image = AS_IMAGE | ANY_LARGER * promises.larger_images
        self._intents = [
            (UPDATE if each.written else READ) | image * (each.kind == IMAGE)
            for each in self._memories
        ]
        binder = Binder(runtime, kernels, self.name, parameters, promises, shifted)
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
        size, local, grids = self._last_range
        if size is not global_size or local is not local_size:
            grids = self._plan(global_size, local_size)
        if global_offset is not None:
            grids = _shifted(grids, global_size, global_offset)
        views, intents, viewed = [], self._intents, self._memories
        numbers: tuple[Any, ...] = ()
        others: tuple[tuple[Parameter, Any], ...] = ()
        for parameter in viewed:
            value = args[parameter.index]
            try:
                form, owner = value.layout.form, value.storage.allocator.runtime
            except AttributeError:  # it is no tensor
                form = owner = None
            if (form is parameter.accepted and owner is runtime and grids) or self._is_operand(
                parameter, value, grids
            ):
                views.append(value)
            else:
                others += ((parameter, None if isinstance(value, View) else value),)
        if others:
            intents, viewed = self._without(dict(others))
        for index, pack in self._scalars:
            value = args[index]
            if type(value) is not int and type(value) is not float:
                if runtime.recorders and holds_late(value):
                    others += ((self._parameters[index], value),)
                    continue
                if in_flight.writers.classes:  # what is passed by value is read now
                    in_flight.wait_for_values([value])
            try:
                numbers += index, pack(value)
            except struct.error, OverflowError, TypeError:
                numbers += index, self._parameters[index].pack(value)
        for parameter in self._raw:
            self._is_operand(parameter, args[parameter.index], grids)
            others += ((parameter, args[parameter.index]),)
        if wait_for is not None:
            self._wait_for(wait_for)
        return runtime.submit(  # type: ignore[no-any-return]
            self._action, views, intents, (grids, viewed, numbers, others)
        )

    def _without(self, left_out: Container[Parameter]) -> tuple[list[int], list[Parameter]]:
        kept = [each not in left_out for each in self._memories]
        return list(compress(self._intents, kept)), list(compress(self._memories, kept))

    def _plan(self, global_size: Any, given: Any) -> list[Grid]:
        local_size = given
        if given is None and self._required[0]:
            local_size = self._required[: len(integers(global_size, "the global size"))]
        grids = plan_grid(global_size, local_size, self._group_limit, self._splittable)
        if grids and self._required[0] and (*(grids[0][1] or ()), 1, 1)[:3] != self._required:
            raise ArgumentError(
                f"kernel {self.name} cannot run with local size {grids[0][1]}; it declares "
                f"reqd_work_group_size{self._required}, so leave local_size out, and give the "
                "global size as many axes"
            )
        if is_plain(global_size) and (given is None or is_plain(given)):
            self._last_range = global_size, given, grids
        return grids

    def _is_operand(self, parameter: Parameter, value: Any, grids: list[Grid]) -> bool:
        """Check an argument. False for a raw object, and for a view that the kernel cannot touch."""
        if not isinstance(value, View):
            _check_raw(parameter, value)
            return False
        parameter.check(value.layout)
        if value.storage.allocator.runtime is not self._runtime:
            raise ArgumentError(
                f"{parameter.label} got a tensor of another manager; use manager.asarray(tensor)"
            )
        if value.layout.size and grids:
            return True
        value.storage.check_usable()
        return False

    def _wait_for(self, given: Any) -> None:
        """Before the launch and whatever it needs first, such as a sync."""
        device = self._runtime.device
        events = list(given) if isinstance(given, list | tuple) else [given]
        events = [each for each in events if not isinstance(each, Late)]  # recorded, so in order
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


def _check_raw(parameter: Parameter, value: Any) -> None:
    if parameter.kind == OTHER:
        if not isinstance(value, parameter.wants):
            raise parameter.refusal(value, f"a cl.{parameter.wants.__name__}")
    elif isinstance(value, cl.Image) == (parameter.kind == POINTER) or not isinstance(
        value, cl.MemoryObjectHolder | None
    ):
        raise parameter.refusal(value, "a tensor (see manager.asarray and manager.adopt)")


def _shifted(grids: list[Grid], global_size: Any, given: Any) -> list[Grid]:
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
