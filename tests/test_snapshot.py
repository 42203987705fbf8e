import json
import threading
from pathlib import Path

import numpy as np
import pytest

import memruntime as mr
from memruntime.allocators import snapshot
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.recorder import Recorder
from memruntime.allocators.stacks import Site
from memruntime.allocators.traces import read_trace
from memruntime.reports.findings import build_report

VERSION_1 = Path(__file__).parent / "data" / "snapshot-v1.json"
HERE = Site("here")


@pytest.mark.parametrize("kind", ["pooled", "naive"])
@pytest.mark.parametrize("record", [False, True])
def test_what_is_saved_is_loaded(fresh, tmp_path, kind, record):
    manager = fresh(record=record, limit=1 << 26)
    allocator = manager.allocator(kind)
    weights, nothing = allocator.alloc(1000, name="weights"), allocator.alloc(0)
    image = weights.view((5, 7, 3), "uint8", "global.texture").copy_from(np.ones((5, 7, 3), "u1"))
    data = allocator.snapshot(tmp_path / "pool.json")
    assert json.loads((tmp_path / "pool.json").read_text()) == data
    loaded = snapshot.load(tmp_path / "pool.json")
    assert (loaded.allocator, loaded.limit, loaded.stats) == (kind, 1 << 26, allocator.stats())
    assert loaded.traffic["uploaded_bytes"] == image.nbytes + nothing.nbytes
    assert sum(slab.size for slab in loaded.slabs) == loaded.stats.reserved_bytes
    assert [slab.image for slab in loaded.slabs] == [False, True]
    block = loaded.slabs[0].blocks[0]
    assert (block.name, block.requested) == ("weights", 1000)
    assert ("test_snapshot.py:" in block.site) == (loaded.history is not None) == record


def test_version_1_still_opens():
    loaded = snapshot.load(VERSION_1)
    assert (loaded.stats.requested_bytes, loaded.stats.allocations) == (300_720, 5)
    block = loaded.slabs[0].blocks[0]
    assert (block.name, block.site, block.requested) == ("weights", "model.py:6", 300_000)
    assert loaded.history.as_trace().size.tolist() == [300_000, 2_000_000, 720, 4096]


def edited(tmp_path, keys, value):
    data = holder = json.loads(VERSION_1.read_text())
    for key in keys[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = value
    (tmp_path / "pool.json").write_text(json.dumps(data))
    return tmp_path / "pool.json"


def test_unknown_keys_are_ignored(tmp_path):
    loaded = snapshot.load(edited(tmp_path, ("stats", "a later figure"), [1.5]))
    assert loaded.stats == snapshot.load(VERSION_1).stats


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("format",), ..., "allocator.snapshot"),
        (("version",), 2, "version 2.*upgrade"),
        (("stats", "allocations"), ..., "stats.allocations is missing"),
        (("stats", "idle_bytes"), True, "idle_bytes must be a whole number"),
        (("traffic", "synced_bytes"), 1.5, "synced_bytes must be a whole number"),
        (("slabs", 0), None, r"slabs\[0\] must be a map"),
        (("slabs", 0, "size"), -1, r"slabs\[0\].size is negative"),
        (("slabs", 0, "blocks", 0, "offset"), 1 << 40, r"blocks\[0\] .* outside its slab"),
        (("history", "size"), [], "differ in length"),
        (("history", "size", 1), 1 << 70, r"size\[1\] is too large"),
        (("history", "upper", 1), 0, "block 1 .* upper must be greater than lower"),
        (("history", "site", 2), 99, "block 2 .* site"),
    ],
)
def test_a_wrong_value_is_named(tmp_path, keys, value, message):
    with pytest.raises(mr.FileError, match=f"pool.json: .*{message}"):
        snapshot.load(edited(tmp_path, keys, value))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "row 1: the file is empty"),
        (b'{\n"format":', "row 2: the JSON is cut short"),
        (b"[1, 2]", "not a usable snapshot"),
        (b'{"format": "\xe9"}', "not a usable snapshot"),
        pytest.param(b"[" * 200_000, "", id="nested"),
    ],
)
def test_a_broken_file_is_one_line(tmp_path, content, message):
    (tmp_path / "pool.json").write_bytes(content)
    with pytest.raises(mr.FileError, match=rf"\A[^\n]*pool.json.*{message}[^\n]*\Z"):
        snapshot.load(tmp_path / "pool.json")


