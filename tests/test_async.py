"""Copies that do not wait: they return at once, keep their order, and report their failures."""

import contextlib
import gc
import threading
import weakref
from collections import deque

import numpy as np
import pyopencl as cl
import pytest
from oracle import SLOW_KERNEL, TEXTURE, assert_same, random_bits
from test_faults import driver_error

import memruntime as mr
from memruntime.device import driver

SHAPE = 24, 20, 4
KERNELS = """
kernel void add(global uint *target, global const uint *source) {
    target[get_global_id(0)] = source[get_global_id(0)] + 1;
}
kernel void place(global int *out, int width) {
    out[get_global_id(1) * width + get_global_id(0)] += 1 + get_global_offset(0);
}
kernel void mark(global int *out) { out[get_global_id(0)] += 1; }
"""


def noise(shape=SHAPE, seed=0):
    return random_bits(np.random.default_rng(seed), shape, "uint32")


def pinned(manager, data):
    array = manager.pinned_empty(data.shape, data.dtype)
    array[...] = data
    return array


def mirrored(manager):
    texture = manager.zeros((*SHAPE[:2], 3), "uint32", TEXTURE)
    texture.storage.view(texture.shape, "uint32").fill(1)
    return texture


HOSTS = {
    "ordinary": lambda manager, data: data.copy(),
    "transposed": lambda manager, data: np.asfortranarray(data),
    "strided": lambda manager, data: np.repeat(data, 2, 1)[:, ::2],
    "swapped": lambda manager, data: data.astype(data.dtype.newbyteorder()),
    "pinned": pinned,
}
TENSORS = {
    "buffer": lambda manager: manager.zeros(SHAPE, "uint32"),
    "part": lambda manager: manager.zeros((30, *SHAPE[1:]), "uint32")[3:27],
    "strided": lambda manager: manager.zeros((24, 40, 4), "uint32")[::-1, ::2],
    "texture": lambda manager: manager.zeros(SHAPE, "uint32", TEXTURE),
    "crop": lambda manager: manager.zeros((30, 30, 4), "uint32", TEXTURE)[2:26, 5:25],
    "padded": lambda manager: manager.zeros((*SHAPE[:2], 3), "uint32", TEXTURE),
    "mirrored": mirrored,
    "volume": lambda manager: manager.zeros((2, 12, 20, 4), "uint32", "global.texture-3d"),
}


@pytest.fixture(params=["", "gpu,eager", "mobile,eager"], ids=["default", "gpu", "mobile"])
def each_manager(request, managers):
    return managers(request.param)


@pytest.mark.parametrize("kind", TENSORS)
def test_it_returns_behind_a_blocked_queue(each_manager, blocked, kind):
    manager = each_manager
    for seed, (name, make_host) in enumerate(HOSTS.items()):
        tensor = TENSORS[kind](manager)
        data = noise(tensor.shape, seed)
        source, target = make_host(manager, data), make_host(manager, ~data)
        mr.copy_async(target, mr.copy_async(tensor, target).wait()).wait()  # so the pool has grown
        with blocked(manager.queue):
            up, down = mr.copy_async(tensor, source), mr.copy_async(target, tensor)
            repr(up)
            assert not down.done or manager.paths.side_queues, name
        assert down.wait() is target and up.wait() is tensor and up.done and down.done
        assert_same(target.astype("uint32"), data)
        assert_same(tensor.numpy(), data)


@pytest.mark.parametrize("host", HOSTS)
def test_a_kernel_after_an_upload_does_not_wait(each_manager, blocked, host):
    manager, data = each_manager, noise()
    add, source = manager.compile(KERNELS).add, HOSTS[host](manager, data)
    first, second = (manager.zeros(SHAPE, "uint32") for _ in range(2))
    out = HOSTS[host](manager, data)

    def frame():
        mr.copy_async(first, source)
        add(data.size, second, first)
        return mr.copy_async(out, second)

    frame().wait()
    out[...] = 0
    with blocked(manager.queue):
        transfers = [frame() for _ in range(3)]
        assert not transfers[-1].done
    assert_same(transfers[-1].wait().astype("uint32"), data + 1)


