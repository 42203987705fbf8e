"""One contract for every pool, and then the pooled policy. None of this needs a device."""

import threading

import numpy as np
import pytest

import memruntime as mr
from memruntime.allocators.blocks import NoBacking, Request
from memruntime.allocators.budget import Budget
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.slabset import SlabSet

MIB = 1 << 20


@pytest.fixture(params=[Pool, PooledPool])
def kind(request):
    return request.param


def image(width, height, channels=4):
    return Request(width * height * channels, width * height * 4, (width, height))


def churn(pool, seed, steps):
    rng, live = np.random.default_rng(seed), []
    for _ in range(steps):
        if live and rng.random() < 0.48:
            pool.give(live.pop(rng.integers(len(live))))
        elif rng.random() < 0.15:
            live.append(pool.take(image(*rng.choice([10, 300, 900], 2).tolist())))
        else:
            live.append(pool.take(int(rng.choice([0, 1, 4096, 2 ** rng.uniform(0, 25)]))))
        yield live


def test_the_books_add_up(kind):
    pool, peak = kind(), 0
    for step, live in enumerate(churn(pool, 0, 1500)):
        peak = max(peak, sum(block.charged for block in live))
        if step % 7 == 0:
            pool.validate()
            stats = pool.stats()
            assert stats.requested_bytes == sum(block.charged for block in live)
            assert stats.peak_requested_bytes == peak
            assert stats.reserved_bytes == pool.reserved == sum(s.size for s in pool.slabs.values())
    for block in live:
        pool.give(block)
    pool.trim()
    assert pool.reserved == 0
    pool.reset_peaks()
    assert pool.stats().peak_reserved_bytes == 0


def test_threads(kind):
    pool = kind()

    def work(seed):
        *_, live = churn(pool, seed, 1500)
        for block in live:
            pool.give(block)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pool.validate()
    assert pool.stats().live_blocks == 0


def test_taking_and_giving_from_inside_an_allocation(kind):
    inner = []

    class Interrupted(NoBacking):
        def create(self, size, image):
            if not inner:
                inner.append(None)
                pool.give(pool.take(50))
                inner.append(pool.take(100))
            return super().create(size, image)

    pool = kind(Interrupted())
    outer = pool.take(1000)
    pool.validate()
    assert pool.stats().requested_bytes == 1100
    assert inner[1].slab is not outer.slab


def test_the_largest_allocation_is_not_rounded_past(kind):
    pool = kind(max_slab=5 * MIB + 3)
    assert pool.take(5 * MIB + 3).slab.size == 5 * MIB + 3
    with pytest.raises(mr.OutOfMemoryError, match=str(5 * MIB + 3)):
        pool.take(5 * MIB + 4)
    pool.validate()


def test_the_limit_can_be_used_to_the_byte(kind):
    pool = kind(budget=Budget(1001))
    block = pool.take(1001)
    with pytest.raises(mr.OutOfMemoryError):
        pool.take(1)
    pool.give(block)
    pool.give(pool.take(1000))
    pool.validate()


def test_an_interrupt_leaves_the_pool_whole(monkeypatch):
    pool = PooledPool()
    kept = [pool.take(size) for size in (1000, 2000, 3000)]
    pool.give(kept.pop(1))

    def interrupted(self, slab, start, size):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SlabSet, "open", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pool.take(500)
    pool.validate()
    assert pool.take(2000).offset == 1024


def test_validate_notices_an_overlap():
    pool = PooledPool()
    first, second = pool.take(512), pool.take(512)
    second.offset = first.offset
    with pytest.raises(mr.CorruptionError, match="overlap"):
        pool.validate()


def network_pass(pool, scale):
    """Layers whose activations shrink, with a skip connection and a short-lived workspace each."""
    previous = pool.take(3 * scale)
    for width in (64, 64, 32, 96, 32, 16, 48, 16, 8, 8):
        workspace, small = pool.take(width * scale // 3), pool.take(width * 4)
        output = pool.take(width * scale)
        for block in (workspace, previous, small):
            pool.give(block)
        previous = output
    pool.give(previous)


def test_a_fixed_loop_stops_allocating():
    pool = PooledPool()
    for _ in range(12):
        network_pass(pool, 77_777)
    warm = pool.driver_allocations
    for _ in range(50):
        network_pass(pool, 77_777)
    assert pool.driver_allocations == warm


def test_a_small_block_does_not_pin_a_huge_slab():
    pool = PooledPool()
    pool.give(pool.take(512 * MIB))
    pool.take(100)
    pool.trim()
    assert pool.reserved <= MIB


@pytest.mark.parametrize("channels", [3, 4])
def test_photos_that_all_differ_are_evicted(channels):
    pool = PooledPool()
    for step, height in enumerate(np.random.default_rng(0).integers(300, 3000, 300).tolist()):
        pool.give(pool.take(image(1000 + step, height, channels)))
    assert pool.peak_reserved <= 2 * pool.peak_requested + MIB


def test_empty_slabs_and_idle_images_share_a_budget():
    pool = PooledPool()
    for step, height in enumerate(np.random.default_rng(0).integers(300, 3000, 300).tolist()):
        photo = image(1000 + step, height)
        pool.give(pool.take(photo if step % 5 else photo.length))
    assert pool.peak_reserved <= 2 * pool.peak_requested + MIB


def test_a_huge_empty_slab_does_not_keep_a_loop_of_images_cold():
    pool = PooledPool()
    pool.give(pool.take(4096 * MIB))
    for turn in range(20):
        if turn == 2:
            warm = pool.driver_allocations
        for shape in image(100, 900, 4), image(900, 100, 4):
            pool.give(pool.take(shape))
    assert pool.driver_allocations == warm


@pytest.mark.parametrize("count", [2, 12])
def test_shapes_that_come_back_stay_until_they_stop(count):
    pool = PooledPool()
    shapes = [image(1000 + k, 3000 - k, 3) for k in range(count)]
    for turn in range(20):
        if turn == 2:
            warm = pool.driver_allocations
        for shape in shapes:
            pool.give(pool.take(shape))
    assert pool.driver_allocations == warm
    for step in range(4 * count):
        pool.give(pool.take(image(2000 + step, 1400, 3)))
    assert pool.reserved <= 2 * pool.peak_requested + MIB