def test_a_path_that_cannot_be_written(manager, tmp_path):
    with pytest.raises(mr.FileError, match="cannot write"):
        manager.allocator().snapshot(tmp_path / "nowhere" / "pool.json")


def test_a_trace_has_the_callers_blocks_with_their_names(fresh, tmp_path):
    allocator = fresh(record=True).allocator()
    kept = allocator.alloc(100, name='=SUM(1,2)\n"x"')
    allocator.alloc(200, name="brief").release()
    allocator.alloc(200).release()
    kept.view((3, 5, 3), "uint8", "global.texture")  # its mirror is not the caller's
    allocator.save_trace(tmp_path / "run.csv")
    trace = read_trace(tmp_path / "run.csv")
    assert trace.ids == ['=SUM(1,2)\n"x" #0', "brief #1", "2"]
    assert (trace.size.tolist(), trace.lower.tolist()) == ([100, 200, 200], [0, 1, 3])
    assert trace.upper[0] > trace.upper[2] == 4
    assert "\n\"'=SUM" in (tmp_path / "run.csv").read_text()


def test_the_timeline_follows_a_pool_that_shrinks():
    pool = Pool(alignment=8)
    recorder = Recorder(pool, pool)
    first, _ = recorder.take(5), recorder.take(16)
    recorder.give(first)
    history = recorder.ledger.history()
    _, requested, reserved = history.timeline()
    assert (requested.tolist(), reserved.tolist()) == ([5, 21, 16], [8, 24, 16])
    assert history.peaks() == [(1, 24), (1, 24)]


def history_with_a_move(tmp_path):
    pool = PooledPool()
    recorder = Recorder(pool, pool, site=lambda kind: HERE)
    recorder.give(recorder.take(8 << 20))
    recorder.take(1 << 19)
    recorder.take(9 << 20)
    data = snapshot.as_data(snapshot.observe(pool, pool.stats(), "", {}, recorder))
    snapshot.save(data, tmp_path / "pool.json")
    return data


def test_a_history_follows_moves(tmp_path):
    history_with_a_move(tmp_path)
    loaded = snapshot.load(tmp_path / "pool.json")
    stays = loaded.history.stays()
    assert (stays.row.tolist(), stays.lower.tolist()) == ([0, 1, 1, 2], [0, 2, 3, 4])
    assert stays.slab_size.tolist() == [8 << 20, 8 << 20, 1 << 19, 9 << 20]
    assert loaded.history.timeline()[2][3] == (8 << 20) + (1 << 19)  # the room for the move
    assert [block.site for slab in loaded.slabs for block in slab.blocks] == ["here", "here"]
    report = build_report("", loaded)
    assert (report["stats"]["moves"], report["stats"]["moved_bytes"]) == (1, 1 << 19)
    assert report["peak_live"] == report["end"]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("row", [3], "not among the blocks"),
        ("time", [1], "not live"),
        ("offset", [1], "outside its slab"),
        ("slab", [], "differ in length"),
    ],
)
def test_a_wrong_move_is_named(tmp_path, column, value, message):
    data = history_with_a_move(tmp_path)
    data["history"]["moves"][column] = value
    snapshot.save(data, tmp_path / "pool.json")
    with pytest.raises(mr.FileError, match=message):
        snapshot.load(tmp_path / "pool.json")


def test_a_history_can_be_taken_while_threads_allocate():
    pool = PooledPool()
    recorder = Recorder(pool, pool)

    def churn():
        for size in range(1, 3001):
            recorder.give(recorder.take(size))

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        history = recorder.ledger.history()
        assert (history.lower < history.upper).all()
    history = recorder.ledger.history()
    assert len(history) == 9000 and not history.live_at(history.end - 1).size
