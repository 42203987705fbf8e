"""A ledger that drops old blocks, against one that keeps them all. Call stacks."""

import dataclasses
import threading
import tracemalloc

import numpy as np
import pytest

from memruntime.allocators import ledger, snapshot, stacks
from memruntime.allocators.pool import Pool
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.recorder import Recorder
from memruntime.allocators.stacks import Site, current_site
from memruntime.reports.findings import build_report

SITES = [Site(f"job.py:{line}", "blocks") for line in range(7)]


def churned(kind, seed, recent):
    rng, pool, live = np.random.default_rng(seed), kind(), []
    recorder = Recorder(pool, pool, site=lambda _: SITES[rng.integers(7)], recent=recent)
    for step in range(3000):
        while live and rng.random() < 0.5 + 0.2 * np.sin(step / 90):
            recorder.give(live.pop(rng.integers(len(live))))
        live.append(recorder.take(int(2 ** rng.uniform(0, 24))))
        live[-1].name = f"n{step}" if step % 3 else None
        if not step % 200:
            pool.trim()
    data = snapshot.as_data(snapshot.observe(pool, pool.stats(), "", {}, recorder))
    return snapshot.from_data(data, ""), recorder.ledger.whole_trace()


@pytest.mark.parametrize("kind", [Pool, PooledPool])
@pytest.mark.parametrize("seed", range(3))
def test_dropping_blocks_changes_no_figure(kind, seed):
    (thinned, trace), (whole, expected) = churned(kind, seed, 40), churned(kind, seed, None)
    assert len(thinned.history) < 1000 < len(whole.history)
    assert bool(len(whole.history.moves.time)) == (kind is PooledPool)
    assert build_report("", thinned) == build_report("", whole)
    assert (trace.ids, trace.size.tolist()) == (expected.ids, expected.size.tolist())
    orders = [
        np.argsort(np.concatenate([t.lower, t.upper]), kind="stable") for t in (trace, expected)
    ]
    assert np.array_equal(*orders)
    for name in ("requested", "reserved"):
        tops = [getattr(each.history.outline(), name).max() for each in (thinned, whole)]
        assert tops[0] == tops[1]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_PACKED_BYTES", 10_000)
    pool = PooledPool()
    recorder, used = Recorder(pool, pool, recent=200), []
    tracemalloc.start()
    try:
        for _ in range(3):
            for number in range(10_000):
                block = recorder.take(100)
                block.name = f"block {number}"
                recorder.give(block)
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 150_000  # every block would take over 2 MB
    assert recorder.ledger.whole_trace() is None


def test_threads_lose_nothing_while_blocks_are_dropped():
    pool = PooledPool()
    recorder = Recorder(pool, pool, recent=50)

    def churn():
        for size in range(1, 3001):
            recorder.give(recorder.take(size))

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    report = build_report("", snapshot.observe(pool, pool.stats(), "", {}, recorder))
    assert [(site["allocations"], site["bytes_at_end"]) for site in report["sites"]] == [(9000, 0)]
    assert sorted(recorder.ledger.whole_trace().size) == sorted([*range(1, 3001)] * 3)


def library(file):
    space = {"site": current_site}
    source = "def descend(depth): return descend(depth - 1) if depth else site('blocks', 0)"
    exec(compile(source, file, "exec"), space)
    return space["descend"]


@pytest.mark.parametrize("depth", [0, 22, 23, 24, 100])
def test_the_users_line_is_found_below_any_depth_of_library(depth):
    descend = library("/env/site-packages/deep/down.py")
    first, again = descend(depth), descend(depth)
    second = descend(depth)
    assert first is again and first.line != second.line
    assert second.code == "second = descend(depth)"
    assert second.below == ("deep/down.py:1 in descend",) * (depth + 1)


def test_stacks_without_end_keep_their_lines(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_SITES", 10)
    monkeypatch.setattr(stacks, "_sites", {})
    monkeypatch.setattr(stacks, "_known", {})
    sites = [library(f"/home/generated{number}.py")(1) for number in range(100)]
    assert dataclasses.replace(sites[15], kind="") == Site("/home/generated15.py:1")
    assert sites[-1].line == "other lines" and len(set(sites)) == 21 > len(stacks._known)
