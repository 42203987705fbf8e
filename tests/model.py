"""Random operations on a manager, each repeated on a NumPy model of the bytes.

A read moves data between buffers and images, and would hide a missing sync. So reads are operations
like any other, and everything is compared only at the end of a run.

Under a limit, ballast takes up the room that is left, so that blocks have to move or spill.
"""

import contextlib
import functools
import random
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from oracle import DEEP_KINDS, SLOW_KERNEL, assert_same, start_slowly

import memruntime as mr

_PLAIN = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32")
_NORMALIZED = ("int8", "uint8", "int16", "uint16")

# (dtype, channels, normalized)
ALL_FORMATS = [
    (np.dtype(name), channels, normalized)
    for normalized, names in ((False, _PLAIN), (True, _NORMALIZED))
    for name in names
    for channels in (1, 2, 3, 4)
]
# Where kernels move texels, each format costs a build.
FEW_FORMATS = [
    (np.dtype("float32"), 4, False),
    (np.dtype("float16"), 1, False),
    (np.dtype("uint8"), 3, True),
    (np.dtype("uint16"), 3, False),
    (np.dtype("int16"), 2, False),
]
_BUFFER_DTYPES = [np.dtype(name) for name in (*_PLAIN, "uint8", "float64", "complex128", "S3")]
_SIZES = (48, 240, 1000, 1024, 3072, 4096, 6000, 12288, 16384) * 3 + (96 << 10,)
_WIDTHS = (1, 2, 3, 5, 8, 13, 16, 64, 64, 64, 128)  # Intel aliases multiples of 64
_MAX_VIEWS, _MAX_EXPORTS, _MAX_STORES, _MAX_HOSTS = 14, 4, 4, 4
_TEXTURE_SCOPES = (*mr.TEXTURE_SCOPES, *DEEP_KINDS)
_STALL = 300_000  # rounds of the slow kernel: long enough for the host to get ahead
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 20, dtype=np.uint8)

_BUFFER_KERNEL = """
kernel void add_SIZE(global TYPE *target, global const TYPE *source) {
    target[get_global_id(0)] += source[get_global_id(0)] + 1;
}
"""
_PLACES = """
#define ID get_global_id
#define FLAT (ID(2) * get_global_size(1) + ID(1)) * get_global_size(0) + ID(0)
"""
_READ_KERNEL = """
kernel void read_KIND(read_only IMAGE image, global TYPE4 *out) {
    out[FLAT] = read_imageKIND(image, AT(ID(0), ID(1), ID(2)));
}
"""
_WRITE_KERNELS = """
kernel void write_KIND(write_only IMAGE image, global const TYPE4 *in, int x, int y, int z) {
    write_imageKIND(image, AT(ID(0) + x, ID(1) + y, ID(2) + z), in[FLAT]);
}
kernel void move_KIND(write_only IMAGE target, read_only IMAGE source) {
    write_imageKIND(target, AT(ID(0), ID(1), ID(2)), read_imageKIND(source, AT(ID(0), ID(1), ID(2))));
}
"""
_SAMPLED = {"f": ("float", "f4"), "i": ("int", "i4"), "ui": ("uint", "u4")}

WEIGHTS = {}


def operation(weight):
    def register(method):
        WEIGHTS[method.__name__] = weight
        return method

    return register


@functools.lru_cache(maxsize=8)
def _program(manager):
    words = {"1": "uchar", "2": "ushort", "4": "uint", "8": "ulong"}
    return manager.compile(
        "".join(_BUFFER_KERNEL.replace("SIZE", k).replace("TYPE", v) for k, v in words.items())
        + SLOW_KERNEL
    )


@functools.lru_cache(maxsize=24)
def _image_program(manager, image):
    place = "(int2)(x, y)" if image == "image2d_t" else "(int4)(x, y, z, 0)"
    head, kernels = f"{_PLACES}#define AT(x, y, z) {place}\n", _READ_KERNEL
    if _can_write(manager, image):
        head += "#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable\n" * (
            image == "image3d_t"
        )
        kernels += _WRITE_KERNELS
    kernels = kernels.replace("IMAGE", image)
    return manager.compile(
        head
        + "".join(kernels.replace("KIND", k).replace("TYPE", v[0]) for k, v in _SAMPLED.items())
    )


def _can_write(manager, image):
    return image != "image3d_t" or "cl_khr_3d_image_writes" in manager.device.extensions


