"""NVIDIA crashes when it releases one of two overlapping sub-buffers, so there never are two."""

import model
import numpy as np
import pyopencl as cl
import pytest
from oracle import assert_same

import memruntime as mr
from memruntime.device import driver

SUM = """
kernel void sum(global float *out, global const float *a, global const float *b, int n) {
    out[get_global_id(0)] = a[get_global_id(0) % n] + b[get_global_id(0) % n];
}
"""


class Sum(mr.Kernel):
    def setup(self, context, inputs, size):
        return mr.Requirements(mr.Layout(size, "f4"))

    def run(self, context, outputs, inputs, size):
        count = min(each.size for each in inputs)
        context.compile(SUM).sum(size, outputs[0], *inputs, count, local_size=1)


@pytest.fixture
def overlaps(monkeypatch):
    """Pairs of sub-buffers that overlapped, however briefly."""
    live, found, create = {}, [], driver.create_sub_buffer

    class Mark:
        def __del__(self):
            del live[id(self)]

    def marked(parent, start, size):
        new = parent.int_ptr, start, start + size
        others = live.copy().values()
        found.extend((a, new) for a in others if a[0] == new[0] and a[1] < new[2] and start < a[2])
        handle = create(parent, start, size)
        handle.mark = Mark()
        live[id(handle.mark)] = new
        return handle

    monkeypatch.setattr(driver, "create_sub_buffer", marked)
    return found


def launch_on_parts(manager):
    data = np.arange(1024, dtype="f4")
    whole, out, kernel = manager.asarray(data), manager.empty(512, "f4"), manager.compile(SUM).sum
    exported = whole.to_pyopencl()
    kernel(512, out, whole[256:768], whole[512:], 512)
    del exported
    kernel(512, out, whole, whole[512:], 512)
    kernel(512, out, whole[256:768], whole[512:], 512)
    assert_same(out, data[256:768] + data[512:])


def test_launches(fresh, overlaps):
    launch_on_parts(fresh(paths="gpu"))
    assert not overlaps


def test_the_check_can_fail(fresh, overlaps):
    if not fresh().paths.shared_memory:
        pytest.skip("only a CPU driver is known to survive this")
    launch_on_parts(fresh(paths="gpu,lone_sub_buffers=0"))
    assert overlaps


def test_graphs(fresh, overlaps):
    manager, values = fresh(paths="gpu"), [np.arange(256, dtype="f4")]
    graph = mr.Graph().upload(0, 256)
    for id, size in enumerate([1024, 256, 2048, 512, 256, 768], 1):
        graph.call(Sum(), [id - 1, id - 1], id, size)
        values.append(2 * np.resize(values[-1], size))
    graph.call(mr.concat, [5, 6], "both").call(Sum(), [5, "both"], "out", 256).download("out")
    for _ in range(2):
        with graph.compile(manager) as compiled:
            for _ in range(2):
                assert_same(compiled.run([values[0]])["out"], 2 * values[5])
        launch_on_parts(manager)
    assert not overlaps


def test_random_operations(fresh, overlaps):
    model.run(fresh(paths="gpu"), model.FEW_FORMATS, 3000, seed=1000)
    assert not overlaps


def test_another_queue_gets_none_of_a_buffer_that_has_other_tensors(fresh):
    manager, data = fresh(paths="gpu"), np.arange(300, dtype="f4")
    neighbour = manager.asarray(data)
    tensor, queue = manager.asarray(data), cl.CommandQueue(manager.context)
    for view in (tensor[128:], tensor):
        with view.handle(queue) as raw:
            whole = raw.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or raw
            assert whole.size < 2 * data.nbytes
    del raw, whole, neighbour
    assert_same(tensor, data)
    assert manager.allocator().stats().requested_bytes == data.nbytes


@pytest.mark.filterwarnings("ignore::memruntime.LeakWarning")
@pytest.mark.parametrize("debug", [False, True])
def test_a_slab_that_is_full_of_them(fresh, overlaps, debug):
    manager = fresh(paths="gpu", debug=debug)
    kernel, data = manager.compile(SUM).sum, np.arange(256, dtype="f4").reshape(8, 8, 4)
    crowd = [manager.asarray(data) for _ in range(40)]
    for each in crowd:
        kernel(256, each, each, each, 256)
    model.run(manager, model.FEW_FORMATS, 1500, seed=2000)
    for each in crowd:
        texture = each.storage.view((4, 8, 4), "f4", "global.texture", 512).fill(1)
        kernel(128, each[:4], each[4:], each[4:], 128)
        assert_same(crowd[0].copy_from(each)[:4], np.full(texture.shape, 2, "f4"))
    assert not overlaps