@pytest.mark.parametrize("paths", ["gpu", "gpu,eager", "amd", "mobile"])
@pytest.mark.parametrize("host", [*HOSTS, "pin that failed"])
def test_an_upload_follows_a_download_on_a_driver_that_reads_at_once(
    fresh, monkeypatch, paths, host
):
    """NVIDIA copies memory that is not page-locked when the command is enqueued."""
    manager, data, write = fresh(paths=paths), noise(), driver.write_buffer

    def hasty(queue, buffer, array, *rest):
        locked = isinstance(array, np.ndarray) and manager._runtime.host.is_surely_pinned(array)
        return write(queue, buffer, array if locked else bytes(array), *rest)

    monkeypatch.setattr(driver, "write_buffer", hasty)
    between = HOSTS.get(host, HOSTS["ordinary"])(manager, ~data)
    first, second = manager.asarray(data), manager.zeros(SHAPE, "uint32")
    gate = cl.UserEvent(manager.context)
    opener = threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE])
    cl.enqueue_barrier(manager.queue, wait_for=[gate])
    opener.start()
    with contextlib.nullcontext() if host in HOSTS else manager.pin(between):
        mr.copy_async(between, first.fill(5))
        mr.copy_async(second, between)
    opener.join()
    assert_same(second, np.full_like(data, 5))


def test_a_chain_through_a_pinned_file_is_in_order(each_manager, tmp_path):
    manager, between = each_manager, np.memmap(tmp_path / "file", "uint32", "w+", shape=1000)
    slowly, busy = manager.compile(SLOW_KERNEL).slowly, manager.zeros(1, "uint32")
    first, second = (manager.zeros(1000, "uint32") for _ in range(2))
    with manager.pin(between):
        slowly(1, busy, busy, 1, 3_000_000)
        mr.copy_async(between, first.fill(5))
        mr.copy_async(second, between)
    assert (second.numpy() == 5).all()


@pytest.mark.parametrize("paths", ["", "eager"])
@pytest.mark.parametrize("copy", [mr.copy, mr.copy_async])
def test_the_array_may_be_the_first_tensor_of_the_same_slab(fresh, paths, copy):
    manager, data = fresh(paths=paths), noise()
    first, second = manager.zeros(SHAPE, "uint32"), manager.asarray(data)
    with first.map() as mapped:
        copy(mapped, second)
    assert_same(first, data)
    with first.fill(3).map("r") as mapped:
        copy(second, mapped)
    assert_same(second, np.full_like(data, 3))


def test_leaving_a_pin_waits_for_all_that_lies_in_its_pages(fresh):
    manager, array = fresh(paths="gpu"), np.zeros((3, 1024), "uint32")
    slowly, ones = manager.compile(SLOW_KERNEL).slowly, manager.zeros(1024, "uint32").fill(1)
    busy = manager.zeros(1, "uint32")
    with manager.pin(array[::2]):
        slowly(1, busy, busy, 1, 10_000_000)
        mr.copy_async(array[1], ones)
    assert array[1].all()


def test_transfers_of_other_columns_of_an_array_are_not_waited_for(each_manager, blocked):
    manager, data = each_manager, noise()
    array, first, second = data.copy(), manager.zeros(SHAPE, "uint32"), manager.asarray(data)

    def work():
        mr.copy_async(array[:, :8], first[:, :8])
        mr.copy_async(second[:, :12], array[:, 8:])
        second[0].fill(3)

    work()
    manager.finish()
    with blocked(manager.queue):
        work()
    assert_same(second[1:, :12], data[1:, 8:])


def test_a_strided_download_does_not_stand_for_one_that_lies_between_its_rows(each_manager):
    manager, array = each_manager, np.zeros((5, 64), "uint32")
    slowly, busy = manager.compile(SLOW_KERNEL).slowly, manager.zeros(1, "uint32")
    ones, last = manager.zeros((3, 64), "uint32").fill(1), manager.zeros(64, "uint32")
    slowly(1, busy, busy, 1, 3_000_000)
    mr.copy_async(array[1:4], ones)
    mr.copy_async(array[::2], ones)
    mr.copy_async(last, array[1])
    assert (last.numpy() == 1).all()


