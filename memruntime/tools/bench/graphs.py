"""Rows for compiled graphs: a chain of kernels between two transfers, and the photo pipeline."""

from collections import deque
from collections.abc import Callable

from memruntime.kernels.graph.compiled import CompiledGraph
from memruntime.kernels.graph.graph import Graph
from memruntime.kernels.ops.cast import cast
from memruntime.layout.dtypes import Array
from memruntime.tools.bench import pipeline
from memruntime.tools.bench.loads import KIB, MIB, TEXTURE, Load, vector
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.targets import HALF_THE_MEMORY, faster
from memruntime.tools.bench.workbench import Workbench

_BY_HAND = "blocking loop"
_KERNELS = 8
_BATCHES = 8


def _compiled(bench: Workbench, load: Load) -> CompiledGraph:
    graph = Graph().upload("x", load.shape, load.dtype)
    for _ in range(_KERNELS):
        graph.call(cast, "x", "x", load.dtype, 2.0)
    return bench.row_end.enter_context(graph.download("x").compile(bench.manager))


def _by_hand(bench: Workbench, load: Load) -> Callable[[Array], Array]:
    kernel, queue = bench.plain.kernel("twice"), bench.queue
    buffers = bench.plain.empty(load), bench.plain.empty(load)

    def run(host: Array) -> Array:
        source, out = buffers
        source.write(host)
        for _ in range(_KERNELS):
            kernel(queue, load.shape, None, source.memory, out.memory)
            source, out = out, source
        return source.numpy()

    return run


def run_once(bench: Workbench, load: Load) -> Contest:
    host, graph, by_hand = bench.data(load), _compiled(bench, load), _by_hand(bench, load)
    return Contest(
        host * 2**_KERNELS,
        Way(lambda: graph.run([host]), lambda results: results["x"]),
        {_BY_HAND: Way(lambda: by_hand(host))},
    )


def stream(bench: Workbench, load: Load) -> Contest:
    """Each result is dropped when the next arrives."""
    batches = [bench.data(load) for _ in range(_BATCHES)]
    graph, by_hand = _compiled(bench, load), _by_hand(bench, load)
    return Contest(
        batches[-1] * 2**_KERNELS,
        Way(
            lambda: deque(graph.stream([batch] for batch in batches), 1), lambda last: last[0]["x"]
        ),
        {_BY_HAND: Way(lambda: deque(map(by_hand, batches), 1), lambda last: last[0])},
    )


def photo_pipeline(bench: Workbench, load: Load) -> Contest:
    longest = max(load.shape[1:])
    photos, side = pipeline.make_photos(load.shape[0], longest), min(pipeline.SIDE, longest)
    ours = pipeline.with_memruntime(bench.queue, photos, side)
    plain = {way: pipeline.with_pyopencl(bench.queue, photos, side, way) for way in pipeline.WAYS}
    return Contest(
        pipeline.expected(photos, side),
        Way(ours.run, peak_bytes=ours.peak_bytes),
        {name: Way(each.run, peak_bytes=each.peak_bytes) for name, each in plain.items()},
        tolerance=pipeline.TOLERANCE,
    )


_PHOTOS = Load("", (32, 1200, 1600, 3), "uint8", TEXTURE)  # as if all were of the largest size

ROWS = [
    *family("graph/run", run_once, {vector(4 * KIB): (), vector(16 * MIB): ()}),
    Row(f"graph/stream/{_BATCHES}x16MiB", stream, vector(16 * MIB)),
    Row("pipeline/32-photos", photo_pipeline, _PHOTOS, (faster(2), HALF_THE_MEMORY)),
]
