"""Photos of different sizes to one normalised, sharpened NCHW batch, as a compiled graph.

python examples/photo_pipeline.py
"""

from typing import Any

import numpy as np

import memruntime as mr

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])

SOURCE = """
kernel void sharpen(global const float *restrict hwc, global float *restrict chw,
                    int height, int width, float amount) {
    const int x = get_global_id(0), y = get_global_id(1);
    const int left = max(x - 1, 0), right = min(x + 1, width - 1);
    global const float *row = hwc + y * width * 3;
    for (int c = 0; c < 3; c++) {
        const float here = row[x * 3 + c], edge = 2 * here - row[left * 3 + c] - row[right * 3 + c];
        chw[(c * height + y) * width + x] = here + amount * edge;
    }
}
"""


class Sharpen(mr.Kernel):
    """Sharpens along the rows, and turns (H, W, 3) into (1, 3, H, W)."""

    def setup(self, context: mr.KernelContext, inputs: Any, amount: float) -> mr.Requirements:
        height, width, _ = inputs[0].shape
        return mr.Requirements(mr.Layout((1, 3, height, width), "float32"))

    def run(self, context: mr.KernelContext, outputs: Any, inputs: Any, amount: float) -> None:
        height, width, _ = inputs[0].shape
        context.compile(SOURCE).sharpen(
            (width, height), inputs[0], outputs[0], height, width, amount
        )


def build(count: int, largest: tuple[int, int], size: tuple[int, int]) -> mr.Graph:
    """A graph for `count` RGB photos, each of any size up to `largest`."""
    one = mr.Graph()
    one.upload("photo", (*largest, 3), "uint8", "global.texture", normalized=True, or_smaller=True)
    one.call(mr.resize, "photo", "small", size)
    one.call(mr.cast, "small", "normal", "float32", scale=1 / STD, bias=-MEAN / STD)
    one.call(Sharpen(), "normal", "sample", amount=0.25)

    graph = mr.Graph()
    for index in range(count):
        graph.include(one, {"photo": ("photo", index), "sample": ("sample", index)})
    graph.call(mr.concat, [("sample", index) for index in range(count)], "batch")
    return graph.download("batch")


def with_numpy(photos: list[Any], size: tuple[int, int]) -> Any:
    small = np.stack([mr.resize.reference(photo, size, normalized=True) for photo in photos])
    normal = (small - MEAN) / STD
    wide = np.pad(normal, [(0, 0), (0, 0), (1, 1), (0, 0)], "edge")
    return (normal + 0.25 * (2 * normal - wide[:, :, :-2] - wide[:, :, 2:])).transpose(0, 3, 1, 2)


def main(largest: int = 1024, side: int = 224) -> None:
    rng, size = np.random.default_rng(0), (side, side)
    batches = [
        [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
        for shapes in rng.integers(largest // 3, largest + 1, (3, 8, 2))
    ]
    with mr.MemoryManager() as manager:
        with build(8, (largest, largest), size).compile(manager) as pipeline:
            for photos, results in zip(batches, pipeline.stream(batches), strict=True):
                # A GPU's sampler filters with 8-bit weights.
                np.testing.assert_allclose(results["batch"], with_numpy(photos, size), atol=0.07)
                print(f"batch {results['batch'].shape} agrees with NumPy")
        print(f"peak device memory: {manager.allocator().stats().peak_reserved_bytes} bytes")


if __name__ == "__main__":
    main()
