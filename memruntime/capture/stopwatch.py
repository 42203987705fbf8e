"""Timing commands by the device's clock."""

from itertools import pairwise
from typing import NamedTuple

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.device import Device


class Timing(NamedTuple):
    instruction: str
    seconds: float


class Stopwatch:
    """Reads the clock as the manager's queue passes each `lap`.

    That queue seldom has profiling on, so commands on another one follow it. They are small
    fills, since NVIDIA does not read the clock for a marker.
    """

    @driver.translated
    def __init__(self, device: Device) -> None:
        self._timed = device.queue
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(device.context, device.cl, profiling)
        self._word = driver.create_buffer(device.context, cl.mem_flags.READ_WRITE, 4)
        self._laps: list[tuple[str, cl.Event]] = []
        self.lap("")

    @driver.translated
    def lap(self, label: str) -> None:
        passed = driver.marker(self._timed)
        self._timed.flush()
        event = driver.fill_buffer(self._queue, self._word, bytes(4), 0, 4, [passed])
        self._laps.append((label, event))
        self._queue.flush()

    @driver.translated
    def timings(self) -> list[Timing]:
        """The time from each lap to the next."""
        self._queue.finish()
        return [
            Timing(label, max(0, event.profile.end - before.profile.end) * 1e-9)
            for (_, before), (label, event) in pairwise(self._laps)
        ]
