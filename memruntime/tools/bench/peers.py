"""PyTorch and CuPy behind one interface, for the rows that they can join."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import Load
from memruntime.tools.bench.rows import Way

TORCH, CUPY = "torch", "cupy"


@dataclass(frozen=True)
class Peer:
    name: str
    module: Any  # for the functions that both spell as NumPy does
    dtype: Callable[[str], Any]
    empty: Callable[..., Any]
    zeros: Callable[..., Any]
    upload: Callable[[Array], Any]
    write: Callable[[Any, Array], object]
    read: Callable[[Any, Array], object]
    numpy: Callable[[Any], Array]
    finish: Callable[[], object]
    trim: Callable[[], object]

    def blank(self, load: Load) -> Any:
        return self.empty(load.shape, dtype=self.dtype(load.dtype))

    @staticmethod
    def assignment(destination: Any, source: Any) -> Way:
        def assign() -> None:
            destination[...] = source

        return Way.into(destination, assign)


def find_peers(on_cpu: bool) -> tuple[list[Peer], dict[str, str]]:
    """Those that work on this kind of device, and why each other one is absent."""
    loaders = {TORCH: functools.partial(_torch, on_cpu)} | ({} if on_cpu else {CUPY: _cupy})
    peers, absent = [], {}
    for name, load in loaders.items():
        try:
            peer = load()
            peer.numpy(peer.upload(np.ones(1, np.float32)))
            peers.append(peer)
        except Exception as error:  # a broken install can raise anything
            absent[name] = describe_error(error)
    return peers, absent


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _torch(on_cpu: bool) -> Peer:
    # Otherwise its idle threads spin, and take the cores from whichever way is timed next.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    import torch

    device, host = torch.device("cpu" if on_cpu else "cuda"), torch.device("cpu")
    wrap = torch.from_numpy
    return Peer(
        name=TORCH,
        module=torch,
        dtype=functools.partial(getattr, torch),
        empty=functools.partial(torch.empty, device=device),
        zeros=functools.partial(torch.zeros, device=device),
        upload=lambda array: wrap(array).to(device, copy=True),
        write=lambda tensor, array: tensor.copy_(wrap(array)),
        read=lambda tensor, array: wrap(array).copy_(tensor),
        numpy=lambda tensor: tensor.to(host, copy=True).numpy(),
        finish=(lambda: None) if on_cpu else torch.cuda.synchronize,
        trim=(lambda: None) if on_cpu else torch.cuda.empty_cache,
    )


def _cupy() -> Peer:
    import cupy

    def trim() -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def upload(array: Array) -> Any:
        # Waits as the other ways do; a batch of queued uploads would pin memory for each.
        return cupy.asarray(array, blocking=True)

    return Peer(
        name=CUPY,
        module=cupy,
        dtype=np.dtype,
        empty=cupy.empty,
        zeros=cupy.zeros,
        upload=upload,
        write=lambda tensor, array: tensor.set(array),
        read=lambda tensor, array: tensor.get(out=array),
        numpy=lambda tensor: tensor.get(),
        finish=cupy.cuda.Device().synchronize,
        trim=trim,
    )
