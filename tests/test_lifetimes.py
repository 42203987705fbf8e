"""Memory lives exactly as long as something needs it, whatever goes first and on whichever thread."""

import contextlib
import gc
import mmap
import os
import sys
import threading
import time
import weakref

import isolated
import model
import numpy as np
import psutil
import pyopencl as cl
import pytest
from isolated import MIB, ROUNDS, SLOW_KERNEL
from oracle import TEXTURE, assert_same, random_bits, read_by_kernel

import memruntime as mr
from memruntime.device import driver

KINDS = ["pooled", "naive"]
ADD = """
kernel void add(global uint *target, global const uint *source, uint amount) {
    target[get_global_id(0)] = source[get_global_id(0)] + amount;
}
"""


def words(shape, seed=0):
    return random_bits(np.random.default_rng(seed), shape, "uint32")


def stored(allocator, data, scope="global"):
    storage = allocator.alloc(data.nbytes)
    return storage.view(data.shape, data.dtype, scope).copy_from(data)


def live_blocks(manager):
    for kind in KINDS:
        manager.allocator(kind).validate()
    return sum(manager.allocator(kind).stats().live_blocks for kind in KINDS)


@pytest.fixture
def no_collector(no_collector):
    """Nor any garbage from before."""
    gc.collect()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["drop", "release", "trim"])
def test_a_tensor_goes_while_commands_are_queued(any_manager, kind, ending):
    allocator, data = any_manager.allocator(kind), words((512, 256, 4))
    slowly = any_manager.compile(SLOW_KERNEL).slowly
    source, between = stored(allocator, data), stored(allocator, ~data)
    result = any_manager.empty(data.shape, "uint32", TEXTURE)
    slowly(1, between, source, data.size, ROUNDS)
    result.copy_from(between.storage.view(data.shape, "uint32", TEXTURE))
    if ending == "release":
        source.storage.release()
        between.storage.release()
    else:
        del source, between
    if ending == "trim":
        allocator.trim()
    successors = [stored(allocator, np.zeros_like(data)) for _ in range(2)]
    assert_same(result.numpy(), data + 1)
    assert not any(successor.numpy().any() for successor in successors)


@pytest.mark.parametrize(("scope", "channels"), [("global", 4), (TEXTURE, 4), (TEXTURE, 3)])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_host_source_goes_while_commands_are_queued(any_manager, scope, channels, pinned):
    data, busy = words((40, 50, channels)), any_manager.zeros(1, "uint32")
    slowly = any_manager.compile(SLOW_KERNEL).slowly
    for order in (lambda array: array, lambda array: array[::-1].transpose(1, 0, 2)):
        tensor = any_manager.empty(order(data).shape, "uint32", scope)
        source = (any_manager.pinned_empty if pinned else np.empty)(data.shape, "uint32")
        source[...] = data
        slowly(1, busy, busy, 1, ROUNDS)
        tensor.copy_from(order(source))
        source[...] = 0
        del source
        assert_same(tensor.numpy(), order(data))


@pytest.mark.parametrize("paths", ["", "plain"])
def test_kernels_on_parts_alternate_with_commands_on_the_whole(paths):
    isolated.run_alone(isolated.alternate_parts_and_whole, paths)


