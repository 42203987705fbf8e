"""`map_tiles` without Dask."""

import io
import itertools
import mmap
import signal
import sys
import threading
import time
import types
from contextlib import nullcontext

import numpy as np
import pytest
import tiling
import zarr
from oracle import assert_same, random_bits
from tiling import neighbours, numbers, on_each, plus_one, stencil

import memruntime as mr
from memruntime.tiles import progress

PATIENCE = 30  # seconds to wait for what must happen on another thread


class Dataset:
    """Has only what `map_tiles` may rely on, and notes each access."""

    def __init__(self, array, chunks=None, on_access=lambda key: None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks, self.on_access, self.keys = chunks, on_access, []

    def __getitem__(self, key):
        return self.array[self._noted(key)].copy()

    def __setitem__(self, key, value):
        self.array[self._noted(key)] = value

    def _noted(self, key):
        if self.array[key].size:
            self.keys.append(key)
            self.on_access(key)
        return key


def same(tile):
    return tile


def assert_at_rest(manager):
    assert not [each for each in threading.enumerate() if each.name.startswith("memruntime-tiles")]
    assert manager.allocator().stats().requested_bytes == 0
    manager.allocator().validate()
    assert_same(mr.map_tiles(same, numbers(9), tile=4, managers=manager), numbers(9))


@pytest.fixture(params=["", "gpu,eager"], ids=["default", "gpu"])
def limited(request, fresh):
    return lambda limit=None: fresh(paths=request.param, limit=limit)


def test_any_shape_halo_and_tile_give_the_whole_arrays_result(any_manager):
    rng = np.random.default_rng(0)
    for _ in range(30):
        rank = rng.integers(0, 4)
        shape, halo, tile = (
            tuple(rng.integers(*ends, rank).tolist()) for ends in [(1, 12), (0, 5), (3, 9)]
        )
        data = np.asarray(numbers(*shape), order=rng.choice(["C", "F"]))
        source = Dataset(data) if rng.random() < 0.5 else data
        out = [None, np.empty_like(data), Dataset(np.empty_like(data))][rng.integers(3)]
        options = {"out": out, "halo": halo, "tile": tile, "managers": any_manager}
        result = mr.map_tiles(stencil(halo), source, **options)
        assert out is None or result is out
        assert_same(getattr(result, "array", result), neighbours(data, halo))


def test_a_kernel_runs_on_the_default_manager_or_those_given(any_manager):
    data = numbers(50, 64)
    assert_same(mr.map_tiles(plus_one, data), data + 1)
    assert_same(mr.map_tiles(plus_one, data, tile=(8, 64), managers=[any_manager]), data + 1)


def test_origin_and_several_sources(manager):
    first, second, seen = numbers(7, 5), numbers(7, 5).astype("float64") / 2, []

    def function(a, b, origin):
        seen.append((origin, a.shape))
        assert_same(a, first[origin[0] :, origin[1] :][: a.shape[0], : a.shape[1]])
        return a.manager.asarray(a.numpy() + b.numpy())

    result = mr.map_tiles(function, (first, second), halo=(1, 0), tile=(3, 9), managers=manager)
    assert_same(result, first + second)
    assert seen == [((0, 0), (4, 5)), ((2, 0), (5, 5)), ((5, 0), (2, 5))]


@pytest.mark.parametrize("dtype", ["float16", ">i4", "complex128", "bool", "u1,f4"])
def test_bits_are_kept(any_manager, dtype):
    data = random_bits(np.random.default_rng(0), (20, 30), dtype)
    out = np.zeros_like(data)
    assert_same(mr.map_tiles(same, data, out=out, halo=1, tile=8, managers=any_manager), data)


def test_a_result_may_be_one_tensor_that_is_used_again(any_manager):
    data, kept = numbers(40, 64), any_manager.empty((4, 64), "int32")
    assert_same(mr.map_tiles(kept.copy_from, data, tile=(4, 64), managers=any_manager), data)


def test_an_empty_array_calls_nothing(manager):
    result = mr.map_tiles(pytest.fail, np.empty((0, 3), "int8"), dtype="float32", managers=manager)
    assert_same(result, np.empty((0, 3), "float32"))


def hdf5():
    """h5py has no wheel for Python 3.15. Before that, its absence is a failure."""
    return pytest.importorskip("h5py") if sys.version_info >= (3, 15) else __import__("h5py")


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr"])
def test_files_through_two_small_managers(limited, tmp_path, kind):
    data = numbers(30, 41, 50)
    with hdf5().File(tmp_path / "file.h5", "w") if kind == "hdf5" else nullcontext() as file:
        layout = {"shape": data.shape, "dtype": data.dtype}
        make = {
            "memmap": lambda name, chunks: np.memmap(tmp_path / name, mode="w+", **layout),
            "hdf5": lambda name, chunks: file.create_dataset(name, chunks=chunks, **layout),
            "zarr": lambda name, chunks: zarr.open_array(
                str(tmp_path / name), mode="w", chunks=chunks, **layout
            ),
        }[kind]
        source, out = make("source", (16, 16, 16)), make("out", (15, 21, 25))
        source[...] = data
        managers = [limited("1MiB"), limited("512KiB")]
        mr.map_tiles(on_each(managers, stencil(2)), source, out=out, halo=2, managers=managers)
        assert_same(out[...], neighbours(data, 2))
    assert all(manager.traffic.uploaded_bytes for manager in managers)


def test_chosen_tiles_follow_the_chunks_and_the_free_memory(limited):
    manager, data = limited("1MiB"), numbers(200, 300)
    source, held = Dataset(data, (20, 30)), manager.empty(700_000, "uint8")
    assert_same(mr.map_tiles(same, source, managers=manager), data)
    assert all((key[0].start % 20, key[1].start % 30) == (0, 0) for key in source.keys)
    sizes = [data[key].nbytes for key in source.keys]
    assert sum(sizes) == data.nbytes
    assert 16_000 < max(sizes) < (manager.limit - held.nbytes) // 4


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_memory_that_was_just_dropped_counts_as_free(limited, in_a_cycle):
    manager, source = limited("8MiB"), Dataset(numbers(50, 50))
    held = [manager.empty(manager.limit, "uint8")]
    held += [held] * in_a_cycle
    del held
    assert_same(mr.map_tiles(same, source, managers=manager), source.array)
    assert len(source.keys) == 1


def test_ctrl_c_during_the_last_write_waits_for_it(manager):
    def interrupt(key):
        if key[0].stop:  # and not the look for an overlap
            time.sleep(0.1)  # until the caller has only this to wait for
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    out = Dataset(np.zeros(9, "int32"), on_access=interrupt)
    with pytest.raises(KeyboardInterrupt):
        mr.map_tiles(same, numbers(9), out=out, managers=manager)
    assert_same(out.array.copy(), numbers(9))


def test_a_compressed_chunk_larger_than_the_device_is_read_once(limited):
    source = Dataset(numbers(600, 300), (300, 300))
    source.compression = "gzip"
    assert_same(mr.map_tiles(same, source, managers=limited("256KiB")), source.array)
    assert len(source.keys) == 2


@pytest.mark.parametrize(
    ("scope", "shape"),
    [
        ("global.texture", (2, 70_000, 3)),
        ("global.texture", (300, 300, 2, 1)),
        ("global.texture-3d", (3, 20_000, 2)),
    ],
)
def test_chosen_tiles_are_legal_textures(manager, scope, shape):
    data, seen = numbers(*shape).astype("uint8"), []

    def function(tile):
        seen.append(tile.scope)
        assert tile.shape[-1] == shape[-1]
        return tile

    assert_same(mr.map_tiles(function, data, halo=1, scope=scope, managers=manager), data)
    assert set(seen) == {scope}
    assert len(seen) < 40


def test_tiles_shrink_until_the_function_fits(limited):
    manager, data, calls = limited("1MiB"), numbers(300, 200), []

    def greedy(tile):
        calls.append(tile.size)
        result = stencil(1)(tile)
        tile.fill(0)  # so a tile that is tried again must be uploaded again
        tile.manager.empty(tile.size * 40, "int32")
        return result

    for out in np.empty_like(data), Dataset(np.empty_like(data)):
        mr.map_tiles(greedy, data, out=out, halo=1, managers=manager)
        assert_same(getattr(out, "array", out), neighbours(data, 1))
    assert calls[0] * 160 > manager.limit > calls[-1] * 160
    assert len(calls) < 100
    with pytest.raises(mr.OutOfMemoryError):
        mr.map_tiles(greedy, data, halo=1, tile=100, managers=manager)
    with pytest.raises(mr.OutOfMemoryError):
        mr.map_tiles(lambda tile: manager.empty(1 << 20), data, managers=manager)
    assert_at_rest(manager)


def test_a_given_tile_that_fits_only_alone(limited):
    data = numbers(4, 100_000)
    assert_same(mr.map_tiles(plus_one, data, tile=(1, 100_000), managers=limited("1MiB")), data + 1)


def test_reading_and_writing_go_on_during_the_function(manager):
    data = numbers(6, 4)
    read, written, running = ([threading.Event() for _ in data] for _ in range(3))
    source = Dataset(data, on_access=lambda key: read[key[0].start].set())

    def on_write(key):
        if key[0].start == 0:
            assert running[1].wait(PATIENCE)
        written[key[0].start].set()

    def function(tile, origin):
        running[origin[0]].set()
        assert origin[0] != 0 or read[1].wait(PATIENCE)
        assert origin[0] != 4 or written[0].wait(PATIENCE)
        return tile

    out = Dataset(np.empty_like(data), on_access=on_write)
    mr.map_tiles(function, source, out=out, tile=(1, 4), managers=manager)
    assert_same(out.array, data)


def test_a_free_manager_takes_the_next_tile(limited):
    slow, fast, data = limited(), limited(), numbers(20, 8)
    finished, calls = threading.Event(), []

    def function(tile, origin):
        calls.append(tile.manager)
        if origin[0] == 19:
            finished.set()
        assert tile.manager is fast or finished.wait(PATIENCE)
        return tile

    both = [slow, fast]
    assert_same(mr.map_tiles(on_each(both, function), data, tile=(1, 8), managers=both), data)
    assert 1 <= calls.count(slow) <= 2


def test_a_free_manager_finishes_a_slow_ones_block(limited):
    slow, fast, data = limited("64KiB"), limited(), numbers(512, 512)
    out, finished, seen = Dataset(np.empty_like(data)), threading.Event(), []

    def function(tile):
        if tile.manager is fast:
            seen.append(tile.nbytes)
            if sum(seen) >= data.nbytes - slow.limit // 4:
                finished.set()
        assert tile.manager is fast or finished.wait(PATIENCE)
        return tile

    mr.map_tiles(function, data, out=out, managers=[slow, fast])
    assert_same(out.array, data)
    assert max(seen) >= slow.limit


def test_two_devices_and_no_needless_import():
    tiling.run_alone(tiling.use_every_device, POCL_DEVICES="pthread pthread")


@pytest.mark.large
def test_a_file_of_ten_times_the_limit(tmp_path):
    tiling.run_alone(tiling.stay_within_twice_the_limit, tmp_path)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("where", ["read", "function", "write"])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, KeyboardInterrupt])
