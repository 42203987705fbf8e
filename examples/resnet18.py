"""ResNet-18 on NCHW4c float32 textures: plain eager code, captured.

pip install huggingface_hub safetensors
python examples/resnet18.py
"""

import statistics
import time
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.tools

import memruntime as mr

# A tensor (C / 4, H, W, 4) is an image that is W wide, with channel block c in rows c * H onwards.
# The kernels ask no image for its size, and stay inside each, so they can promise `larger_images`.
SOURCE = """
#define READ(image, x, y) read_imagef(image, (int2)(x, y))
#define EACH_TAP(size) \\
    for (int i = 0, v = y * stride - size / 2; i < size; i++, v++) \\
        for (int j = 0, u = x * stride - size / 2; j < size; j++, u++) \\
            if (v >= 0 && v < side && u >= 0 && u < side)

kernel void conv(read_only image2d_t in, write_only image2d_t out, global const float4 *weights,
                 global const float4 *bias, int blocks, int side, int size, int stride, float least) {
    int x = get_global_id(0), y = get_global_id(1), c = get_global_id(2);
    float4 sum = bias[c];
    EACH_TAP(size) {
        global const float4 *w = weights + ((c * size + i) * size + j) * blocks * 4;
        for (int b = 0; b < blocks; b++, w += 4) {
            float4 p = READ(in, u, b * side + v);
            sum += p.x * w[0] + p.y * w[1] + p.z * w[2] + p.w * w[3];
        }
    }
    write_imagef(out, (int2)(x, c * ((side + stride - 1) / stride) + y), fmax(sum, least));
}

kernel void max_pool(read_only image2d_t in, write_only image2d_t out, int side) {
    int x = get_global_id(0), y = get_global_id(1), c = get_global_id(2), stride = 2;
    float4 most = -INFINITY;
    EACH_TAP(3) most = fmax(most, READ(in, u, c * side + v));
    write_imagef(out, (int2)(x, c * ((side + 1) / 2) + y), most);
}

kernel void add_relu(read_only image2d_t a, read_only image2d_t b, write_only image2d_t out) {
    int x = get_global_id(0), y = get_global_id(1);
    write_imagef(out, (int2)(x, y), fmax(READ(a, x, y) + READ(b, x, y), 0.0f));
}

kernel void mean(read_only image2d_t in, global float4 *out, int side) {
    int c = get_global_id(0);
    float4 sum = 0;
    for (int i = 0; i < side * side; i++) sum += READ(in, i % side, c * side + i / side);
    out[c] = sum / (side * side);
}

kernel void dense(global const float *in, global float *out, global const float *weights,
                  global const float *bias, int count) {
    int o = get_global_id(0);
    float sum = bias[o];
    for (int i = 0; i < count; i++) sum += in[i] * weights[o * count + i];
    out[o] = sum;
}
"""
TEXTURE = "global.texture"
BLOCKS = [(f"layer{n}.{i}", 2 if n > 1 and i == 0 else 1) for n in (1, 2, 3, 4) for i in (0, 1)]


def network(weights, upload, empty, kernels):
    """The forward pass, from a square photo as `packed` gives it to its logits."""
    params = {name: [upload(each) for each in pair] for name, pair in folded(weights).items()}

    def conv(x, name, stride=1, least=0.0):
        (w, bias), (blocks, side) = params[name], x.shape[:2]
        count, size, small = w.shape[0], w.shape[1], -(-side // stride)
        y = empty((count, small, small, 4), "float32", TEXTURE)
        kernels.conv((small, small, count), x, y, w, bias, blocks, side, size, stride, least)
        return y

    def max_pool(x):
        (count, side), small = x.shape[:2], -(-x.shape[1] // 2)
        y = empty((count, small, small, 4), "float32", TEXTURE)
        kernels.max_pool((small, small, count), x, y, side)
        return y

    def block(x, name, stride):
        y = conv(conv(x, f"{name}.conv1", stride), f"{name}.conv2", least=-np.inf)
        if stride > 1:
            x = conv(x, f"{name}.downsample.0", stride, -np.inf)
        out = empty(y.shape, "float32", TEXTURE)
        kernels.add_relu((y.shape[2], y.shape[0] * y.shape[1]), x, y, out)
        return out

    def forward(photo):
        x = max_pool(conv(photo, "conv1", 2))
        for name, stride in BLOCKS:
            x = block(x, name, stride)
        w, bias = params["fc"]
        features, logits = empty(w.shape[1:], "float32"), empty(bias.shape, "float32")
        kernels.mean(x.shape[:1], x, features, x.shape[1])
        kernels.dense(bias.shape, features, logits, w, bias, w.shape[1])
        return logits

    return forward


def captured(manager, weights):
    program = manager.compile(SOURCE, larger_images=True)
    return manager.capture(network(weights, manager.asarray, manager.empty, program))


def packed(photo):
    """(3, H, W) to (1, H, W, 4)."""
    return np.pad(photo, [(0, 1), (0, 0), (0, 0)]).transpose(1, 2, 0)[None].copy()


def norm_of(conv):
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def folded(weights):
    """Each convolution with its batch norm folded in, as (O / 4, H, W, I, 4), and its bias."""
    params = {"fc": (weights["fc.weight"], weights["fc.bias"])}
    for key, w in weights.items():
        if w.ndim == 4:
            name = key.removesuffix(".weight")
            norm = norm_of(name)
            scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
            bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
            w = np.pad(
                w * scale[:, None, None, None], [(0, 0), (0, -w.shape[1] % 4), *[(0, 0)] * 2]
            )
            params[name] = w.reshape(-1, 4, *w.shape[1:]).transpose(0, 3, 4, 2, 1).copy(), bias
    return params


def with_numpy(weights, photo):
    """The same network in float64, with no folding and no packing."""

    def windows(x, size, stride, outside):
        x = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2], constant_values=outside)
        return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[
            :, ::stride, ::stride
        ]

    def conv(x, name, stride=1):
        w, parts = weights[f"{name}.weight"], ("running_mean", "running_var", "weight", "bias")
        mean, var, gain, bias = (weights[f"{norm_of(name)}.{p}"][:, None, None] for p in parts)
        x = np.tensordot(w, windows(x, w.shape[-1], stride, 0), ([1, 2, 3], [0, 3, 4]))
        return (x - mean) / np.sqrt(var + 1e-5) * gain + bias

    x = windows(conv(photo.astype("float64"), "conv1", 2).clip(0), 3, 2, -np.inf).max((3, 4))
    for name, stride in BLOCKS:
        y = conv(conv(x, f"{name}.conv1", stride).clip(0), f"{name}.conv2")
        x = (y + (conv(x, f"{name}.downsample.0", stride) if stride > 1 else x)).clip(0)
    return weights["fc.weight"] @ x.mean((1, 2)) + weights["fc.bias"]


