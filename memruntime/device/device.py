"""One device with its queue, limits and chosen paths."""

import functools
from typing import Any

import pyopencl as cl

from memruntime.device import discovery, driver
from memruntime.device.formats import Formats
from memruntime.device.images import ImageShapes
from memruntime.device.kernels import Builtins, KernelStock
from memruntime.device.memory import Memory
from memruntime.device.paths import choose_paths
from memruntime.device.streaming import Streamer
from memruntime.errors import ArgumentError, ArgumentTypeError, StateError
from memruntime.host import forking

_GPU_GROUP = 256


class Device:
    def __init__(
        self,
        wanted: discovery.DeviceLike,
        queue: cl.CommandQueue | None,
        paths: str | None,
        profiling: bool,
    ) -> None:
        forking.starting_opencl()
        timing = cl.command_queue_properties.PROFILING_ENABLE
        if queue is None:
            context = cl.Context([discovery.select(wanted)])  # Intel's queue does not retain it
            queue = (
                cl.CommandQueue(context, None, timing) if profiling else cl.CommandQueue(context)
            )
        else:
            _check_queue(queue, wanted, profiling)
        self.public_queue = queue
        self.queue = own_reference(queue)
        self.profiling = bool(queue.properties & timing)
        self.context = queue.context
        self.cl = queue.device
        self.name = discovery.describe(self.cl)
        self.max_allocation: int = self.cl.max_mem_alloc_size
        self.max_group: int = self.cl.max_work_group_size
        self.paths = choose_paths(self.cl, paths)
        # The work-group size of the kernels for GPUs, or 0 where those for CPUs are used.
        self.group = power_of_two(min(_GPU_GROUP, self.max_group)) if self.paths.gpu_kernels else 0
        self.memory = Memory(self.queue, self.paths)
        self.formats = Formats(self.queue, self.paths.images, self.memory.image)
        self.images = ImageShapes(self.cl, self.formats)
        self.builtins = Builtins(self.context, self.cl)
        self.streamer = Streamer(self.queue, self.builtins, self.paths)
        self.exact_kernels: dict[Any, frozenset[str]] = {}  # of images.cl, by format and kind
        self.refusal: str | None = None  # why the device can no longer be used

    def check_open(self) -> None:
        if self.refusal:
            raise StateError(self.refusal)

    def group_for(self, kernels: KernelStock) -> int:
        """The size of a GPU's work groups for this kernel, which may have a limit of its own."""
        return power_of_two(min(_GPU_GROUP, kernels.group_limit))

    @functools.cached_property
    def side_queues(self) -> tuple[cl.CommandQueue, cl.CommandQueue]:
        """For downloads and for uploads that overlap the manager's queue, and each other."""
        return self.new_queue(), self.new_queue()

    def new_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.cl)


def power_of_two(at_most: int) -> int:
    return 1 << at_most.bit_length() - 1


def own_reference(queue: cl.CommandQueue) -> cl.CommandQueue:
    """The caller's object warns of any use after its `with` block, but the queue lives on."""
    return cl.CommandQueue.from_int_ptr(queue.int_ptr)


def join_queues(waiting: cl.CommandQueue, working: cl.CommandQueue) -> None:
    """Make what comes next on one queue wait for all that is on the other."""
    marker = driver.marker(working)
    working.flush()  # the specification asks for this before another queue waits on the event
    driver.barrier(waiting, [marker])


def _check_queue(queue: cl.CommandQueue, wanted: discovery.DeviceLike, profiling: bool) -> None:
    if not isinstance(queue, cl.CommandQueue):
        raise ArgumentTypeError(f"queue must be a cl.CommandQueue, not {type(queue).__name__}")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ArgumentError(
            "an out-of-order queue is refused, since memory is reused in queue order; "
            "pass an in-order queue"
        )
    if profiling and not queue.properties & cl.command_queue_properties.PROFILING_ENABLE:
        raise ArgumentError(
            "profiling cannot be turned on later; make the queue with PROFILING_ENABLE"
        )
    if wanted is not None and discovery.select(wanted) != queue.device:
        raise ArgumentError("the queue is on another device than `device`; pass only one of them")
