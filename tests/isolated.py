"""Scenarios that need a process of their own, since they exhaust, fork or end it."""

import _imp
import _thread
import atexit
import contextlib
import faulthandler
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import model
import numpy as np
import psutil
import pyopencl as cl
import pytest
from oracle import SLOW_KERNEL, TEXTURE, assert_same, random_bits, read_by_kernel

import memruntime as mr
from memruntime.device import compiler, driver
from memruntime.host import workers

MIB = 1 << 20

ROUNDS = 3_000_000


def run_alone(scenario, *arguments, exact_frees=True):
    """Fails if the process crashes, hangs or reports an exception, at exit too.

    With `exact_frees`, glibc keeps nothing large that was freed, so that a small leak shows.
    """
    search = [str(Path(mr.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", __file__, scenario.__name__, *arguments],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            **({"MALLOC_MMAP_THRESHOLD_": "131072"} if exact_frees else {}),
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr, done.stderr


def exhaust_memory(paths):
    import resource

    manager = mr.MemoryManager(paths=paths)
    data = random_bits(np.random.default_rng(0), (64, 50, 4), "float32")
    kept = [manager.asarray(data, scope=scope) for scope in ("global", TEXTURE)]
    shape = 1024, 2048, 4

    def naive():
        return manager.allocator("naive").alloc(shape, "float32").view(shape, "float32").fill(0)

    def mirrored():
        return manager.zeros(shape).storage.view(shape, "float32", TEXTURE).fill(0)

    makers = [lambda: manager.zeros(shape), lambda: manager.zeros(shape, scope=TEXTURE)]
    makers += [naive, mirrored]
    for make in makers:  # the driver's threads and their heaps must exist before the limit does
        make()
    manager.allocator().trim()
    room = psutil.Process().memory_info().vms + 208 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for make in makers:
        held = []
        with pytest.raises(mr.OutOfMemoryError, match="Largest holders"):
            for _ in range(100):
                held.append(make())
        assert held
        for tensor in held:
            assert not tensor[-1].numpy().any()
        for tensor in kept:
            assert_same(tensor.numpy(), data)
        del held, tensor
        manager.allocator().validate()


def finalise_during_transfers(paths):
    """The collector can start on a copying thread, for which the caller is waiting."""
    manager = mr.MemoryManager(paths=f"{paths},large_bytes=65536,chunk_bytes=65536")
    data = random_bits(np.random.default_rng(0), (1024, 2000, 4), "uint8")
    texture = manager.empty(data.shape, data.dtype, TEXTURE)

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            manager.allocator("naive").alloc(64)

    copying = True
    gc.set_threshold(10)
    start = _thread.start_new_thread

    def littering(work, arguments):
        sys.setprofile(lambda *event: copying and Cycle())
        work(*arguments)

    _thread.start_new_thread = lambda *given: start(littering, given)
    for _ in range(10):
        assert_same(texture.copy_from(data).numpy(), data)
    copying = False  # each finaliser would make more garbage than it clears
    gc.collect()


def exit_during_a_finaliser_on_a_helper():
    """Python ends threads that are still running at exit, which aborts if they are in the driver."""
    manager, begun = mr.MemoryManager(), threading.Event()
    slowly, data = manager.compile(SLOW_KERNEL).slowly, manager.zeros(1, "uint32")
    slowly(1, data, data, 1, 1)
    ended = []

    class Late:
        def __del__(self):
            begun.set()
            for _ in range(50):
                slowly(1, data, data, 1, ROUNDS)
                manager.finish()
            ended.append(True)

    def restore(self, restore=workers._NoCollection._restore):
        restore(self)
        Late()

    def check():
        if not ended:
            os._exit(3)

    workers._NoCollection._restore = restore
    atexit.unregister(workers._end_threads)
    atexit.register(check)  # they run in reverse
    atexit.register(workers._end_threads)
    workers.sheltered(bool)
    begun.wait()


def alternate_parts_and_whole(paths):
    """PoCL 7.1 aborts if its own thread frees a sub-buffer during a command on the parent."""
    manager = mr.MemoryManager(paths=paths)
    count = manager.compile("kernel void count(global int *row) { row[0] += 1; }").count
    table, copied = manager.zeros((8, 256), "int32"), manager.empty((8, 256), "int32")
    expected = np.zeros(table.shape, table.dtype)
    for turn in range(2000):
        for row in table:
            count(1, row)
            copied.copy_from(table)
        expected[:, 0] += 1
        if turn % 4 == 3:
            assert_same(copied.numpy(), expected)


def resident():
    return psutil.Process().memory_info().rss


def model_within_resident_memory():
    limit, peak = 16 * MIB, [0]
    manager = mr.MemoryManager(limit=limit)

    def watch():
        for _ in range(20):  # Intel's threads free a moment after the queue has finished
            if resident() - before < limit + 4 * MIB:
                break
            time.sleep(0.05)
        peak[0] = max(peak[0], resident())

    model.run(manager, model.FEW_FORMATS, 500)  # builds the kernels
    manager.allocator().trim()
    before = resident()
    model.run(manager, model.FEW_FORMATS, 500, after_step=watch)
    assert limit // 2 < peak[0] - before < limit + 6 * MIB, (peak[0] - before) / MIB


def grow_within_resident_memory(paths):
    """Each tensor is a little larger than the last, so no slab can be used again."""
    import resource

    size, manager = 16 * MIB, mr.MemoryManager(paths=paths, limit=64 * MIB)
    unlimited, rows = mr.MemoryManager(queue=manager.queue, paths=paths), manager.zeros(1024, "u1")

    def growing_cache():
        cache = manager.zeros(size, "uint8")
        for _ in range(20):
            cache = mr.concat([cache, rows])

    def dropped(make):
        return lambda: [make(size + 4096 * turn).fill(1).size for turn in range(20)]

    def highest():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )

    jobs = {
        "zeros": dropped(lambda n: manager.zeros(n, "uint8")),
        "no limit": dropped(lambda n: unlimited.zeros(n, "uint8")),
        "naive": dropped(lambda n: manager.allocator("naive").alloc(n).view(n, "uint8")),
        "textures": dropped(lambda n: manager.empty((n // 4096, 1024, 4), "uint8", TEXTURE)),
        "arrays": dropped(lambda n: manager.adopt(manager.allocator()(n))),
        "concat": growing_cache,
    }
    for size in 8192, size:  # noqa: B020 - the first round builds the kernels
        before, earlier_peak = resident(), highest()
        for name, job in jobs.items():
            job()
            for each in manager, unlimited:
                each.allocator().trim()
            bound = max(earlier_peak, before + 80 * MIB)
            assert size < MIB or highest() <= bound, (name, (highest() - before) / MIB)


def change_sizes_within_resident_memory(paths):
    manager, chance, live = mr.MemoryManager(paths=paths, limit=64 * MIB), random.Random(0), []
    manager.zeros(MIB, "uint8").fill(1).numpy()
    before = highest = resident()
    for turn in range(300):
        size = chance.randrange(MIB, 2 * MIB + 13 * MIB * turn // 300)
        while sum(tensor.nbytes for tensor in live) + size > 56 * MIB:
            live.pop(chance.randrange(len(live)))
        live.append(manager.empty(size, "uint8").fill(1))
        manager.finish()
        highest = max(highest, resident())
    assert highest - before < 96 * MIB, (highest - before) / MIB


def keep_small_results():
    kept, queue = [], mr.MemoryManager().queue  # a context has host memory of its own
    for job in range(5):
        with mr.MemoryManager(queue=queue) as manager:
            tensor = manager.zeros(48 * MIB, "uint8")
            assert not tensor.numpy().any()
            kept.append(tensor[: 2 * MIB].numpy())
            del tensor
        if not job:
            before = resident()
    assert resident() - before < 32 * MIB, (resident() - before) / MIB


def work_with_a_full_host(job):
    import resource

    manager, other, wide = mr.MemoryManager(), mr.MemoryManager(), np.ones(64 * MIB, "uint16")
    tensor = manager.zeros(64 * MIB, "uint8")
    tensor.copy_from(np.ones(tensor.shape, "uint8"))  # the threads exist before the limit does
    other.asarray(np.ones(4)).numpy()
    manager.empty(200 * MIB, "uint8")
    manager.finish()
    room = psutil.Process().memory_info().vms + 32 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    if job == "convert":
        tensor = manager.asarray(wide, "uint8")[:9]
    elif job == "other manager":
        tensor = other.asarray(wide[: 32 * MIB])[:9]
    assert tensor.numpy().all()


def survive_interrupts(paths, count, spill=""):
    """Ctrl-C is caught, as at a prompt. Then views agree, and other threads go on."""
    shape, collector = (8, 16, 3), (gc.isenabled(), gc.get_threshold())
    options = {"limit": MIB, "spill": True} if spill else {}
    manager, chance, armed = mr.MemoryManager(paths=paths, **options), random.Random(0), [False]
    data = random_bits(np.random.default_rng(0), shape, "uint32")
    slowly, queue = manager.compile(SLOW_KERNEL).slowly, cl.CommandQueue(manager.context)
    bystander = manager.asarray(data, scope=TEXTURE)

    def interrupt(*_):
        if armed[0]:
            armed[0] = False
            raise KeyboardInterrupt

    def within(scope):
        with scope:
            pass

    calls = [
        lambda: texture.fill(1),
        lambda: buffer[1:].fill(2),
        lambda: texture.numpy(),
        lambda: texture[2:5, ::2].copy_from(data[2:5, ::2]),
        lambda: buffer.copy_from(np.asfortranarray(data)),
        lambda: mr.copy(texture[1:], buffer[:-1]),
        lambda: mr.copy_async(buffer, data),
        lambda: mr.copy_async(texture, data[::-1]).wait(),
        lambda: mr.copy_async(np.empty_like(data, order="F"), buffer),
        lambda: slowly(1, buffer[:, 1], buffer[:, 2], 4, 1),
        lambda: read_by_kernel(texture),
        lambda: mr.cast(texture, "float32"),
        lambda: mr.concat([buffer, texture]),
        lambda: within(buffer[:, 3].handle(queue)),
        lambda: within(texture.handle()),
        lambda: within(buffer.map()),
        lambda: buffer.to_pyopencl(),
        lambda: np.from_dlpack(buffer, device="cpu"),
        lambda: manager.allocator()(chance.randrange(1, 9999)),
        lambda: manager.zeros(chance.randrange(1, 9999), "uint8"),
        lambda: manager.allocator().trim(),
        manager.finish,
    ]
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook, struck, other = report_all_but_interrupts, 0, ThreadPoolExecutor(1)
    ballast = []
    for turn in itertools.count():
        texture = manager.zeros(shape, "uint32", TEXTURE)
        buffer = texture.view(scope="global")
        exported = buffer.to_pyopencl() if turn % 3 == 2 else None
        ballast[:] = [manager.empty(MIB // 4, "uint8") for _ in range(4 * bool(spill))]
        try:
            armed[0] = turn > 1
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
            for call in chance.sample(calls, len(calls)):
                with contextlib.suppress(mr.ExportError):
                    call()
            armed[0] = False
        except KeyboardInterrupt as error:
            struck += 1
            place = "".join(traceback.format_tb(error.__traceback__)[-7:-1])
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            assert_same(other.submit(texture.numpy).result(20), buffer.numpy())
            for value in 5, 6:
                if exported is None:
                    buffer.fill(value)
                else:
                    exported.set(np.full(shape, value, "uint32"))
                assert (read_by_kernel(texture) == value).all()
                texture.fill(7)
                assert ((buffer.numpy() if exported is None else exported.get()) == 7).all()
            manager.finish()
            manager.allocator().validate()
            assert is_soon_true(lambda: (gc.isenabled(), gc.get_threshold()) == collector)
        except BaseException as error:
            raise AssertionError(f"after interrupt {struck}, at\n{place}") from error
        if struck == int(count):
            break
        faulthandler.dump_traceback_later(100, exit=True)
    assert_same(bystander.numpy(), data)
    texture = buffer = exported = ballast = bystander = None
    gc.collect()
    manager.allocator().trim()
    assert manager.allocator().stats().reserved_bytes == 0


def repeat_while(condition, call, *ignored):
    """An interrupt at a `while` can pass the handlers of its own function."""
    while condition():
        with contextlib.suppress(*ignored):
            call()


def interrupt_refused_calls(count):
    """The signal comes while another exception is on its way to a `finally`."""
    manager, other = mr.MemoryManager(limit=MIB), ThreadPoolExecutor(1)
    allocator, released = manager.allocator(), manager.zeros(8, "uint8")
    released.storage.release()
    allocator.pool._rescue = None  # its collection would take all the time
    calls = [lambda: released.fill(1), lambda: allocator.alloc(2 * MIB)]
    due = []
    signal.signal(signal.SIGALRM, lambda *frame: due and due.pop()(*frame))
    sys.unraisablehook = report_all_but_interrupts
    faulthandler.dump_traceback_later(100, exit=True)
    for call in calls * int(count):
        with contextlib.suppress(KeyboardInterrupt):
            due.append(signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 1e-4, 0.1)  # Python can miss one on another thread
            repeat_while(due.__len__, call, mr.Error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert other.submit(lambda: manager.zeros(8, "uint8").numpy()).result(20).sum() == 0
    allocator.trim()
    assert allocator.stats().reserved_bytes == 0


def interrupt_as_locks_are_taken():
    """pyopencl takes locks of its own, and Python's import lock, each time that it makes a kernel."""
    manager, other = mr.MemoryManager(), ThreadPoolExecutor(1)
    program = compiler.build(manager.context, manager.device, SLOW_KERNEL, "")
    other.submit(bool).result()

    def profile(frame, event, function):
        taken = event == "c_return" and function.__name__ in ("acquire", "acquire_lock")
        if taken and next(counter) == nth:
            raise KeyboardInterrupt

    faulthandler.dump_traceback_later(100, exit=True)
    for nth in itertools.count():
        counter = itertools.count()
        sys.setprofile(profile)
        with contextlib.suppress(KeyboardInterrupt):
            driver.create_kernel(program, "slowly")
        sys.setprofile(None)
        assert other.submit(driver.create_kernel, program, "slowly").result(20).num_args == 4
        if next(counter) <= nth:
            break
    _imp.acquire_lock()  # as an interrupt in any import can leave it
    assert driver.create_kernel(program, "slowly").num_args == 4


def interrupt_large_transfers(paths, count):
    """A real SIGINT, while the copying threads work."""
    threshold = gc.get_threshold()
    manager, chance = mr.MemoryManager(paths=paths), random.Random(0)
    data = random_bits(np.random.default_rng(0), 8 * MIB, "uint8")
    tensor, out, other = manager.asarray(data), data.copy(), ThreadPoolExecutor(1)
    calls = [lambda: tensor.copy_from(data), lambda: mr.copy(out, tensor)]
    calls += [lambda: mr.copy_async(tensor, data).wait(), lambda: mr.copy_async(out, tensor).wait()]
    arrived = []

    def interrupt(*_):
        arrived.append(True)
        raise KeyboardInterrupt

    def send(delay):
        time.sleep(delay)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = report_all_but_interrupts
    for turn in range(int(count)):
        go = SimpleQueue()  # whose `put`, unlike `submit`, no interrupt can break
        other.submit(lambda go=go: send(go.get()))
        with contextlib.suppress(KeyboardInterrupt):
            go.put(chance.uniform(0, 0.01))
            repeat_while(lambda turn=turn: len(arrived) == turn, calls[turn % len(calls)])
        assert np.array_equal(other.submit(tensor.numpy).result(20), data)
        manager.finish()
        faulthandler.dump_traceback_later(100, exit=True)
    assert np.array_equal(out, data) and is_soon_true(lambda: gc.get_threshold() == threshold)


def is_soon_true(condition):
    """A copying thread that woke too late to help puts collections off for a moment."""
    return any(condition() or time.sleep(0.01) for _ in range(500))


def report_all_but_interrupts(unraisable):
    """Python discards an interrupt in a finaliser."""
    if not issubclass(unraisable.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)


_until_exit = []


def exit_with_work_in_flight(paths):
    data = np.arange(MIB, dtype=np.uint32)
    manager, abandoned = mr.MemoryManager(paths=paths), mr.MemoryManager(paths=paths)
    source, texture = manager.asarray(data), manager.zeros((64, 64, 3), "uint8", TEXTURE)
    _until_exit.extend([source.numpy(), source.to_pyopencl(), texture, texture.handle()])
    _until_exit[-1].__enter__()
    _until_exit.append(_until_exit)
    for each in (manager, abandoned):
        slowly, inputs = each.compile(SLOW_KERNEL).slowly, each.asarray(data)
        for _ in range(10):
            slowly(1, each.empty(MIB, "uint32"), inputs, MIB, ROUNDS)


def fork_while_busy(paths):
    manager, other = mr.MemoryManager(paths=paths), mr.MemoryManager(paths=paths)
    data = np.arange(2 * MIB, dtype=np.uint32)  # large enough for pooled results and for threads
    buffer, out = manager.asarray(data), manager.empty(data.shape, "uint32")
    texture = manager.zeros((8, 8, 4), "uint8", TEXTURE)
    slowly = manager.compile(SLOW_KERNEL).slowly
    parents, childs, exported = buffer.numpy(), buffer.numpy(), buffer.copy().to_pyopencl()
    slowly(1, out, buffer, data.size, 10 * ROUNDS)
    holding, forked = threading.Event(), threading.Event()

    def hold_the_lock():
        with manager._runtime.lock:
            holding.set()
            forked.wait()

    threading.Thread(target=hold_the_lock).start()
    holding.wait()
    written, announce = os.pipe()
    on_mesa = manager.device.platform.name == "rusticl"
    child = os.fork()
    if not child:
        os.read(written, 1)
        assert_same(parents, data)
        childs[:] = 2
        uses = [buffer.numpy, texture.numpy, manager.finish, mr.MemoryManager, buffer.to_pyopencl]
        uses += [lambda: buffer.copy_from(data), lambda: texture.fill(1), lambda: other.empty(4)]
        uses += [lambda: slowly(1, out, buffer, 1, 1), lambda: manager.compile(SLOW_KERNEL)]
        for use in uses:
            with pytest.raises(mr.StateError, match="spawn"):
                use()
        texture.storage.release()
        manager.allocator().stats()
        other.close()
        if on_mesa:  # whose own exit handler joins threads that the child lacks
            os._exit(0)
        return  # through an ordinary exit, with all its finalisers
    forked.set()
    parents[:] = 1
    os.write(announce, b"!")
    process = psutil.Process(child)
    try:
        assert (status := process.wait(20)) == 0, status
    except psutil.TimeoutExpired:
        process.kill()
        raise
    assert_same(childs, data)
    assert_same(out.numpy(), data + 1)
    assert_same(exported.get(), data)
    assert (parents == 1).all()


if __name__ == "__main__":
    if sys.argv[1] != fork_while_busy.__name__:  # its child would wait for the watchdog at exit
        faulthandler.dump_traceback_later(100, exit=True)
    globals()[sys.argv[1]](*sys.argv[2:])
