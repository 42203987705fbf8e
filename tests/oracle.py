"""Random data, byte comparison, and kernels that show what the device really holds."""

import functools

import numpy as np
import pyopencl as cl

TEXTURE = "global.texture"

# `target[i] = source[i] + 1`, late enough that the host gets ahead of the queue.
SLOW_KERNEL = """
kernel void slowly(global uint *target, global const uint *source, uint count, uint rounds) {
    uint state = source[0] | 1;
    for (uint i = 0; i < rounds; i++) state = state * state + 2;
    for (uint i = 0; i < count; i++) target[i] = source[i] + (state & 1);
}
"""


@functools.lru_cache(maxsize=8)
def _slow_program(context):
    return cl.Program(context, SLOW_KERNEL).build()


def start_slowly(queue, buffer, rounds):
    """Add 1 to the buffer's first word, late, and without the library."""
    kernel = cl.Kernel(_slow_program(queue.context), "slowly")
    kernel.set_args(buffer, buffer, np.uint32(1), np.uint32(rounds))
    return cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))


def random_bits(rng, shape, dtype):
    """Every bit pattern is as likely, so floats include NaN payloads and denormals."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return np.ndarray(shape, dtype, rng.integers(0, 256, count, dtype=np.uint8))


def random_values(rng, shape, dtype):
    """Values that survive any driver's `read_image` and `write_image`."""
    if np.dtype(dtype).kind == "f":
        return (rng.integers(-80, 81, shape) / 8).astype(dtype)
    return random_bits(rng, shape, dtype)


def raw(array):
    array = np.asarray(array)
    return array.view(f"V{array.itemsize}")


def assert_same(actual, expected):
    """Shape, dtype and every byte, struct padding included."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    got, wanted = (np.frombuffer(raw(a).tobytes(), np.uint8) for a in (actual, expected))
    wrong = np.flatnonzero(got != wanted)
    assert not wrong.size, f"{wrong.size} of {got.size} bytes differ, first at {wrong[0]}"


_PLACE = """
#define FLAT ((get_global_id(2) * get_image_height(image) + get_global_id(1)) \\
              * get_image_width(image) + get_global_id(0))
"""
_IMAGE_KERNELS = """
kernel void read_SUFFIX(read_only IMAGE image, global TYPE4 *out) {
    out[FLAT] = read_imageSUFFIX(image, HERE);
}
kernel void write_SUFFIX(write_only IMAGE image, global const TYPE4 *in) {
    write_imageSUFFIX(image, HERE, in[FLAT]);
}
"""
_SAMPLED = {"f": ("float", "f4"), "i": ("int", "i4"), "ui": ("uint", "u4")}


DEEP_KINDS = {"global.texture-3d": "image3d_t", "global.texture-array": "image2d_array_t"}


@functools.lru_cache(maxsize=16)
def image_program(manager, kind="image2d_t"):
    here = "(int2)(get_global_id(0), get_global_id(1))"
    if kind != "image2d_t":
        here = "(int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0)"
    extension = "#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable\n" * (kind == "image3d_t")
    kernels = "".join(
        _IMAGE_KERNELS.replace("SUFFIX", suffix).replace("TYPE", name)
        for suffix, (name, _) in _SAMPLED.items()
    )
    return manager.compile(
        extension + _PLACE + kernels.replace("IMAGE", kind).replace("HERE", here)
    )


def _suffix(texture):
    return "f" if texture.normalized else {"f": "f", "i": "i", "u": "ui"}[texture.dtype.kind]


def _kernel(texture, verb):
    kind = DEEP_KINDS.get(texture.scope, "image2d_t")
    return getattr(image_program(texture.manager, kind), f"{verb}_{_suffix(texture)}")


def sample(texture):
    """(height, width, 4), after any depth: what a kernel reads from the texture's image."""
    extent = texture.extent
    out = texture.manager.empty((*extent[::-1], 4), _SAMPLED[_suffix(texture)][1])
    _kernel(texture, "read")(extent, texture, out, local_size=(1,) * len(extent))
    return out.numpy()


def read_by_kernel(texture):
    """The elements of a texture that is not normalized, as a kernel finds them."""
    channels = texture.layout.channels
    return sample(texture)[..., :channels].astype(texture.dtype).reshape(texture.shape)


def write_by_kernel(texture, array, rows=None):
    """Write `array`, or only its first rows of texels, through the texture's image."""
    extent = texture.extent
    texels = np.zeros((*extent[::-1], 4), _SAMPLED[_suffix(texture)][1])
    texels[..., : texture.layout.channels] = array.reshape(*extent[::-1], -1)
    size = extent if rows is None else (extent[0], rows, *extent[2:])
    source = texture.manager.asarray(texels)
    _kernel(texture, "write")(size, texture, source, local_size=(1,) * len(extent))


def random_index(rng, shape):
    key = []
    for length in shape:
        roll = rng.random()
        if roll < 0.12 and length:
            key.append(int(rng.integers(-length, length)))
        elif roll < 0.45:
            key.append(slice(None, None, int(rng.choice([1, 1, 1, -1]))))
        else:
            low, high = sorted(rng.integers(0, length + 1, 2).tolist())
            step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
            key.append(
                slice(low, high + 1, step)
                if step > 0
                else slice(high, low - 1 if low else None, step)
            )
        if rng.random() < 0.05:
            key.append(None)
    return (*key, ...)


def random_chain(rng, *views):
    """The same random steps on each of an array and tensors or layouts, of which the array is first."""
    for _ in range(rng.integers(0, 4)):
        array, roll = views[0], rng.random()
        if roll < 0.55:
            key = random_index(rng, array.shape)
            views = [view[key] for view in views]
        elif roll < 0.8:
            order = rng.permutation(array.ndim).tolist()
            views = [view.transpose(order) for view in views]
        else:
            shape = random_factors(rng, array.size)
            try:
                reshaped = array.reshape(shape, copy=False)
            except ValueError:
                continue
            views = [reshaped, *(view.reshape(shape) for view in views[1:])]
    return views


def random_factors(rng, size):
    shape = []
    for _ in range(rng.integers(0, 3)):
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0] or [2])))
        size //= shape[-1]
    return (*shape, size)
