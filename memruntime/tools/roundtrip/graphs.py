"""The checks that run a compiled graph, twice, since a warm run takes another way."""

import numpy as np

import memruntime as mr
from memruntime.layout.scopes import GLOBAL
from memruntime.tools.roundtrip.checks import Trial, expect

_RUNS = 2
# Halving gives weights of a half, which every sampler has. Some round the result to 8 bits.
_RESIZE_TOLERANCE = 1 / 64


def check_graph(trial: Trial) -> None:
    """Data goes through the arena into a buffer and into a second view."""
    graph = _uploading(trial.layout).copy("in", "buffer", GLOBAL)
    graph.copy("in", "twin").download(["buffer", "twin"]).keep("in")
    with graph.compile(trial.manager) as compiled:
        for _ in range(_RUNS):
            data = trial.noise()
            for name, result in compiled.run({"in": data}).items():
                expect(f"a graph's result {name!r}", np.asarray(result), data)


def check_resize(trial: Trial) -> None:
    """Of an uploaded texture, which may stay a buffer, and of a constant, which is an image."""
    layout = trial.layout
    size = layout.shape[0] // 2, layout.shape[1] // 2
    constant = trial.tensor(layout)
    graph = _uploading(layout).constant("constant", constant)
    for source in ("in", "constant"):
        graph.call(mr.resize, source, f"{source}, resized", size).download(f"{source}, resized")
    with graph.compile(trial.manager) as compiled:
        for _ in range(_RUNS):
            data = trial.noise()
            if not layout.normalized:
                data[...] = trial.rng.uniform(-1, 1, layout.shape)
            constant.copy_from(data)
            exact = mr.resize.reference(data, size, layout.normalized)
            for name, result in compiled.run({"in": data}).items():
                close = abs(result - exact) <= _RESIZE_TOLERANCE
                expect(f"a graph's result {name!r}", np.where(close, exact, result), exact)


def _uploading(layout: mr.Layout) -> mr.Graph:
    return mr.Graph().upload("in", layout.shape, layout.dtype, layout.scope, layout.normalized)