@pytest.mark.parametrize("host", HOSTS)
def test_a_kernel_after_a_chain_through_one_array_does_not_wait(each_manager, blocked, host):
    manager, data = each_manager, noise()
    # A small transposed array is dense in its own order, so the driver gets that too as it is.
    direct = host == "ordinary" or (
        host == "transposed" and data.nbytes < manager.paths.chunk_bytes
    )
    if manager.paths.early_reads and (direct or not manager.paths.pinned_staging):
        pytest.skip("such a driver cannot be given the upload before the download is over")
    add, between = manager.compile(KERNELS).add, HOSTS[host](manager, ~data)
    first, second, third = (manager.asarray(data) for _ in range(3))
    add(data.size, first, third)
    mr.copy_async(second, mr.copy_async(between, second).wait()).wait()  # warms pools and kernels
    with blocked(manager.queue):
        add(data.size, first, third)
        mr.copy_async(between, first)
        mr.copy_async(second, between)
        add(data.size, third, second)
    assert_same(third.numpy(), data + 2)


@pytest.mark.parametrize("kind", TENSORS)
def test_work_on_the_device_does_not_wait(each_manager, blocked, kind):
    manager = each_manager
    tensor, add = TENSORS[kind](manager), manager.compile(KERNELS).add
    data = noise(tensor.shape)
    source, out = manager.asarray(data), manager.empty(data.shape, "uint32")

    def work():
        tensor.fill(7)
        tensor[1:, 2:5].fill(9)
        mr.copy(tensor, source)
        tensor[1:] = tensor[:-1]
        add(data.size, out, tensor.view(scope="global"))
        manager.zeros(SHAPE)
        return mr.cast(tensor, "float32"), mr.copy_async(tensor, out[::-1])

    work()
    with blocked(manager.queue):
        _, transfer = work()
        assert not transfer.done
    assert_same(transfer.wait().numpy(), np.concatenate([data[:1], data[:-1]])[::-1] + 1)


@pytest.mark.parametrize("paths", ["", "eager", "gpu", "gpu,eager", "mobile"])
@pytest.mark.parametrize("kind", TENSORS)
def test_a_spilled_tensor_comes_back_without_waiting(fresh, blocked, paths, kind):
    manager = fresh(paths=paths, limit=16 << 20, spill=True)
    tensors = [TENSORS[kind](manager) for _ in range(2)]
    data = noise(tensors[0].shape)
    out, twice = manager.empty(data.shape, "uint32"), np.empty_like(data)

    def work():
        mr.copy(out, tensors[0])
        return [mr.copy_async(twice, out), mr.copy_async(twice, tensors[1])]

    for behind in contextlib.nullcontext(), blocked(manager.queue):  # the first builds kernels
        tensors[0].copy_from(data), tensors[1].copy_from(~data)
        manager.empty((16 << 20) - 64, "uint8")
        assert manager.allocator().stats().spilled_bytes >= 3 * data.nbytes
        manager.allocator().trim()
        with behind:
            transfers = work()
            dropped = weakref.ref(tensors[0])
            tensors[0] = TENSORS[kind](manager)
        assert dropped() is None
        assert_same(transfers[1].wait(), ~data)
        assert_same(out.numpy(), data)


