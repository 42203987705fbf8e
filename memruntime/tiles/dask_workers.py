"""The one manager of a Dask worker's process: which device it has, and how much of its memory.

The workers of a machine sign a roster in a file. The scheduler cannot be asked for a device,
since a manager may first be needed on the very thread that would carry the question.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import platform
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device.discovery import devices, select
from memruntime.device.identity import describe, kind
from memruntime.host.folders import cache_folder, can_write, private_folder
from memruntime.manager import MemoryManager, default_manager

_SECONDS_FOR_ANSWER = 5
_runs_tasks = False


def choose_device() -> cl.Device | None:
    """For `default_manager`: the one that fewest workers have. None in any other process."""
    if _cluster() is None:
        return None
    return _candidates()[_sign(_least_taken)[0]]


def task_manager() -> MemoryManager:
    """Its limit follows the number of workers that share its device, as they come and go."""
    global _runs_tasks
    _runs_tasks = True
    manager = default_manager()
    if _cluster() is not None:
        name = describe(manager.device)
        taken = [name, *_sign(lambda taken: name)[1]]
        for _ in range(_census.count() - len(taken)):  # those that have yet to sign
            taken.append(_least_taken(taken))
        sharers = taken.count(name)
        share = manager.device.global_mem_size // sharers if sharers > 1 else None
        limits = [each for each in (_own_limit(manager), share) if each is not None]
        manager.allocator().runtime.budget.limit = min(limits, default=None)
    return manager


@functools.lru_cache(1)
def _own_limit(manager: MemoryManager) -> int | None:
    """The one that it was made with."""
    return manager.limit


def _workers() -> list[Any]:
    """Those of this process. `get_worker` answers only inside a task."""
    module = sys.modules.get("distributed.worker")
    made = list(module.Worker._instances) if module else []
    return [worker for worker in made if worker.status.name not in ("closed", "failed")]


def _cluster() -> str | None:
    """What this process has in common with its fellow workers. None if it has none."""
    if workers := _workers():
        address: str = workers[0].scheduler.address
        return None if address.startswith("inproc:") else _resolved(address)
    parent = multiprocessing.parent_process() if _runs_tasks else None
    return None if parent is None else f"children of {parent.pid}"


@functools.cache
def _resolved(address: str) -> str:
    """Workers may have been given different names for one scheduler."""
    from distributed.comm import resolve_address

    return str(resolve_address(address))


@functools.cache
def _candidates() -> dict[str, cl.Device]:
    """The best device and its equals: a slower one would only hold up the last chunks."""
    best = select()
    if os.environ.get("MEMRUNTIME_DEVICE") or os.environ.get("PYOPENCL_CTX"):
        return {describe(best): best}
    like = best.platform, kind(best)
    return {describe(each): each for each in devices() if (each.platform, kind(each)) == like}


def _least_taken(taken: list[str]) -> str:
    return min(_candidates(), key=taken.count)


class _Census:
    """The worker processes of this machine, by the scheduler's count. They come and go."""

    def __init__(self) -> None:
        self._count = 1
        self._question: futures.Future[None] | None = None

    def count(self) -> int:
        """The latest answer. None comes while the worker's own loop is waiting for this task."""
        if (workers := _workers()) and (self._question is None or self._question.done()):
            loop = workers[0].loop.asyncio_loop
            self._question = asyncio.run_coroutine_threadsafe(self._ask(workers), loop)
            if workers[0].thread_id != threading.get_ident():
                futures.wait([self._question], _SECONDS_FOR_ANSWER)
        return self._count

    async def _ask(self, workers: list[Any]) -> None:
        from distributed.comm import get_address_host

        hosts = list(map(get_address_host, await workers[0].scheduler.ncores()))
        self._count = -(-hosts.count(get_address_host(workers[0].address)) // len(workers))


_census = _Census()


@functools.cache
def _roster() -> Path:
    folder = cache_folder()
    if os.name == "posix" and not can_write(folder):
        with contextlib.suppress(OSError):
            folder = private_folder()
    return folder / f"workers-{platform.node()}.json"


def _sign(choose: Callable[[list[str]], str]) -> tuple[str, list[str]]:
    """Enter the device that `choose` picks from the other live workers' devices. Gives both."""
    import locket

    path, cluster, me, rows = _roster(), _cluster(), os.getpid(), []
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ValueError):  # there is none yet, or nowhere to keep it
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locket.lock_file(f"{path}.lock"))
            rows = json.loads(path.read_bytes())
        others = list(filter(lambda row: me != row[0] and _started(row[0]) == row[1], rows))
        taken = [row[3] for row in filter(lambda row: row[2] == cluster, others)]
        chosen = choose(taken)
        if (row := [me, _started(me), cluster, chosen]) not in rows:
            with contextlib.suppress(OSError):
                path.write_text(json.dumps([*others, row]), encoding="utf-8")
    return chosen, taken


def _started(pid: int) -> float | None:
    """Tells a live process from an earlier one with its number. None if there is none."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    return None