def test_an_error_stops_all_and_is_raised_as_it_is(limited, count, where, kind):
    managers, data, calls = [limited() for _ in range(count)], numbers(5000, 32), itertools.count()

    def step(here):
        if here == where and next(calls) == 5:
            raise kind("ours")

    def function(tile):
        step("function")
        return tile

    source = Dataset(data, on_access=lambda key: step("read"))
    out = Dataset(np.zeros_like(data), on_access=lambda key: step("write"))
    with pytest.raises(kind, match="ours") as caught:
        mr.map_tiles(function, source, out=out, tile=(1, 32), managers=managers)
    assert caught.type is kind
    assert len(source.keys) < 2500
    del caught
    for manager in managers:
        assert_at_rest(manager)


def test_ctrl_c_stops_the_other_managers(limited):
    managers, calls, own = [limited(), limited()], itertools.count(), itertools.count()

    def function(tile):
        next(calls)
        # From another thread it could land in a finaliser, where Python discards it.
        if tile.manager is managers[0] and next(own) == 3:
            signal.raise_signal(signal.SIGINT)
        return tile

    data = numbers(50_000, 32)
    with pytest.raises(KeyboardInterrupt):
        mr.map_tiles(on_each(managers, function), data, tile=(1, 32), managers=managers)
    assert next(calls) < 25_000
    for manager in managers:
        assert_at_rest(manager)