class Plain:
    """What `network` needs, on plain pyopencl. Its MemoryPool has no images, so those are new."""

    def __init__(self, queue):
        self.queue, self.program = queue, cl.Program(queue.context, SOURCE).build()
        self.pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
        self.image_bytes = 0  # made so far. The driver holds each until its kernels have run
        self.images, self.peak_bytes = weakref.WeakSet(), 0  # of those that the program has

    def empty(self, shape, dtype, scope=None):
        nbytes = 4 * int(np.prod(shape))
        if scope is None:
            return _Memory(shape, self.pool.allocate(nbytes))
        self.image_bytes += nbytes
        rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
        extent = shape[2], shape[0] * shape[1]
        image = cl.create_image(self.queue.context, cl.mem_flags.READ_WRITE, rgba, extent)
        self.images.add(made := _Memory(shape, image))
        made.nbytes = nbytes
        self.peak_bytes = max(self.peak_bytes, sum(each.nbytes for each in self.images))
        return made

    def upload(self, array, scope=None):
        made = self.empty(array.shape, array.dtype, scope)
        where = {"origin": (0, 0), "region": made.handle.shape} if scope else {}
        cl.enqueue_copy(self.queue, made.handle, array, **where)
        return made

    def download(self, memory):
        cl.enqueue_copy(self.queue, array := np.empty(memory.shape, "float32"), memory.handle)
        return array

    def __getattr__(self, name):
        kernel, types = cl.Kernel(self.program, name), {int: np.int32, float: np.float32}

        def launch(size, *args):
            if types:
                kernel.set_scalar_arg_dtypes([types.get(type(each)) for each in args])
                types.clear()
            kernel(self.queue, size, None, *[getattr(each, "handle", each) for each in args])

        setattr(self, name, launch)
        return launch


class _Memory:
    def __init__(self, shape, handle):
        self.shape, self.handle = shape, handle


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def main(weights, side=224, runs=5):
    photo = np.random.default_rng(0).standard_normal((3, side, side), "float32")
    expected, manager = with_numpy(weights, photo), mr.MemoryManager()
    fast, x = captured(manager, weights), manager.asarray(packed(photo), scope=TEXTURE)
    plain = Plain(manager.queue)
    forward = network(weights, plain.upload, plain.empty, plain)
    plain_x, before = plain.upload(packed(photo), TEXTURE), plain.image_bytes
    plain.images, plain.peak_bytes = weakref.WeakSet(), 0
    ways = {
        "captured": lambda: fast(x).numpy(),
        "pyopencl": lambda: plain.download(forward(plain_x)),
    }
    times = {name: [] for name in ways}
    for _ in range(1 + runs):
        for name, run in ways.items():
            start, logits = time.perf_counter(), run()
            times[name].append(time.perf_counter() - start)
            np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    print(f"class {logits.argmax()}; the logits agree with NumPy")
    made = (plain.image_bytes - before) / (1 + runs)
    memory = {
        "captured": f"{fast.arena_bytes / 2**20:.2f} MiB of temporaries, allocated once",
        "pyopencl": f"{plain.peak_bytes / 2**20:.2f} MiB at once in Python, of {made / 2**20:.2f} MiB "
        "that the driver allocates at each run",
    }
    for name in ways:
        print(f"{name}: {statistics.median(times[name][1:]) * 1e3:.2f} ms, {memory[name]}")


if __name__ == "__main__":
    main(pretrained())
