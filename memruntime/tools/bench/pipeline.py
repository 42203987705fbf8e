"""The job of examples/photo_pipeline.py, by a compiled graph and by plain pyopencl.

    photos = make_photos()
    ours, plain = with_memruntime(queue, photos), with_pyopencl(queue, photos)
    check(ours.run(), photos)       # or compare with expected(photos), within TOLERANCE
    ours.peak_bytes(), plain.peak_bytes()

`run()` takes the photos from the host and returns the batch on the host. Each side has a pool of its
own, so `peak_bytes()`, read after a run, counts this job alone: on the device and on the host,
with the result and any pinned staging.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.cltypes
import pyopencl.tools as cl_tools

import memruntime as mr
from memruntime.errors import CorruptionError
from memruntime.layout.dtypes import Array
from memruntime.tools.bins import BIN_BITS

SIDE = 224
WAYS = ("images", "no images")
TOLERANCE = 0.07  # a GPU filters with 8-bit weights, and the later stages amplify that

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_AMOUNT = 0.25
_PAD_GROUP = 256

_SHARPEN = """
kernel void sharpen(global const float *restrict hwc, global float *restrict chw, int side, float k) {
    const int x = get_global_id(0), y = get_global_id(1), at = (y * side + x) * 3;
    const int before = x > 0 ? at - 3 : at, after = x < side - 1 ? at + 3 : at;
    for (int c = 0; c < 3; c++)
        chw[(c * side + y) * side + x] =
            hwc[at + c] + k * (2 * hwc[at + c] - hwc[before + c] - hwc[after + c]);
}
"""
_PLAIN = """
kernel void pad(global const uchar *restrict rgb, global uchar4 *restrict rgba, int pixels) {
    const int i = get_global_id(0);
    if (i < pixels) rgba[i] = (uchar4)(rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2], 255);
}

constant sampler_t LINEAR = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR;

#define RESIZE_ARGUMENTS global float *hwc, int side, int height, int width, float4 scale, float4 bias

kernel void resize(read_only image2d_t photo, RESIZE_ARGUMENTS) {
    const int x = get_global_id(0), y = get_global_id(1);
    const float2 at = (float2)(x + 0.5f, y + 0.5f) * (float2)(width, height) / side;
    vstore3((read_imagef(photo, LINEAR, at) * scale + bias).xyz, y * side + x, hwc);
}

