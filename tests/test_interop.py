"""No way to a raw handle gives stale data or freed memory."""

import copy
import multiprocessing
import operator
import pickle

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from oracle import TEXTURE, assert_same, random_bits, random_values, read_by_kernel, write_by_kernel

import memruntime as mr

SHAPE = (6, 9, 4)
RGBA_FLOAT = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)


def values(seed=0, shape=SHAPE):
    return random_values(np.random.default_rng(seed), shape, "f4")


def read_image(queue, image):
    out = np.empty((image.height, image.width, 4), "f4")
    cl.enqueue_copy(queue, out, image, origin=(0, 0), region=image.shape)
    return out


def test_an_exported_array_and_a_texture_stay_in_step(any_manager):
    texture = any_manager.asarray(values(), scope=TEXTURE)
    exported = texture.to_pyopencl()
    assert_same(exported.get(), values())
    for seed in (1, 3):
        exported.set(values(seed))
        assert_same(read_by_kernel(texture), values(seed))
        write_by_kernel(texture, values(seed + 1))
        assert_same(exported.get(), values(seed + 1))
    exported.set(values(5))
    del exported
    assert_same(read_by_kernel(texture), values(5))
    before = any_manager.traffic.synced_bytes
    read_by_kernel(texture)
    assert any_manager.traffic.synced_bytes == before


def test_an_export_keeps_its_memory(fresh):
    manager = fresh()
    tensor = manager.asarray(values())
    exported = tensor[2:].to_pyopencl()
    tensor.storage.release()
    manager.zeros(SHAPE, "f4")
    assert_same(exported.get(), values()[2:])
    del exported
    assert manager.allocator().stats().requested_bytes == 0


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("own_queue", [False, True])
def test_adopting_an_array(any_manager, pooled, own_queue):
    queue = cl.CommandQueue(any_manager.context) if own_queue else any_manager.queue
    array = cla.to_device(queue, values(), allocator=any_manager.allocator() if pooled else None)
    tensor = any_manager.asarray(array)
    assert_same(any_manager.adopt(array[::-2, 1:]), values()[::-2, 1:])
    texture = tensor.storage.view(SHAPE, "f4", TEXTURE)
    write_by_kernel(texture, values(1))
    assert_same(array.get(), values(1))
    array.set(values(2), async_=True)
    assert_same(read_by_kernel(texture), values(2))
    any_manager.adopt(array[1:]).copy_from(any_manager.adopt(array[:-1]))
    del array
    assert_same(tensor[1:], values(2)[:-1])


def test_adopting_a_sub_buffer(manager):
    whole = cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, 8192)
    tensor = manager.adopt(whole.get_sub_region(4096, 1024), SHAPE, "f4")
    tensor.copy_from(manager.asarray(values(), scope=TEXTURE))
    assert_same(manager.adopt(whole, dtype="f4")[1024 : 1024 + tensor.size], values().ravel())


def test_adopting_an_image(any_manager):
    queue = any_manager.queue
    image = cl.create_image(any_manager.context, cl.mem_flags.READ_WRITE, RGBA_FLOAT, (9, 6))
    texture = any_manager.adopt(image)
    buffer = texture.storage.view(SHAPE, "f4")
    for seed in (0, 2):
        cl.enqueue_copy(queue, image, values(seed), origin=(0, 0), region=(9, 6))
        assert_same(buffer, values(seed))
        buffer.copy_from(values(seed + 1))
        assert_same(read_image(queue, image), values(seed + 1))
    with pytest.raises(BufferError, match="already exported"):
        buffer.to_pyopencl()


def test_what_cannot_be_adopted_or_written(manager):
    context = cl.Context([manager.device])
    with pytest.raises(ValueError, match="another context"):
        manager.adopt(cl.Buffer(context, cl.mem_flags.READ_WRITE, 8))
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    tensor = manager.adopt(cl.Buffer(manager.context, flags, hostbuf=values()), SHAPE, "f4")
    with pytest.raises(mr.StateError, match="READ_ONLY"):
        tensor.fill(0)
    assert_same(tensor.T, values().T)


