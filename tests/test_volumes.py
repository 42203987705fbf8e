"""Textures that are one memory with their buffer, volumes, layers, and changes of scope."""

import pickle

import numpy as np
import pyopencl as cl
import pytest
from oracle import (
    DEEP_KINDS,
    TEXTURE,
    assert_same,
    random_bits,
    random_values,
    read_by_kernel,
    sample,
    write_by_kernel,
)

import memruntime as mr

VOLUME, LAYERS = DEEP_KINDS
deep = pytest.mark.parametrize("scope", DEEP_KINDS)


@pytest.fixture(params=["", "gpu,eager"], ids=["default", "gpu"])
def each_manager(request, managers):
    manager = managers(request.param)
    if "cl_khr_3d_image_writes" not in manager.device.extensions:
        pytest.skip("the oracle's kernels write volumes")
    return manager


@pytest.fixture
def shared(fresh):
    manager = fresh()
    if not manager.paths.shared_images:
        pytest.skip("images are memory of their own here")
    return manager


def values(shape, dtype="int16", seed=0):
    return random_values(np.random.default_rng(seed), shape, dtype)


@pytest.mark.parametrize("scope", [TEXTURE, *DEEP_KINDS])
def test_a_texture_is_its_buffer(shared, scope):
    data = values((6, 2, 13, 4), "float32")
    texture = shared.asarray(data, scope=scope)
    buffer = texture.view(scope="global")
    write_by_kernel(texture, -data)
    assert_same(buffer.numpy(), -data)
    np.from_dlpack(texture)[...] = data
    copied = shared.traffic.copied_bytes
    for part in np.s_[:], np.s_[:4], np.s_[2:5], 3:
        assert_same(read_by_kernel(texture[part]), data[part])
    stats = shared.allocator().stats()
    assert (stats.image_bytes, stats.mirror_bytes, shared.traffic.synced_bytes) == (0, 0, 0)
    assert shared.traffic.copied_bytes == copied


def test_textures_of_new_shapes_need_no_new_memory(shared):
    shared.empty(1 << 16, "uint8")
    before = shared.allocator().stats().driver_allocations
    for width in range(1, 40):
        data = values((41 - width, width, 4))
        assert_same(read_by_kernel(shared.asarray(data, scope=TEXTURE)), data)
    assert shared.allocator().stats().driver_allocations == before


@deep
@pytest.mark.parametrize(
    ("shape", "extent"),
    [
        ((5, 6, 7), (7, 6, 5)),
        ((5, 6, 7, 2), (7, 6, 5)),
        ((2, 3, 4, 5, 3), (5, 4, 6)),
        ((1, 1, 1), (1, 1, 1)),
        ((1, 6, 7, 4), (7, 6, 1)),
    ],
)
def test_folding(each_manager, scope, shape, extent):
    data = values(shape)
    tensor = each_manager.asarray(data, scope=scope)
    assert tensor.extent == extent and scope in mr.SCOPES and scope not in mr.TEXTURE_SCOPES
    assert_same(read_by_kernel(tensor), data)
    plane = (-1,) * max(len(shape) - 3, 1)
    assert (tensor[plane].scope, tensor[plane].extent) == (TEXTURE, extent[:2])
    write_by_kernel(tensor[plane], ~data[plane])
    data[plane] = ~data[plane]
    assert_same(read_by_kernel(tensor), data)


@deep
@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
)
def test_every_format_agrees_with_buffers_and_planes(managers, each_manager, scope, dtype):
    manager = managers("gpu") if each_manager.paths.gpu_kernels else each_manager
    for channels in 1, 2, 3, 4:
        shape, rng = (3, 4, 5, channels), np.random.default_rng(channels)
        tensor = manager.empty(shape, dtype, scope)
        views = [tensor, tensor.view(scope="global"), tensor.view(scope=TEXTURE)]
        for writer in views:
            writer.copy_from(data := random_bits(rng, shape, dtype))
            for reader in views[::-1]:
                assert_same(reader.numpy(), data)
        write_by_kernel(tensor, data := random_values(rng, shape, dtype))
        assert_same(read_by_kernel(views[2]), data)
        tensor[1:, 1:3, ::2] = data[1:, 1:3, ::2] = 3
        assert_same(read_by_kernel(tensor), data)


@deep
def test_normalized(each_manager, scope):
    data = values((3, 4, 5, 4), "uint8")
    tensor = each_manager.asarray(data, scope=scope, normalized=True)
    for view, expected in (tensor, data), (tensor[1], data[1]), (tensor[1:, 1:], data[1:, 1:]):
        assert_same(np.rint(sample(view) * 255).astype("uint8"), expected)
    assert_same(read_by_kernel(tensor.view(normalized=False)), data)


