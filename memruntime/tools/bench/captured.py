"""Rows for replays: a captured chain of launches, and a kernel class that is called directly."""

from typing import Any

import numpy as np

from memruntime.kernels.context import KernelContext
from memruntime.kernels.ops.cast import cast
from memruntime.kernels.protocol import Kernel, Requirements
from memruntime.tensor import Tensor
from memruntime.tools.bench.loads import KIB, MIB, Load, rgba, vector
from memruntime.tools.bench.plain import cl, kernel_source
from memruntime.tools.bench.rows import Contest, Way, family
from memruntime.tools.bench.targets import LIMIT, Target, within
from memruntime.tools.bench.workbench import Workbench

_LAUNCHES = 200  # an even number of negations, as each launch's factor is -1
_FEWER_LAUNCHES = 20  # from a MiB on
_GROUP = 64
_SOURCE = kernel_source()

_NEAR_BARE = Target(
    "1.15x of limit, or 0.4 us a launch more",
    lambda ours, bare: ours.seconds <= max(1.15 * bare.seconds, bare.seconds + _LAUNCHES * 0.4e-6),
    LIMIT,
)


def replay(bench: Workbench, load: Load) -> Contest:
    """The limit only enqueues kernels whose arguments were set beforehand."""
    host, queue, is_texture = bench.data(load), bench.queue, load.is_texture
    count = _LAUNCHES if load.nbytes < MIB else _FEWER_LAUNCHES
    source = bench.holding(load, host)
    name, size = ("scale_image", source.extent) if is_texture else ("scale", load.shape)
    local = (min(_GROUP, size[0]), 1)[: len(size)]
    numbers = [np.float32(-1), *[np.int32(host.size)] * (not is_texture)]

    def chain(x: Tensor) -> Tensor:
        for _ in range(count):
            y = bench.empty(load)
            getattr(bench.program, name)(size, x, y, *numbers, local_size=local)
            x = y
        return x

    first, spare = bench.plain.holding(load, host), [bench.plain.empty(load) for _ in range(2)]
    held = [first, *spare * (count // 2)]
    calls = [(held[at].memory, held[at + 1].memory, *numbers) for at in range(count)]
    plain, *bound = (bench.plain.kernel(name, *map(type, numbers)) for _ in range(1 + count))
    for kernel, arguments in zip(bound, calls, strict=True):
        kernel.set_args(*arguments)

    def by_hand() -> None:
        for arguments in calls:
            plain(queue, size, local, *arguments)

    def bare(enqueue: Any = cl.enqueue_nd_range_kernel) -> None:
        for kernel in bound:
            enqueue(queue, kernel, size, local)

    fast = bench.manager.capture(chain)
    return Contest(
        host, Way(lambda: fast(source)), Way.into(held[-1], by_hand), Way.into(held[-1], bare)
    )


class _Twice(Kernel):
    """As a user would write it, with no promise."""

    def setup(self, context: KernelContext, inputs: list[Any]) -> Requirements:
        return Requirements(inputs[0])

    def run(self, context: KernelContext, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        context.compile(_SOURCE).twice(inputs[0].size, inputs[0], outputs[0])


def kernel_class(bench: Workbench, load: Load) -> Contest:
    """The limit is a built-in kernel that does the same."""
    host, twice, kernel = bench.data(load), _Twice(), bench.plain.kernel("twice")
    source, plain_source = bench.holding(load, host), bench.plain.holding(load, host)

    def by_hand() -> Any:
        out = bench.plain.empty(load)
        kernel(bench.queue, load.shape, None, plain_source.memory, out.memory)
        return out

    built_in = Way(lambda: cast(source, load.dtype, 2.0))
    return Contest(host * 2, Way(lambda: twice(source)), Way(by_hand), built_in)


ROWS = [
    *family(
        "replay",
        replay,
        {
            vector(4 * KIB): (_NEAR_BARE,),
            vector(4 * MIB): (within(1.15),),
            rgba(KIB): (_NEAR_BARE,),
            rgba(MIB): (within(1.15),),
        },
    ),
    *family("kernel-class", kernel_class, {vector(4 * KIB): (within(1.25),)}),
]
