"""`map_tiles` on Dask arrays, with each kind of scheduler."""

import os
import runpy
import sys
import threading
import tracemalloc
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from dask.sizeof import sizeof
from distributed.protocol import deserialize, serialize
from oracle import TEXTURE, assert_same
from tiling import neighbours, numbers, plus_one, stencil

import memruntime as mr
from memruntime.tiles import dask_plugin, dask_workers

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "filter_volume.py"))

# A checkout that is not installed has no entry point, and this module stands in for it.
PRELOAD = (
    [] if entry_points(group="dask.sizeof", name="memruntime") else ["memruntime.tiles.dask_arrays"]
)
for module in PRELOAD:
    import_module(module)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"env": {"POCL_DEVICES": "pthread pthread"}, "set_as_default": False}
    folder = str(tmp_path_factory.mktemp("dask"))
    with EXAMPLE["local_cluster"](2, local_directory=folder, preload=PRELOAD, **options) as client:
        yield client


def test_any_chunks_and_halo_give_the_whole_arrays_result():
    rng = np.random.default_rng(0)
    for _ in range(25):
        rank = rng.integers(0, 4)
        shape, halo, chunks = (
            tuple(rng.integers(*ends, rank).tolist()) for ends in [(1, 12), (0, 6), (2, 9)]
        )
        data = numbers(*shape)
        source = da.from_array(data, chunks)
        result = mr.map_tiles(stencil(halo), source, halo=halo, tile=rng.choice([None, 3]))
        assert result.chunks == source.chunks
        assert_same(result.compute(scheduler="threads"), neighbours(data, halo))


def test_it_is_lazy_and_knows_origins_and_several_sources():
    data, calls, lock = numbers(9, 8), [], threading.Lock()  # which could not be pickled

    def function(first, second, origin):
        with lock:
            calls.append(origin)
        rows, columns = np.indices(first.shape) + np.reshape(origin, (2, 1, 1))
        return first.manager.asarray(first.numpy() + second.numpy() + data[rows, columns], "f8")

    sources = da.from_array(data, ((4, 0, 5), (3, 5))), data
    result = mr.map_tiles(function, sources, dtype="float64", halo=(0, 1), tile=2)
    assert isinstance(result, da.Array)
    assert (result.dtype, calls) == ("float64", [])
    assert_same(result.compute(), data * 3.0)
    assert_same(result[5:, :2].compute(scheduler="sync"), data[5:, :2] * 3.0)


def test_a_memory_map_beside_a_dask_array_is_not_loaded(tmp_path):
    mapped = np.memmap(tmp_path / "data", "int32", "w+", shape=(4000, 4000))
    mapped[:9, :9] = numbers(9, 9)
    sources = da.zeros(mapped.shape, chunks=1000), mapped
    tracemalloc.start()
    try:
        result = mr.map_tiles(lambda _, tile: tile, sources, dtype="int32", halo=1)
        assert tracemalloc.get_traced_memory()[1] < mapped.nbytes // 4
    finally:
        tracemalloc.stop()
    assert_same(result[:9, :9].compute(), numbers(9, 9))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
@pytest.mark.parametrize(("mode", "replaced"), [("r+", False), ("r+", True), ("c", False)])
def test_a_memory_map_travels_as_its_path_if_the_file_has_its_bytes(tmp_path, mode, replaced):
    (tmp_path / "data").write_bytes(bytes(64 + 4_000_000))
    mapped = np.memmap(tmp_path / "data", "int32", mode, 64, (1000, 1000))
    mapped[...] = numbers(1000, 1000)
    if replaced:
        (tmp_path / "other").write_bytes(bytes(64 + 4_000_000))
        os.replace(tmp_path / "other", tmp_path / "data")
    view = mapped[900:5:-1, 3::2].T
    sources = da.zeros(view.shape, chunks=300), view
    sent = cloudpickle.dumps(mr.map_tiles(lambda _, tile: tile, sources, dtype="int32"))
    assert (len(sent) < 100_000) == (mode == "r+" and not replaced)
    assert_same(cloudpickle.loads(sent).compute(), np.array(view, order="C"))


def test_calls_can_be_chained_and_computed_together():
    data = numbers(8, 6)
    once = mr.map_tiles(plus_one, da.from_array(data, 4))
    results = da.compute(mr.map_tiles(plus_one, once), mr.map_tiles(stencil(0), once))
    assert_same(results, [data + 2, neighbours(data + 1, 0)])


def test_a_chunk_too_large_for_the_device_is_tiled(fresh, monkeypatch):
    small, data = fresh(limit="256KiB"), numbers(600, 300)
    monkeypatch.setattr("memruntime.manager._default", small)
    assert_same(mr.map_tiles(plus_one, da.from_array(data, 300), halo=1).compute(), data + 1)
    assert small.traffic.downloaded_bytes == data.nbytes


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_channels_stay_together(scope):
    data = numbers(6, 6, 3)

    def swap(tile):
        assert tile.scope == scope
        return tile[..., ::-1]

    result = mr.map_tiles(swap, da.from_array(data, (3, 3, 1)), scope=scope)
    assert_same(result.compute(), data[..., ::-1])


