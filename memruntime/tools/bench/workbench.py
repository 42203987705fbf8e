"""What the rows share: the libraries, test data and the limits to measure against."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from memruntime.allocators.traces import Trace
from memruntime.device.discovery import is_cpu
from memruntime.device.paths import choose_paths
from memruntime.interop import array_queues
from memruntime.launch.program import Program
from memruntime.layout.dtypes import BYTE, Array
from memruntime.layout.strides import Shape
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor
from memruntime.tools.bench.cuda_pools import start_allocators
from memruntime.tools.bench.loads import MIB, Load
from memruntime.tools.bench.peers import find_peers
from memruntime.tools.bench.plain import Plain, cl, kernel_source
from memruntime.tools.bench.rows import Way
from memruntime.tools.bench.targets import CPU, DISCRETE_GPU, OTHER_DEVICE

_NOISE_PERIOD = 4_000_037  # prime, so that a misplaced row or chunk never holds the right bytes
_NOISE_STEP = 4096  # whole pages, since the speed of a copy depends on where in one it starts
_NOISE_BYTES = 0x20, 0x60  # every float made of such bytes is normal, and can be doubled


class Series[Item]:
    """A new value for each call, whichever way makes it. The latest tells what to expect."""

    latest: Item

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = itertools.cycle(items)

    def next(self) -> Item:
        self.latest = next(self._items)
        return self.latest


def unseen_shapes(largest: Shape) -> Series[Shape]:
    """The shapes from half of `largest` up, shuffled anew each run to get past drivers' caches."""
    sides = [range(side // 2 + 1, side + 1) if side > 4 else [side] for side in largest]
    shapes = list(itertools.product(*sides))
    np.random.default_rng().shuffle(shapes)
    return Series(shapes)


class Workbench:
    def __init__(self, manager: MemoryManager, with_peers: bool) -> None:
        self.manager = manager
        self.queue = manager.queue
        self.plain = Plain(manager.queue)
        self.kind = _device_kind(manager.device)
        self.peers, self.absent_peers = find_peers(self.kind == CPU) if with_peers else ([], {})
        self.row_end, self.run_end = contextlib.ExitStack(), contextlib.ExitStack()
        self._noise = self._pinned = np.empty(0, BYTE)
        self._noise_offsets = itertools.cycle(range(0, MIB, _NOISE_STEP))

    @functools.cached_property
    def program(self) -> Program:
        return self.manager.compile(kernel_source())

    @functools.cached_property
    def cuda_allocators(self) -> dict[str, Callable[[Trace], Future[int]]]:
        names = [] if self.kind == CPU else [peer.name for peer in self.peers]
        return start_allocators(names, self.run_end)

    def data(self, load: Load) -> Array:
        """Random, and different at each call: memory left by an earlier row must not pass."""
        if load.nbytes + MIB > self._noise.size:
            period = np.random.default_rng(0).integers(*_NOISE_BYTES, _NOISE_PERIOD, np.uint8)
            self._noise = np.resize(period, load.nbytes + MIB)
        start = next(self._noise_offsets)
        return self._noise[start : start + load.nbytes].view(load.dtype).reshape(load.shape)

    def empty(self, load: Load) -> Tensor:
        return self.manager.empty(load.shape, load.dtype, load.scope, load.normalized)

    def holding(self, load: Load, host: Array) -> Tensor:
        return self.empty(load).copy_from(host)

    def second_manager(self, **options: Any) -> MemoryManager:
        """One with nothing in it, on the same queue, for the length of the row."""
        return self.row_end.enter_context(MemoryManager(queue=self.queue, **options))

    def copy_limit(self, nbytes: int) -> Way:
        """A plain copy between two buffers."""
        queue, (destination, source) = self.queue, map(self.plain.pool.allocate, [nbytes] * 2)
        cl.enqueue_fill_buffer(queue, source, np.uint8(1), 0, nbytes)  # untouched pages read faster
        return Way(lambda: cl.enqueue_copy(queue, destination, source, byte_count=nbytes), None)

    def link_limit(self, nbytes: int, upward: bool) -> Way:
        """A transfer of page-locked memory, or a copy on the host where memory is shared."""
        if not self.manager.paths.side_queues:
            source = self.data(Load("", (nbytes,), "uint8"))
            destination = np.empty_like(source)
            return Way(lambda: np.copyto(destination, source), None)
        queue, device, host = self.queue, self.plain.pool.allocate(nbytes), self.pinned(nbytes)
        ends = (device, host) if upward else (host, device)
        return Way(lambda: cl.enqueue_copy(queue, *ends), None)

    def pinned(self, nbytes: int) -> Array:
        """The driver's page-locked memory. Pinning is slow, so all rows share it."""
        if nbytes > self._pinned.size:
            buffer = cl.Buffer(self.plain.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._pinned, _ = cl.enqueue_map_buffer(self.queue, buffer, access, 0, nbytes, BYTE)
            self._pinned.fill(1)
        return self._pinned[:nbytes]

    def clear(self) -> None:
        """Return what the last row held, so that the next starts from empty pools."""
        self.row_end.close()
        gc.collect()
        array_queues.unwatch()
        self.manager.allocator().trim()
        self.plain.pool.free_held()
        for peer in self.peers:
            with contextlib.suppress(Exception):  # the rows report a broken peer
                peer.trim()


def _device_kind(device: Any) -> str:
    if is_cpu(device):
        return CPU
    return DISCRETE_GPU if choose_paths(device, "").side_queues else OTHER_DEVICE