kernel void resize_bytes(global const uchar *rgb, RESIZE_ARGUMENTS) {
    const int x = get_global_id(0), y = get_global_id(1);
    const float u = clamp((x + 0.5f) * width / side - 0.5f, 0.0f, width - 1.0f);
    const float v = clamp((y + 0.5f) * height / side - 0.5f, 0.0f, height - 1.0f);
    const int left = u, top = v, right = min(left + 1, width - 1), bottom = min(top + 1, height - 1);
#define AT(row, column) convert_float3(vload3(row * width + column, rgb))
    const float3 upper = mix(AT(top, left), AT(top, right), u - left);
    const float3 lower = mix(AT(bottom, left), AT(bottom, right), u - left);
    vstore3(mix(upper, lower, v - top) / 255 * scale.xyz + bias.xyz, y * side + x, hwc);
}
"""


class Pipeline(NamedTuple):
    run: Callable[[], Array]
    peak_bytes: Callable[[], int]


def make_photos(count: int = 32, longest: int = 1600) -> list[Array]:
    """4:3 photos whose long side is from half of `longest` up. Every fourth one is upright."""
    rng, photos = np.random.default_rng(0), []
    for index, long in enumerate(rng.integers(longest // 2, longest + 1, count).tolist()):
        sides = (long, long * 3 // 4) if index % 4 == 3 else (long * 3 // 4, long)
        photos.append(rng.integers(0, 256, (*sides, 3), np.uint8))
    return photos


def expected(photos: Sequence[Array], side: int = SIDE) -> Array:
    small = [mr.resize.reference(photo, (side, side), normalized=True) for photo in photos]
    planes = ((np.stack(small) - _MEAN) / _STD).transpose(0, 3, 1, 2)
    edges = np.diff(planes, 2, prepend=planes[..., :1], append=planes[..., -1:])
    result: Array = (planes - _AMOUNT * edges).astype(np.float32)
    return result


def check(batch: Array, photos: Sequence[Array], side: int = SIDE) -> None:
    wanted = expected(photos, side)
    if batch.shape != wanted.shape or not np.allclose(batch, wanted, rtol=0, atol=TOLERANCE):
        raise CorruptionError("the pipeline's batch differs from NumPy's")


class _Sharpen(mr.Kernel):
    def setup(self, context: mr.KernelContext, inputs: Any, side: int) -> mr.Requirements:
        return mr.Requirements(mr.Layout((1, 3, side, side), np.float32))

    def run(self, context: mr.KernelContext, outputs: Any, inputs: Any, side: int) -> None:
        context.compile(_SHARPEN).sharpen((side, side), inputs[0], outputs[0], side, _AMOUNT)


def with_memruntime(queue: cl.CommandQueue, photos: Sequence[Array], side: int = SIDE) -> Pipeline:
    """On a CPU the graph finds that the textures need no images, and resizes them as buffers."""
    manager, graph = mr.MemoryManager(queue=queue), mr.Graph()
    largest = tuple(map(max, zip(*(photo.shape for photo in photos), strict=True)))
    for index in range(len(photos)):
        graph.upload(index, largest, np.uint8, "global.texture", normalized=True, or_smaller=True)
        graph.call(mr.resize, index, index, (side, side))
        graph.call(mr.cast, index, index, np.float32, (1 / _STD).tolist(), (-_MEAN / _STD).tolist())
        graph.call(_Sharpen(), index, index, side)
    graph.call(mr.concat, list(range(len(photos))), "batch")
    compiled, inputs = graph.download("batch").compile(manager), list(photos)

    def peak_bytes() -> int:
        stats = manager.allocator().stats()  # all but a small result is among its host bytes
        return stats.peak_reserved_bytes + max(stats.host_bytes, len(photos) * 3 * side * side * 4)

    return Pipeline(lambda: compiled.run(inputs)["batch"], peak_bytes)


def with_pyopencl(
    queue: cl.CommandQueue,
    photos: Sequence[Array],
    side: int = SIDE,
    way: str = WAYS[0],
) -> Pipeline:
    """Arrays come from a MemoryPool, kernels are built once, and resize and normalise are fused.

    `way` is one of `WAYS`. With "images" a kernel pads each photo to RGBA. "no images" filters
    in buffers, which is what the graph does on a CPU.
    The peak is with the pool's best bin setting, and leaves out the driver's own staging.
    """
    context, flags = queue.context, cl.mem_flags
    sampled = way == WAYS[0]
    pools = [cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue), bits) for bits in BIN_BITS]
    program = cl.Program(context, _PLAIN + _SHARPEN).build()
    names = "pad", "resize" if sampled else "resize_bytes", "sharpen"
    untyped: Any = cl  # its annotations leave out pooled buffers and vector types
    pad, resize, sharpen = (untyped.Kernel(program, name) for name in names)
    pad.set_scalar_arg_dtypes([None, None, np.int32])
    resize.set_scalar_arg_dtypes([None, None, *[np.int32] * 3, *[cl.cltypes.float4] * 2])
    sharpen.set_scalar_arg_dtypes([None, None, np.int32, np.float32])
    scale, bias = (untyped.cltypes.make_float4(*each, 0) for each in (1 / _STD, -_MEAN / _STD))
    rgba8 = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)

    def as_image(photo: Array, pool: Any) -> cl.Image:
        pixels, extent = photo.size // 3, photo.shape[1::-1]
        rgb, rgba = cl_array.to_device(queue, photo, pool), pool.allocate(4 * pixels)
        pad(queue, (pixels + -pixels % _PAD_GROUP,), (_PAD_GROUP,), rgb.data, rgba, pixels)
        image = cl.create_image(context, flags.READ_ONLY, rgba8, extent)
        untyped.enqueue_copy(queue, image, rgba, offset=0, origin=(0, 0), region=extent)
        return image

    def as_it_is(photo: Array, pool: Any) -> Any:
        return cl_array.to_device(queue, photo, pool).data

    upload = as_image if sampled else as_it_is

    def run(pool: Any = pools[-1]) -> Array:
        batch = np.empty((len(photos), 3, side, side), np.float32)
        normal, sharp = (pool.allocate(batch[0].nbytes) for _ in range(2))
        for photo, sample in zip(photos, batch, strict=True):
            source = upload(photo, pool)
            resize(queue, (side, side), None, source, normal, side, *photo.shape[:2], scale, bias)
            sharpen(queue, (side, side), None, normal, sharp, side, _AMOUNT)
            untyped.enqueue_copy(queue, sample, sharp)
            del source
        return batch

    def peak_bytes() -> int:
        result = max(run(pool).nbytes for pool in pools)
        image = sampled * max(photo.size // 3 * 4 for photo in photos)
        return result + image + min(pool.managed_bytes for pool in pools)

    return Pipeline(run, peak_bytes)
