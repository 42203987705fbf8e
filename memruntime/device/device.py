"""One device with its queue, limits and chosen paths."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace

import pyopencl as cl

from memruntime.device import discovery, driver
from memruntime.device.compiler import Builtins
from memruntime.device.formats import Formats
from memruntime.device.memory import MemoryFactory, shares_memory_in_parts
from memruntime.device.parking import Parking
from memruntime.device.paths import choose_paths
from memruntime.device.streaming import Streamer
from memruntime.errors import ArgumentError, ArgumentTypeError, StateError
from memruntime.host import forking
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import TEXTURE_SCOPES, fold


@dataclass(slots=True)
class Traffic:
    """Bytes moved by direction, and the hidden copies that kept buffers and images in step."""

    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    copied_bytes: int = 0
    syncs_to_image: int = 0
    syncs_to_buffer: int = 0
    synced_bytes: int = 0


class Device:
    def __init__(
        self, wanted: discovery.DeviceLike, queue: cl.CommandQueue | None, paths: str | None
    ) -> None:
        forking.starting_opencl()
        if queue is None:
            context = cl.Context([discovery.select(wanted)])  # Intel's queue does not retain it
            queue = cl.CommandQueue(context)
        else:
            _check_queue(queue, wanted)
        self.queue = queue
        self.context = queue.context
        self.cl = queue.device
        self.name = discovery.describe(self.cl)
        self.max_allocation: int = self.cl.max_mem_alloc_size
        self.max_extent = self.cl.image2d_max_width, self.cl.image2d_max_height
        self.max_group: int = self.cl.max_work_group_size
        self.paths = choose_paths(self.cl, paths)
        if self.paths.shared_memory and not shares_memory_in_parts(self.context, self.cl):
            self.paths = replace(self.paths, shared_memory=False)
        self.parking = Parking(queue)
        self.finish = self.parking.finish
        self.memory = MemoryFactory(queue, self.paths, self.parking)
        self.formats = Formats(queue, self.paths.images, self.memory.image)
        self.builtins = Builtins(self.context, self.cl)
        self.streamer = Streamer(queue, self.builtins, self.paths)
        self.traffic = Traffic()
        # For every command and for the pools alike: a finaliser could take two locks in either order.
        self.lock = threading.RLock()
        self.refusal: str | None = None  # why the device can no longer be used

    def check_open(self) -> None:
        if self.refusal:
            raise StateError(self.refusal)

    def check_extent(self, layout: Layout) -> None:
        if self._holds(*layout.extent):
            return
        fitting = [scope for scope in TEXTURE_SCOPES if self._holds(*fold(layout.shape, scope)[:2])]
        remedy = (
            f"scope={fitting[0]!r} would fit" if fitting else "reshape it, or use scope='global'"
        )
        raise ArgumentError(
            "shape {} is an image of {} x {} in scope {!r}, over this device's limit of "
            "{} x {}; {}".format(
                layout.shape, *layout.extent, layout.scope, *self.max_extent, remedy
            )
        )

    def _holds(self, width: int, height: int) -> bool:
        return width <= self.max_extent[0] and height <= self.max_extent[1]


def gpu_group(device: Device) -> int:
    """The work-group size of the kernels for GPUs, or 0 where those for CPUs are used."""
    return min(256, device.max_group) if device.paths.gpu_kernels else 0


def join_queues(waiting: cl.CommandQueue, working: cl.CommandQueue) -> None:
    """Make what comes next on one queue wait for all that is on the other."""
    marker = driver.marker(working)
    working.flush()  # the specification asks for this before another queue waits on the event
    driver.barrier(waiting, [marker])


def _check_queue(queue: cl.CommandQueue, wanted: discovery.DeviceLike) -> None:
    if not isinstance(queue, cl.CommandQueue):
        raise ArgumentTypeError(f"queue must be a cl.CommandQueue, not {type(queue).__name__}")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ArgumentError(
            "an out-of-order queue is refused, since memory is reused in queue order; "
            "pass an in-order queue"
        )
    if wanted is not None and discovery.select(wanted) != queue.device:
        raise ArgumentError("the queue is on another device than `device`; pass only one of them")