def test_mistakes_name_the_remedy(manager):
    source = da.from_array(numbers(6), 3)
    with pytest.raises(mr.ArgumentError, match="store"):
        mr.map_tiles(plus_one, source, out=numbers(6))
    with pytest.raises(mr.ArgumentError, match="Client"):
        mr.map_tiles(plus_one, source, managers=[manager])
    with pytest.raises(mr.ArgumentError, match="compute_chunk_sizes"):
        mr.map_tiles(plus_one, source[source > 0])
    with pytest.raises(mr.ArgumentTypeError, match="as source"):
        mr.map_tiles(plus_one, numbers(6), out=source)
    with pytest.raises(mr.DTypeError, match="dtype="):
        mr.map_tiles(lambda tile: tile.view("float32"), source).compute()


def test_tensors_report_their_size_and_serialise(manager):
    data = numbers(30, 20, 4)
    tensor = manager.asarray(data, scope=TEXTURE)
    assert sizeof(tensor) == data.nbytes
    header, frames = serialize(tensor)
    assert data.nbytes in [memoryview(frame).nbytes for frame in frames]
    again = deserialize(header, frames)
    assert again.scope == TEXTURE
    assert_same(again, data)


def test_the_entry_point_names_the_plugin():
    entry = f'"dask.sizeof"]\nmemruntime = "{dask_plugin.__name__}:{dask_plugin.register.__name__}"'
    assert entry in (ROOT / "pyproject.toml").read_text()


def describe_worker():
    """As a task on it finds things."""
    seen = []
    chunk = mr.map_tiles(lambda tile: seen.append(tile.manager) or tile, da.zeros(1))
    chunk.compute(scheduler="sync")
    manager = seen[0]
    assert manager is mr.default_manager()
    devices = manager.device.platform.get_devices()
    share = (manager.limit or manager.device.global_mem_size) / manager.device.global_mem_size
    return devices.index(manager.device), len(devices), round(share, 2)


def describe_workers(client, addresses):
    tasks = [client.submit(describe_worker, workers=each, pure=False) for each in addresses]
    return sorted(client.gather(tasks))


def test_a_cluster_survives_the_loss_of_a_worker(client, manager, tmp_path):
    data, marker = numbers(24, 20, 16), tmp_path / "killed"
    layout = {"mode": "w", "shape": data.shape, "chunks": (6, 10, 16), "dtype": data.dtype}
    source, out = (zarr.open_array(str(tmp_path / name), **layout) for name in ("in", "out"))
    source[...] = data
    weights, before = manager.asarray(data), set(client.run(os.getpid).values())

    def function(tile, origin):
        if origin == (11, 0, 0) and not marker.exists():
            marker.touch()
            psutil.Process().kill()
        assert weights.manager is tile.manager
        return stencil(1)(plus_one(tile))

    result = mr.map_tiles(function, da.from_zarr(source), halo=1)
    client.compute(result.store(out, lock=False, compute=False)).result()
    assert_same(out[...], neighbours(data + 1, 1))
    client.wait_for_workers(2)
    assert len(before & set(client.run(os.getpid).values())) == 1
    assert_same(client.submit(plus_one, client.scatter(weights)).result(), data + 1)


def test_a_workers_shortage_of_memory_is_raised_as_it_is(client):
    result = mr.map_tiles(lambda tile: tile.manager.empty(1 << 50), da.zeros(1))
    with pytest.raises(mr.OutOfMemoryError):
        client.compute(result).result()


def test_workers_spread_over_devices_and_divide_a_shared_one(client):
    client.wait_for_workers(2)
    first = list(client.nthreads())
    workers = describe_workers(client, first)
    count = 1 if os.environ.get("MEMRUNTIME_DEVICE") else workers[0][1]
    if count == 1:
        assert [share for _, _, share in workers] == [0.5, 0.5]
    else:
        assert workers == [(0, count, 1), (1, count, 1)]
    client.cluster.scale(more := max(3, count + 1))
    client.wait_for_workers(more)
    # The newcomer is left its share before it has run anything.
    shares = [share for _, _, share in describe_workers(client, first)]
    assert shares == ([0.33] * 2 if count == 1 else [0.5, 1])
    shares = [share for _, _, share in describe_workers(client, client.nthreads())]
    assert shares[:3] == ([0.33] * 3 if count == 1 else [0.5, 0.5, 1])


def test_a_chunk_may_run_on_a_workers_own_loop(client):
    assert len(client.run(describe_worker)) == len(client.nthreads())


@pytest.mark.skipif(os.name != "posix", reason="elsewhere the cache is the only place")
def test_the_roster_is_kept_though_no_cache_can_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(dask_workers, "cache_folder", lambda: tmp_path / "file" / "cache")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(dask_workers, "_roster", dask_workers._roster.__wrapped__)
    dask_workers._sign(lambda taken: "first")
    monkeypatch.setattr(dask_workers, "os", SimpleNamespace(name=os.name, getpid=os.getppid))
    assert dask_workers._sign(lambda taken: "second") == ("second", ["first"])


def test_the_scheduler_of_processes():
    data = numbers(8, 8)
    result = mr.map_tiles(plus_one, da.from_array(data, 4), halo=1)
    assert_same(result.compute(scheduler="processes", num_workers=1), data + 1)


def test_the_example_runs(capsys):
    EXAMPLE["main"](side=16, workers=1)
    assert capsys.readouterr().out.count("agrees with SciPy") == 2
