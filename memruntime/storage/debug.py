"""Debug mode: poison in new and freed blocks, guard bytes after each, and who allocated what."""

import inspect
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memruntime.allocators.blocks import Block, Key
from memruntime.allocators.pool import Pool
from memruntime.allocators.stats import format_bytes
from memruntime.device import driver
from memruntime.errors import CorruptionError
from memruntime.layout.dtypes import Array
from memruntime.storage.runtime import Runtime

GUARD_BYTES = 256
NEW, FREED, GUARD = 0xCD, 0xDD, 0xFD

_LIBRARIES = ("memruntime", "pyopencl", "contextlib")


def calling_line() -> str:
    """The innermost line that is neither ours nor pyopencl's."""
    frame = inspect.currentframe()
    while frame and frame.f_back and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else "unknown"


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


class Debugger:
    """Wraps a pool. Freed blocks wait here until a call that may block can check their guards."""

    def __init__(self, pool: Pool, runtime: Runtime) -> None:
        self.sites: dict[Block, str] = {}
        self._pool = pool
        self._runtime = runtime
        self._device = runtime.device
        self._freed: deque[tuple[Block, str]] = deque()

    def take(self, key: Key) -> Block:
        self.settle()
        block = self._pool.take(key)
        self.sites[block] = calling_line()
        try:
            self._perform(self._poison, block, NEW)
            self._perform(self._arm, block)
        except BaseException:
            del self.sites[block]
            self._pool.give(block)
            raise
        return block

    def give(self, block: Block) -> None:
        site = self.sites.pop(block)
        if self._device.refusal or block.pins:
            self._pool.give(block)
        else:
            self._freed.append((block, site))

    def settle(self) -> None:
        while self._freed and not self._device.refusal:
            try:
                block, site = self._freed.popleft()
            except IndexError:  # another thread took it
                break
            try:
                self.check(block, "a command before it was freed", site)
                self._perform(self._poison, block, FREED)
            finally:
                self._pool.give(block)
        self._pool.settle()

    def check(self, block: Block, culprit: str, site: str | None = None) -> None:
        """Raise if the guard was overwritten. Each overrun is reported once."""
        guard = np.empty(self._guard_size(block), np.uint8)
        self._perform(self._move_guard, block, driver.read_buffer, guard)
        touched = np.flatnonzero(guard != GUARD)
        if touched.size:
            self._perform(self._arm, block)
            raise CorruptionError(
                f"{culprit} wrote up to {touched[-1] + 1} bytes past the end of the "
                f"{block.length} bytes allocated at {site or self.sites.get(block)}; "
                "check its bounds and its global size"
            )

    def leak_report(self) -> str:
        lines = [
            f"  {format_bytes(block.charged)}{f' {block.name!r}' if block.name else ''} from {site}"
            for block, site in sorted(self.sites.copy().items(), key=lambda item: -item[0].charged)
            if block.charged
        ]
        return (
            "\n".join([f"allocations that are still live ({len(lines)}):", *lines]) if lines else ""
        )

    def _guard_size(self, block: Block) -> int:
        return 0 if block.slab.is_image else block.size - block.length

    def _perform(self, work: Callable[..., None], *arguments: Any) -> None:
        self._runtime.unrecorded(partial(work, *arguments))

    def _arm(self, block: Block) -> None:
        guard = np.full(self._guard_size(block), GUARD, np.uint8)
        self._move_guard(block, driver.write_buffer, guard)

    def _move_guard(self, block: Any, enqueue: Any, guard: Array) -> None:
        if guard.size:
            buffer, start = block.slab.span(block.offset, block.size)
            enqueue(self._device.queue, buffer, guard, start + block.length)

    def _poison(self, block: Any, pattern: int) -> None:
        queue, slab = self._device.queue, block.slab
        if slab.is_image:
            extent, data = slab.image.extent, np.full(block.length, pattern, np.uint8)
            queue.finish()  # pyopencl holds the GIL through the next call
            driver.write_image(queue, slab.handle, (0,) * len(extent), extent, data)
        elif block.length:
            buffer, start = slab.place(block)
            if not driver.fill_range(queue, buffer, bytes([pattern]), start, block.length):
                driver.write_buffer(queue, buffer, np.full(block.length, pattern, np.uint8), start)