@pytest.fixture(params=["array", "memmap", "mmap", "hdf5", "zarr", "tensor"])
def twins(request, manager, tmp_path):
    """Two objects for the same elements."""
    data, path = numbers(12, 10), str(tmp_path / "data")
    layout = {"shape": data.shape, "dtype": data.dtype}
    if request.param in ("array", "tensor"):
        data = data if request.param == "array" else manager.asarray(data)
        yield data, data[:]
    elif request.param == "hdf5":
        with hdf5().File(path, "w") as file, hdf5().File(path, "r+") as again:
            yield file.create_dataset("a", data=data), again["a"]
    elif request.param == "zarr":
        zarr.open_array(path, mode="w", chunks=(5, 5), **layout)[...] = data
        yield zarr.open_array(path, mode="r"), zarr.open_array(f"{path}/../data", mode="r+")
    elif request.param == "memmap" or sys.platform != "linux":
        data.tofile(path)
        yield np.memmap(path, mode="r", **layout), np.memmap(path, mode="r+", **layout)
    else:
        data.tofile(path)
        with open(path, "r+b") as file:
            yield tuple(np.ndarray(**layout, buffer=mmap.mmap(file.fileno(), 0)) for _ in range(2))


def test_in_place_is_right_with_no_halo_and_refused_with_one(manager, twins):
    source, out = twins
    with pytest.raises(mr.ArgumentError, match="another array"):
        mr.map_tiles(plus_one, source, out=out, halo=1, tile=4, managers=manager)
    mr.map_tiles(plus_one, source, out=out, tile=4, managers=manager)
    assert_same(out[...], numbers(12, 10) + 1)


