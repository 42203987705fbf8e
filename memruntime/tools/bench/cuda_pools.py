"""Traces run on PyTorch's and CuPy's allocators. Each has a process, as it is chosen at import."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from memruntime.allocators.replay import replay
from memruntime.allocators.traces import Trace
from memruntime.tools.bench.peers import CUPY, TORCH


def peak_of(trace: Trace, allocate: Callable[[int], Any], reserved: Callable[[], int]) -> int:
    """The most that `reserved` reports while the trace runs. A block is freed by dropping it."""
    peak = 0

    def take(size: int) -> Any:
        nonlocal peak
        block = allocate(size) if size else None
        peak = max(peak, reserved())
        return block

    replay(trace, take, lambda block: None)
    return peak


def _torch_peak(settings: str, trace: Trace) -> int:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)  # the newer name of the same setting
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    import torch

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    replay(trace, functools.partial(torch.empty, dtype=torch.uint8, device="cuda"), lambda _: None)
    return int(torch.cuda.max_memory_reserved())


def _cupy_peak(trace: Trace) -> int:
    import cupy

    pool = cupy.cuda.MemoryPool()
    try:
        return peak_of(trace, pool.malloc, pool.total_bytes)
    finally:
        pool.free_all_blocks()


_ALLOCATORS: dict[str, Callable[[Trace], int]] = {
    TORCH: functools.partial(_torch_peak, "backend:native"),
    f"{TORCH} expandable_segments": functools.partial(_torch_peak, "expandable_segments:True"),
    f"{TORCH} cudaMallocAsync": functools.partial(_torch_peak, "backend:cudaMallocAsync"),
    CUPY: _cupy_peak,
}


def start_allocators(
    peers: Sequence[str], until: contextlib.ExitStack
) -> dict[str, Callable[[Trace], Future[int]]]:
    """For each allocator of these peers, a way to ask for its peak reserved bytes."""
    spawn = multiprocessing.get_context("spawn")
    asks: dict[str, Any] = {}
    for name, peak in _ALLOCATORS.items():
        if name.split()[0] in peers:
            process: Any = until.enter_context(ProcessPoolExecutor(1, spawn))
            asks[name] = functools.partial(process.submit, peak)
    return asks
