"""Rows for cast, packing, resize and batches, each beside a kernel written for just that case."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np

from memruntime.kernels.batch import Batch
from memruntime.kernels.ops.cast import cast
from memruntime.kernels.ops.packing import pack, unpack
from memruntime.kernels.ops.resize import resize
from memruntime.layout.dtypes import Array
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import Shape
from memruntime.tools.bench.loads import RGB_4K, TEXTURE, Load
from memruntime.tools.bench.plain import COPY, KERNEL, PlainBuffer
from memruntime.tools.bench.rows import Contest, Row, Way, family
from memruntime.tools.bench.workbench import Workbench

_SCALE, _BIAS = 0.5, -3.0  # exact, however the device rounds
_THUMBNAIL = 224, 224
_FILTER_ERROR = 2 / 256  # samplers weigh texels with 8 bits, and some round to 8 too


def _plain_call(
    bench: Workbench, name: str, size: Shape, source: PlainBuffer, result: Load, *scalars: Any
) -> Callable[[], PlainBuffer]:
    """Runs a kernel into a buffer from the pool, or into a reused image."""
    plain, queue = bench.plain, bench.queue
    kernel = plain.kernel(name, *(np.int32 if type(s) is int else np.float32 for s in scalars))
    image = plain.empty(result) if result.is_texture else None

    def call() -> PlainBuffer:
        out = image or plain.empty(result)
        kernel(queue, size, None, source.memory, out.memory, *scalars)
        return out

    return call


def cast_bytes(bench: Workbench, load: Load) -> Contest:
    host, result = bench.data(load), Load("", load.shape)
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)
    return Contest(
        cast.reference(host, "float32", _SCALE, _BIAS),
        Way(lambda: cast(tensor, "float32", _SCALE, _BIAS)),
        {KERNEL: Way(_plain_call(bench, "to_float", (host.size,), memory, result, _SCALE, _BIAS))},
        bench.copy_limit(result.nbytes),
        moved_bytes=result.nbytes,
    )


def cast_special(kernel: str, source: str, bench: Workbench, load: Load) -> Contest:
    """From bool or bfloat16, whose bits the load holds."""
    bits, result = bench.data(load), Load("", load.shape)
    bits = bits & 1 if source == "bool" else bits
    host = bits.view(source if source == "bool" else import_module("ml_dtypes").bfloat16)
    tensor, memory = bench.manager.asarray(host), bench.plain.holding(load, bits)
    scalars = (1.0, 0.0) if source == "bool" else ()
    return Contest(
        host.astype("float32"),
        Way(lambda: cast(tensor, "float32")),
        {KERNEL: Way(_plain_call(bench, kernel, load.shape, memory, result, *scalars))},
        bench.copy_limit(result.nbytes),
        moved_bytes=result.nbytes,
    )


def _blocked(bench: Workbench, load: Load) -> tuple[Array, Array, Load]:
    """One planar image, the same blocked, and the load of that as a plain image."""
    planar = bench.data(load)
    blocked = pack.reference(planar)
    return planar, blocked, Load("", (prod(blocked.shape[:3]), *blocked.shape[3:]), scope=TEXTURE)


def packing(bench: Workbench, load: Load) -> Contest:
    (planar, blocked, image), dense = _blocked(bench, load), load.in_scope(GLOBAL)
    tensor, memory = bench.holding(dense, planar), bench.plain.holding(dense, planar)
    plain = _plain_call(bench, "pack", image.shape[1::-1], memory, image, *load.shape[1:3])
    return Contest(
        blocked,
        Way(lambda: pack(tensor)),
        {KERNEL: Way(plain, lambda out: out.numpy().reshape(blocked.shape))},
        bench.copy_limit(load.nbytes),
        moved_bytes=load.nbytes,
    )


def unpacking(bench: Workbench, load: Load) -> Contest:
    (planar, blocked, image), dense = _blocked(bench, load), load.in_scope(GLOBAL)
    tensor, memory = (
        bench.manager.asarray(blocked, scope=TEXTURE),
        bench.plain.holding(image, blocked),
    )
    plain = _plain_call(bench, "unpack", image.shape[1::-1], memory, dense, *load.shape[1:3])
    return Contest(
        planar,
        Way(lambda: unpack(tensor, load.shape[1])),
        {KERNEL: Way(plain)},
        bench.copy_limit(load.nbytes),
        moved_bytes=load.nbytes,
    )


def thumbnail(bench: Workbench, load: Load) -> Contest:
    host, result = bench.data(load), Load("", (*_THUMBNAIL, 3))
    tensor, memory = bench.holding(load, host), bench.plain.holding(load, host)
    return Contest(
        resize.reference(host, _THUMBNAIL, normalized=True),
        Way(lambda: resize(tensor, _THUMBNAIL)),
        {KERNEL: Way(_plain_call(bench, "resize_rgb", _THUMBNAIL[::-1], memory, result))},
        tolerance=_FILTER_ERROR,
    )


def upload_batch(bench: Workbench, load: Load) -> Contest:
    """Arrays of different lengths, cut from one."""
    host, count = bench.data(load), load.shape[0]
    cuts = np.random.default_rng(0).choice(host.size - 1, count - 1, replace=False) + 1
    arrays = np.split(host.reshape(-1), np.sort(cuts))
    loads = [Load("", array.shape) for array in arrays]

    def joined(parts: Any) -> Array:
        return np.concatenate([part.numpy() for part in parts])

    return Contest(
        host.reshape(-1),
        Way(lambda: Batch.from_arrays(bench.manager, arrays), joined),
        {COPY: Way(lambda: list(map(bench.plain.holding, loads, arrays, strict=True)), joined)},
        bench.link_limit(load.nbytes, upward=True),
        moved_bytes=load.nbytes,
    )


_FEATURES = Load("nchw-f32/30x509x515", (1, 30, 509, 515), scope=TEXTURE)
_BOOLS = Load("bool/16MiB", (16 << 20,), "uint8")
_BFLOATS = [Load("bfloat16/32MiB", (16 << 20,), "uint16")] if find_spec("ml_dtypes") else []

ROWS = [
    *family(
        "cast", cast_bytes, {Load("u8/4KiB", (4096,), "uint8"): (), RGB_4K.in_scope(GLOBAL): ()}
    ),
    *family("cast", partial(cast_special, "to_float", "bool"), {_BOOLS: ()}),
    *family("cast", partial(cast_special, "widen_bfloat", "bfloat16"), dict.fromkeys(_BFLOATS, ())),
    *family("pack", packing, {_FEATURES: ()}),
    *family("unpack", unpacking, {_FEATURES: ()}),
    *family("resize", thumbnail, {RGB_4K.as_normalized(): ()}),
    Row("batch/upload/64-arrays-4MiB", upload_batch, Load("", (64, 16384))),
]
