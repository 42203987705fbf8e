"""Whatever NumPy can describe goes to the device and comes back unchanged."""

import array
import ctypes

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
from oracle import TEXTURE, assert_same, random_bits, raw, read_by_kernel

import memruntime as mr
from memruntime.device import driver
from memruntime.storage.hostpool import host_budget

PADDED = np.dtype([("a", "u1"), ("b", "f8"), ("c", "i2")], align=True)
DTYPES = [
    *[
        "?",
        "i1",
        "u2",
        "i4",
        "u8",
        "f2",
        "f4",
        "f8",
        "c8",
        "c16",
        "M8[ms]",
        "m8[s]",
        "S3",
        "U2",
        "V5",
    ],
    np.longdouble,
    ml_dtypes.bfloat16,
    PADDED,
]


def bits(shape, dtype="f4"):
    return random_bits(np.random.default_rng(0), shape, dtype)


def unaligned():
    return np.ndarray((20, 30), "f4", bits(2401, "u1"), 1)


def field():
    return bits((20, 30), [("tag", "u1"), ("value", "f4")])["value"]


HOST_ARRAYS = {
    "fortran": lambda: np.asfortranarray(bits((20, 30, 3))),
    "permuted": lambda: bits((4, 20, 30)).transpose(1, 2, 0),
    "bgr": lambda: bits((20, 30, 3), "u1")[..., ::-1],
    "crop": lambda: bits((40, 90, 3))[3:30, 5:70],
    "sparse": lambda: bits((40, 90))[::-3, ::5].T,
    "field": field,
    "unaligned": unaligned,
    "big-endian": lambda: bits((20, 30), ">f4"),
    "big-endian transposed": lambda: bits((20, 30), ">i2").T,
    "odd stride": lambda: np.lib.stride_tricks.as_strided(bits((20, 30)), (20, 30, 1), (120, 4, 7)),
    "empty": lambda: bits((0, 30)),
}


def native(data):
    return data if data.dtype.isnative else data.byteswap().view(data.dtype.newbyteorder("="))


@pytest.mark.parametrize("scope", ["global", TEXTURE])
@pytest.mark.parametrize("name", HOST_ARRAYS)
def test_as_source_and_as_destination(any_manager, scope, name):
    source = HOST_ARRAYS[name]()
    tensor = any_manager.asarray(source, scope=scope)
    assert_same(tensor.storage.view(source.shape, source.dtype), native(source))
    target = HOST_ARRAYS[name]()
    raw(target)[...] = raw(np.zeros((), target.dtype))
    mr.copy(target, tensor)
    assert_same(target, source)


def test_a_download_leaves_the_gaps_alone(any_manager):
    target, data = np.zeros((20, 30, 4), "f4"), bits((20, 30, 3))
    mr.copy(target[..., :3], any_manager.asarray(data))
    assert_same(target, np.concatenate([data, np.zeros((20, 30, 1), "f4")], -1))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(np.dtype(dtype))[:12])
def test_every_dtype(any_manager, dtype):
    data = bits((13, 17), dtype)
    tensor = any_manager.asarray(data)
    assert_same(tensor.view("u1"), raw(data).view("u1"))
    assert_same(tensor.T.copy()[::-1], data.T[::-1])
    assert_same(any_manager.asarray(data.T), data.T)
    tensor[::2] = data[1, 1, ...]
    raw(data)[::2] = raw(data)[1, 1]
    assert_same(tensor, data)
    assert not any_manager.zeros(5, dtype).view("u1").numpy().any()


def test_byte_order_of_structs_and_complex_numbers(manager):
    for dtype in ([("a", ">u2"), ("b", "<f4")], ">c8"):
        data = np.ones(5, dtype)
        tensor = manager.asarray(data)
        assert_same(tensor, data.astype(data.dtype.newbyteorder("=")))
        target = np.zeros_like(data)
        mr.copy(target, tensor)
        assert_same(target, data)


def test_many_axes(any_manager):
    data = bits((2,) * 10, "u2")
    assert_same(any_manager.asarray(data).T.copy(), data.T)


def test_other_kinds_of_source(any_manager, tmp_path):
    photo = bits((20, 30, 3), "u1")
    photo.tofile(tmp_path / "photo")
    windows = np.lib.stride_tricks.sliding_window_view(bits(300), 50)
    for source, expected in [
        (np.broadcast_to(bits((30, 1)), (20, 30, 9)), None),
        (windows, None),
        (np.memmap(tmp_path / "photo", "u1", "r", shape=photo.shape), photo),
        (PIL.Image.fromarray(photo), photo),
        (PIL.Image.new("1", (3, 2), 1), np.ones((2, 3), bool)),
        (np.float32(1.5), None),
        (2.5, None),
        ([[1, 2], [3, 4]], None),
        (b"abc", np.frombuffer(b"abc", "u1")),
        (bytearray(b"abc"), None),
        (array.array("h", [1, -2]), None),
        (memoryview(photo), photo),
    ]:
        assert_same(any_manager.asarray(source), source if expected is None else expected)
    texture = any_manager.asarray(PIL.Image.fromarray(photo), scope=TEXTURE)
    assert_same(read_by_kernel(texture), photo)