@pytest.mark.parametrize("paths", ["", "gpu,eager"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_spilled_download_behind_another_stays_on_the_host(fresh, paths, host):
    nbytes = 1 << 20
    manager, data = fresh(paths=paths, limit=2 * nbytes, spill=True), noise((3, 512, 512))
    spilled, *resident = (manager.asarray(plane) for plane in data)
    out, gate = HOSTS[host](manager, data[2, ::2]), cl.UserEvent(manager.context)
    opener = threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE])
    cl.enqueue_barrier(manager.queue, wait_for=[gate])
    opener.start()
    mr.copy_async(out, resident[0][:256])
    uploaded = manager.traffic.uploaded_bytes
    transfer = mr.copy_async(out, spilled[::-2])
    assert manager.traffic.uploaded_bytes == uploaded
    spilled.fill(0)
    manager.empty(2 * nbytes, "uint8")  # which sends those zeros to the host
    opener.join()
    assert_same(transfer.wait().astype("uint32"), data[0, ::-2])
    assert not spilled.numpy().any()


def test_host_memory_is_not_reused_under_the_upload_that_restores_it(fresh, blocked):
    nbytes = 1 << 20
    manager = fresh(limit=2 * nbytes, spill=2 * nbytes)
    data = random_bits(np.random.default_rng(0), (3, nbytes), "uint8")
    first = manager.asarray(data[0])
    manager.empty(2 * nbytes, "uint8")
    with blocked(manager.queue):
        kept = first.copy()
        del first
    others = [manager.asarray(row) for row in data[1:]]
    manager.empty(nbytes, "uint8")  # which needs all of the host's share
    for tensor, row in zip([kept, *others], data, strict=True):
        assert_same(tensor.numpy(), row)
    del kept, others, tensor
    manager.allocator().trim()
    assert manager.allocator().stats().host_bytes == 0


def test_small_transfers_leave_the_queue_only_when_the_caller_is_ahead(fresh, blocked, monkeypatch):
    manager, queues, write = fresh(paths="gpu"), [], driver.write_buffer
    data = noise((6, 1 << 18))
    tensors = [manager.empty_like(row) for row in data]
    monkeypatch.setattr(
        driver, "write_buffer", lambda queue, *rest: queues.append(queue) or write(queue, *rest)
    )
    with blocked(manager.queue):
        for tensor, row in zip(tensors, data, strict=True):
            mr.copy_async(tensor, row)
    assert [queue == manager.queue for queue in queues] == [True] * 4 + [False] * 2
    assert_same(np.stack([tensor.numpy() for tensor in tensors]), data)


@pytest.mark.parametrize("spare", [0, 1 << 16])
def test_a_volume_takes_the_fill_that_waits_on_nvidia_only_at_the_limit(fresh, monkeypatch, spare):
    if spare:
        monkeypatch.setattr(driver, "fill_image", None)
    shape = 32, 32, 64, 4
    manager = fresh(paths="gpu", limit=(1 << 20) + spare)
    volume = manager.zeros(shape, "uint32", "global.texture-3d")
    volume[1:].fill(9)
    expected = np.zeros(shape, "uint32")
    expected[1:] = 9
    assert_same(volume.numpy(), expected)


def test_an_array_that_is_passed_by_value_is_waited_for(each_manager):
    manager, seven = each_manager, each_manager.zeros(1, "uint32").fill(7)
    slowly, ones = manager.compile(SLOW_KERNEL).slowly, manager.zeros(9, "uint32").fill(1)
    out, busy = manager.zeros(9, "uint32"), manager.zeros(1, "uint32")

    def arriving():
        slowly(1, busy, busy, 1, 3_000_000)
        mr.copy_async(array := np.zeros((), "uint32"), seven[0])
        return array

    assert (mr.cast(ones, "float32", scale=arriving()).numpy() == 7).all()
    slowly(1, out, ones, arriving(), 0)
    assert np.count_nonzero(out.numpy()) == 7


