"""Rows for the memory that each allocator holds, beside what is live."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from memruntime.allocators.replay import replay
from memruntime.allocators.traces import Trace, read_trace
from memruntime.errors import FileError
from memruntime.tools.bench.cuda_pools import peak_of
from memruntime.tools.bench.loads import MIB, Load, size_label
from memruntime.tools.bench.peers import describe_error
from memruntime.tools.bench.rows import Row, Waste
from memruntime.tools.bench.targets import OURS, PYOPENCL
from memruntime.tools.bench.workbench import Workbench
from memruntime.tools.bins import BIN_BITS

_SCALES = 1, 16  # allocators that round to whole MiB do better at the larger
_LAYERS = 24

Blocks = Iterator[tuple[int, int, float]]  # first and last time, and a size in any unit


def _inference(random: np.random.Generator) -> Blocks:
    """Weights, then passes at changing input sizes. Every third result is kept for a skip."""
    widths, times = 2 ** random.uniform(0, 4, _LAYERS), itertools.count(1)
    yield from ((0, 10**6, size) for size in random.uniform(0.1, 1, _LAYERS))
    for scale in random.uniform(0.2, 1, 60):
        for layer, width in enumerate(widths):
            now = next(times)
            yield now, now + (2 if layer % 3 else 4), width * scale


def _training(random: np.random.Generator) -> Blocks:
    """Batches of changing length, whose results all live until the backward pass reaches them."""
    widths = 2 ** random.uniform(0, 3, _LAYERS)
    for step, scale in enumerate(random.uniform(0.4, 1, 40)):
        for layer, width in enumerate(widths):
            forward, backward = 2 * _LAYERS * step + layer, 2 * _LAYERS * (step + 1) - layer - 1
            yield forward, backward + 1, width * scale
            yield backward, backward + 2, width * scale


def _decoding(random: np.random.Generator) -> Blocks:
    """Each layer's cache is replaced by a longer one at every token."""
    for now in range(100 * _LAYERS):
        yield now, now + _LAYERS + 1, 16 + now // _LAYERS
        yield now, now + 2, random.uniform(1, 8)


def _churn(random: np.random.Generator) -> Blocks:
    """Sizes and lifetimes with no pattern."""
    for now in range(3000):
        yield now, now + 1 + int(random.exponential(100)), 2 ** random.uniform(0, 10)


def _generated(blocks: Callable[[np.random.Generator], Blocks]) -> Trace:
    lower, upper, size = map(np.array, zip(*blocks(np.random.default_rng(0)), strict=True))
    return Trace([""] * len(size), lower, upper, (size * MIB).astype(np.int64))


def peak_live(trace: Trace) -> int:
    order = np.argsort(np.concatenate([trace.upper, trace.lower]), kind="stable")
    return int(np.concatenate([-trace.size, trace.size])[order].cumsum().max(initial=0))


def measure(make_trace: Callable[[], Trace], bench: Workbench, load: Load) -> Waste:
    """The trace, with its sizes scaled so that the load is live at the peak."""
    trace = make_trace()
    sizes = np.ceil(trace.size * (load.nbytes / peak_live(trace))).astype(np.int64)
    trace = dataclasses.replace(trace, size=sizes)
    asked = {name: ask(trace) for name, ask in bench.cuda_allocators.items()}
    allocator = bench.second_manager().allocator()
    replay(trace, allocator.alloc, lambda storage: None)

    def binned(bits: int) -> int:
        pool = bench.plain.deferred_pool(leading_bits_in_bin_id=bits)
        return peak_of(trace, pool.allocate, lambda: pool.managed_bytes)

    least, bits = min((binned(bits), bits) for bits in BIN_BITS)
    peaks, failed = {OURS: allocator.stats().peak_reserved_bytes, PYOPENCL: least}, {}
    for name, answer in asked.items():
        try:
            peaks[name] = answer.result()
        except Exception as error:  # a peer can raise anything
            failed[name] = describe_error(error)
    live = peak_live(trace)
    return Waste({name: peak / live for name, peak in peaks.items()}, f"{bits} bin bits", failed)


def _rows(name: str, make_trace: Callable[[], Trace], nbytes: int) -> list[Row]:
    loads = [Load("", (nbytes * scale,), "uint8", is_array=False) for scale in _SCALES]
    build = functools.partial(measure, make_trace)
    return [Row(f"waste/{name}/{size_label(load.nbytes)}", build, load) for load in loads]


def rows_of_file(path: Path) -> list[Row]:
    trace = read_trace(path)
    if not (nbytes := peak_live(trace)):
        raise FileError(f"{path}: this trace allocates nothing, so there is no waste to measure")
    return _rows(path.stem, lambda: trace, nbytes)


ROWS = [
    row
    for blocks in (_inference, _training, _decoding, _churn)
    for row in _rows(blocks.__name__[1:], functools.partial(_generated, blocks), 128 * MIB)
]