def _image_kernel(view, verb):
    """None if the device cannot do that."""
    manager, image = view.tensor.manager, DEEP_KINDS.get(view.tensor.scope, "image2d_t")
    if verb == "read" or _can_write(manager, image):
        kernel = getattr(_image_program(manager, image), f"{verb}_{_kind(view)}")
        return functools.partial(kernel, local_size=(1, 1, 1))
    return None


@dataclass(eq=False)
class Store:
    """What one Storage should hold."""

    data: np.ndarray
    foreign: bool = False  # the memory is the caller's own


@dataclass(eq=False)
class Pair:
    """A tensor, and the same view of the model."""

    tensor: Any
    array: np.ndarray
    store: Store
    fits: bool = False  # it was made as it is, so the device has images of its extent

    def both(self, derive):
        return Pair(derive(self.tensor), derive(self.array), self.store)


@dataclass(eq=False)
class Export:
    """A host array, pyopencl array, buffer or image, and its elements in the model."""

    raw: Any
    array: np.ndarray
    store: Store
    queue: Any = None
    scope: Any = None  # the open `with` of a scoped handle
    extent: tuple = ()  # of an image
    is_ours: bool = True  # the buffer is from the library, and is not yet a part of one


@dataclass(eq=False)
class Host:
    """An array that copies are under way from or to, and what it should hold after them."""

    real: np.ndarray
    expected: np.ndarray
    transfers: list = field(default_factory=list)  # None for a handle that was dropped