def test_adopted_host_memory_outlasts_queued_commands(manager):
    data = words(MIB // 4)
    pages = mmap.mmap(-1, data.nbytes)  # unmapped as it dies, so a late read is a crash
    pages[:] = data.tobytes()
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    source = manager.adopt(cl.Buffer(manager.context, flags, hostbuf=pages), dtype="uint32")
    result, alive = manager.empty(data.shape, "uint32"), weakref.ref(pages)
    manager.compile(SLOW_KERNEL).slowly(1, result, source, data.size, ROUNDS)
    del source, pages
    assert_same(result.numpy(), data + 1)
    manager.finish()
    assert alive() is None


def test_memory_is_not_reused_under_another_queue(fresh):
    manager, data = fresh(), words(1000)
    queue = cl.CommandQueue(manager.context)
    slowly = cl.Kernel(cl.Program(manager.context, SLOW_KERNEL).build(), "slowly")
    source, result = manager.asarray(data), manager.empty(data.shape, "uint32")
    with source.handle(queue) as reading, result.handle(queue) as writing:
        slowly(queue, (1,), (1,), writing, reading, np.uint32(data.size), np.uint32(ROUNDS))
    del source, reading
    manager.asarray(~data)
    assert_same(result.numpy(), data + 1)


@pytest.mark.parametrize("paths", ["", "gpu,eager,image_kernels=0"])
def test_closing_with_live_views_and_exports(paths):
    manager, data = mr.MemoryManager(paths=paths), words((64, 64, 4))
    buffer, texture = manager.asarray(data), manager.asarray(data, scope=TEXTURE)
    late, slowly = manager.empty(data.shape, "uint32"), manager.compile(SLOW_KERNEL).slowly
    hosts = [buffer.numpy(), np.from_dlpack(buffer.copy(), device="cpu")]
    exported, allocator, queue = late.to_pyopencl(), manager.allocator(), manager.queue
    with texture.handle() as image, buffer.copy().map() as mapped:
        slowly(1, late, buffer, data.size, ROUNDS)
        manager.close()
        assert_same(mapped, data)
        seen = np.empty_like(data)
        cl.enqueue_copy(queue, seen, image, origin=(0, 0), region=image.shape)
        assert_same(seen, data)
    manager.close()
    for use in (
        buffer.numpy,
        texture.numpy,
        texture.to_pyopencl,
        lambda: buffer.copy_from(data),
        lambda: buffer[0],
        lambda: allocator.alloc(data.nbytes),
        lambda: slowly(1, late, buffer, 1, 1),
    ):
        with pytest.raises(mr.StateError, match="closed"):
            use()
    for tensor in (buffer, texture, late):
        tensor.storage.release()
    assert_same(exported.get(), data + 1)
    assert all(np.array_equal(host, data) for host in hosts)
    del exported, hosts, image, mapped
    assert allocator.stats().reserved_bytes == 0


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_exit_with_work_in_flight(paths):
    isolated.run_alone(isolated.exit_with_work_in_flight, paths)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("paths", ["", "gpu"])
def test_fork(paths):
    isolated.run_alone(isolated.fork_while_busy, paths)


def use_everything(manager, add):
    """Returns what a program might still hold."""
    data = words((8, 64, 4))
    buffer, photo = manager.asarray(data), manager.asarray(data[..., :3], scope=TEXTURE)
    texture = buffer.storage.view(data.shape, "uint32", TEXTURE)
    add(data.size // 2, buffer[::2], stored(manager.allocator("naive"), data), 1)
    photo[...] = texture[..., 1:]
    with photo.handle(), buffer.map():
        pass
    with contextlib.suppress(mr.ArgumentError):
        add(4, buffer[1:], buffer[:-1], 1)
    exports = [photo.to_pyopencl(), np.from_dlpack(buffer, device="cpu"), texture.numpy()]
    return [buffer, photo, texture, manager.adopt(manager.allocator()(64)), *exports]


def test_memory_returns_without_the_collector(any_manager, no_collector):
    before = live_blocks(any_manager)
    held = use_everything(any_manager, any_manager.compile(ADD).add)
    assert live_blocks(any_manager) > before
    del held
    assert live_blocks(any_manager) == before


@pytest.mark.parametrize("paths", ["", "gpu,eager,image_kernels=0"])
def test_a_dropped_manager_goes_without_the_collector(manager, no_collector, paths):
    dropped = mr.MemoryManager(queue=manager.queue, paths=paths)
    held = use_everything(dropped, dropped.compile(ADD).add)
    parts = [dropped.allocator().pool, dropped._runtime, dropped._runtime.device]
    references = [weakref.ref(part) for part in parts]
    del dropped, held, parts
    assert [reference() for reference in references] == [None] * 3


class Garbage:
    """In a cycle from birth, and calls `finalise(held)` when it is collected."""

    def __init__(self, held, finalise=None):
        self.held, self.finalise, self.itself = held, finalise, self

    def __del__(self):
        if self.finalise is not None:
            self.finalise(self.held)


def test_memory_in_a_cycle_returns_when_it_is_collected(manager, no_collector):
    before = live_blocks(manager)
    Garbage(use_everything(manager, manager.compile(ADD).add))
    assert live_blocks(manager) > before
    gc.collect()
    assert live_blocks(manager) == before


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_a_finaliser_in_a_cycle_never_reaches_freed_memory(fresh, no_collector, scope):
    manager, data, outcomes = fresh(), words((4, 5, 4)), []

    def finalise(tensor):
        successor = manager.asarray(~data, scope=scope)
        try:
            outcomes.append(np.array_equal(tensor.numpy(), data))
        except mr.StateError:  # the Storage's own finaliser came first
            outcomes.append(True)
        tensor.storage.release()
        outcomes.append(np.array_equal(successor.numpy(), ~data))

    Garbage(manager.asarray(data, scope=scope), finalise)
    gc.collect()
    assert outcomes == [True, True]
    assert live_blocks(manager) == 0


@pytest.fixture
def collecting_in_allocations(monkeypatch, no_collector):
    """pyopencl itself runs the collector when the driver refuses memory."""

    def collecting(create):
        return lambda *args, **kwargs: (gc.collect(0), create(*args, **kwargs))[1]

    for name in ("create_buffer", "create_image", "create_svm"):
        monkeypatch.setattr(driver, name, collecting(getattr(driver, name)))


@pytest.mark.parametrize("paths", ["", "gpu,eager,image_kernels=0"])
def test_finalisers_allocate_and_free_inside_allocations(fresh, collecting_in_allocations, paths):
    manager, data, made = fresh(paths=paths), words((16, 64, 3)), []

    def finalise(tensor):
        tensor.storage.release()
        for scope in ("global", TEXTURE):
            made.extend(stored(manager.allocator(kind), data, scope) for kind in KINDS)
        manager.allocator().trim()
        assert_same(made[-1].numpy(), data)

    large = words((256, 512, 4))
    for make in (
        lambda: stored(manager.allocator(), large),
        lambda: stored(manager.allocator("naive"), large),
        lambda: manager.asarray(large, scope=TEXTURE),
        lambda: stored(manager.allocator(), large, TEXTURE),
    ):
        Garbage(manager.asarray(data), finalise)
        count = len(made)
        assert_same(make().numpy(), large)
        assert len(made) == count + 4
    while made:
        assert_same(made.pop().numpy(), data)
    assert live_blocks(manager) == 0


def test_a_finaliser_writes_a_storage_that_is_in_use(fresh, collecting_in_allocations):
    manager, data = fresh(paths="shared_images=0"), words((8, 5, 4))
    texture = manager.asarray(data, scope=TEXTURE)

    def finalise(storage):
        storage.view((4,), "uint32").fill(7)

    Garbage(texture.storage, finalise)
    flat = texture.storage.view((data.size,), "uint32")  # its buffer is allocated here
    data[0, 0] = 7
    assert_same(flat.numpy(), data.ravel())
    assert_same(read_by_kernel(texture), data)
    assert manager.allocator().stats().live_blocks == 2


@pytest.mark.parametrize("paths", ["", "gpu,image_kernels=0"])
def test_finalisers_during_threaded_transfers(paths):
    isolated.run_alone(isolated.finalise_during_transfers, paths)


@pytest.mark.large
def test_the_exit_waits_for_a_finaliser_on_a_thread_of_ours():
    isolated.run_alone(isolated.exit_during_a_finaliser_on_a_helper)


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_eight_threads(work):
    start, failures = threading.Barrier(8), []

    def run(lane):
        try:
            start.wait()
            work(lane)
        except BaseException as error:
            failures.append(error)

    # Daemons, so that a deadlock ends with the test's timeout.
    threads = [threading.Thread(target=run, args=(lane,), daemon=True) for lane in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def test_eight_threads_share_a_manager_and_a_kernel(any_manager, eager_switching):
    gc.collect()
    before, program = live_blocks(any_manager), any_manager.compile(ADD)
    common = any_manager.zeros((8, 4, 16, 4), "uint32")

    def work(lane):
        own = common.storage.view((4, 16, 4), "uint32", TEXTURE, common[lane].offset)
        for turn in range(60):
            data = words((4, 16, 4), seed=100 * lane + turn)
            allocator = any_manager.allocator(KINDS[turn % 2])
            source = stored(allocator, data, TEXTURE).storage.view(data.shape, "uint32")
            result = any_manager.empty(data.shape, "uint32")
            program.add(data.size, result, source, lane)
            own.copy_from(result[::-1])
            assert_same(common[lane].numpy(), data[::-1] + lane)
            # Whichever thread the collector picks takes the locks from wherever it is.
            Garbage(source, lambda tensor: any_manager.zeros((2, 2, 4), "uint32", TEXTURE))
            if turn % 20 == lane:
                allocator.trim()

    on_eight_threads(work)
    common.storage.release()
    for _ in range(100):  # a collection does nothing while a copying thread is in one
        gc.collect()
        if live_blocks(any_manager) == before:
            break
        time.sleep(0.05)
    assert live_blocks(any_manager) == before


def test_eight_threads_each_run_the_model(any_manager, eager_switching):
    def work(lane):
        model.run(any_manager, model.FEW_FORMATS, 150, seed=lane, alone=False)

    on_eight_threads(work)


class Token:
    pass


@pytest.fixture
def assert_flat(monkeypatch):
    """Runs `cycle(manager, turn)`, and checks that nothing grows once it is warm."""
    manager, tokens = mr.MemoryManager(), weakref.WeakSet()

    def counting(create):
        def create_with_token(*args, **kwargs):
            made = create(*args, **kwargs)
            made.token = Token()  # these take attributes, but no weak references
            tokens.add(made.token)
            return made

        return create_with_token

    for name in ("create_buffer", "create_sub_buffer", "create_image"):
        monkeypatch.setattr(driver, name, counting(getattr(driver, name)))

    def measure():
        manager.allocator().trim()
        # On PoCL every memory object, event and queue holds the context.
        objects = len(tokens) + manager.context.reference_count
        return objects, psutil.Process().memory_info().rss

    def check(cycle, count):
        for turn in range(min(count, 2000)):
            cycle(manager, turn)
        objects_before, resident_before = measure()
        for turn in range(count):
            cycle(manager, turn)
            if turn % 1000 == 0:  # queued commands are no leak
                manager.finish()
        objects, resident = measure()
        assert objects - objects_before <= 8, "driver objects leak"  # a driver may let go late
        assert resident - resident_before < 4 * MIB, "resident memory grows"

    yield check
    manager.close()


def test_nothing_grows_over_100_000_cycles(assert_flat, no_collector):
    data, programs = words((4, 64, 4)), {}

    def cycle(manager, turn):
        rows = data[: 1 + turn // 24 % 4]
        tensor = stored(manager.allocator(KINDS[turn % 5 == 0]), rows)
        if turn % 24 == 0:
            if not programs:
                programs["add"] = manager.compile(ADD).add
            programs["add"](64, tensor[-1], tensor[-1], 1)
        elif turn % 24 == 1:
            tensor.storage.view(rows.shape, "uint32", TEXTURE).fill(1)
        elif turn % 24 == 2:
            manager.asarray(rows[..., :3], scope=TEXTURE).numpy()
        elif turn % 24 == 3:
            tensor.to_pyopencl()
        elif turn % 24 == 4:
            with tensor[-1].handle():
                pass
        elif turn % 24 == 5:
            np.from_dlpack(tensor, device="cpu")
        tensor.numpy()

    assert_flat(cycle, 100_000)


def test_the_leak_check_can_fail(assert_flat):
    leaked = []

    def leak_an_image(manager, turn):
        leaked.append(manager.empty((2, 2, 3), scope=TEXTURE))

    def leak_pages(manager, turn):
        leaked.append(mmap.mmap(-1, 16 * mmap.PAGESIZE))
        leaked[-1].write(bytes(len(leaked[-1])))

    with pytest.raises(AssertionError, match="driver objects leak"):
        assert_flat(leak_an_image, 200)
    with pytest.raises(AssertionError, match="resident memory grows"):
        assert_flat(leak_pages, 200)
