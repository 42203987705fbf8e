"""Runs one row: builds it, times its ways, checks their results and judges its targets."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import pyopencl as cl

from memruntime.allocators.stats import format_bytes
from memruntime.layout.dtypes import Array
from memruntime.layout.scopes import VOLUME
from memruntime.tools.bench.loads import MIB, Load
from memruntime.tools.bench.peers import describe_error
from memruntime.tools.bench.rows import Contest, Row, Waste, Way
from memruntime.tools.bench.targets import BEST, GENERAL, LIMIT, MOST_WASTE, OURS, PYOPENCL, Figures
from memruntime.tools.bench.timing import Stopwatch, race
from memruntime.tools.bench.workbench import Workbench

OK, SKIPPED, WRONG, ERROR = "ok", "skipped", "wrong", "error"
_CHECK_ALL_BYTES = 32 * MIB  # over this only our last result is checked, to save time
_UNNAMED = "plain calls"
_COPIES_HELD = 10  # of its load, at most, by a row's ways together


@dataclass
class Result:
    name: str
    nbytes: int
    shrunk: bool  # by the size cap, so that its own targets do not apply
    status: str = OK
    reason: str = ""
    ways: dict[str, Figures] = field(default_factory=dict)
    waste: dict[str, float] = field(default_factory=dict)  # in place of `ways`
    plain_way: str = ""  # the name of pyopencl's best way, which `ways` has as "pyopencl"
    best_peer: str = ""  # a key of `ways`
    speedup: float | None = None  # over pyopencl
    targets: dict[str, bool | None] = field(default_factory=dict)
    failed_peers: dict[str, str] = field(default_factory=dict)
    wall_seconds: float = 0.0

    @property
    def failed(self) -> bool:
        return self.status in (WRONG, ERROR)


class WrongResultError(Exception):
    pass


def run_row(bench: Workbench, row: Row, seconds: float) -> Result:
    started = time.perf_counter()
    result = Result(row.name, row.load.nbytes, row.shrunk)
    try:
        bench.clear()
        if obstacle := _obstacle(bench, row.load):
            result.status, result.reason = SKIPPED, obstacle
        elif isinstance(job := row.build(bench, row.load), Waste):
            result.waste, result.plain_way = job.ratios, job.pyopencl
            result.failed_peers = job.failed_peers
            if not row.shrunk:
                result.targets = {f"at most {MOST_WASTE}": job.ratios[OURS] <= MOST_WASTE}
        else:
            _measure(bench, job, seconds, result)
            _judge(row, bench.kind, result)
    except WrongResultError as error:
        result.status, result.reason = WRONG, str(error)
    except Exception as error:  # the other rows still count
        is_full = isinstance(error, MemoryError | cl.MemoryError)
        result.status, result.reason = SKIPPED if is_full else ERROR, describe_error(error)
    result.wall_seconds = time.perf_counter() - started
    return result


def _obstacle(bench: Workbench, load: Load) -> str:
    device = bench.manager.device
    if load.is_texture:
        if not bench.manager.paths.images:
            return "the device has no images"
        largest = min(device.image2d_max_width, device.image2d_max_height)
        if load.scope == VOLUME:
            largest = min(largest, device.image3d_max_depth)
        if max(load.shape) > largest:
            return f"the device's images end at {largest} pixels"
    if load.nbytes > device.max_mem_alloc_size and load.is_array:
        return f"the device's largest allocation is {format_bytes(device.max_mem_alloc_size)}"
    needed = load.nbytes * (_COPIES_HELD if load.is_array else 2)
    if needed > min(device.global_mem_size, psutil.virtual_memory().available):
        return f"needs {format_bytes(needed)} of free memory"
    return ""


def _measure(bench: Workbench, contest: Contest, seconds: float, result: Result) -> None:
    def first_call(name: str, way: Way, finish: Callable[[], object]) -> Stopwatch:
        watch = Stopwatch(way, finish, contest.batch)
        watch.first_seconds, returned = watch.call()
        if result.nbytes <= _CHECK_ALL_BYTES:
            _check(name, way, returned, contest)
        return watch

    given = contest.pyopencl
    plain = {_UNNAMED: given} if isinstance(given, Way) else given or {}
    ways = {OURS: contest.ours, **plain, LIMIT: contest.limit, **contest.own}
    watches = {name: first_call(name, way, bench.queue.finish) for name, way in ways.items() if way}
    for peer in bench.peers:
        try:
            if contest.peer:
                watches[peer.name] = first_call(peer.name, contest.peer(peer), peer.finish)
        except Exception as error:
            result.failed_peers[peer.name] = describe_error(error)
    race(list(watches.values()), seconds * contest.patience)
    if plain:
        result.plain_way = min(plain, key=lambda name: watches[name].median)
        watches[PYOPENCL] = watches.pop(result.plain_way)
    peers = watches.keys() & {PYOPENCL, *(peer.name for peer in bench.peers)}
    result.best_peer = min(peers, key=lambda name: watches[name].median, default="")
    result.ways = {name: _figures(watch, contest.moved_bytes) for name, watch in watches.items()}
    _check(OURS, contest.ours, watches[OURS].call()[1], contest)


def _figures(watch: Stopwatch, moved_bytes: int) -> Figures:
    return Figures(
        seconds=watch.median,
        first_seconds=watch.first_seconds,
        samples=len(watch.samples),
        gb_per_second=moved_bytes / watch.median / 1e9 if moved_bytes else None,
        peak_bytes=watch.way.peak_bytes() if watch.way.peak_bytes else None,
    )


def _judge(row: Row, device_kind: str, result: Result) -> None:
    targets = [t for t in row.targets if t.on in (None, device_kind)]
    ways = dict(result.ways)
    if PYOPENCL in result.ways:
        result.speedup = ways[PYOPENCL].seconds / ways[OURS].seconds
        ways |= {result.plain_way: ways[PYOPENCL], BEST: ways[result.best_peer]}
        targets.append(GENERAL)
    result.targets = {target.text: target.is_met(ways) for target in targets}


def _check(name: str, way: Way, returned: Any, contest: Contest) -> None:
    if way.read is None:
        return
    got = _on_host(way.read(returned))
    expected = contest.expected() if callable(contest.expected) else contest.expected
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise WrongResultError(
            f"{name} gave {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
        )
    agrees = abs(got - expected) <= contest.tolerance if contest.tolerance else got == expected
    if not agrees.all():
        at = tuple(map(int, np.unravel_index(agrees.argmin(), agrees.shape)))
        raise WrongResultError(f"{name} gave {got[at]} at {at}, not {expected[at]}")


def _on_host(array: Any) -> Array:
    for method in ("cpu", "numpy", "get"):  # as PyTorch, we, and pyopencl and CuPy download
        if hasattr(array, method):
            array = getattr(array, method)()
    return np.asarray(array)
