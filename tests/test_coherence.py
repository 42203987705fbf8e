"""Views of one Storage agree, and no more data moves than must."""

import dataclasses

import numpy as np
import pytest
from oracle import (
    TEXTURE,
    assert_same,
    random_bits,
    random_values,
    read_by_kernel,
    sample,
    write_by_kernel,
)

import memruntime as mr
from memruntime.layout.dtypes import TEXTURE_DTYPES

SHAPE = (6, 9, 4)


@pytest.fixture
def manager(managers):
    """Images are second copies here, as on a GPU."""
    return managers("shared_images=0,aliased_images=0")


@pytest.fixture
def pair(manager):
    """A buffer and a texture of the same bytes, and those bytes."""
    data = random_values(np.random.default_rng(0), SHAPE, "f4")
    buffer = manager.asarray(data)
    return buffer, buffer.storage.view(SHAPE, "f4", TEXTURE), data


def synced(manager, action):
    before = dataclasses.replace(manager.traffic)
    action()
    return manager.traffic.synced_bytes - before.synced_bytes


@pytest.mark.parametrize("dtype", TEXTURE_DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_format_agrees_with_its_buffer(any_manager, dtype, channels):
    rng = np.random.default_rng(channels)
    for width in (37, 64):
        shape = 7, width, channels
        buffer = any_manager.allocator().alloc(shape, dtype).view(shape, dtype)
        texture = buffer.storage.view(shape, dtype, TEXTURE)
        bits, values, others = (
            random_bits(rng, shape, dtype),
            *(random_values(rng, shape, dtype) for _ in "12"),
        )
        texture.copy_from(bits)
        assert_same(texture.copy(), bits)
        assert_same(buffer, bits)
        buffer.copy_from(values)
        assert_same(read_by_kernel(texture), values)
        assert (sample(texture)[..., channels:] == [0, 0, 0, 1][channels:]).all()
        write_by_kernel(texture, others)
        assert_same(buffer, others)
        assert_same(any_manager.asarray(any_manager.asarray(bits), scope=TEXTURE), bits)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("channels", [1, 3])
def test_normalized_textures(any_manager, dtype, channels):
    data = random_bits(np.random.default_rng(0), (9, 33, channels), dtype)
    data.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    texture = any_manager.asarray(any_manager.asarray(data), scope=TEXTURE, normalized=True)
    seen = sample(texture)
    expected = np.maximum(data / np.iinfo(dtype).max, -1)
    np.testing.assert_allclose(seen[..., :channels], expected, atol=1e-6)
    assert (seen[..., 3] == 1).all()
    assert_same(texture.storage.view(data.shape, dtype), data)
    zeros = any_manager.zeros(data.shape, dtype, TEXTURE, normalized=True)
    assert (sample(zeros) == [0, 0, 0, 1]).all()


@pytest.mark.parametrize("dtype", TEXTURE_DTYPES, ids=str)
def test_fills_are_bit_exact(any_manager, dtype):
    rng = np.random.default_rng(0)
    values = [*random_bits(rng, 3, dtype), *np.array([0, -0.0, 1, 100], dtype)]
    values += [*np.frombuffer(b"\xff" * 4 + b"\x01\0\0\0", dtype)]
    for channels in (1, 3, 4):
        texture = any_manager.zeros((5, 7, channels), dtype, TEXTURE)
        for value in values:
            texture[1:, 2:5] = value
            expected = np.zeros(texture.shape, dtype)
            expected[1:, 2:5] = value
            assert_same(texture, expected)


def test_reading_twice_moves_data_once(manager, pair):
    buffer, texture, data = pair
    assert synced(manager, lambda: sample(texture)) == data.nbytes
    assert synced(manager, lambda: (sample(texture), buffer.numpy(), texture.numpy())) == 0
    write_by_kernel(texture, data)
    assert synced(manager, buffer.numpy) == data.nbytes
    assert synced(manager, lambda: (buffer.numpy(), sample(texture))) == 0


def test_replacing_a_whole_view_syncs_nothing(manager, pair):
    buffer, texture, data = pair
    assert synced(manager, lambda: (texture.copy_from(data), buffer.copy_from(-data))) == 0
    assert_same(read_by_kernel(texture), -data)


def test_only_changed_rows_move(manager, pair):
    buffer, texture, data = pair
    sample(texture)
    buffer[2, 3] = data[2, 3] = 5
    assert synced(manager, lambda: assert_same(read_by_kernel(texture), data)) == data[2].nbytes


def test_a_kernels_write_may_be_partial(pair):
    buffer, texture, data = pair
    write_by_kernel(texture, -data, rows=2)
    data[:2] *= -1
    assert_same(buffer, data)


def test_overlapping_textures_of_different_formats(any_manager):
    rng = np.random.default_rng(0)
    model = random_bits(rng, 4096, "u1")
    storage = any_manager.asarray(model).storage
    specs = [
        ((16, 64, 4), "u1", 0),
        ((5, 21, 3), "u2", 1002),
        ((9, 64), "u4", 1024),
        ((7, 9, 2), "i2", 2),
    ]
    views = [(storage.view(s, d, TEXTURE, at), np.ndarray(s, d, model, at)) for s, d, at in specs]
    for _ in range(40):
        (texture, expected), (other, seen) = (views[k] for k in rng.integers(0, 4, 2))
        expected[...] = random_bits(rng, expected.shape, expected.dtype)
        write_by_kernel(texture, expected)
        assert_same(read_by_kernel(other), seen)
    assert_same(storage.view(4096, "u1"), model)


def test_textures_alias_where_the_driver_can(managers):
    manager = managers()
    data = random_values(np.random.default_rng(0), (5, 256, 4), "f4")
    buffer = manager.asarray(data)
    texture = buffer.storage.view(data.shape, "f4", TEXTURE)
    moved = synced(manager, lambda: assert_same(read_by_kernel(texture), data))
    assert moved == (
        0 if manager.paths.aliased_images or manager.paths.shared_images else data.nbytes
    )


@pytest.mark.parametrize("scope", mr.SCOPES)
def test_overlap_behaves_like_memmove(any_manager, scope):
    data = random_bits(np.random.default_rng(0), (40, 40, 1), "f4")
    tensor = any_manager.asarray(data, scope=scope).reshape(40, 40)
    data = data[..., 0]
    for target, source in [
        (lambda t: t[1:], lambda t: t[:-1]),
        (lambda t: t[:, :-3], lambda t: t[:, 3:]),
        (lambda t: t, lambda t: t[::-1]),
        (lambda t: t, lambda t: t.T),
        (lambda t: t, lambda t: t[5]),
    ]:
        target(tensor)[...] = source(tensor)
        target(data).view("u4")[...] = source(data).view("u4").copy()
        assert_same(tensor, data)


def test_textures_of_different_extents(any_manager):
    data = random_bits(np.random.default_rng(0), (2, 3, 5, 7, 4), "f4")
    source = any_manager.asarray(data, scope=TEXTURE)
    for shape, scope in [
        (data.shape, "global.texture-nhwc"),
        ((15, 14, 4), TEXTURE),
        ((40, 7, 3), TEXTURE),
    ]:
        target = any_manager.empty(shape, "f4", scope).copy_from(source, flat=True)
        assert_same(target, data.reshape(shape))


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize(("channels", "dtype"), [(3, "u1"), (1, "f2"), (4, "f4")])
@pytest.mark.large
def test_large_transfers(managers, paths, channels, dtype):
    manager, rng = managers(paths), np.random.default_rng(0)
    width = 9_000_000 // 701 // channels // np.dtype(dtype).itemsize | 1
    data = random_bits(rng, (701, width, channels), dtype)
    texture, buffer = manager.asarray(data, scope=TEXTURE), manager.asarray(data[::-1, :, ::-1])
    assert_same(texture.copy("global"), data)
    assert_same(texture.copy_from(buffer).copy(), data[::-1, :, ::-1])
    target = np.zeros(data.shape, dtype, order="F")
    mr.copy(target, buffer)
    assert_same(manager.asarray(target)[::-1, :, ::-1], data)


@pytest.mark.parametrize(("channels", "dtype"), [(2, "i2"), (3, "u1"), (4, "u4")])
def test_one_channel_of_a_texture(any_manager, channels, dtype):
    data = random_bits(np.random.default_rng(0), (21, 37, channels), dtype)
    texture = any_manager.asarray(data, scope=TEXTURE)
    for pick in (np.s_[..., 0], np.s_[2:, 3:30, -1], np.s_[:, ::2, 1]):
        assert_same(texture[pick].copy("global"), data[pick])


@pytest.mark.parametrize("channels", [3, 4, 10])
def test_packing_agrees_with_a_buffer_view(any_manager, channels):
    data = random_bits(np.random.default_rng(0), (3, channels, 5, 19), "u2")
    packed, expected = mr.pack(any_manager.asarray(data)), mr.pack.reference(data)
    assert_same(mr.unpack(packed, channels), data)
    assert_same(packed.storage.view(expected.shape, "u2"), expected)
