"""Rows for views, and memory shared with other code."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.tools.bench.loads import KIB, Load, square
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import COPY, cl
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.bench.workbench import Workbench

_ARRAY = "Array"


def derive(view: Callable[[Any], Any], bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)

    def way(array: Any) -> Way:
        return Way(functools.partial(view, array))

    def peer_way(peer: Peer) -> Way:
        return way(peer.upload(host))

    plain = Way(functools.partial(view, bench.plain.array(host)), None)  # it cannot get() them all
    return Contest(view(host), way(bench.holding(load, host)), {_ARRAY: plain}, peer=peer_way)


def _wrapped(bench: Workbench, load: Load) -> tuple[Any, Any, dict[str, Way]]:
    """Data, a buffer that holds it, and pyopencl's way to see that buffer as an array."""
    host, queue = bench.data(load), bench.queue
    buffer = bench.plain.holding(load, host).memory
    plain = Way(lambda: cl.array.Array(queue, host.shape, host.dtype, data=buffer))
    return host, buffer, {_ARRAY: plain}


def view_storage(bench: Workbench, load: Load) -> Contest:
    host, _, plain = _wrapped(bench, load)
    storage = bench.holding(load, host).storage
    return Contest(host, Way(lambda: storage.view(host.shape, host.dtype)), plain)


def export(bench: Workbench, load: Load) -> Contest:
    host, _, plain = _wrapped(bench, load)
    tensor = bench.holding(load, host)
    return Contest(host, Way(lambda: tensor.to_pyopencl()), plain)


def adopt(bench: Workbench, load: Load) -> Contest:
    host, buffer, plain = _wrapped(bench, load)
    return Contest(host, Way(lambda: bench.manager.adopt(buffer, host.shape, host.dtype)), plain)


def mapping(bench: Workbench, load: Load) -> Contest:
    host, buffer, _ = _wrapped(bench, load)
    tensor, queue, access = bench.holding(load, host), bench.queue, cl.map_flags.READ

    def ours() -> Any:
        with tensor.map("r") as array:
            return np.array(array[-1])

    def plain() -> Any:
        array, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, host.shape, host.dtype)
        with array.base:
            return np.array(array[-1])

    return Contest(host[-1], Way(ours), {"enqueue_map": Way(plain)})


def handle(bench: Workbench, load: Load) -> Contest:
    """A plain pyopencl download through the raw buffer."""
    host, buffer, _ = _wrapped(bench, load)
    tensor = bench.holding(load, host)

    def download(memory: Any) -> Any:
        array = np.empty_like(host)
        cl.enqueue_copy(bench.queue, array, memory)
        return array

    def ours() -> Any:
        with tensor.handle() as memory:
            return download(memory)

    return Contest(host, Way(ours), {COPY: Way(lambda: download(buffer))})


def dlpack(bench: Workbench, load: Load) -> Contest:
    """pyopencl's arrays have no DLPack, so they go by a download."""
    host = bench.data(load)
    tensor, array = bench.holding(load, host), bench.plain.array(host)
    return Contest(host, Way(lambda: np.from_dlpack(tensor, device="cpu")), {"get": Way(array.get)})


def pickling(bench: Workbench, load: Load) -> Contest:
    host = bench.data(load)
    tensor, array = bench.holding(load, host), bench.plain.array(host)
    ours, plain = lambda: pickle.dumps(tensor), lambda: pickle.dumps(array.get())
    return Contest(host, Way(ours, pickle.loads), {"get": Way(plain, pickle.loads)})


_JOBS: dict[str, Callable[[Workbench, Load], Contest]] = {
    "slice": functools.partial(derive, lambda array: array[1:, ::2]),
    "reshape": functools.partial(derive, lambda array: array.reshape(-1, 4)),
    "storage": view_storage,
    "to-pyopencl": export,
    "adopt": adopt,
    "map": mapping,
    "handle": handle,
    "dlpack": dlpack,
    "pickle": pickling,
}

ROWS = [Row(f"view/{name}", build, square(4 * KIB)) for name, build in _JOBS.items()]
