"""What `memruntime roundtrip` does to a layout, and how it tells a wrong element."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memruntime import TEXTURE_SCOPES, Layout, MemoryManager, Tensor, copy, copy_async
from memruntime.layout.dtypes import BYTE, Array, raw_dtype
from memruntime.layout.scopes import GLOBAL
from memruntime.tools.roundtrip.kernels import Kernels, kernel_safe, texel_shape

_ALIGNED_OFFSET = 4096  # an image can alias the buffer here, on drivers that allow it
_MARGIN_BYTES = 64


@dataclass
class Mismatch(Exception):
    step: str
    index: tuple[int, ...]
    expected: str
    actual: str
    wrong: int
    size: int

    def __str__(self) -> str:
        return (
            f"{self.step}: element {list(self.index)} is {self.actual}, not {self.expected}; "
            f"{self.wrong:,} of {self.size:,} differ"
        )


def expect(step: str, actual: Array, expected: Array) -> None:
    """Compare bit for bit, and raise for the first element that differs."""
    if expected.dtype.names:
        for name in expected.dtype.names:
            expect(f"{step}, field {name!r}", actual[name], expected[name])
        return
    raw = raw_dtype(expected.itemsize)
    wrong = np.asarray(actual.view(raw) != expected.view(raw))
    if wrong.any():
        index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        where: Any = *index, ...
        wanted, found = (_spell(array[where]) for array in (expected, actual))
        raise Mismatch(step, index, wanted, found, int(wrong.sum()), wrong.size)


def _spell(element: Array) -> str:
    """With its bits, since two NaNs print alike."""
    bits = element.view(raw_dtype(element.itemsize))
    digits = f"{bits:0{2 * bits.itemsize}x}" if bits.dtype.kind == "u" else bits.tobytes().hex()
    return f"{element[()]!s} (0x{digits})" if element.dtype.kind in "iufc" else f"0x{digits}"


@dataclass(frozen=True)
class Trial:
    """One case in progress. `given` is the caller's own array, if the data is not random."""

    manager: MemoryManager
    kernels: Kernels
    rng: np.random.Generator
    layout: Layout
    given: Array | None

    def noise(self, nbytes: int | None = None) -> Array:
        """Random bits in the layout, or plain bytes. Floats include NaN payloads and denormals."""
        layout = self.layout if nbytes is None else Layout(nbytes, BYTE)
        bits = bytearray(self.rng.bytes(layout.nbytes))
        return np.ndarray(layout.shape, layout.dtype, bits)

    def data(self) -> Array:
        return self.noise() if self.given is None else self.given.astype(self.layout.dtype, "C")

    def tensor(self, layout: Layout) -> Tensor:
        """Full of noise, since pooled memory may still hold the right answer."""
        empty = self.manager.empty(layout.shape, layout.dtype, layout.scope, layout.normalized)
        return empty.copy_from(self.noise(), flat=True)

    def buffer(self) -> Layout:
        return Layout(self.layout.shape, self.layout.dtype)

    def other(self) -> Layout:
        """As many elements under another shape; for a texture, with width and height swapped."""
        layout = self.layout
        if layout.scope == GLOBAL:
            return Layout(layout.shape[::-1], layout.dtype)
        depth, height, width, channels = texel_shape(layout)
        scope = TEXTURE_SCOPES[0] if layout.scope in TEXTURE_SCOPES else layout.scope
        return Layout((depth, width, height, channels), layout.dtype, scope, 0, layout.normalized)

    def stacked_planes(self) -> Layout | None:
        """For a volume or layers, the 2D texture of the same texels, if the device can have it."""
        layout = self.layout
        if len(layout.extent) == 2:
            return None
        depth, height, width, channels = texel_shape(layout)
        device = self.manager.device
        if depth * height > device.image2d_max_height or width > device.image2d_max_width:
            return None
        shape = depth * height, width, channels
        return Layout(shape, layout.dtype, TEXTURE_SCOPES[0], 0, layout.normalized)

    def offsets(self) -> tuple[int, ...]:
        itemsize = self.layout.dtype.itemsize
        if self.layout.nbytes > self.manager.paths.large_bytes:
            return (_ALIGNED_OFFSET * itemsize,)
        return 0, 3 * itemsize, _ALIGNED_OFFSET * itemsize

    def shared(self, offset: int, *layouts: Layout) -> list[Tensor]:
        """The bytes of a new Storage, and then views of it at one offset."""
        nbytes = offset + self.layout.nbytes + _MARGIN_BYTES
        storage = self.manager.allocator().alloc(nbytes)
        whole = storage.view((nbytes,), BYTE).copy_from(self.noise(nbytes))
        views = (storage.view(v.shape, v.dtype, v.scope, offset, v.normalized) for v in layouts)
        return [whole, *views]


