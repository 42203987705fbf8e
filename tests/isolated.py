"""Scenarios that need a process of their own, since they exhaust, fork or end it."""

import faulthandler
import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from oracle import TEXTURE, assert_same, random_bits

import memruntime as mr

MIB = 1 << 20

# `target[i] = source[i] + 1`, late enough that the host gets ahead of the queue.
SLOW_KERNEL = """
kernel void slowly(global uint *target, global const uint *source, uint count, uint rounds) {
    uint state = source[0] | 1;
    for (uint i = 0; i < rounds; i++) state = state * state + 2;
    for (uint i = 0; i < count; i++) target[i] = source[i] + (state & 1);
}
"""
ROUNDS = 3_000_000


def run_alone(scenario, *arguments):
    """Fails if the process crashes, hangs or reports an exception, at exit too."""
    search = [str(Path(mr.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", __file__, scenario.__name__, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))},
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
    threading.setprofile(lambda *event: copying and Cycle())  # only its threads start after this
    for _ in range(10):
        assert_same(texture.copy_from(data).numpy(), data)
    copying = False  # each finaliser would make more garbage than it clears
    gc.collect()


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
        return  # through an ordinary exit, with all its finalisers
    forked.set()
    parents[:] = 1
    os.write(announce, b"!")
    process = psutil.Process(child)
    try:
        assert process.wait(20) == 0
    except psutil.TimeoutExpired:
        process.kill()
        raise
    assert_same(childs, data)
    assert_same(out.numpy(), data + 1)
    assert_same(exported.get(), data)
    assert (parents == 1).all()


if __name__ == "__main__":
    if sys.argv[1] != fork_while_busy.__name__:  # its child would wait for the watchdog at exit
        faulthandler.dump_traceback_later(40, exit=True)
    globals()[sys.argv[1]](*sys.argv[2:])