@pytest.mark.parametrize("own_queue", [False, True])
@pytest.mark.parametrize("pick", [np.s_[:], np.s_[1:, ::2]], ids=["whole", "strided"])
def test_scoped_handles(any_manager, own_queue, pick):
    queue = cl.CommandQueue(any_manager.context) if own_queue else any_manager.queue
    model = values()
    buffer = any_manager.asarray(model)
    texture = buffer.storage.view(SHAPE, "f4", TEXTURE)
    with texture[pick].handle(queue) as image:
        assert_same(read_image(queue, image), model[pick])
        model[pick] = new = values(1, model[pick].shape)
        cl.enqueue_copy(queue, image, new, origin=(0, 0), region=image.shape)
    with buffer[pick].handle(queue) as raw:
        assert raw.size == new.nbytes or (
            any_manager.paths.lone_sub_buffers and raw.size > new.nbytes
        )
        seen = np.empty_like(new)
        cl.enqueue_copy(queue, seen, raw)
        assert_same(seen, new)
        cl.enqueue_fill_buffer(queue, raw, np.float32(3), 0, raw.size)
        model[pick] = 3
    assert_same(read_by_kernel(texture), model)


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_mapping(any_manager, scope):
    model = values()
    texture = any_manager.asarray(model, scope=TEXTURE)
    view = texture.storage.view(SHAPE, "f4", scope)[::-2]
    with view.map() as host:
        assert_same(host, model[::-2])
        host[1] = model[::-2][1] = 9
        with pytest.raises(mr.StateError, match="mapped"):
            texture.numpy()
    assert_same(read_by_kernel(texture), model)
    assert not host.flags.writeable
    with view.map("r") as host, pytest.raises(ValueError, match="read-only"):
        host[0] = 1


def test_dlpack_out(any_manager):
    texture = any_manager.asarray(values(), scope=TEXTURE)
    assert_same(np.from_dlpack(texture[1:, ::2], device="cpu"), values()[1:, ::2])
    np.from_dlpack(texture, device="cpu", copy=True)[...] = 0
    if not any_manager.paths.shared_memory:
        with pytest.raises(BufferError, match="allow a copy"):
            np.from_dlpack(texture, device="cpu", copy=False)
        return
    shared = np.from_dlpack(texture, copy=False)
    assert_same(shared, values())
    write_by_kernel(texture, values(1))
    assert_same(shared, values(1))
    np.from_dlpack(texture)[...] = values(2)
    assert_same(read_by_kernel(texture), values(2))
    del texture
    any_manager.zeros(SHAPE, "f4").numpy()
    assert_same(shared, values(2))


def test_dlpack_in(manager):
    class Producer:
        __dlpack__ = values().T.__dlpack__
        __dlpack_device__ = values().__dlpack_device__

    assert_same(manager.from_dlpack(Producer()), values().T)


def test_torch(manager):
    torch = pytest.importorskip("torch")
    source = torch.tensor(values(), requires_grad=True).permute(1, 0, 2)
    tensor = manager.asarray(source, scope=TEXTURE)
    target = torch.zeros(4, 6, 9).permute(2, 1, 0)
    mr.copy(target, tensor)
    assert torch.equal(target, source)
    if manager.paths.shared_memory:
        assert torch.equal(torch.from_dlpack(tensor), source)
    assert_same(manager.asarray(source.bfloat16()).numpy().astype("f4"), source.detach().numpy())


def test_copies_between_managers(manager):
    with mr.MemoryManager(len(mr.devices()) - 1) as other:
        there = other.empty(SHAPE, "f4", TEXTURE).copy_from(manager.asarray(values()))
        assert_same(manager.asarray(there[::2]), values()[::2])


def test_pickling_and_copying_are_by_value(manager):
    padded = random_bits(np.random.default_rng(0), 4, np.dtype("u1,f8", align=True))
    photo = manager.asarray(np.ones(SHAPE, "u1"), scope=TEXTURE, normalized=True)
    for tensor in (manager.asarray(padded), photo[1:], photo[0, 0], manager.asarray(1.5)):
        restored = pickle.loads(pickle.dumps(tensor))
        assert restored.manager is mr.default_manager()
        assert_same(restored, tensor)
        assert_same(copy.deepcopy(tensor), tensor)
    assert pickle.loads(pickle.dumps(photo)).layout == photo.layout


@pytest.mark.large
def test_tensors_pass_through_spawned_processes(manager):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        row = pool.apply(operator.getitem, (manager.asarray(values(), scope=TEXTURE), 2))
    assert_same(row, values()[2])


def test_a_tensor_outlives_its_manager_object(manager):
    tensor = mr.MemoryManager(queue=manager.queue).asarray(values())
    assert_same(tensor.manager.asarray(tensor, scope=TEXTURE), values())
    assert tensor.manager.allocator() is tensor.storage.allocator
    for fact in ("(6, 9, 4)", "float32", "'global'", manager.device.name.strip()):
        assert fact in repr(tensor)


def test_what_pyopencl_derives_from_a_handle_keeps_its_memory(fresh):
    manager = fresh()
    mapped = manager.asarray(values()).to_pyopencl().map_to_host()
    others = [manager.zeros(SHAPE) for _ in range(3)]
    manager.finish()
    assert_same(mapped, values())
    del mapped, others
    manager.finish()
    assert manager.allocator().stats().requested_bytes == 0
    try:
        part = manager.allocator()(1024).get_sub_region(0, 128)
    except cl.LogicError:  # it is a sub-buffer already
        return
    assert manager.allocator().stats().requested_bytes == 1024
    del part
