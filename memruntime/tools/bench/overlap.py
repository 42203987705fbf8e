"""Rows whose time is set by the link: a loop over frames, and a working set that spills."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.tools.bench.loads import MIB, Load, vector
from memruntime.tools.bench.plain import COPY, cl, kernel_source
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.bench.targets import DISCRETE_GPU, faster, share_of_limit
from memruntime.tools.bench.workbench import Series, Workbench
from memruntime.transfer.asynchronous import copy_async
from memruntime.transfer.copying import copy

_FRAMES, _LANES = 24, 3  # in a loop, and the sets of memory that they take in turn
_SWEPT = 8  # tensors, of which half fit
_BLOCKING, _BY_HAND = "our blocking loop", "get and to_device"


def frame_loop(pinned: bool, bench: Workbench, load: Load) -> Contest:
    """Upload, a kernel that takes as long as both transfers, and download."""
    manager, plain, size, kernel = bench.manager, bench.plain, load.shape, bench.program.linger
    make: Callable[..., Any] = manager.pinned_empty if pinned else np.empty
    frames, results = ([make(size, load.dtype) for _ in range(_LANES)] for _ in range(2))
    for frame in frames:
        frame[...] = bench.data(load)
    tensors = [(bench.empty(load), bench.empty(load)) for _ in range(_LANES)]
    buffers = [(plain.empty(load).memory, plain.empty(load).memory) for _ in range(_LANES)]
    plain_kernel, (first, second) = plain.kernel("linger", np.float32, np.int32), tensors[0]

    def seconds(job: Callable[..., object], *arguments: Any) -> float:
        def once() -> None:
            job(*arguments)
            manager.finish()

        return min(timeit.repeat(once, number=1, repeat=3))

    both, turns = seconds(copy, first, frames[0]) + seconds(copy, results[0], first), 16
    for _ in range(4):
        took = seconds(kernel, size, first, second, 1.0, turns)
        turns = max(1, round(turns * both / took))

    def ours(move: Callable[[Any, Any], object]) -> None:
        for lane in list(range(_LANES)) * (_FRAMES // _LANES):
            given, result = tensors[lane]
            move(given, frames[lane])
            kernel(size, given, result, 1.0, turns)
            move(results[lane], result)
        manager.finish()

    def by_hand(queues: list[Any]) -> None:
        events = []  # dropping one would wait for it
        for lane in list(range(_LANES)) * (_FRAMES // _LANES):
            queue, (given, result) = queues[lane], buffers[lane]
            events.append(cl.enqueue_copy(queue, given, frames[lane], is_blocking=False))
            plain_kernel(queue, size, None, given, result, 1.0, turns)
            events.append(cl.enqueue_copy(queue, results[lane], result, is_blocking=False))
            queue.flush()
        for queue in queues:
            queue.finish()

    def way(loop: Callable[[Any], None], how: Any) -> Way:
        return Way.into(results[-1], lambda: loop(how), reset=lambda: results[-1][:1].fill(0))

    queues = [cl.CommandQueue(plain.context, manager.device) for _ in range(_LANES)]
    return Contest(
        frames[-1] * 2,
        way(ours, copy_async),
        {"several queues": way(by_hand, queues)},
        moved_bytes=_FRAMES * load.nbytes,
        batch=1,
        own={_BLOCKING: way(ours, copy)},
    )


def spill_sweep(bench: Workbench, load: Load) -> Contest:
    """A tiny kernel writes each tensor in turn, so each comes in and goes out at every sweep."""
    manager = bench.second_manager(limit=_SWEPT // 2 * load.nbytes, spill=True)
    host, plain, queue, values = bench.data(load), bench.plain, bench.queue, Series(range(1, 999))
    tensors = [manager.asarray(host) for _ in range(_SWEPT)]
    arrays = [host.copy() for _ in range(_SWEPT)]
    mark, plain_mark = (
        manager.compile(kernel_source()).mark_buffer,
        plain.kernel("mark_buffer", np.float32),
    )
    memory, links = plain.empty(load), [bench.link_limit(load.nbytes, up) for up in (True, False)]

    def ours() -> Any:
        value = values.next()
        for tensor in tensors:
            mark(1, tensor, value)
        manager.finish()
        return tensors[0]

    def by_hand(in_place: bool) -> Any:
        value = values.next()
        for index, array in enumerate(arrays):
            if in_place:
                plain_mark(queue, (1,), None, memory.write(array).memory, value)
                memory.read(array)
            else:
                on_device = plain.array(array)
                plain_mark(queue, (1,), None, on_device.data, value)
                arrays[index] = on_device.get()
        return arrays[0]

    return Contest(
        lambda: np.concatenate([np.full(4, values.latest, load.dtype), host[4:]]),
        Way(ours),
        {COPY: Way(lambda: by_hand(True)), _BY_HAND: Way(lambda: by_hand(False))},
        Way(lambda: [link.run() for link in links * _SWEPT], None),
        moved_bytes=2 * _SWEPT * load.nbytes,
        batch=1,
    )


_OVERLAPS = (faster(1.8, DISCRETE_GPU, _BLOCKING),)
_SWAPS = share_of_limit(75), faster(4, DISCRETE_GPU, _BY_HAND)

ROWS = [
    Row("frames/pinned/1MiB", functools.partial(frame_loop, True), vector(MIB)),
    Row("frames/pinned/32MiB", functools.partial(frame_loop, True), vector(32 * MIB), _OVERLAPS),
    Row("frames/ordinary/32MiB", functools.partial(frame_loop, False), vector(32 * MIB)),
    Row("spill/sweep/1MiB", spill_sweep, vector(MIB)),
    Row("spill/sweep/64MiB", spill_sweep, vector(64 * MIB), _SWAPS),
]