def test_an_hdf5_dataset_is_known_under_other_names(manager, tmp_path):
    h5py = hdf5()

    class Derived(h5py.Dataset):
        pass

    def as_int32(tile):
        return manager.asarray(tile.numpy().astype("int32"))

    data, path = numbers(10, 10), tmp_path / "data.h5"
    with h5py.File(path, "w") as file, h5py.File(tmp_path / "stack.h5", "w") as stack:
        dataset, other = (file.create_dataset(name, data=data) for name in ("a", "b"))
        file.flush()
        mapped = np.memmap(path, data.dtype, "r", dataset.id.get_offset(), data.shape)
        aliases = [dataset.astype("float32"), Derived(dataset.id), mapped]
        for home, name in (file, "."), (stack, path.name):
            layout = h5py.VirtualLayout(data.shape, data.dtype)
            layout[...] = h5py.VirtualSource(name, "a", data.shape)
            aliases.append(home.create_virtual_dataset("virtual", layout))
        for source in aliases:
            with pytest.raises(mr.ArgumentError, match="write to another array"):
                mr.map_tiles(plus_one, source, out=dataset, halo=1, tile=4, managers=manager)
            other[...] = 0
            mr.map_tiles(as_int32, source, out=other, managers=manager)
            assert_same(other[...], data)


def test_other_overlaps_are_refused_and_near_misses_are_not(manager, tmp_path):
    class Wrapper(Dataset):
        def __getitem__(self, key):
            return self.array[key]

    data, path = numbers(10, 10), tmp_path / "data"
    data.tofile(path)
    first, second = (np.memmap(path, "int32", "r+", shape=(10, 10)) for _ in range(2))
    pairs = [(data, data.T), (data[1:], data[:-1]), (first[1:], second[:-1])]
    for source, out in *pairs, (Wrapper(data), data[::-1]):
        with pytest.raises(mr.ArgumentError, match="overlaps"):
            mr.map_tiles(plus_one, source, out=out, tile=3, managers=manager)
    for source, out in (data[:, ::2], data[:, 1::2]), (first[:5], second[5:]):
        mr.map_tiles(plus_one, source, out=out, halo=1, tile=3, managers=manager)
        assert_same(out, source + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function": 3}, "cannot be called"),
        ({"function": lambda tile: None}, "must return a tensor"),
        ({"function": lambda tile: tile[1:]}, "same shape"),
        ({"function": lambda t, origin: t.view("uint32" if any(origin) else "int32")}, "one dtype"),
        ({"source": [1, 2]}, "pass an array"),
        ({"source": ()}, "one or more"),
        ({"source": (numbers(3), numbers(4))}, "one shape"),
        ({"source": np.ma.masked_less(numbers(3), 0)}, "mask"),
        ({"source": np.empty(3, object)}, "Python objects"),
        ({"out": np.empty((4, 5), "int32")}, "source's"),
        ({"out": np.empty((4, 6), "float32")}, "returned int32"),
        ({"out": np.broadcast_to(np.int32(0), (4, 6))}, "read-only"),
        ({"out": np.empty((4, 6), "int32"), "dtype": "int8"}, "leave dtype out"),
        ({"dtype": "float32"}, "returned int32"),
        ({"halo": -1}, "too small"),
        ({"halo": 1.5}, "integers"),
        ({"halo": {0: 2, 1: 2}}, "give a tuple"),
        ({"halo": (1,)}, "one for each axis"),
        ({"tile": (0, 1)}, "too small"),
        ({"scope": "local"}, "unknown scope"),
        ({"managers": []}, "empty"),
        ({"managers": [0]}, "MemoryManagers"),
    ],
)
def test_bad_arguments_are_explained(manager, changes, message):
    arguments = {"function": same, "source": numbers(4, 6), "tile": 2, "managers": manager}
    with pytest.raises(mr.Error, match=message):
        mr.map_tiles(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("place", "quiet", "shown"),
    [("terminal", 0, True), ("notebook", 0, True), ("file", 0, False), ("terminal", 999, False)],
)
def test_long_work_shows_progress_to_a_person(manager, monkeypatch, place, quiet, shown):
    class Screen(io.StringIO):
        def isatty(self):
            return place == "terminal"

    shell = types.SimpleNamespace(kernel=None) if place == "notebook" else None
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    mr.map_tiles(same, numbers(4), tile=1, managers=manager)
    text = screen.getvalue()
    assert ("25%" in text and "100%" in text and text.count("\n") == 1) if shown else not text
