"""Four times the job takes about four times the steps. Steps are counted, not timed."""

import itertools
import sys

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE

import memruntime as mr


def exports(manager, count):
    rows = manager.zeros((count, manager.device.mem_base_addr_align // 8), "uint8")
    return [row.to_pyopencl() for row in rows]


def stand_ins(manager, count):
    scopes = [row[1:].handle() for row in manager.zeros((count, 32))]
    for scope in scopes:
        scope.__enter__()
    for scope in scopes:
        scope.__exit__(None, None, None)


def adoptions_with_queues(manager, count):
    buffer = cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, 4096)
    held = manager.adopt(buffer)
    for _ in range(count):
        manager.adopt(buffer, queue=cl.CommandQueue(manager.context))
    held.fill(0)


def exports_on_short_lived_queues(manager, count):
    held = manager.zeros(32).to_pyopencl()
    tensor = manager.adopt(held)
    for _ in range(count):
        with tensor.handle(cl.CommandQueue(manager.context)):
            pass


def chained_concats(manager, count):
    graph = mr.Graph().upload(0, (32,))
    for i in range(count):
        graph.copy(0, ("copy", i)).call(mr.concat, [i, ("copy", i)], i + 1)
    graph.download(count).compile(manager).close()


def tiles_and_whole(manager, count):
    storage = manager.allocator().alloc(count * 64)
    whole = storage.view((count, 4, 4), "f4", TEXTURE)
    for tile in [storage.view((2, 2, 4), "f4", TEXTURE, i * 64) for i in range(count)]:
        tile.fill(1)
    assert whole.numpy().all()


def samples(manager, count):
    mr.cast(mr.Batch.from_arrays(manager, [np.ones((2, 3, 4), "u1")] * count, TEXTURE), "f4")


def transfers(manager, count):
    source = np.ones(32, "f4")
    for row in manager.empty((count, 32)):
        mr.copy_async(row, source[::-1])
    manager.finish()


def spills(manager, count):
    with mr.MemoryManager(queue=manager.queue, limit=count << 11, spill=True) as small:
        for tensor in [small.empty(1024) for _ in range(count)]:
            tensor.fill(1)


def lines_run(job, *arguments):
    counter = itertools.count()

    def trace(*_):
        next(counter)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        job(*arguments)
    finally:
        sys.settrace(before)
    return next(counter)


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize(
    "job",
    [
        *(exports, stand_ins, adoptions_with_queues, exports_on_short_lived_queues),
        *(chained_concats, tiles_and_whole, samples, transfers, spills),
    ],
)
def test_steps_are_linear(fresh, paths, job):
    manager = fresh(paths=paths)
    job(manager, 10)
    small, large = (lines_run(job, manager, count) for count in (75, 300))
    assert large < 5.5 * small
