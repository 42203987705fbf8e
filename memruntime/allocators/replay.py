"""Running a trace through a pool. No memory is allocated, and the time is linear in the rows."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.planner import MAX_TOTAL_BYTES
from memruntime.allocators.pool import Pool
from memruntime.allocators.recorder import Recorder
from memruntime.allocators.snapshot import Snapshot, observe
from memruntime.allocators.stacks import NOWHERE, Site
from memruntime.allocators.traces import Trace
from memruntime.errors import ArgumentError

Progress = Callable[[int, int], object]

_PROGRESS_EVENTS = 1 << 14


def replay[Handle](
    trace: Trace,
    take: Callable[[int], Handle],
    give: Callable[[Handle], object],
    progress: Progress = lambda done, total: None,
    end: int | None = None,
) -> None:
    """Take and give every block in order of time. At one time frees come first, each in row order.

    Blocks that last until `end` are not given back.
    """
    if trace.size.sum(dtype=float) > MAX_TOTAL_BYTES:
        raise ArgumentError(
            f"the sizes add up to more than 2**{MAX_TOTAL_BYTES.bit_length() - 1}; give them in bytes"
        )
    count, sizes = len(trace), trace.size.tolist()
    times = np.concatenate([trace.upper, trace.lower])
    events = np.argsort(times, kind="stable")
    if end is not None:
        events = events[times[events] < end]
    live: dict[int, Handle] = {}
    for start in range(0, len(events), _PROGRESS_EVENTS):
        progress(start, len(events))
        for event in events[start : start + _PROGRESS_EVENTS].tolist():
            if event < count:
                give(live.pop(event))
            else:
                live[event - count] = take(sizes[event - count])


def recorded_replay(
    trace: Trace,
    pool: Pool,
    progress: Progress = lambda done, total: None,
    sites: Sequence[Site] = (),
    clock: Ints | None = None,
) -> Snapshot:
    """The pool after a replay, with a history whose blocks have the trace's ids and `sites`.

    `clock` has the nanoseconds of each of the trace's times. What lasts until its last stays live.
    """
    order = np.argsort(trace.lower, kind="stable").tolist()
    coming = (sites[row] for row in (order if sites else ()))
    recorder = Recorder(pool, pool, site=lambda kind: next(coming, NOWHERE), recent=None)
    replay(trace, recorder.take, recorder.give, progress, None if clock is None else len(clock) - 1)
    history = recorder.ledger.history()
    history = dataclasses.replace(
        history,
        names=[trace.ids[row] for row in order],
        ns_at_lower=1000 * history.lower if clock is None else clock[trace.lower[order]],
        ns_at_upper=1000 * history.upper if clock is None else clock[trace.upper[order]],
    )
    return dataclasses.replace(observe(pool, pool.stats(), "", {}, None), history=history)