def test_other_kinds_of_destination(manager):
    tensor = manager.asarray([1, 2, 3], "u1")
    for target in (bytearray(3), array.array("B", [0] * 3), (ctypes.c_uint8 * 3)()):
        mr.copy(target, tensor)
        assert list(target) == [1, 2, 3]
    for target in ([0, 0, 0], b"abc", PIL.Image.new("L", (3, 1)), 5):
        with pytest.raises(mr.Error, match="writable"):
            mr.copy(target, tensor)


def test_only_python_scalars_are_cast(manager):
    tensor = manager.zeros(3, "f4")
    tensor[...] = 2
    tensor[1:] = [3, 4.5]
    for value in (np.zeros(3, "f8"), np.int32(1), [1, 2, np.zeros((), "i2")]):
        with pytest.raises(TypeError, match="never cast"):
            tensor[...] = value
    assert_same(tensor, np.array([2, 3, 4.5], "f4"))
    with pytest.raises(OverflowError) as caught:
        manager.zeros(3, "u1").fill(300)
    assert isinstance(caught.value, mr.Error)
    assert_same(manager.asarray(np.arange(3), "f2"), np.arange(3, dtype="f2"))


@pytest.mark.parametrize(
    ("data", "scope", "words"),
    [
        (np.array([None, 1]), "global", "Python objects"),
        (np.ma.array([1, 2], mask=[0, 1]), "global", "masked array"),
        (np.zeros((2, 2), PADDED), TEXTURE, "struct"),
        ([[1], [2, 3]], "global", "cannot make an array"),
    ],
)
def test_refusals(manager, data, scope, words):
    with pytest.raises(mr.DTypeError, match=words):
        manager.asarray(data, scope=scope)


def test_the_source_may_change_once_the_copy_returns(any_manager):
    for scope in ("global", TEXTURE):
        source = bits((300, 41, 3))
        expected, tensor = source.copy(), any_manager.asarray(source, scope=scope)
        source[...] = 0
        assert_same(tensor, expected)


@pytest.mark.parametrize("paths", ["eager", "gpu,eager"])
def test_results_are_the_callers_for_good(fresh, paths):
    manager, data = fresh(paths=paths), bits((50, 30))
    tensor = manager.asarray(data)
    corner = tensor.numpy()[:3, :3]
    assert manager.allocator().stats().host_bytes > 0
    others = [tensor.fill(k).numpy() for k in range(5)]
    manager.close()
    assert_same(corner, data[:3, :3])
    others[2] += 1
    assert [float(other.mean()) for other in others] == [0, 1, 3, 3, 4]


def test_past_the_cap_results_are_ordinary_memory(fresh, monkeypatch):
    monkeypatch.setattr(host_budget(), "limit", 0)
    manager, data = fresh(paths="gpu,eager"), bits((50, 30))
    result = manager.asarray(data).numpy()
    assert result.flags.owndata
    assert_same(result, data)
    assert manager.allocator().stats().host_bytes == 0


def test_pinned_arrays(any_manager):
    pinned, data = any_manager.pinned_empty((50, 30), "f4"), bits((50, 30))
    mr.copy(pinned, any_manager.asarray(data, scope=TEXTURE))
    assert_same(any_manager.asarray(pinned[5:]), data[5:])
    assert any_manager._runtime.host.is_pinned(pinned[5:]) == any_manager.paths.pinned_staging


@pytest.mark.large
def test_offsets_past_4_gib(fresh):
    manager = fresh()
    if manager.device.max_mem_alloc_size < 5 << 30:
        pytest.skip("this device cannot allocate 5 GiB at once")
    tensor, data = manager.empty((5, 1 << 30), "u1"), bits((5, 70_000), "u1")
    tensor.reshape(-1)[1:].fill(9)
    assert (tensor[:, -5:].numpy() == 9).all()
    tensor[:, -70_000:] = manager.asarray(data)
    assert_same(tensor[4, -70_000:], data[4])
    assert_same(tensor[::-1, -70_000:].T.copy(), data[::-1].T)
    texture = tensor.storage.view((100, 175, 4), "u1", TEXTURE, (5 << 30) - 70_000)
    assert_same(read_by_kernel(texture).ravel(), data[4])
    texture.copy_from(data[0], flat=True)
    assert_same(tensor[4, -70_000:], data[0])


def test_far_offsets_take_a_detour(fresh, monkeypatch):
    def checked(queue, buffer, image, start, *rest, enqueue=driver.buffer_to_image):
        starts.append(start)
        return enqueue(queue, buffer, image, start, *rest)

    def near_fill(queue, buffer, pattern, start, nbytes, enqueue=driver.fill_buffer):
        assert start + nbytes <= 4096
        return enqueue(queue, buffer, pattern, start, nbytes)

    manager, data, starts = (
        fresh(paths="short_offsets=1,shared_images=0,aliased_images=0"),
        bits((30, 25, 4)),
        [],
    )
    storage = manager.allocator().alloc(4000 + data.nbytes)
    buffer, texture = (storage.view(data.shape, "f4", scope, 4000) for scope in ("global", TEXTURE))
    monkeypatch.setattr(driver, "SAFE_BYTES", 4096)
    monkeypatch.setattr(driver, "buffer_to_image", checked)
    monkeypatch.setattr(driver, "_LONG_PATTERN", 1)
    monkeypatch.setattr(driver, "fill_buffer", near_fill)
    buffer.fill(2)[1:].copy_from(data[1:])
    data[0] = 2
    assert_same(texture.copy_from(buffer.copy()).copy("global"), data)
    assert_same(buffer, data)
    assert set(starts) == {0}
