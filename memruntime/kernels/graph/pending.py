"""The handle of a graph's run, and the times that its instructions took."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import Device
from memruntime.errors import StateError
from memruntime.kernels.graph.lanes import Lane
from memruntime.kernels.ops.dispatch import translated


class Timing(NamedTuple):
    instruction: str
    seconds: float


class Stopwatch:
    """Reads the device's clock as the manager's queue passes each `lap`.

    That queue seldom has profiling on, so commands on another one follow it. They are small
    fills, since NVIDIA does not read the clock for a marker.
    """

    def __init__(self, device: Device) -> None:
        self._timed = device.queue
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(device.context, device.cl, profiling)
        self._word = driver.create_buffer(device.context, cl.mem_flags.READ_WRITE, 4)
        self._laps: list[tuple[str, cl.Event]] = []
        self.lap("")

    def lap(self, label: str) -> None:
        passed = driver.marker(self._timed)
        self._timed.flush()
        event = driver.fill_buffer(self._queue, self._word, bytes(4), 0, 4, [passed])
        self._laps.append((label, event))
        self._queue.flush()

    def timings(self) -> list[Timing]:
        self._queue.finish()
        return [
            Timing(label, max(0, event.profile.end - before.profile.end) * 1e-9)
            for (_, before), (label, event) in pairwise(self._laps)
        ]


class PendingRun:
    def __init__(
        self,
        device: Device,
        results: dict[Hashable, Any],
        lane: Lane,
        idle_lanes: list[Lane],
        stopwatch: Stopwatch | None,
    ) -> None:
        self._device = device
        self._results = results
        self._lane: Lane | None = lane
        self._idle_lanes = idle_lanes
        self._stopwatch = stopwatch
        self._lock = threading.Lock()
        self._done: cl.Event = driver.marker(device.queue)
        device.queue.flush()

    @property
    def done(self) -> bool:
        """Whether the device has finished, so that `wait` has only the results to fetch."""
        if self._lane is None:
            return True
        self._device.check_open()
        with translated:
            return bool(self._done.command_execution_status <= cl.command_execution_status.COMPLETE)

    def wait(self) -> dict[Hashable, Any]:
        """The results, by id."""
        with self._lock, translated:
            if self._lane is not None:
                self._device.check_open()
                self._done.wait()
                self._results.update(self._lane.unload())
                lane, self._lane = self._lane, None
                self._idle_lanes.append(lane)
        return self._results

    def timings(self) -> list[Timing]:
        """The device's time from the end of each instruction to the end of the next."""
        if self._stopwatch is None:
            raise StateError("this run was not timed; use submit(inputs, timed=True)")
        self._device.check_open()
        with translated:
            return self._stopwatch.timings()