@pytest.mark.parametrize("use", ["struct", "captured", "vector", "scale", "record"])
def test_a_value_that_is_a_view_of_an_arriving_array_is_waited_for(manager, use):
    program = manager.compile("""typedef struct { float a, b; } Pair;
        kernel void pair(global float2 *out, Pair pair) { *out = (float2)(pair.a, pair.b); }
        kernel void vector(global float2 *out, float2 vector) { *out = vector; }""")
    array, out, busy = np.zeros(2, "float32"), manager.zeros(2), manager.zeros(1, "uint32")
    record, parts = array.view("f4,f4")[0], (array[0, ...], array[1, ...])
    ones, fast = manager.zeros(2).fill(1), manager.capture(lambda pair: program.pair(1, out, pair))
    action = {
        "struct": lambda: program.pair(1, out, record),
        "captured": lambda: fast(record),
        "vector": lambda: program.vector(1, out, parts),
        "scale": lambda: mr.cast(ones, "float32", list(parts), out=out),
        "record": lambda: out.view("f4,f4").fill(parts),
    }[use]
    action()
    source = manager.asarray([3, 4], "float32")
    manager.compile(SLOW_KERNEL).slowly(1, busy, busy, 1, 3_000_000)
    mr.copy_async(array, source)
    action()
    assert out.numpy().tolist() == [3, 4]


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_a_dropped_manager_with_a_dropped_transfer_goes(manager, paths):
    dropped, array = mr.MemoryManager(queue=manager.queue, paths=paths), np.ones(1 << 18, "float32")
    transfer, gone = mr.copy_async(dropped.empty(array.shape), array), weakref.ref(array)
    cl.wait_for_events([event for stage in transfer._stages for event in stage.events])
    del dropped, array, transfer
    assert gone() is not None
    manager.allocator().trim()
    gc.collect()
    assert gone() is None


def test_an_array_of_objects_cannot_be_pinned(each_manager):
    with pytest.raises(mr.DTypeError, match="objects"), each_manager.pin(np.array([None])):
        pass


@pytest.mark.parametrize("host", HOSTS)
def test_later_calls_on_the_array_come_after_it(each_manager, host):
    manager, data = each_manager, noise()
    tensor, other = manager.asarray(data), manager.zeros(SHAPE, "uint32")
    slowly, out = manager.compile(SLOW_KERNEL).slowly, np.zeros_like(data)
    readers = [
        lambda array: manager.asarray(array).numpy(),
        lambda array: other.copy_from(array[::-1]).numpy()[::-1],
        lambda array: (other.__setitem__(..., array), other.numpy())[1],
        lambda array: (mr.copy(out, array), out)[1],
        lambda array: mr.copy_async(out, array).wait(),
        lambda array: mr.Batch.from_arrays(manager, [array]).numpy()[0],
    ]
    for read in readers:
        array = HOSTS[host](manager, ~data)
        slowly(1, tensor, tensor, data.size, 1_000_000)
        mr.copy_async(array, tensor)
        data = data + 1
        assert_same(read(array), data)
    slowly(1, tensor, tensor, 1, 1_000_000)
    mr.copy_async(tensor, array)
    mr.copy(array, other.fill(0))
    assert_same(tensor.numpy(), data)


@pytest.mark.parametrize("host", HOSTS)
def test_commands_on_an_export_come_after_it(each_manager, blocked, host):
    manager, data = each_manager, noise()
    tensor = manager.zeros(SHAPE, "uint32")
    exported, seen = tensor.to_pyopencl(), np.zeros_like(data)
    source, target = HOSTS[host](manager, data), HOSTS[host](manager, ~data)
    with blocked(manager.queue):
        mr.copy_async(tensor, source)
        read = cl.enqueue_copy(manager.queue, seen, exported.data, is_blocking=False)
        down = mr.copy_async(target, tensor)
        cl.enqueue_fill_buffer(manager.queue, exported.data, np.uint32(5), 0, data.nbytes)
    read.wait()
    assert_same(seen, data)
    assert_same(down.wait().astype("uint32"), data)
    assert (tensor.numpy() == 5).all()


@pytest.mark.parametrize("host", HOSTS)
def test_dropping_neither_blocks_nor_cancels(each_manager, blocked, host):
    manager, data = each_manager, noise()
    source, target = HOSTS[host](manager, data), HOSTS[host](manager, ~data)
    tensor, alive = manager.zeros(SHAPE, "uint32"), weakref.ref(source)
    mr.copy_async(target, mr.copy_async(tensor, target).wait()).wait()
    with blocked(manager.queue):
        mr.copy_async(tensor, source)
        mr.copy_async(target, tensor)
        tensor.storage.release()
        del source, tensor
        gc.collect(0)
    manager.zeros(SHAPE, "uint32")
    manager.finish()
    assert_same(target.astype("uint32"), data)
    assert alive() is None


