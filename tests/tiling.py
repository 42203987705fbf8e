"""Functions for `map_tiles` and their answers, and scenarios that need a process of their own."""

import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil

import memruntime as mr

MIB = 1 << 20
SEARCH_PATH = os.pathsep.join(str(Path(__file__).parents[up]) for up in (0, 1))

SOURCE = """
kernel void plus_one(global const int *in, global int *out) {
    out[get_global_id(0)] = in[get_global_id(0)] + 1;
}
"""


def plus_one(tile):
    result = tile.manager.empty_like(tile)
    tile.manager.compile(SOURCE).plus_one(tile.size, tile, result)
    return result


def neighbours(array, halo):
    """A weighted sum of the elements within the halo. It is wrong if any is missing or misplaced."""
    array = np.asarray(array).astype("int32")
    for axis, reach in enumerate(np.broadcast_to(halo, array.ndim)):
        at = np.arange(array.shape[axis])
        terms = (array.take(at + k, axis, mode="clip") * (k + 99) for k in range(-reach, reach + 1))
        array = sum(terms).astype("int32")
    return array


def stencil(halo):
    return lambda tile: tile.manager.asarray(neighbours(tile, halo))


def on_each(managers, function):
    """No manager finishes a tile until all have begun one, so a late thread still gets its turn."""
    barrier, begun = threading.Barrier(len(managers)), set()

    @functools.wraps(function)
    def call(tile, **origin):
        if tile.manager not in begun:
            begun.add(tile.manager)
            barrier.wait(30)
        return function(tile, **origin)

    return call


def numbers(*shape):
    return np.random.default_rng(0).integers(-1000, 1000, shape, "int32")


def run_alone(scenario, *arguments, **settings):
    search = os.pathsep.join(filter(None, [SEARCH_PATH, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, __file__, scenario.__name__, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search, **settings},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")


def stay_within_twice_the_limit(folder):
    limit, shape = 16 * MIB, (160, 512, 512)
    source, out = (np.memmap(Path(folder, name), "int32", "w+", shape=shape) for name in "ab")
    source[...] = np.arange(160, dtype="int32")[:, None, None]
    manager, process = mr.MemoryManager(limit=limit), psutil.Process()

    def resident():
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watched(tile):
        result = plus_one(tile)
        seen.append(resident())
        return result

    class File:
        """Like a dataset, it reads and writes copies."""

        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype

        def __getitem__(self, key):
            return np.array(self.array[key])

        def __setitem__(self, key, value):
            self.array[key] = value

    plus_one(manager.zeros(4096, "int32")).numpy()  # the compiler's memory is not ours
    before, seen = resident(), []
    for kind in np.asarray, File:
        out[...] = 0
        mr.map_tiles(watched, kind(source), out=kind(out), halo=1, managers=manager)
        assert all((plane == index + 1).all() for index, plane in enumerate(out))
    assert manager.allocator().stats().peak_reserved_bytes <= limit
    if sys.platform == "linux" and manager.paths.shared_memory:
        assert max(seen) - before <= 2 * limit, (max(seen) - before) / MIB


def use_every_device():
    first = mr.default_manager().device
    managers = [mr.MemoryManager(device) for device in first.platform.get_devices()[:2]]
    assert len(managers) == 2 or "Portable" not in first.platform.name
    data, seen = numbers(64, 64), set()

    def function(tile):
        seen.add((tile.manager.device, threading.get_ident()))
        return plus_one(tile)

    result = mr.map_tiles(on_each(managers, function), data, tile=(4, 64), managers=managers)
    assert (result == data + 1).all()
    assert len(seen) == len(managers)
    assert not {"dask", "distributed", "rich"} & set(sys.modules)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