def check_host(trial: Trial) -> None:
    tensor, data = trial.tensor(trial.layout), trial.data()
    tensor.copy_from(data if trial.given is None else trial.given)
    expect("host -> view -> new array", tensor.numpy(), data)
    existing = trial.noise()
    copy(existing, tensor)
    expect("host -> view -> existing array", existing, data)
    if data.ndim:
        part = slice(len(data) // 3, len(data) // 2 + 1)
        data[part] = trial.noise()[part]
        tensor[part].copy_from(data[part])
        expect("host -> slice of the view -> host", tensor.numpy(), data)
        expect("slice of the view -> host", tensor[part].numpy(), data[part])


def check_copies(trial: Trial) -> None:
    data = trial.data()
    source = trial.manager.asarray(data)
    for step, layout in (
        ("buffer -> view", trial.layout),
        ("view -> view of the same shape", trial.layout),
        ("view -> view of another shape", trial.other()),
        ("view -> buffer", trial.buffer()),
    ):
        source = trial.tensor(layout).copy_from(source, flat=True)
        expect(step, source.numpy().reshape(data.shape), data)
    _check_async(trial)


def _check_async(trial: Trial) -> None:
    """Copies that do not wait keep their order, through tensors and through host arrays."""
    data, between, last = trial.data(), trial.noise(), trial.noise()
    first, second = trial.tensor(trial.layout), trial.tensor(trial.buffer())
    copy_async(first, data if trial.given is None else trial.given)
    copy_async(between, first)
    copy_async(second, between)
    expect("host -> view -> host -> buffer, with no wait", second.numpy(), data)
    if data.ndim:
        copy_async(first[::-1], second)
        copy_async(second, last[::-1])
        expect("reversed host array -> buffer, with no wait", second.numpy(), last[::-1])
        data = data[::-1]
    expect("buffer -> view -> host, with no wait", copy_async(last, first).wait(), data)


def check_views(trial: Trial) -> None:
    """Write through each view of a Storage in turn, and read through all."""
    layouts = {
        "the view": trial.layout,
        "a buffer view": trial.buffer(),
        "a view of another shape": trial.other(),
    }
    if planes := trial.stacked_planes():
        layouts["a 2D view"] = planes
    names = list(layouts)
    for offset in trial.offsets():
        whole, *views = trial.shared(offset, *layouts.values())
        outside = whole[:offset], whole[offset + trial.layout.nbytes :]
        margins = [margin.numpy() for margin in outside]
        for turn in (*range(len(views)), 0):
            data = trial.noise() if turn else trial.data()
            views[turn].copy_from(data, flat=True)
            for name, reader in zip(names, views, strict=True):
                step = f"at offset {offset}, written through {names[turn]} and read through {name}"
                expect(step, reader.numpy().reshape(data.shape), data)
        for margin, before in zip(outside, margins, strict=True):
            expect(f"the bytes beside a view at offset {offset}", margin.numpy(), before)


def check_kernels(trial: Trial) -> None:
    """A kernel reads and writes a tensor of its own, and then a view that shares a Storage."""
    alone = trial.tensor(trial.layout)
    exercise = _exercise_buffer if trial.layout.scope == GLOBAL else exercise_texture
    exercise(trial, alone, alone, "in its own Storage")
    for offset in trial.offsets():
        _, view, buffer = trial.shared(offset, trial.layout, trial.buffer())
        exercise(trial, view, buffer, f"at offset {offset} under a buffer view")


def _exercise_buffer(trial: Trial, view: Tensor, door: Tensor, where: str) -> None:
    """The host goes through `door`, which has the same bytes as `view`."""
    data, other = trial.data(), trial.tensor(trial.layout)
    door.copy_from(data)
    trial.kernels.copy_bytes(other, view)
    expect(f"a kernel reads the view {where}", other.numpy(), data)
    data = trial.noise()
    trial.kernels.copy_bytes(view, other.copy_from(data))
    expect(f"a kernel writes the view {where}", door.numpy(), data)


def exercise_texture(trial: Trial, texture: Tensor, door: Tensor, where: str) -> None:
    data, drawn = (kernel_safe(a, texture.normalized) for a in (trial.data(), trial.noise()))
    depth, height, width, channels = texel_shape(texture)
    door.copy_from(data)
    _expect_sampled(trial, f"a kernel reads the texture {where}", texture, data)
    if len(texture.extent) == 3:
        last = (-1,) * max(texture.ndim - 3, 1)
        _expect_sampled(trial, f"a kernel reads its last plane {where}", texture[last], data[last])
    if not trial.kernels.can_draw(texture):
        return
    # The rows that the kernel leaves alone must keep what was written last, on the other side.
    rows, data = (depth * height + 1) // 2, trial.noise()
    door.copy_from(data)
    trial.kernels.draw(texture, drawn, rows)
    count = rows * width * channels
    data.reshape(-1)[:count] = drawn.reshape(-1)[:count]
    expect(f"a kernel writes {rows} rows of the texture {where}", door.numpy(), data)


def _expect_sampled(trial: Trial, step: str, texture: Tensor, data: Array) -> None:
    *sides, channels = texel_shape(texture)
    extent, texels = trial.kernels.sample(texture)
    expect(f"{step}, as [width, height, depth]", extent, np.array(sides[::-1], extent.dtype))
    expected = np.zeros_like(texels)
    expected[..., 3] = np.iinfo(texture.dtype).max if texture.normalized else 1
    expected[..., :channels] = data.reshape(*sides, channels)
    expect(f"{step}, as [z, y, x, channel]", texels, expected)


def check_scenario(layouts: tuple[Layout, ...], trial: Trial) -> None:
    """One of TVM's tests, which reads back only the view that it wrote. This reads them all."""
    storage = trial.manager.allocator().alloc(trial.layout.nbytes)
    views = [storage.view(layout.shape, layout.dtype, layout.scope) for layout in layouts]
    for writer in views:
        data = trial.rng.uniform(-10, 10, writer.shape).astype(writer.dtype)
        writer.copy_from(data)
        for reader in views:
            step = (
                f"written as {writer.scope} {writer.shape}, read as {reader.scope} {reader.shape}"
            )
            expect(step, reader.numpy(), data.reshape(reader.shape))
            if reader.scope != GLOBAL:
                _expect_sampled(trial, f"{step} by a kernel", reader, data)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "host": check_host,
    "copies": check_copies,
    "views": check_views,
    "kernels": check_kernels,
}