@pytest.mark.parametrize("paths", ["", "gpu,eager"])
def test_closing_waits_for_it(fresh, paths):
    manager, data = fresh(paths=paths), noise()
    tensor, targets = manager.asarray(data), [make(manager, data) for make in HOSTS.values()]
    manager.compile(SLOW_KERNEL).slowly(1, tensor, tensor, data.size, 10_000_000)
    transfers = [mr.copy_async(target, tensor) for target in targets]
    manager.close()
    for target in targets:
        assert_same(target.astype("uint32"), data + 1)
    assert all(each.done and each.wait() is to for each, to in zip(transfers, targets, strict=True))
    with pytest.raises(mr.StateError, match="closed"):
        mr.copy_async(tensor, data)


@pytest.mark.parametrize("told_by", ["wait", "finish", "close"])
def test_a_late_failure_is_raised_once(fresh, monkeypatch, told_by):
    manager, data = fresh(), noise()
    tensor = manager.asarray(data)

    def refuse(*arguments):
        raise driver_error(cl.RuntimeError, "OUT_OF_RESOURCES")

    with monkeypatch.context() as patch:
        patch.setattr(driver, "write_buffer", refuse)
        transfer = mr.copy_async(tensor, (~data).astype(">u4"))  # is sent once it is swapped
        assert_same(tensor.numpy(), data)
    manager.allocator().stats()
    with pytest.raises(mr.DeviceError, match="injected"):
        getattr(transfer if told_by == "wait" else manager, told_by)()
    assert transfer.done
    manager.close()


def test_it_takes_and_refuses_what_copy_does(each_manager, managers):
    manager, data = each_manager, noise((3, 4))
    tensor, target = manager.zeros((3, 4), "uint32"), bytearray(data.nbytes)
    assert_same(mr.copy_async(tensor, data.tolist()).wait().numpy(), data)
    assert mr.copy_async(target, tensor.view("uint8"), flat=True).wait() is target
    assert target == data.tobytes()
    assert_same(mr.copy_async(tensor[0, 0], 7).wait().numpy(), np.uint32(7))
    assert_same(mr.copy_async(tensor.T, data.T.copy().T, flat=True).wait().T, data.reshape(4, 3).T)
    assert mr.copy_async(tensor[:0], data[:0]).done
    elsewhere = managers("plain").asarray(data)
    assert_same(mr.copy_async(tensor, elsewhere).wait().numpy(), data)
    frozen = np.broadcast_to(data, data.shape)
    for pair in (tensor, data.T), (tensor, data.view("f4")), (frozen, tensor), ([0], tensor):
        with pytest.raises(mr.Error) as blocking:
            mr.copy(*pair)
        with pytest.raises(type(blocking.value)):
            mr.copy_async(*pair)
    manager.finish()


def test_a_long_chain_through_one_array(each_manager):
    manager, between = each_manager, np.zeros((2, 64), "uint32").T
    add = manager.compile(KERNELS).add
    first, second = (manager.zeros(between.shape, "uint32") for _ in range(2))
    for _ in range(150):
        mr.copy_async(first, between)
        add(between.size, second, first)
        mr.copy_async(between, second)
    manager.finish()
    assert (between == 150).all()


def test_pinning(each_manager):
    manager, data = each_manager, noise((300, 1000))
    tensor, array = manager.empty(data.shape, "uint32"), data.copy()
    with manager.pin(array), manager.pin(array[5:]), manager.pin(array[:0]):
        assert manager._runtime.host.is_pinned(array[7:]) == manager.paths.pinned_staging
        mr.copy_async(tensor, array)
        transfer = mr.copy_async(array, tensor[::-1])
    assert not manager._runtime.host.is_pinned(array)
    assert_same(transfer.wait(), data[::-1])
    for wrong in [1, 2], None:
        with pytest.raises(mr.Error), manager.pin(wrong):
            pass


