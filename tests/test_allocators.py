"""Allocators on a device: lifetimes, the limit, pyopencl's clients and debug mode."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from oracle import TEXTURE, assert_same, random_bits

import memruntime as mr
from memruntime.storage import debug

MIB = 1 << 20
KINDS = ["pooled", "naive"]


@pytest.mark.parametrize("kind", KINDS)
def test_memory_lives_as_long_as_its_last_view(fresh, kind):
    manager = fresh()
    allocator = manager.allocator(kind)
    assert allocator is manager.allocator(kind)
    data = random_bits(np.random.default_rng(0), (5, 7), "f4")
    view = allocator.alloc((5, 7), "f4").view((5, 7), "f4").copy_from(data)[1:]
    allocator.alloc(140).view(140, "u1").fill(0)
    assert allocator.stats().requested_bytes == 140
    assert_same(view, data[1:])
    del view
    allocator.trim()
    stats = allocator.stats()
    assert (stats.requested_bytes, stats.reserved_bytes, stats.allocations) == (0, 0, 2)
    assert stats.peak_requested_bytes == 280
    assert stats.driver_allocations == (1 if kind == "pooled" else 2)


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_release(fresh, scope):
    manager = fresh()
    with manager.zeros((5, 7, 3), "u1", scope).storage as storage:
        view = storage.view((5, 7, 3), "u1", scope)
    assert manager.allocator().stats().live_blocks == 0
    storage.release()
    uses = [view.numpy, lambda: view.fill(1), lambda: view[0], lambda: storage.view(1, "u1")]
    uses += [view.to_pyopencl, lambda: view.copy_from(np.zeros((5, 7, 3), "u1"))]
    for use in uses:
        with pytest.raises(mr.StateError, match="released"):
            use()


def test_a_lone_texture_costs_one_image(fresh):
    manager = fresh()
    data = random_bits(np.random.default_rng(0), (9, 7, 3), "u1")
    texture = manager.asarray(data, scope=TEXTURE)
    assert_same(texture[2:, ::2], data[2:, ::2])
    stats = manager.allocator().stats()
    assert (stats.requested_bytes, stats.reserved_bytes) == (9 * 7 * 3, 9 * 7 * 4)
    assert manager.empty((0, 7, 3), "u1", TEXTURE).numpy().shape == (0, 7, 3)
    assert manager.allocator().stats().driver_allocations == 1


def test_images_that_nothing_views_go_back(fresh):
    manager = fresh()
    storage = manager.allocator().alloc(100_000)
    for width in range(101, 301, 2):
        storage.view((50, width), "f4" if width < 200 else "u1", TEXTURE).fill(7)
    assert manager.allocator().stats().mirror_bytes <= 400_000
    manager.allocator().trim()
    assert manager.allocator().stats().image_bytes == 0
    assert_same(storage.view((50, 299), "u1"), np.full((50, 299), 7, "u1"))


def test_a_stream_of_photos_stays_small(fresh):
    manager = fresh()
    pixels = random_bits(np.random.default_rng(0), (1400 * 1400 * 3,), "u1")
    for side in np.random.default_rng(1).permutation(np.arange(601, 1400, 40)).tolist():
        manager.asarray(pixels[: side * side * 3].reshape(side, side, 3), scope=TEXTURE)
    stats = manager.allocator().stats()
    assert stats.peak_reserved_bytes <= 2 * stats.peak_requested_bytes + 6 * MIB


def test_the_limit_covers_every_allocator_and_images(fresh):
    manager = fresh(limit=64 * MIB)
    pooled, naive = manager.allocator(), manager.allocator("naive")
    pooled.alloc(40 * MIB)
    small = pooled.alloc(2 * MIB)
    pooled.alloc(60 * MIB)
    del small
    texture = manager.empty((1000, 2001, 4), "f4", TEXTURE)
    held = naive.alloc(30 * MIB, name="weights")
    before = pooled.stats().requested_bytes
    with pytest.raises(MemoryError) as caught:
        pooled.alloc(8 * MIB)
    assert isinstance(caught.value, mr.OutOfMemoryError)
    for fact in ("8.0 MiB", "limit of 64.0 MiB", "30.0 MiB 'weights'", "30.5 MiB"):
        assert fact in str(caught.value)
    with pytest.raises(mr.OutOfMemoryError):  # three channels never lie over a buffer
        texture.storage.view((1000, 2001, 3), "f4", TEXTURE)
    assert pooled.stats().requested_bytes == before
    held.release()
    assert pooled.alloc(8 * MIB).nbytes == 8 * MIB


def test_garbage_is_collected_before_giving_up(fresh):
    manager = fresh(limit=8 * MIB)
    cycle = [manager.empty(6 * MIB, "u1")]
    cycle.append(cycle)
    del cycle
    assert manager.empty(7 * MIB, "u1").nbytes == 7 * MIB


@pytest.mark.parametrize("paths", ["", "gpu,eager", "plain"])
def test_downloads_work_at_the_limit(fresh, paths):
    data = random_bits(np.random.default_rng(0), (256, 200, 3), "u1")
    manager = fresh(limit=4 * MIB, paths=paths)
    allocator = manager.allocator("naive")
    storage = allocator.alloc(data.nbytes)
    buffer, texture = storage.view(data.shape, "u1"), storage.view(data.shape, "u1", TEXTURE)
    texture.copy_from(data)
    ballast = allocator.alloc(4 * MIB - allocator.stats().reserved_bytes)
    assert_same(texture[::-1, :, 1], data[::-1, :, 1])
    assert_same(texture, data)
    assert_same(buffer.T, data.T)
    del ballast


def test_more_than_the_largest_allocation_is_refused_with_the_number(manager):
    largest = manager.device.max_mem_alloc_size
    with pytest.raises(mr.OutOfMemoryError, match=str(largest)):
        manager.empty(largest + 1, "u1")


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_pyopencl_arrays_run_on_the_allocator(fresh):
    manager = fresh()
    allocator, data = manager.allocator(), np.arange(1000, dtype="i4")
    a = cla.to_device(manager.queue, data, allocator=allocator)
    b = cla.zeros(manager.queue, 1000, "i4", allocator=allocator) + a * 2
    assert cla.sum(b).get() == 2 * data.sum()
    assert_same(cla.cumsum(b).get(), np.cumsum(2 * data, dtype="i4"))
    assert cla.empty(manager.queue, 0, "f4", allocator=allocator).size == 0
    assert allocator.stats().requested_bytes == 8000
    del a, b
    assert allocator.stats().requested_bytes == 0


def test_what_pyopencl_gets_can_be_copied_to_an_image(manager):
    data, queue = random_bits(np.random.default_rng(0), (3, 5, 4), "f4"), manager.queue
    _first, source, target = (manager.allocator()(data.nbytes) for _ in range(3))
    assert source.size >= data.nbytes
    format = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    image = cl.create_image(manager.context, cl.mem_flags.READ_WRITE, format, (5, 3))
    cl.enqueue_copy(queue, source, data)
    cl.enqueue_copy(queue, image, source, offset=0, origin=(0, 0), region=(5, 3))
    cl.enqueue_copy(queue, target, image, offset=0, origin=(0, 0), region=(5, 3))
    assert_same(manager.adopt(target, data.shape, "f4"), data)


@pytest.mark.parametrize(
    ("size", "error"), [(-1, ValueError), (1.5, TypeError), ((2, 3), TypeError), ("9", TypeError)]
)
def test_bad_sizes(manager, size, error):
    with pytest.raises(error) as caught:
        manager.allocator().alloc(size)
    assert isinstance(caught.value, mr.Error)


def test_debug_mode_poisons_and_names_leaks(fresh):
    manager = fresh(debug=True)
    tensor = manager.empty(100, "u1")
    assert_same(tensor, np.full(100, debug.NEW, "u1"))
    assert_same(manager.empty((3, 5), "u1", TEXTURE), np.full((3, 5), debug.NEW, "u1"))
    freed = manager.zeros(100, "u1")
    block, seen = freed.storage.block, np.zeros(100, "u1")
    del freed
    manager.allocator().validate()
    cl.enqueue_copy(manager.queue, seen, block.slab.buffer, src_offset=block.offset)
    assert_same(seen, np.full(100, debug.FREED, "u1"))
    with pytest.warns(mr.LeakWarning, match=r"100 B from .*test_allocators.py:\d+"):
        manager.close()


@pytest.mark.out_of_bounds
def test_debug_mode_catches_an_overrun(fresh):
    manager = fresh(debug=True)
    program = manager.compile("kernel void ones(global int *out) { out[get_global_id(0)] = 1; }")
    tensor, neighbour = manager.empty(128, "i4"), manager.zeros(4, "i4")
    program.ones(128, tensor)
    with pytest.raises(
        mr.CorruptionError, match=r"'out'.*ones wrote up to 12 bytes past.*test_alloc"
    ):
        program.ones(131, tensor)
    assert not neighbour.numpy().any()
    del tensor, neighbour
