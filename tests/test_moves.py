"""Pools over a backing of real bytes, which checks every call that it gets."""

import itertools
import statistics
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from memruntime.allocators.blocks import FIXED, WHOLE, NoBacking, Request, Slab
from memruntime.allocators.budget import Budget
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.replay import replay
from memruntime.allocators.traces import Trace, read_trace
from memruntime.errors import OutOfMemoryError

KIB, MIB = 1 << 10, 1 << 20
GRAIN = 512  # the fake memory has one number for this many bytes
TRACES = sorted((Path(__file__).parent / "data" / "traces").glob("*.csv"))


class Memory(Slab):
    def __init__(self, size, image=None):
        super().__init__(size, image)
        self.cells = np.zeros(-(-size // GRAIN), np.int32)


def cells(slab, offset, block):
    return slab.cells[offset // GRAIN :][: -(-block.length // GRAIN)]


class Driver:
    """It has `capacity` bytes, and gets released ones back only when it is waited for."""

    def __init__(self, capacity=1 << 60):
        self.capacity, self.slabs, self.movable = capacity, set(), True
        self.lingering = self.peak = self.waits = self.trips = 0

    @property
    def used(self):
        return sum(slab.size for slab in self.slabs) + self.lingering

    def create(self, size, image):
        if self.used + size > self.capacity:
            raise OutOfMemoryError("the driver refused")
        self.peak = max(self.peak, self.used + size)
        self.slabs.add(slab := Memory(size, image))
        return slab

    def release(self, slab):
        self.slabs.remove(slab)
        self.lingering += slab.size
        del slab.cells

    def collect(self, wait):
        if wait:
            self.lingering, self.waits = 0, self.waits + 1

    def may_move(self):
        return self.movable

    def move(self, block, slab, offset):
        assert self.movable and not block.is_fixed
        assert slab is not block.slab or abs(offset - block.offset) >= block.size
        cells(slab, offset, block)[:] = cells(block.slab, block.offset, block)

    def to_host(self, block):
        assert self.movable and not block.is_fixed
        self.trips += 1
        stand_in = Memory(block.size)
        cells(stand_in, 0, block)[:] = cells(block.slab, block.offset, block)
        return stand_in


class User:
    """Writes different numbers into every block, and checks them."""

    def __init__(self, pool):
        self.pool, self.marks, self._count = pool, {}, itertools.count(1)

    def take(self, key):
        block = self.pool.take(key)

        with self.pool.lock:
            mine = cells(block.slab, block.offset, block)
            self.marks[block] = mine[:] = np.arange(len(mine)) * 4099 + next(self._count)
        return block

    def give(self, block):
        self.check([block])
        del self.marks[block]
        self.pool.give(block)

    def check(self, blocks=None):
        with self.pool.lock:
            for block in blocks or self.marks:
                assert np.array_equal(cells(block.slab, block.offset, block), self.marks[block])


def bounded(bound, size):
    """A pool that either its limit or its driver holds to `size` bytes."""
    if bound == "limit":
        return PooledPool(Driver(), budget=Budget(size))
    return PooledPool(Driver(size))


@pytest.fixture(params=["limit", "driver"])
def bound(request):
    return request.param


def scaled(path, factor):
    trace = read_trace(path)
    return Trace(trace.ids, trace.lower, trace.upper, (trace.size * factor).astype(np.int64) + 1)


def scattered(pool, count=16, size=64 * KIB):
    """Every other block of one full slab is left live."""
    user = User(pool)
    user.give(user.take(count * size))
    blocks = [user.take(size) for _ in range(count)]
    for block in blocks[1::2]:
        user.give(block)
    return user, blocks[::2]


@pytest.mark.parametrize("factor", [1, 16, 0.3])
def test_recorded_runs_waste_little_and_move_little(factor):
    ratios = []
    for path in TRACES:
        trace, pool = scaled(path, factor), PooledPool()
        replay(trace, pool.take, pool.give)
        ratios.append(pool.peak_reserved / pool.peak_requested)
        assert pool.driver_allocations <= 0.03 * len(trace)
        assert pool.moved_bytes <= 0.05 * trace.size.sum()
    assert max(ratios) <= 1.12 and statistics.geometric_mean(ratios) <= 1.04


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_a_run_fits_just_above_its_peak(path, bound):
    trace, naive = read_trace(path), Pool()
    replay(trace, naive.take, naive.give)
    size = int(1.03 * naive.peak_requested) + MIB
    user = User(pool := bounded(bound, size))
    replay(trace, user.take, user.give)
    assert pool.peak_reserved == pool.backing.peak <= size


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_a_loop_settles(path):
    trace, pool, counts = read_trace(path), PooledPool(), []
    rows = np.argsort(trace.lower)[:1000]
    lap = Trace(trace.ids[:1000], trace.lower[rows], trace.upper[rows], trace.size[rows])
    for _ in range(16):
        replay(lap, pool.take, pool.give)
        counts.append((pool.moves, pool.driver_allocations))
    assert counts[10] == counts[-1]


def test_three_blocks_fit_in_what_they_add_up_to(bound):
    user = User(bounded(bound, 2 * MIB))
    for _ in range(3):
        user.take(600_000)
    user.check()


def test_small_results_do_not_pin_a_large_slab(bound):
    user = User(bounded(bound, 256 * MIB))
    for size in (100, 120, 140):
        user.give(user.take(size * MIB))
        user.take(4 * MIB)
    user.take(240 * MIB)
    user.check()
    user.pool.validate()


@pytest.mark.parametrize("placement", [FIXED, WHOLE])
def test_nor_do_fixed_ones(placement):
    user = User(bounded("limit", 256 * MIB))
    for size in (100, 120, 140):
        user.give(user.take(Request(size * MIB, size * MIB, None, placement)))
        user.take(Request(4 * MIB, 4 * MIB, None, placement))
    user.take(240 * MIB)
    stats = user.pool.stats()
    assert (stats.fixed_bytes, stats.fixed_reserved_bytes, stats.moves) == (12 * MIB, 12 * MIB, 0)


def test_with_no_room_at_all_bytes_pass_through_the_host(bound):
    user, _ = scattered(pool := bounded(bound, MIB))
    user.take(Request(MIB // 2, MIB // 2, (256, 512)))
    user.check()
    assert pool.backing.trips and not pool.stranded and pool.reserved == MIB


@pytest.mark.parametrize("pinned", [0, 7])
def test_blocks_gather_around_a_pinned_one(bound, pinned):
    user, blocks = scattered(bounded(bound, MIB))
    blocks[pinned].pins = 1
    place = blocks[pinned].slab, blocks[pinned].offset
    user.take(7 * 64 * KIB)
    user.check()
    user.pool.validate()
    assert (blocks[pinned].slab, blocks[pinned].offset) == place


def test_a_block_cut_to_fit_the_limit_leaves_no_odd_hole():
    pool = PooledPool(Driver(), budget=Budget(MIB + 1001))
    large, odd = pool.take(MIB), pool.take(1001)
    pool.give(large)
    pool.take(512).pins = 1
    with pytest.raises(OutOfMemoryError):
        pool.take(Request(MIB // 2, MIB // 2, None, WHOLE))
    pool.take(512)
    pool.validate()
    assert odd.size == 1001


def test_the_naive_pool_gets_what_the_pooled_one_wastes():
    user, _ = scattered(pool := bounded("limit", MIB))
    Pool(Driver(), budget=pool.budget).take(MIB // 2)
    user.check()


def test_nothing_moves_when_the_backing_forbids_it_or_it_is_no_use():
    user, _ = scattered(pool := bounded("limit", MIB))
    with pytest.raises(OutOfMemoryError):
        user.take(MIB // 2 + 1)
    pool.backing.movable = False
    with pytest.raises(OutOfMemoryError):
        user.take(MIB // 2)
    pool.trim()
    assert pool.moves == 0


def test_trim_compacts():
    user, _ = scattered(pool := PooledPool(Driver()))
    pool.trim(compact=False)
    assert pool.held == MIB
    pool.trim()
    user.check()
    assert pool.held == pool.stats().moved_bytes == MIB // 2


def test_stranded_blocks_keep_their_bytes_until_there_is_room():
    user, blocks = scattered(pool := PooledPool(driver := Driver(MIB)))
    driver.capacity = 0
    with pytest.raises(OutOfMemoryError):
        user.take(Request(100, 100, None, WHOLE))
    assert set(pool.stranded) == set(blocks)
    user.give(blocks.pop())
    with pytest.raises(OutOfMemoryError):
        pool.restore()
    pool.validate()
    driver.capacity = MIB
    pool.restore()
    user.check()
    assert not pool.stranded and pool.stats().requested_bytes == 7 * 64 * KIB


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("room", [MIB, 4 * MIB])
def test_an_interrupt_at_any_line_loses_nothing(pinned, room):
    def interrupt(frame, event, argument):
        if Path(frame.f_code.co_filename).parent.name != "allocators":
            return None
        # Tracing can raise inside a `finally` that has no call, which a signal cannot.
        if (
            event == "line"
            and frame.f_code.co_name not in ("_serve", "_change")
            and next(lines) == target
        ):
            raise KeyboardInterrupt
        return interrupt

    target = 0
    while True:
        user, blocks = scattered(pool := bounded("limit", room), 6, 170 * KIB)
        blocks[0].pins, lines, tracer = int(pinned), itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            pool.take(Request(500 * KIB, 500 * KIB, None if pinned else (5, 5)))
            pool.trim()
            break
        except KeyboardInterrupt:
            target += 3
        finally:
            sys.settrace(tracer)
        user.check()
        assert {block for block in blocks if not block.slab.address} <= set(pool.stranded)
        pool.restore()
        pool.validate()
        user.check()
        assert pool.backing.slabs == set(pool.slabs.values())
    assert target > 100


def test_a_move_that_fails_leaves_the_block_where_it_was(monkeypatch):
    user, _ = scattered(pool := PooledPool(Driver()))
    monkeypatch.setattr(pool.backing, "move", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pool.trim()
    user.check()
    pool.validate()
    assert pool.held == MIB


def mixed_work(user, seed, steps):
    rng, live = np.random.default_rng(seed), []
    for _ in range(steps):
        size, dice = int(2 ** rng.uniform(5, 22)), rng.random()
        if live and dice < 0.4:
            block = live.pop(rng.integers(len(live)))
            block.pins = 0
            user.give(block)
        elif live and dice < 0.44:
            with user.pool.lock:
                block = live[rng.integers(len(live))]
                if block.slab.address and (dice < 0.43 or not user.pool.detach(block)):
                    block.pins ^= 1
        elif dice < 0.45:
            user.pool.trim()
        else:
            keys = [size] * 6 + [Request(0, size), Request(size, size, alignment=3 * 4096)]
            keys += [Request(size, size, None, kind) for kind in (FIXED, WHOLE)]
            try:
                live.append(user.take(keys[rng.integers(len(keys))]))
            except OutOfMemoryError:
                for block in live[:4]:
                    block.pins = 0
                    user.give(live.pop(0))
        yield


@pytest.mark.parametrize("seed", range(4))
def test_mixed_work_keeps_every_byte(bound, seed):
    user = User(pool := bounded(bound, 12 * MIB))
    for step, _ in enumerate(mixed_work(user, seed, 1500)):
        if step % 20 == 0:
            pool.validate()
            user.check()
    assert pool.moves and pool.peak_reserved == pool.backing.peak <= 12 * MIB


def test_threads_keep_every_byte():
    user, done = User(pool := bounded("limit", 24 * MIB)), []
    threads = [
        threading.Thread(target=lambda seed=seed: done.append(list(mixed_work(user, seed, 600))))
        for seed in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pool.validate()
    user.check()
    assert len(done) == 4 and pool.moves


@pytest.mark.parametrize("seed", range(4))
def test_movable_blocks_fit_whenever_they_add_up(bound, seed):
    rng, user = np.random.default_rng(seed), User(bounded(bound, 8 * MIB))
    for size in (GRAIN * (2 ** rng.uniform(0, 13, 400)).astype(int)).tolist():
        while sum(block.size for block in user.marks) + size > 8 * MIB:
            user.give(list(user.marks)[rng.integers(len(user.marks))])
        user.take(size)
    user.check()


@pytest.mark.parametrize("kind", [Pool, PooledPool])
def test_released_slabs_count_until_the_driver_has_them(kind):
    pool = kind(driver := Driver())
    for step in range(40):
        pool.give(pool.take((64 + step) * MIB))
    assert pool.peak_reserved == driver.peak <= 1.04 * pool.peak_requested
    pool.trim()
    stats, waits = pool.stats(), driver.waits
    assert stats.reserved_bytes == stats.idle_bytes == driver.lingering > 0
    driver.lingering = MIB
    pool.take(MIB)
    assert driver.waits == waits  # far below the peak, nothing waits


def test_what_lingers_in_another_pool_counts_against_the_limit():
    naive = Pool(first := Driver(), budget=Budget(3 * MIB))
    naive.give(naive.take(2 * MIB))
    pooled = PooledPool(Driver(), budget=naive.budget)
    pooled.take(2 * MIB)
    assert (first.lingering, naive.budget.reserved) == (0, 2 * MIB)


@pytest.mark.parametrize("kind", [Pool, PooledPool])
def test_a_freed_block_is_left_alone_while_it_is_pinned(kind):
    pool = kind(Driver())
    block = pool.take(MIB)
    block.pins = 1
    pool.give(block)
    pool.trim()
    assert pool.take(MIB).slab is not block.slab and block.slab in pool.backing.slabs
    block.pins = 0
    pool.trim()
    assert pool.held == MIB


def test_a_detached_block_has_its_slab_until_it_is_freed():
    pool = PooledPool()
    pool.give(pool.take(1100 * KIB))
    block = pool.take(MIB)
    assert not block.has_slab and pool.detach(block) and block.has_slab
    small = pool.take(100)
    assert small.slab is not block.slab and not pool.detach(small)
    pool.give(block)
    again = pool.take(MIB)
    assert again.slab is block.slab and not again.has_slab
    pool.validate()


def test_whole_buffers_of_changing_sizes_are_snug_and_mostly_reused():
    pool = PooledPool(whole=True)
    for size in np.random.default_rng(0).integers(MIB, 64 * MIB, 1000).tolist():
        block = pool.take(size)
        assert block.has_slab and block.offset == 0 and block.slab.size <= 1.51 * size
        pool.give(block)
    assert pool.driver_allocations < 150 and pool.peak_reserved <= 3.2 * pool.peak_requested


@pytest.mark.parametrize("whole", [False, True])
def test_a_growing_cache_takes_twice_its_size(whole):
    pool = PooledPool(whole=whole)
    cache = pool.take(MIB)
    for _ in range(1000):
        rows = pool.take(40_000)
        old, cache = cache, pool.take(cache.length + rows.length)
        pool.give(old)
        pool.give(rows)
    assert pool.peak_reserved <= (2.4 if whole else 2.1) * cache.length
    assert pool.driver_allocations < 400


def test_thousands_of_tiny_blocks_are_not_moved_for_little():
    pool = PooledPool(NoBacking())
    for block in [pool.take(512) for _ in range(20_000)][::2]:
        pool.give(block)
    pool.take(8 * MIB)
    assert pool.moves < 100