def test_transfers_of_other_tensors_pass_a_busy_queue(fresh, blocked, monkeypatch):
    manager, data, queues = fresh(paths="gpu"), noise((512, 1024)), {}
    up, down, out = manager.empty(data.shape, "uint32"), manager.asarray(data), np.empty_like(data)
    for name in "read_buffer", "write_buffer":

        def spy(queue, *arguments, name=name, call=getattr(driver, name)):  # noqa: B008
            queues.setdefault(name, set()).add(queue.int_ptr)
            return call(queue, *arguments)

        monkeypatch.setattr(driver, name, spy)
    for _ in range(2):
        mr.copy_async(up, ~data), mr.copy_async(out, down)
        manager.finish()
    out[...] = 0
    with blocked(manager.queue):
        mr.copy_async(up, data).wait()
        assert_same(mr.copy_async(out, down).wait(), data)
    assert len({manager.queue.int_ptr, *queues["read_buffer"], *queues["write_buffer"]}) == 3
    assert_same(up.numpy(), data)


def test_a_launch_waits_for_events(each_manager, blocked):
    manager, data = each_manager, noise(64)
    add, other = manager.compile(KERNELS).add, cl.CommandQueue(manager.context)
    raw = cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, data.nbytes)
    out = manager.zeros(64, "uint32")
    with blocked(other):
        written = cl.enqueue_copy(other, raw, data, is_blocking=False)
        event = add(64, out, raw, wait_for=[written])
        assert event.command_execution_status > 0
    assert_same(out.numpy(), data + 1)
    add(64, out, out, wait_for=[])
    with pytest.raises(mr.ArgumentTypeError, match="wait_for"):
        add(64, out, out, wait_for=[mr.copy_async(out, out)])
    assert_same(out.numpy(), data + 2)


def test_a_global_offset(manager):
    program = manager.compile(KERNELS)
    out, expected = manager.zeros((5, 5100), "int32"), np.zeros((5, 5100), "int32")
    program.place((5001, 2), out, 5100, global_offset=(7, 3))
    expected[3:, 7:5008] = 8
    program.mark(5001, out, global_offset=9)  # at a size that is launched in two parts
    expected[0, 9:5010] = 1
    assert_same(out.numpy(), expected)
    for wrong in (-1, (1, 2), 1.0):
        with pytest.raises(mr.Error, match="offset"):
            program.mark(4, out, global_offset=wrong)


@pytest.mark.parametrize(("size", "step"), [(65536, 1), (65537, 1), (65536, 2)])
def test_an_event_times_the_whole_kernel(manager, monkeypatch, size, step):
    launches, launch = [], driver.launch

    def spy(queue, kernel, *arguments):
        event = launch(queue, kernel, *arguments)
        launches.extend([event] * (kernel.function_name == "mark"))
        return event

    monkeypatch.setattr(driver, "launch", spy)
    with mr.MemoryManager(manager.device, profiling=True) as timed:
        out = timed.zeros(size * step, "int32")[::step]
        event = timed.compile(KERNELS).mark(size, out)
        assert (out.numpy() == 1).all()
    assert launches == [event] and event.profile.end > event.profile.start


def test_profiling_needs_a_queue_that_has_it(manager):
    with pytest.raises(mr.ArgumentError, match=r"(?i)profiling"):
        mr.MemoryManager(queue=manager.queue, profiling=True)


def test_a_copy_between_arrays_may_be_settled_by_another_thread_at_once(fresh):
    manager, data = fresh(), noise()
    between, out, tensor = ~data, ~data, manager.asarray(data)

    class Settling(deque):
        def append(self, stage):
            stage.settle(wait=True)

    earlier = mr.copy_async(between, tensor)
    transfers, manager._runtime.transfers = manager._runtime.transfers, Settling()
    assert_same(mr.copy_async(out, between).wait(), data)
    manager._runtime.transfers = transfers
    assert earlier.done