@deep
def test_writing_one_plane_syncs_one_plane(fresh, scope):
    manager, data = fresh(paths="gpu"), values((8, 6, 5, 4))
    volume = manager.asarray(data, scope=scope)
    buffer, traffic = volume.view(scope="global"), manager.traffic
    buffer.numpy()
    for written, read in (buffer, read_by_kernel), (volume, lambda _: buffer.numpy()):
        before = traffic.synced_bytes
        written[3] = data[3] = ~data[3]
        assert_same(read(volume), data)
        assert traffic.synced_bytes - before <= data[3].nbytes
    before = traffic.synced_bytes
    write_by_kernel(volume[5], data[0])
    data[5] = data[0]
    assert_same(read_by_kernel(volume), data)
    assert traffic.synced_bytes - before <= 4 * data[5].nbytes  # in and out, through the buffer


@deep
@pytest.mark.parametrize("depth", [1, 3])
def test_handles_adoption_and_pickles(each_manager, scope, depth):
    manager, data = each_manager, values((depth, 4, 5, 2))
    tensor = manager.asarray(data, scope=scope)
    with tensor.handle() as image:
        types = cl.mem_object_type
        assert image.type == (types.IMAGE3D if scope == VOLUME else types.IMAGE2D_ARRAY)
        adopted = manager.adopt(image)
        assert (adopted.scope, adopted.dtype) == (scope, data.dtype)
        assert_same(read_by_kernel(adopted[:depth]), data)
        adopted[0, 1] = data[0, 1] = 9
    assert_same(tensor.numpy(), data)
    restored = pickle.loads(pickle.dumps(tensor[:, 1:]))
    assert restored.scope == scope
    assert_same(restored.numpy(), data[:, 1:])


def test_adopting_a_volume_of_the_callers(each_manager):
    manager, data = each_manager, values((3, 4, 5, 4), "float32")
    format = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    image = cl.create_image(manager.context, cl.mem_flags.READ_WRITE, format, (5, 4, 3))
    volume, seen = manager.adopt(image), np.empty_like(data)
    volume.view(scope="global").copy_from(data)
    cl.enqueue_copy(manager.queue, seen, image, origin=(0, 0, 0), region=(5, 4, 3))
    assert volume.scope == VOLUME
    assert_same(seen, data)


@deep
def test_pooling_the_limit_and_statistics(fresh, scope):
    manager, shape = fresh(paths="gpu", limit=1 << 20), (16, 64, 64, 3)
    for _ in range(3):
        tensor = manager.empty(shape, "int16", scope)
        stats = manager.allocator().stats()
        assert (stats.requested_bytes, stats.image_bytes) == (tensor.nbytes, 1 << 19)
        del tensor
    assert stats.driver_allocations == 1
    with pytest.raises(mr.OutOfMemoryError):
        [manager.empty(shape, "int16", scope) for _ in range(3)]


def test_an_extent_past_a_limit_names_a_scope_that_fits(manager):
    device = manager.device
    side = int(max(device.image2d_max_height, device.image2d_max_width) ** 0.5) + 1
    with pytest.raises(mr.ArgumentError, match=r"texture-3d|texture-array"):
        manager.empty((side, side, side, 1), "uint8", TEXTURE)
    with pytest.raises(mr.ArgumentError, match=r"'global\.texture"):
        manager.empty((device.image3d_max_depth + 1, 1, 2, 1), "uint8", VOLUME)
    with pytest.raises(mr.ArgumentError, match="rank of 3"):
        manager.empty((4, 4), "uint8", LAYERS)


@deep
def test_a_kernel_names_the_scope_that_it_takes(manager, scope):
    kernel = manager.compile(f"kernel void k(read_only {DEEP_KINDS[scope]} image) {{}}").k
    tensor = manager.zeros((2, 3, 4, 4))
    for wrong in set(mr.SCOPES) - {scope}:
        with pytest.raises(mr.ScopeError, match=scope):
            kernel(1, tensor.view(scope=wrong))
    kernel(1, tensor.view(scope=scope))


def test_changing_scope(any_manager):
    data = values((4, 6, 8, 4))
    tensor = any_manager.asarray(data)
    for scope in mr.SCOPES[1:]:
        for key in np.s_[:], np.s_[1:3], np.s_[::-1, 1:, ::2]:
            view = tensor[key].view(scope=scope)
            assert view.scope == scope and view.storage is tensor.storage
            view[0] = data[key][0] = data[key][0] + 1
            assert_same(view.view(scope="global").numpy(), data[key])
    assert_same(read_by_kernel(tensor.view("uint32", scope=TEXTURE)), data.view("uint32"))
    for wrong in (tensor.ravel(), TEXTURE), (tensor.T.T[0, 0], VOLUME), (tensor, "texture"):
        with pytest.raises(mr.ArgumentError, match="scope"):
            wrong[0].view(scope=wrong[1])