class Model:
    """`alone` is false where other threads use the manager too."""

    def __init__(self, manager, formats, spills=False, alone=True):
        self.manager = manager
        self.formats = formats
        self.spills, self.alone = spills, alone
        self.allocators = [manager.allocator("pooled"), manager.allocator("naive")]
        self.other_queue = cl.CommandQueue(manager.context, manager.device)
        self.views = []
        self.exports = []
        self.hosts = []
        self.ballast = []
        self.random = random.Random(0)
        self._noise = random.Random(0)  # data stays new when a seed repeats
        self._requested_before = self._total("requested_bytes")

    def step(self, name):
        try:
            getattr(self, name)()
        except mr.OutOfMemoryError:  # then nothing has happened
            crowded = self.ballast and not self.spills
            if self.manager.limit is None or not (crowded or self.exports or not self.alone):
                raise
            self.relieve()
        while len(self.views) > _MAX_VIEWS:
            self.drop_view()
        while len(self.exports) > _MAX_EXPORTS:
            self.drop_export()
        while len(self.hosts) > _MAX_HOSTS:
            self.wait_for_host()
        if len({view.store for view in self.views}) > _MAX_STORES:
            self._forget(self.random.choice(self.views).store)
        for allocator in () if self.hosts else self.allocators:  # it would settle the transfers
            allocator.validate()

    def relieve(self):
        while self.ballast:
            self.drop_ballast()
        while self.exports:
            self.drop_export()

    def check_everything(self):
        self.read_everything()
        self.close()
        self.check_books()

    def read_everything(self):
        for export in self.exports:
            self._read_raw(export)
        if self.manager.limit is not None:
            self.relieve()
        for view in self.views:
            _compare(view.tensor.numpy(), view.array)
        self._wait_for_hosts()

    def close(self):
        while self.exports:
            self.drop_export()
        self.views, self.hosts, self.ballast = [], [], []

    # Making and dropping

    @operation(3)
    def allocate(self, nbytes=None):
        nbytes = nbytes or self.random.choice(_SIZES)
        storage = self.random.choice(self.allocators).alloc(nbytes)
        self._begin(storage.view((nbytes,), "uint8"))

    @operation(2)
    def empty_texture(self):
        dtype, channels, normalized = self.random.choice(self.formats)
        scope = self.random.choice(_TEXTURE_SCOPES)
        shape = self._texture_shape(self.random.choice(_SIZES), dtype, channels, scope)
        self._begin(self.manager.empty(shape, dtype, scope, normalized))

    @operation(1)
    def recycle(self):
        """In one step, since `validate` empties the pool's cache of recent blocks."""
        store = self._view().store
        self._forget(store)
        self.allocate(store.data.size)

    @operation(1)
    def adopt_own_memory(self):
        manager, roll, extent = self.manager, self.random.randrange(3), ()
        nbytes, flags = self.random.choice(_SIZES), cl.mem_flags.READ_WRITE
        if roll == 0:
            raw = self.random.choice(self.allocators)(nbytes)
        elif roll == 1:
            raw = cl.Buffer(manager.context, flags, nbytes)
        else:
            format = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
            extent = self.random.choice(_WIDTHS), self.random.randint(1, 6)
            raw = cl.create_image(manager.context, flags, format, extent)
        queue = self._some_queue()
        view = self._begin(manager.adopt(raw, queue=queue), foreign=roll > 0)
        self.exports.append(Export(raw, view.array, view.store, queue, None, extent, roll == 0))

    @operation(2)
    def pyopencl_array(self):
        """One from `allocator=`, perhaps dropped at once while its queue has work for it."""
        nbytes, queue = self.random.choice(_SIZES), self._some_queue()
        allocator, byte = self.random.choice(self.allocators), self._bits((), np.uint8)
        raw = cl.array.empty(self._some_queue(), nbytes, np.uint8, allocator=allocator)
        raw = raw.with_queue(queue)
        if self.random.random() < 0.5:
            start_slowly(queue, raw.data, _STALL)
        cl.enqueue_fill_buffer(queue, raw.data, byte, 0, nbytes)
        queue.flush()
        if self.random.random() < 0.5:
            del raw
            self.allocate(nbytes)
            return
        data = np.full(nbytes, byte)
        self.exports.append(Export(raw, data, Store(data), queue))
        if self.random.random() < 0.7:
            self.views.append(Pair(self.manager.adopt(raw), data, self.exports[-1].store))

    @operation(5)
    def view_as_buffer(self):
        base, dtype = self._view(), self.random.choice(_BUFFER_DTYPES)
        room, shape = base.store.data.size // dtype.itemsize, []
        if room:
            for _ in range(self.random.randint(1, 3)):
                shape.append(self.random.randint(1, min(room, self.random.choice((4, 40, room)))))
                room //= shape[-1]
            self.views.append(self._place(base, tuple(shape), dtype))

    @operation(8)
    def view_as_texture(self):
        self._new_texture(self._view())

    @operation(8)
    def derive(self):
        view, roll = self._view(), self.random.random()
        array = view.array
        if roll < 0.6:
            key = tuple(self._index(length) for length in array.shape)
            derived = view.both(lambda each: each[(*key, ...)])
        elif roll < 0.75:
            order = self.random.sample(range(array.ndim), array.ndim)
            derived = view.both(lambda each: each.transpose(order))
        elif not array.flags.c_contiguous or not array.ndim:
            derived = view.both(lambda each: each[None] if array.ndim < 2 else each[::-1])
        elif roll < 0.85:
            shape = self.random.choice([(-1,), (array.shape[0], -1), (-1, array.shape[-1])])
            derived = view.both(lambda each: each.reshape(shape))
        else:
            row = array.shape[-1] * array.itemsize
            dtype = self.random.choice([d for d in _BUFFER_DTYPES if row % d.itemsize == 0])
            derived = view.both(lambda each: each.view(np.uint8).view(dtype))
        self.views.append(derived)

    @operation(3)
    def change_scope(self):
        view, scope = self._view(), self.random.choice(mr.SCOPES)
        array = view.array
        normalized = scope != "global" and view.tensor.normalized
        if scope == "global" or self._could_be_image(array, scope, normalized):
            self.views.append(Pair(view.tensor.view(scope=scope), array, view.store))

    @operation(3)
    def drop_view(self):
        if self.views:
            self.views.pop(self.random.randrange(len(self.views)))

    @operation(1)
    def release(self):
        tensor = self._view().tensor
        tensor.storage.release()
        self.views = [view for view in self.views if view.tensor.storage is not tensor.storage]
        with pytest.raises(mr.StateError):
            tensor.numpy()

    @operation(1)
    def trim(self):
        self.random.choice(self.allocators).trim()

    @operation(2)
    def check_books(self):
        if not self.alone:
            return
        self._wait_for_hosts()  # a handle holds its destination
        stores = {each.store for each in (*self.views, *self.exports) if not each.store.foreign}
        sizes = [store.data.size for store in stores] + [each.size for each, _ in self.ballast]
        live = self._total("requested_bytes") - self._requested_before
        if self.spills:  # a Storage that is partly back counts on both sides, or as a mirror
            assert max(live, self._total("spilled_bytes")) <= sum(sizes), "the wrong memory is live"
        else:
            assert live == sum(sizes), "the wrong memory is live"
        assert self._total("reserved_bytes") <= (self.manager.limit or np.inf)

    @operation(6)
    def squeeze(self):
        """Take most of the room that the limit leaves, or with spilling more than that."""
        limit = self.manager.limit
        if limit is None:
            return
        if len(self.ballast) > 2:
            self.drop_ballast()
        room = limit - self._total("requested_bytes") - self._total("mirror_bytes")
        if not self.alone:
            room = limit // 3 if self.spills else room // 4
        elif self.spills:
            room = limit
        spare = self.random.choice([0, 4096, 16384, 65536, room // 3, room // 2])
        nbytes, value = room - self.random.randint(0, spare), self.random.randrange(256)
        with contextlib.suppress(mr.OutOfMemoryError):
            tensor = self.manager.empty(max(nbytes, 1), "uint8").fill(value)
            if self.spills or not self.hosts:  # a transfer that is under way may need scratch
                self.ballast.append((tensor, value))

    @operation(2)
    def drop_ballast(self):
        if self.ballast:
            tensor, value = self.ballast.pop(self.random.randrange(len(self.ballast)))
            for end in tensor[:64], tensor[-64:]:
                _compare(end.numpy(), np.full(end.shape, value, np.uint8))

    # Copies

    @operation(9)
    def upload(self):
        view = self._view()
        data = self._host_array(view.array)
        view.tensor.copy_from(data)
        view.array[...] = data
        data[...] = np.zeros((), data.dtype)

    @operation(14)
    def download(self):
        view = self._view()
        if self.random.random() < 0.7:
            _compare(view.tensor.numpy(), view.array)
        else:
            out = self._host_array(view.array)
            mr.copy(out, view.tensor)
            _compare(out, view.array)

    @operation(4)
    def fill(self):
        view = self._view()
        value = self._bits((), view.array.dtype)
        if self.random.random() < 0.3:
            value = np.zeros_like(value)
        view.tensor.fill(value)
        view.array[...] = value

    @operation(10)
    def copy(self):
        first = self._view()
        second = self._partner(first)
        target, source = self.random.sample([first, second], 2)
        mr.copy(target.tensor, source.tensor, flat=target.array.shape != source.array.shape)
        target.array[...] = source.array.copy().reshape(target.array.shape)

    @operation(1)
    def broadcast(self):
        target = self._view()
        if target.array.ndim:
            row = self.random.randrange(len(target.array))
            target.tensor[...] = target.tensor[row]
            target.array[...] = target.array[row, ...].copy()

    @operation(1)
    def clone(self):
        view = self._view()
        tensor = view.tensor.copy(None if self._is_image(view) else "global")
        self._begin(tensor, contents=view.array)

    # Copies that do not wait

    @operation(3)
    def stall(self):
        self._stall()

    @operation(6)
    def upload_async(self):
        view = self._view()
        self._send(view, self._new_host(view.array))

    @operation(6)
    def download_async(self):
        view = self._view()
        self._receive(self._new_host(view.array), view)

    @operation(2)
    def copy_async(self):
        first = self._view()
        target, source = self.random.sample([first, self._partner(first)], 2)
        transfer = mr.copy_async(target.tensor, source.tensor, flat=True)
        target.array[...] = source.array.copy().reshape(target.array.shape)
        if self.random.random() < 0.3:
            assert transfer.wait() is target.tensor and transfer.done

    @operation(5)
    def chain(self):
        """Several copies through one host array, with no wait between them."""
        view = self._view()
        others = [view, self._partner(view), self._partner(view)]
        host = self._new_host(view.array)
        for _ in range(self.random.randint(2, 5)):
            roll, view = self.random.random(), self.random.choice(others)
            blocking = self.random.random() < 0.2
            if roll < 0.4:
                self._receive(host, view, blocking)
            elif roll < 0.8:
                self._send(view, host, blocking)
            else:
                source, target = self.random.sample([host, self._new_host(host.expected)], 2)
                self._start(target.real, source.real, [source, target], blocking)
                target.expected = source.expected

    @operation(8)
    def wait_for_host(self):
        if not self.hosts:
            return
        host = self.hosts.pop(self.random.randrange(len(self.hosts)))
        if None in host.transfers:
            self.manager.finish()
        for transfer in filter(None, host.transfers):
            transfer.wait()
        _compare(_native(host.real), host.expected)
        host.real[...] = np.zeros((), host.real.dtype)

    def _wait_for_hosts(self):
        while self.hosts:
            self.wait_for_host()

    def _stall(self):
        word = self.manager.empty(1, "uint32")
        _program(self.manager).slowly(1, word, word, 1, _STALL)

    def _new_host(self, like):
        while self.ballast and not self.spills:  # running out later would lose the copy
            self.drop_ballast()
        if self.random.random() < 0.3:
            self._stall()
        real, roll = self._host_array(like), self.random.random()
        if roll < 0.2:
            real = real.view(real.dtype.newbyteorder())
        elif roll < 0.4:
            real, data = self.manager.pinned_empty(like.shape, like.dtype), real
            real[...] = data
        self.hosts.append(Host(real, _native(real)))
        return self.hosts[-1]

    def _send(self, view, host, blocking=False):
        self._start(view.tensor, host.real, [host], blocking)
        view.array[...] = host.expected.reshape(view.array.shape)

    def _receive(self, host, view, blocking=False):
        self._start(host.real, view.tensor, [host], blocking)
        host.expected = view.array.copy().reshape(host.real.shape)

    def _start(self, target, source, hosts, blocking):
        if blocking:
            mr.copy(target, source, flat=True)
            return
        transfer = mr.copy_async(target, source, flat=True)
        for host in hosts:
            host.transfers.append(transfer if self.random.random() < 0.8 else None)

    # Kernels

    @operation(6)
    def buffer_kernel(self):
        target = self._view(
            lambda v: v.tensor.scope == "global" and v.array.itemsize in (1, 2, 4, 8)
        )
        if target is None:
            return
        source, word = self._partner(target, "global"), f"u{target.array.itemsize}"
        target, source = (each.both(lambda x: x.view(word)) for each in (target, source))
        count = self.random.choice([target.array.size, self.random.randint(1, target.array.size)])
        kernel = getattr(_program(self.manager), f"add_{target.array.itemsize}")
        try:
            kernel(count, target.tensor, source.tensor, local_size=1)
        except mr.ArgumentError:
            assert np.shares_memory(target.array, source.array)
            return
        sums = target.array.flatten()
        sums[:count] += source.array.flatten()[:count] + 1
        target.array[...] = sums.reshape(target.array.shape)

    @operation(7)
    def read_image(self):
        view = self._texture()
        kind, texels = _kind(view), _texels(view)
        out = self.manager.empty((*texels.shape[:3], 4), _SAMPLED[kind][1])
        _image_kernel(view, "read")(texels.shape[2::-1], view.tensor, out)
        seen = out.numpy()[..., : texels.shape[3]]
        if view.tensor.normalized:
            one = np.iinfo(texels.dtype).max
            seen = np.rint(seen * one)
            texels = np.maximum(texels.astype(np.int32), -one)
        elif kind == "f":  # OpenCL lets image reads change NaNs and denormals
            with np.errstate(invalid="ignore"):
                exact = (np.abs(texels) >= np.finfo(texels.dtype).tiny) | (texels == 0)
            seen, texels = seen[exact], texels[exact]
        assert np.array_equal(seen, texels), "a kernel read other texels"

    @operation(7)
    def write_image(self):
        view = self._texture()
        kind, texels = _kind(view), _texels(view)
        box, kernel = tuple(map(self._span, texels.shape[:3])), _image_kernel(view, "write")
        if kernel is None:
            return
        shape = (*texels[box].shape[:3], 4)
        if texels.dtype.kind == "f":
            sent = values = self._bits(shape, np.int8) / 8
        elif view.tensor.normalized:
            one = np.iinfo(texels.dtype).max
            values = np.maximum(self._bits(shape, texels.dtype).astype(np.int32), -one)
            sent = values / one
        else:
            sent = values = self._bits(shape, texels.dtype)
        source = self.manager.asarray(sent.astype(_SAMPLED[kind][1]))
        kernel(shape[2::-1], view.tensor, source, *(span.start for span in box[::-1]))
        texels[box] = values[..., : texels.shape[3]]
        view.array[...] = texels.reshape(view.array.shape)

    @operation(3)
    def image_to_image(self):
        first = self._texture()
        kernel = _image_kernel(first, "move")
        if kernel is None or _kind(first) == "f":  # not bit-exact
            return
        shape, dtype = first.array.shape, first.array.dtype
        second = self._place(self._roomy(first), shape, dtype, first.tensor.scope)
        target, source = self.random.sample([first, second], 2)
        texels = _texels(target)
        depth, height, width, _ = texels.shape
        rows = self.random.randint(1, height)
        launch = functools.partial(kernel, (width, rows, depth), target.tensor, source.tensor)
        if np.shares_memory(target.array, source.array):
            with pytest.raises(mr.ArgumentError, match="overlaps"):
                launch()
            return
        launch()
        texels[:, :rows] = _texels(source)[:, :rows]
        target.array[...] = texels.reshape(shape)

    # Exports

    @operation(1)
    def export_to_pyopencl(self):
        view = self._view()
        with self._unless_exported(view):
            queue = self._some_queue()
            raw = view.tensor.to_pyopencl().with_queue(queue)
            self.exports.append(Export(raw, view.array, view.store, queue))
            if self.random.random() < 0.4:
                self.views.append(Pair(self.manager.adopt(raw), view.array, view.store))

    @operation(1)
    def export_to_dlpack(self):
        view = self._view(lambda v: v.array.dtype.kind != "S" and v.array.flags.aligned)
        if view is None or any(stride % view.array.itemsize for stride in view.array.strides):
            return
        if view.tensor.__dlpack_device__() != (1, 0):
            _compare(np.from_dlpack(view.tensor, device="cpu"), view.array)
            return
        with self._unless_exported(view):
            raw = np.from_dlpack(view.tensor, copy=False)
            self.exports.append(Export(raw, view.array, view.store))

    @operation(2)
    def open_handle(self):
        view = self._view(lambda v: v.tensor.scope == "global" or self._is_image(v))
        if view is None:
            return
        queue, scope = self._some_queue(), contextlib.ExitStack()
        with self._unless_exported(view):
            raw = scope.enter_context(view.tensor.handle(queue))
            extent = view.tensor.extent
            self.exports.append(Export(raw, view.array, view.store, queue, scope, extent, False))

    @operation(2)
    def part_of_export(self):
        """A slice of a pyopencl array or of a buffer, which may outlive the whole."""
        wholes = [e for e in self.exports if e.is_ours and e.queue and e.array.ndim]
        if not wholes:
            return
        whole = self.random.choice(wholes)
        span = self._span(len(whole.array))
        if isinstance(whole.raw, cl.MemoryObjectHolder):
            alignment = self.manager.device.mem_base_addr_align // 8
            span = slice(span.start - span.start % max(alignment, 1024), span.stop)
            whole.is_ours = False  # overlapping sub-buffers are the caller's own risk
        part = Export(whole.raw[span], whole.array[span], whole.store, whole.queue)
        part.is_ours = whole.is_ours
        self.exports.append(part)

    @operation(3)
    def map(self):
        view, mode = self._view(), self.random.choice(["r", "w", "rw"])
        with view.tensor.map(mode) as mapped:
            if mode != "w":
                _compare(mapped, view.array)
            if mode != "r":
                self._write_part(mapped, view.array)

    @operation(4)
    def read_export(self):
        if self.exports:
            self._read_raw(self.random.choice(self.exports))

    @operation(4)
    def write_export(self):
        if self.exports:
            self._write_raw(self.random.choice(self.exports))

    @operation(3)
    def drop_export(self):
        if self.exports:
            export = self.exports.pop(self.random.randrange(len(self.exports)))
            if export.scope is not None:
                export.scope.close()
            elif isinstance(export.raw, cl.MemoryObjectHolder) and export.queue is self.other_queue:
                export.queue.finish()  # no array names that queue

    @contextlib.contextmanager
    def _unless_exported(self, view):
        """A buffer and an image of the same bytes cannot both be out."""
        try:
            yield
        except mr.ExportError as error:
            error.__traceback__ = None  # it can be in a cycle with this generator
            is_out = view.store.foreign or any(e.store is view.store for e in self.exports)
            assert is_out, "an export was refused for no reason"

    def _read_raw(self, export):
        raw, array = export.raw, export.array
        if isinstance(raw, np.ndarray):
            self._wait_for_hosts()
            seen = raw
        elif isinstance(raw, cl.Image):
            extent = export.extent
            stored = np.empty((*extent[::-1], raw.element_size // array.itemsize), array.dtype)
            cl.enqueue_copy(export.queue, stored, raw, origin=(0,) * len(extent), region=extent)
            seen = stored[..., : array.size // prod(extent)].reshape(array.shape)
        else:
            buffer, offset, strides = _placement(export)
            data = np.empty(buffer.size, np.uint8)
            cl.enqueue_copy(export.queue, data, buffer)
            seen = np.ndarray(array.shape, array.dtype, data, offset, strides)
        _compare(seen, array)

    def _write_raw(self, export):
        raw, array = export.raw, export.array
        if isinstance(raw, np.ndarray):
            self._wait_for_hosts()
            self._write_part(raw, array)
            return
        if isinstance(raw, cl.Image):
            width, *rest = export.extent
            row = [self.random.randrange(length) for length in rest]
            stored = self._bits((width, raw.element_size // array.itemsize), array.dtype)
            region = (width, *(1 for _ in rest))
            cl.enqueue_copy(export.queue, raw, stored, origin=(0, *row), region=region)
            texels = array.copy().reshape(*export.extent[::-1], -1)
            texels[tuple(row[::-1])] = stored[:, : texels.shape[-1]]
            array[...] = texels.reshape(array.shape)
        else:
            buffer, offset, strides = _placement(export)
            place = tuple(self.random.randrange(length) for length in array.shape)
            offset += sum(index * stride for index, stride in zip(place, strides, strict=True))
            byte = self._bits((), np.uint8)
            cl.enqueue_fill_buffer(export.queue, buffer, byte, offset, array.itemsize)
            array[(*place, ...)] = np.full(array.itemsize, byte).view(array.dtype).reshape(())
        if sum(other.store is export.store for other in self.exports) > 1:
            export.queue.finish()  # ordering two raw handles is the caller's job

    def _write_part(self, real, array):
        key = (self._span(len(array)), ...) if array.ndim else ...
        real[key] = array[key] = self._bits(array[key].shape, array.dtype)

    # Choices

    def _view(self, suits=None):
        if not self.views:
            self.allocate()
        views = self.views if suits is None else list(filter(suits, self.views))
        return self.random.choice(views) if views else None

    def _texture(self):
        view = self._view(self._is_image)
        if view is None:
            self.empty_texture()
        return view or self.views[-1]

    def _is_image(self, view):
        tensor = view.tensor
        return self._could_be_image(view.array, tensor.scope, tensor.normalized, view.fits)

    def _could_be_image(self, array, scope, normalized, fits=False):
        rank = 3 if scope in DEEP_KINDS else 2
        if scope == "global" or array.ndim < rank:
            return False
        channels = array.shape[-1] if array.ndim > rank else 1
        side = 2048 if rank == 3 else 8192  # whichever way it is folded
        fits = fits or array.size <= side * channels
        return fits and (array.dtype, channels, normalized) in self.formats

    def _roomy(self, view):
        """A view whose Storage could hold a dense copy of `view`."""
        needed = view.array.nbytes
        return self._view(lambda other: other.store.data.size >= needed) or view

    def _partner(self, view, scope=None):
        """A view of the same dtype and count, often of the same bytes."""
        array, roll = view.array, self.random.random()
        if roll < 0.15 and array.ndim:
            return view.both(lambda each: each[::-1])
        base = self._roomy(view)
        if scope is None and roll < 0.55 and array.size <= 8192:
            for dtype, channels, normalized in self.random.sample(self.formats, len(self.formats)):
                if dtype == array.dtype and array.size % channels == 0:
                    texels = array.size // channels
                    width = self.random.choice([w for w in _WIDTHS if texels % w == 0])
                    shape = texels // width, width, channels
                    return self._place(base, shape, dtype, "global.texture", normalized)
        if roll < 0.8:
            return self._place(base, array.shape, array.dtype)
        return self._place(base, array.shape[::-1], array.dtype).both(lambda each: each.T)

    def _place(self, base, shape, dtype, scope="global", normalized=False):
        """A new dense view, somewhere in the Storage of `base`."""
        slack = base.store.data.size - prod(shape) * dtype.itemsize
        step = dtype.itemsize * self.random.choice([1, 1, 16, 1024, 1 << 20])
        offset = self.random.randint(0, slack // step) * step
        tensor = base.tensor.storage.view(shape, dtype, scope, offset, normalized)
        array = np.ndarray(shape, dtype, base.store.data, offset)
        return Pair(tensor, array, base.store, fits=True)

    def _new_texture(self, base):
        dtype, channels, normalized = self.random.choice(self.formats)
        room, scope = base.store.data.size, self.random.choice(_TEXTURE_SCOPES)
        if room >= channels * dtype.itemsize:
            shape = self._texture_shape(room, dtype, channels, scope)
            self.views.append(self._place(base, shape, dtype, scope, normalized))

    def _texture_shape(self, room, dtype, channels, scope):
        texels = room // (channels * dtype.itemsize)
        width = self.random.choice([width for width in _WIDTHS if width <= texels])
        tallest = min(texels // width, 512)
        height = self.random.choice([tallest, self.random.randint(1, tallest)])
        if scope in DEEP_KINDS:
            depth = self.random.choice([d for d in (1, 2, 3, 4, 8, height) if height % d == 0])
            bare = channels == 1 and self.random.random() < 0.5
            return (depth, height // depth, width, channels)[: 4 - bare]
        if self.random.random() < 0.7:
            return height, width, channels
        if channels == 1:
            return height, width
        if scope == "global.texture-weight" and width % 2 == 0:
            return height, 2, width // 2, channels
        return (
            (2, height // 2, width, channels) if height % 2 == 0 else (1, height, width, channels)
        )

    def _begin(self, tensor, foreign=False, contents=None):
        data = self._bits((tensor.nbytes,), np.uint8)
        array = np.ndarray(tensor.shape, tensor.dtype, data)
        if contents is None:
            tensor.copy_from(array)
        else:
            array[...] = contents
        self.views.append(Pair(tensor, array, Store(data, foreign), fits=True))
        return self.views[-1]

    def _forget(self, store):
        self.views = [view for view in self.views if view.store is not store]

    def _index(self, length):
        roll = self.random.random()
        if roll < 0.1:
            return self.random.randrange(-length, length)
        if roll < 0.75:
            return self._span(length)
        return slice(None, None, self.random.choice([-1, 2, -2, 3]))

    def _span(self, length):
        if self.random.random() < 0.4:
            return slice(0, length)
        start = self.random.randrange(length)
        return slice(start, self.random.randint(start + 1, length))

    def _some_queue(self):
        return self.random.choice([self.manager.queue, self.other_queue])

    def _bits(self, shape, dtype):
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        start = self._noise.randrange(_NOISE.size - nbytes)
        return np.ndarray(shape, dtype, _NOISE[start : start + nbytes].copy())

    def _host_array(self, like):
        roll = self.random.random()
        if roll < 0.7 or not like.ndim:
            return self._bits(like.shape, like.dtype)
        if roll < 0.85:
            return self._bits(like.shape[::-1], like.dtype).T
        return self._bits((*like.shape[:-1], 2 * like.shape[-1]), like.dtype)[..., ::-2]

    def _total(self, figure):
        return sum(getattr(allocator.stats(), figure) for allocator in self.allocators)


def run(manager, formats, operations, seed=0, episode_length=500, after_step=None, **options):
    """Drive the model from a plain seeded loop, and return the number of operations done."""
    names, weights, done = list(WEIGHTS), list(WEIGHTS.values()), 0
    while done < operations:
        model, name = Model(manager, formats, **options), None
        model.random.seed(seed)
        # Leaving some operations out lets the others reach states that those would undo.
        chosen = [weight * (model.random.random() < 0.8) for weight in weights]
        try:
            for name in model.random.choices(
                names, chosen, k=min(episode_length, operations - done)
            ):
                model.step(name)
                done += 1
                if after_step is not None:
                    after_step()
            model.check_everything()
        except Exception as error:
            raise AssertionError(
                f"at {name}, after {done} operations, in the episode of seed {seed}: {error!r}"
            ) from error
        finally:
            model.close()
        seed += 1
    return done


def _compare(actual, expected):
    if actual.shape != expected.shape or actual.tobytes() != expected.tobytes():
        assert_same(actual, expected)


def _native(array):
    """A copy with the same values."""
    return (
        array.copy() if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder())
    )


def _kind(view):
    return "f" if view.tensor.normalized else {"f": "f", "i": "i", "u": "ui"}[view.array.dtype.kind]


def _texels(view):
    """A copy, as (depth, height, width, channels)."""
    return view.array.copy().reshape(*(*view.tensor.extent, 1)[2::-1], -1)


def _placement(export):
    """The buffer of an export, and the offset and strides of the elements in it."""
    raw = export.raw
    if isinstance(raw, cl.MemoryObjectHolder):
        return raw, 0, np.empty(export.array.shape, export.array.dtype).strides
    return raw.base_data, raw.offset, raw.strides
