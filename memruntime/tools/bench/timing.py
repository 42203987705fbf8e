"""Interleaved timing. Every sample is a batch of calls that ends with the device idle."""

import functools
import itertools
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

from memruntime.tools.bench.rows import Way

_BATCH_SHARE = 0.01  # of a row's time
_FEWEST_ROUNDS, _WANTED_ROUNDS, _MOST_ROUNDS = 3, 7, 100
_OVERTIME = 4  # how far past its time a slow row may go to get the wanted rounds


class Stopwatch:
    def __init__(self, way: Way, finish: Callable[[], object], batch: int | None) -> None:
        self.way = way
        self.first_seconds = 0.0
        self.samples: list[float] = []
        self._finish = finish
        self._batch = batch or 1
        self._may_grow = batch is None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def call(self) -> tuple[float, Any]:
        """The time and the result of a single call."""
        self._reset()
        started = perf_counter()
        returned = self.way.run()
        self._finish()
        elapsed = perf_counter() - started
        return self.way.own_clock(returned) if self.way.own_clock else elapsed, returned

    def sample(self, shortest: float) -> None:
        """The batch grows at any round, since one stall can make a short batch look long enough."""
        while (seconds := self._time_batch()) * self._batch < shortest and self._may_grow:
            self._batch *= 2
        self.samples.append(seconds)

    def _time_batch(self) -> float:
        if self.way.own_clock:
            return self.call()[0]
        if self._batch > 1:
            self.way.run()  # a GPU must first switch back from a peer's context
        self._reset()
        each = _time_loop(self.way.run, self._batch, self._finish)
        return max(each - _loop_cost(), each / 2)

    def _reset(self) -> None:
        self.way.reset()
        self._finish()


def race(watches: list[Stopwatch], seconds: float) -> None:
    """Sample the ways in turn, so that a change in the machine's load hits all alike."""
    started = perf_counter()
    for rounds in range(_MOST_ROUNDS):
        allowed = seconds if rounds >= _WANTED_ROUNDS else seconds * _OVERTIME
        if rounds >= _FEWEST_ROUNDS and perf_counter() - started >= allowed:
            break
        # The order changes, so that no way always inherits the caches of one other.
        for watch in watches[:1] + watches[:0:-1] if rounds % 2 else watches:
            watch.sample(seconds * _BATCH_SHARE)


def _time_loop(run: Callable[[], object], calls: int, finish: Callable[[], object]) -> float:
    turns = itertools.repeat(None, calls)
    started = perf_counter()
    for _ in turns:
        run()
    finish()
    return (perf_counter() - started) / calls


@functools.cache
def _loop_cost() -> float:
    """What the loop and the wrapping function add. Left in, it would pull ratios towards 1."""
    return min(_time_loop(lambda: None, 10_000, lambda: None) for _ in range(5))
