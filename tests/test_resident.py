"""Memory that is held, as the operating system sees it, and the scratch that commands take."""

import platform
import sys

import isolated
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from oracle import TEXTURE, assert_same, random_bits

import memruntime as mr

pytestmark = pytest.mark.usefixtures("quick_collections")

MIB = 1 << 20


@pytest.mark.parametrize("paths", ["", "plain"])
def test_released_memory_counts_until_it_is_gone(manager, paths):
    if not manager.paths.shared_memory:
        pytest.skip("the device's memory is not the process's")
    isolated.run_alone(isolated.grow_within_resident_memory, paths)


@pytest.mark.parametrize("paths", ["", "plain"])
def test_the_c_library_does_not_keep_released_slabs(manager, paths):
    if not (manager.paths.shared_ranges and platform.libc_ver()[0] == "glibc"):
        pytest.skip("the device's memory does not come from glibc")
    isolated.run_alone(isolated.change_sizes_within_resident_memory, paths, exact_frees=False)


def test_kept_results_hold_their_own_size():
    isolated.run_alone(isolated.keep_small_results)


@pytest.mark.parametrize("job", ["download", "convert", "other manager"])
def test_a_full_host_gets_our_idle_memory(manager, job):
    if not (sys.platform == "linux" and manager.paths.shared_ranges):
        pytest.skip("an address-space limit bounds only memory that is the process's own")
    isolated.run_alone(isolated.work_with_a_full_host, job)


@pytest.mark.parametrize("paths", ["", "gpu", "plain"])
@pytest.mark.parametrize("kind", ["pooled", "naive"])
def test_releasing_a_buffer_frees_its_block(fresh, paths, kind):
    manager = fresh(limit=6 * MIB, paths=paths)
    allocator, arrays = manager.allocator(kind), []
    for _ in range(3):
        arrays.append(cl.array.empty(manager.queue, 4 * MIB, "uint8", allocator=allocator))
        arrays[-1].data.release()
        assert allocator.stats().requested_bytes == 0
    tensor = manager.zeros(1024, "uint8")
    tensor.to_pyopencl().data.release()
    manager.empty(1024, "uint8").fill(1)
    assert not tensor.numpy().any()


def shift(manager, tensor, data):
    tensor[1:] = tensor[:-1]
    return np.concatenate([data[:1], data[:-1]])


def shift_columns(manager, tensor, data):
    tensor[:, :-3] = tensor[:, 3:]
    return np.concatenate([data[:, 3:], data[:, -3:]], 1)


def cast_in_place(manager, tensor, data):
    mr.cast(tensor, "int32", scale=0, bias=3, out=tensor)
    return np.full_like(data, 3)


def upload(make, copy=mr.copy):
    def action(manager, tensor, data):
        copy(tensor, make(~data))
        return ~data

    return action


def download(make, copy=mr.copy):
    def action(manager, tensor, data):
        copy(out := make(~data), tensor[::-1])
        manager.finish()
        assert np.array_equal(out, data[::-1])
        return data

    return action


def swapped(data):
    return data.astype(">i4")


JOBS = {
    "shift": shift,
    "shift columns": shift_columns,
    "cast in place": cast_in_place,
    "upload transposed": upload(np.asfortranarray),
    "upload swapped": upload(swapped),
    "upload async": upload(np.asfortranarray, mr.copy_async),
    "download transposed": download(np.asfortranarray),
    "download async": download(swapped, mr.copy_async),
}


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize(("scope", "channels"), [("global", 4), (TEXTURE, 4), (TEXTURE, 3)])
def test_scratch_is_bounded(fresh, paths, scope, channels):
    manager = fresh(limit=8 * MIB, paths=paths)
    data = random_bits(np.random.default_rng(0), (768, 512, channels), "int32")
    tensor = manager.asarray(data, scope=scope)
    for name, job in JOBS.items():
        try:
            data = job(manager, tensor, data)
        except mr.OutOfMemoryError as error:
            raise AssertionError(name) from error
        assert np.array_equal(tensor.numpy(), data), name


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize("spare", [2, 6])
def test_scratch_leaves_room_for_the_padding_of_images(fresh, paths, spare):
    manager = fresh(limit=(32 + spare) * MIB, paths=paths)
    data = np.random.default_rng(0).integers(0, 99, (2048, 4096, 3), "uint8")
    texture = manager.asarray(data, scope=TEXTURE)
    for part in np.s_[:], np.s_[::2]:
        mr.cast(texture[part], "uint8", bias=2, out=texture[part])
        data[part] += 2
    assert_same(texture.numpy(), data)


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_a_permuted_weight_needs_no_second_copy(fresh, paths):
    weight = random_bits(np.random.default_rng(0), (128, 4, 128, 4, 3, 3), "float32")
    weight = weight.transpose(0, 2, 4, 5, 3, 1)
    assert_same(fresh(limit=12 * MIB, paths=paths).asarray(weight).numpy(), weight)


def test_a_shortage_does_not_wait_for_another_managers_queue(fresh, blocked, monkeypatch):
    short, other = fresh(), mr.MemoryManager(queue=cl.CommandQueue(fresh().context))
    other.zeros(MIB, "uint8")

    def refuse(size, image):
        raise mr.OutOfMemoryError("the driver refused")

    monkeypatch.setattr(short.allocator().device.memory, "create", refuse)
    with blocked(other.queue), pytest.raises(mr.OutOfMemoryError):
        short.empty(MIB, "uint8")
    other.close()
