"""Threads that share out large host copies. NumPy releases the GIL while it copies."""

from __future__ import annotations

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array

MAX_THREADS = 12  # more only contend for the GIL and the memory bus

Job = Callable[[int, Iterator[Any]], None]

Inbox = SimpleQueue[Callable[[], None]]

_inboxes: list[Inbox] = []  # a lane always gets the same thread, whose core has its slots cached


def usable_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def share(job: Job, items: list[Any], threads: int) -> None:
    """Run `job(lane, items)` on several threads, this one included, each drawing from `items`.

    However this ends, no thread is working on an item afterwards.
    """
    pending = deque(items)
    jobs = [job]
    failures: list[BaseException] = []
    busy = [threading.Lock() for _ in range(1, threads)]

    def draw() -> Iterator[Any]:
        while True:
            try:
                item = pending.popleft()
            except IndexError:
                return
            yield item

    def help_out(lane: int) -> None:
        with busy[lane - 1]:
            try:
                if pending:  # a helper that wakes late need not be waited for
                    jobs[0](lane, draw())
            except BaseException as error:
                pending.clear()
                failures.append(error)

    collecting = gc.isenabled()
    try:
        # A finaliser on a helper could wait for a lock that the caller holds while it waits here.
        gc.disable()
        _start_threads(threads - 1)
        for lane, inbox in enumerate(_inboxes[: threads - 1], 1):
            inbox.put(partial(help_out, lane))
        job(0, draw())
    finally:
        while True:
            try:
                pending.clear()
                for lock in busy:
                    with lock:
                        pass
                break
            except BaseException as interrupt:  # a helper is at most one item from done
                failures.append(interrupt)
        if collecting:
            gc.enable()
        jobs.clear()  # a late helper must not keep the caller's arrays alive
    if failures:
        raise failures.pop()


def _start_threads(count: int) -> None:
    while len(_inboxes) < count:
        inbox: Inbox = SimpleQueue()
        thread = threading.Thread(target=_serve, args=(inbox,), name="memruntime-copy", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # no memory for a stack, or the interpreter is exiting
            return
        _inboxes.append(inbox)


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def pieces(shape: tuple[int, ...], itemsize: int, limit: int) -> list[tuple[Any, ...]]:
    """Indices that cut an array, in C order, into parts of at most `limit` bytes or one element."""
    axis, below = len(shape), itemsize
    while axis and below * shape[axis - 1] <= limit:
        axis -= 1
        below *= shape[axis]
    if not axis:
        return [(...,)]
    length = shape[axis - 1]
    count = -(-length // max(1, limit // below))
    step = -(-length // count)
    cuts = [slice(start, start + step) for start in range(0, length, step)]
    return [(*outer, cut) for outer in np.ndindex(shape[: axis - 1]) for cut in cuts]


def copy_host(target: Array, source: Array, large_bytes: int) -> None:
    """`target[...] = source` for equal shapes, on every core if it is large."""
    if target.nbytes < large_bytes or np.may_share_memory(target, source):
        target[...] = source
        return

    def copy_parts(lane: int, parts: Iterator[Any]) -> None:
        for part in parts:
            target[part] = source[part]

    threads = min(usable_threads(), 2 * target.nbytes // max(large_bytes, 1))
    # Few, large parts: memcpy bypasses the cache only for those.
    parts = pieces(target.shape, target.itemsize, -(-target.nbytes // threads) + large_bytes // 8)
    share(copy_parts, parts, threads)
