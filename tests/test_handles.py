"""No raw handle gives stale data or freed memory, or undoes a write."""

import contextlib
import ctypes
import gc
import signal

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from oracle import TEXTURE, assert_same, start_slowly

import memruntime as mr
from memruntime.device import driver
from memruntime.interop.exposure import StandIn


def read(manager, raw, dtype="int32"):
    out = np.empty(raw.size // np.dtype(dtype).itemsize, dtype)
    cl.enqueue_copy(manager.queue, out, raw)
    return out


@pytest.mark.parametrize("key", [np.s_[:256], np.s_[256:512], np.s_[1:257], np.s_[::-4]], ids=str)
def test_a_handle_and_other_views_stay_in_step(any_manager, key):
    manager, expected = any_manager, np.zeros(1024, "int32")
    tensor = manager.asarray(expected)
    texture = tensor.storage.view((16, 16, 4), "int32", TEXTURE)
    with tensor[key].handle():
        tensor.fill(7)
    assert (tensor.numpy() == 7).all()
    with tensor[key].handle() as raw:
        texture.fill(8)
        assert (read(manager, raw) == 8).all()
        cl.enqueue_copy(manager.queue, raw, np.arange(256, dtype="int32"))
        mr.copy_async(tensor[200:300], np.full(200, 9, "int32")[::2])
        expected[...], expected[key], expected[200:300] = 8, np.arange(256), 9
        assert_same(read(manager, raw), expected[key])
        assert_same(texture.numpy().ravel(), expected)
    assert_same(tensor.numpy(), expected)


def test_two_handles_that_cannot_be_kept_in_step_are_refused(any_manager):
    tensor = any_manager.zeros((4, 4), "int32")
    for first, second in (tensor[:, 0], tensor), (tensor, tensor[:, 0]), (tensor.T, tensor[:, 1]):
        with first.handle(), pytest.raises(mr.ExportError, match="already"), second.handle():
            pass
    with tensor[:, 0].handle() as left, tensor[:, 1].handle() as right:
        for value, raw in enumerate((left, right), 1):
            cl.enqueue_fill_buffer(any_manager.queue, raw, np.int32(value), 0, 16)
    assert tensor.numpy().tolist() == [[1, 2, 0, 0]] * 4


def made_on(manager, queue):
    return cl.array.empty(queue, 1000, "uint32", allocator=manager.allocator())


def assigned_to(manager, queue):
    array = made_on(manager, manager.queue)
    array.queue = queue
    return array


@pytest.mark.parametrize(
    "make",
    [
        made_on,
        assigned_to,
        lambda manager, queue: made_on(manager, manager.queue).with_queue(queue),
        lambda manager, queue: cl.array.empty_like(made_on(manager, None), queue),
        lambda manager, queue: made_on(manager, manager.queue)[:500].with_queue(queue),
        lambda manager, queue: manager.empty(1000, "uint32").to_pyopencl().with_queue(queue),
    ],
    ids=["made", "assigned", "moved", "like", "slice", "export"],
)
@pytest.mark.parametrize("paths", ["", "gpu"])
def test_an_array_that_goes_while_another_queue_works_on_it(fresh, paths, make):
    manager = fresh(paths=paths)
    queue = cl.CommandQueue(manager.context)
    array = make(manager, queue)
    start_slowly(queue, array.base_data, 20_000_000)
    cl.enqueue_fill_buffer(queue, array.base_data, np.uint32(5), 0, 4000)
    queue.flush()
    del array
    later = [manager.asarray(np.zeros(1000, "uint32")), made_on(manager, manager.queue)]
    later[1].set(np.zeros(1000, "uint32"))
    queue.finish()
    assert not later[0].numpy().any() and not later[1].get().any()


def test_another_queue_comes_after_the_blocks_earlier_user(fresh):
    manager = fresh()
    queue, earlier = cl.CommandQueue(manager.context), made_on(manager, manager.queue)
    start_slowly(manager.queue, earlier.data, 20_000_000)
    del earlier
    array = cl.array.to_device(queue, np.zeros(1000, "uint32"), allocator=manager.allocator())
    manager.finish()
    assert not array.get().any()


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize(
    "operation",
    [
        lambda array, queue: array.copy(queue=queue),
        lambda array, queue: array.astype("float32", queue=queue),
        lambda array, queue: cl.array.max(array, queue=queue),
    ],
    ids=["copy", "elementwise", "reduction"],
)
def test_an_operand_that_goes_while_another_queue_reads_it(fresh, paths, operation):
    manager = fresh(paths=paths)
    queue, array = cl.CommandQueue(manager.context), made_on(manager, manager.queue).fill(1)
    array = array.with_queue(None)  # or else pyopencl refuses some operations on another
    operation(array, queue).get(queue)  # builds the kernel
    start_slowly(queue, made := cl.Buffer(manager.context, 1, 4000), 20_000_000)
    result = operation(array, queue)
    del array, made
    later = [made_on(manager, manager.queue).fill(50) for _ in range(4)]
    assert (result.get(queue) == 1).all() and (later[0].get() == 50).all()


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize("write", ["fill", "set"])
def test_a_queue_given_for_one_operation_comes_after_the_earlier_user(fresh, paths, write):
    manager = fresh(paths=paths)
    queue, earlier = cl.CommandQueue(manager.context), made_on(manager, manager.queue).fill(0)
    start_slowly(manager.queue, earlier.data, 20_000_000)
    del earlier
    array = made_on(manager, manager.queue).with_queue(None)
    getattr(array, write)(0 if write == "fill" else np.zeros(1000, "uint32"), queue=queue)
    queue.finish()
    assert not array.get(manager.queue).any()


def test_another_queue_waits_for_no_more_than_the_first_use_on_ours(fresh, blocked):
    manager = fresh()
    queue, array = cl.CommandQueue(manager.context), made_on(manager, manager.queue)
    array.set(np.full(1000, 3, "uint32"))
    with blocked(manager.queue):
        assert (array.get(queue=queue) == 3).all()


def test_a_queue_that_adopt_was_given_is_not_forgotten(fresh):
    manager = fresh()
    array, named = made_on(manager, manager.queue).fill(0), cl.CommandQueue(manager.context)
    tensor = manager.adopt(array, queue=named)
    for _ in range(3):
        array.get(queue=cl.CommandQueue(manager.context))
        tensor.numpy()
    raw = cl.Buffer.from_int_ptr(array.data.int_ptr)  # whose commands we do not see
    start_slowly(named, raw, 20_000_000)
    cl.enqueue_fill_buffer(named, raw, np.uint32(7), 0, 4000)
    assert (tensor.numpy() == 7).all()


def test_a_dropped_queue_with_work_left_holds_nothing_up(fresh, blocked):
    manager = fresh()
    array, queue = made_on(manager, manager.queue).fill(3), cl.CommandQueue(manager.context)
    other = cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, 4000)
    manager.finish()
    with blocked(cl.CommandQueue.from_int_ptr(queue.int_ptr)):
        cl.enqueue_copy(queue, other, array.data)
        del queue
        array.with_queue(cl.CommandQueue(manager.context))
        assert manager.zeros(4, "uint8").numpy().tolist() == [0] * 4


def test_an_export_forgets_the_queues_that_the_program_has_dropped(fresh, monkeypatch):
    manager, markers, marker = fresh(), [], driver.marker
    tensor = manager.zeros(1000, "uint32")
    array = tensor.to_pyopencl()
    for value in range(60):
        with cl.CommandQueue(manager.context) as queue:
            array.with_queue(queue).set(np.full(1000, value, "uint32"))
    monkeypatch.setattr(driver, "marker", lambda *args: markers.append(1) or marker(*args))
    assert (tensor.numpy() == 59).all() and 0 < len(markers) < 60


@pytest.mark.parametrize(
    "cut",
    [
        lambda whole: whole[1024:2048],
        lambda whole: whole.get_sub_region(1024, 1024),
        lambda whole: whole[3072 - whole.size : 4096],  # it may be larger than was asked for
    ],
)
def test_a_part_of_a_pooled_buffer_keeps_its_block(any_manager, cut):
    manager = any_manager
    part = cut(manager.allocator()(4096))
    cl.enqueue_copy(manager.queue, part, np.full(256, 7, "int32"))
    others = [manager.asarray(np.ones(1024, "int32")), manager.adopt(manager.allocator()(4096))]
    others[1].fill(1)
    assert (read(manager, part) == 7).all()
    assert (manager.adopt(part, 256, "int32").numpy() == 7).all()
    for key in np.s_[1:9], np.s_[1024:1024]:
        with pytest.raises(mr.ArgumentError, match="cannot cut"):
            manager.allocator()(4096)[key]


def test_adopting_sub_buffers(any_manager):
    manager, data = any_manager, np.arange(1024, dtype="int32")
    parent = cl.Buffer(manager.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    assert_same(manager.adopt(parent.get_sub_region(1024, 512), 128, "int32"), data[256:384])
    tensor = manager.asarray(data)
    with tensor[256:384].handle() as raw:
        assert_same(manager.adopt(raw, 128, "int32"), data[256:384])
    with mr.MemoryManager(queue=manager.queue) as second:
        assert_same(second.asarray(tensor.to_pyopencl()), data)


@pytest.mark.parametrize("count", [256, 1 << 17])
@pytest.mark.parametrize("copy", [mr.copy, mr.copy_async])
def test_overlap_through_an_export_is_memmove(any_manager, count, copy):
    manager, data = any_manager, np.arange(2 * count, dtype="int32")
    tensor = manager.asarray(data)
    for start in 0, count, 1:
        part = slice(start, start + count)
        with tensor[part].handle() as raw:
            copy(manager.adopt(raw, count, "int32")[::-1], tensor[part])
        data[part] = data[part][::-1].copy()
        assert_same(tensor.numpy(), data)
    copy(manager.adopt(tensor[count:].to_pyopencl()), tensor[count - 3 : -3])
    data[count:] = data[count - 3 : -3].copy()
    assert_same(tensor.numpy(), data)
    if manager.paths.shared_memory:
        shared = np.from_dlpack(tensor)
        copy(tensor[1:], shared[:-1]), copy(shared[::-1], tensor), copy(tensor, shared[::-1])
        assert_same(tensor.numpy(), np.concatenate([data[:1], data[:-1]]))


def test_a_batch_takes_exports_of_its_own_samples(any_manager):
    batch = mr.Batch.from_arrays(any_manager, [np.zeros(4), np.ones(4)])
    batch.copy_from([np.from_dlpack(sample, device="cpu") for sample in batch][::-1])
    assert [sample[0] for sample in batch.numpy()] == [1, 0]


def is_marked_as_copied(tensor, **request):
    capsule = tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0), **request)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return bool(ctypes.c_uint64.from_address(address + 24).value & 2)


def test_dlpack_marks_a_copy(any_manager):
    tensor = any_manager.zeros(8)
    assert is_marked_as_copied(tensor, copy=True) and is_marked_as_copied(tensor[::-1])
    assert is_marked_as_copied(tensor) != any_manager.paths.shared_memory


@pytest.mark.filterwarnings("error")
def test_an_array_may_outlive_the_with_of_its_queue(manager):
    with cl.CommandQueue(manager.context) as queue:
        allocator = mr.MemoryManager(queue=queue).allocator()
        array = cl.array.empty(queue, 10, "float32", allocator=allocator)
    del array
    assert allocator.stats().requested_bytes == 0


@pytest.mark.parametrize("paths", ["", "plain"])
@pytest.mark.parametrize(("stop", "odd"), [(1868, np.s_[1870:1880:2]), (40, np.s_[50:4000:2])])
def test_a_write_to_an_image_reaches_a_handle_beside_a_stand_in(fresh, paths, stop, odd):
    manager = fresh(paths=paths)
    flat = manager.zeros(4080, "uint8")
    texture = flat.reshape(170, 8, 3).view(scope=TEXTURE)
    for first, second in (odd, np.s_[:stop]), (np.s_[:stop], odd):
        with flat[first].handle(), flat[second].handle():
            data = np.random.default_rng(first.stop).integers(1, 256, texture.shape, "uint8")
            texture.copy_from(data)
            assert_same(flat.numpy(), data.ravel())


TWO = """
kernel void two(global int *a, global int *b) { a[get_global_id(0)] = 1; b[get_global_id(0)] = 2; }
kernel void one(global int *a, global const int *b) { a[get_global_id(0)] = b[get_global_id(0)] + 1; }
"""
CASTING = """kernel void k(global int *a, global const int *b) {
    *(global float *)(a + get_global_id(0)) = vload2(0, b).x; }"""


@pytest.mark.parametrize("adopted", [False, True])
def test_a_launch_never_loses_what_it_writes_to_a_stand_in(any_manager, adopted):
    program, tensor = any_manager.compile(TWO), any_manager.zeros(16, "int32")
    with tensor[1:9].handle() as raw:
        first = any_manager.adopt(raw, 4, "int32") if adopted else raw
        cl.enqueue_copy(any_manager.queue, raw, np.full(8, 5, "int32"))
        with pytest.raises(mr.ExportError, match=r"'a'.*overlaps.*'b'.*const"):
            program.two(4, first, tensor[5:9])
        assert tensor.numpy().tolist() == [0] + [5] * 8 + [0] * 7
        program.two(4, first, tensor[12:])
        program.one(2, first, tensor[5:9])
    assert tensor.numpy().tolist() == [0, 6, 6, 1, 1, 5, 5, 5, 5, 0, 0, 0, 2, 2, 2, 2]
    assert not any_manager._runtime.stand_ins


@pytest.mark.parametrize("owner", ["own", "allocator", "caller", "other manager"])
def test_nor_to_a_handle_under_a_tensor_that_is_copied_back(any_manager, fresh, owner):
    manager, program = any_manager, any_manager.compile(TWO)
    raw = {
        "own": lambda: manager.empty(16, "int32").to_pyopencl().data,
        "allocator": lambda: manager.allocator()(64),
        "caller": lambda: cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, 64),
        "other manager": lambda: fresh(queue=manager.queue).empty(16, "int32").to_pyopencl().data,
    }[owner]()
    tensor = manager.adopt(raw, 16, "int32").fill(0)
    for kernel in program.two, manager.compile(CASTING).k:
        with pytest.raises(mr.ExportError, match="overlaps"):
            kernel(4, raw, tensor[::-2])
    program.one(4, raw, tensor[::2])
    assert tensor.numpy().tolist() == [1] * 4 + [0] * 12


@pytest.mark.parametrize("handle_is_image", [False, True])
def test_an_image_and_its_buffer_are_written_together_or_refused(any_manager, handle_is_image):
    kernel = any_manager.compile("""kernel void k(write_only image2d_t a, global int *b) {
        write_imagei(a, (int2)(0), (int4)(1)); b[4] = 2; }""").k
    texture = any_manager.zeros((2, 2, 4), "int32", TEXTURE)
    flat, expected = texture.storage.view(16, "int32"), [1, 1, 1, 1, 2, 0]
    with (texture if handle_is_image else flat).handle() as raw:
        try:
            kernel(1, *((raw, flat) if handle_is_image else (texture, raw)))
        except mr.ExportError:
            assert not any_manager.paths.shared_images
            expected = [0] * 6
    assert flat.numpy()[:6].tolist() == expected


def test_nor_to_an_image_between_the_rows_of_a_tensor(any_manager):
    kernel = any_manager.compile("""kernel void k(global int *a, write_only image2d_t b) {
        a[0] = 1; write_imagei(b, (int2)(0), (int4)(7)); }""").k
    tensor, expected = any_manager.zeros((4, 32), "int32"), [1, 7]
    with tensor[1:2].view(scope=TEXTURE).handle() as raw:
        try:
            kernel(1, tensor[::2], raw)
        except mr.ExportError:
            expected = [0, 0]
    assert tensor.numpy()[:2, 0].tolist() == expected


@pytest.mark.parametrize("handle_is_copy", [False, True])
def test_nor_to_a_handle_whose_const_is_cast_away(any_manager, handle_is_copy):
    kernel = any_manager.compile("""kernel void k(global const int *a, global int *b) {
        ((global int *)a)[0] = 7; b[1] = 1; }""").k
    whole = any_manager.zeros((4, 32), "int32")
    first, second = (whole[:, 0], whole) if handle_is_copy else (whole, whole[:, 0])
    with first.handle() as raw, pytest.raises(mr.ExportError, match="overlaps"):
        kernel(1, raw, second)


def test_another_object_for_a_handle_is_known_for_what_it_is(any_manager):
    manager, data = any_manager, np.arange(1 << 12, dtype="int32")
    tensor = manager.asarray(data)
    with tensor[1:9].handle() as raw, pytest.raises(mr.ExportError, match="overlaps"):
        manager.compile(TWO).two(4, cl.Buffer.from_int_ptr(raw.int_ptr), tensor[5:9])
    with tensor.handle() as raw:
        adopted = manager.adopt(cl.Buffer.from_int_ptr(raw.int_ptr), data.shape, "int32")
        mr.copy(adopted[1:], tensor[:-1])
    assert_same(tensor[1:], data[:-1])
    address, raw = raw.int_ptr, None
    assert address not in manager._runtime.exported


def test_and_so_is_one_for_a_padded_image(any_manager):
    data = np.arange(60, dtype="int32").reshape(4, 5, 3)
    texture = any_manager.asarray(data, scope=TEXTURE)
    with texture.handle() as raw:
        assert_same(any_manager.adopt(cl.Image.from_int_ptr(raw.int_ptr)), data)


@pytest.mark.parametrize("order", [1, -1])
def test_a_handle_may_lie_between_the_rows_of_another(any_manager, order):
    program, tensor = any_manager.compile(TWO), any_manager.zeros((3, 256), "int32")
    first, second = [tensor[::2], tensor[1]][::order]
    with first.handle() as one, second.handle() as other:
        program.two(256, *(one, other)[::order])
    assert tensor.numpy()[:, 0].tolist() == [1, 2, 0]


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_a_buffer_that_another_manager_adopted_outlasts_its_commands(fresh, paths):
    manager = fresh(paths=paths)
    other = fresh(queue=cl.CommandQueue(manager.context), paths=paths)
    raw, ones = manager.allocator()(4096), np.ones(1024, "uint32")
    start_slowly(other.queue, cl.Buffer(manager.context, cl.mem_flags.READ_WRITE, 4), 30_000_000)
    other.adopt(raw).fill(9)
    del raw
    later = pyopencl.array.to_device(manager.queue, ones, allocator=manager.allocator())
    other.finish()
    assert_same(later.get(), ones)


def test_a_released_buffer_and_a_queue_of_another_context_are_refused(manager):
    raw = manager.allocator()(64)
    raw.release()
    with pytest.raises(mr.StateError, match="released"):
        manager.adopt(raw)
    context = cl.Context([manager.device])  # Intel's queue does not retain it
    stranger = cl.CommandQueue(context)
    with pytest.raises(mr.ArgumentError, match="another context"):
        pyopencl.array.empty(stranger, 4, "int32", allocator=manager.allocator())


@pytest.mark.parametrize("key", [np.s_[16:], np.s_[1:], np.s_[2:]], ids=str)
@pytest.mark.parametrize("mode", ["r", "rw"])
def test_a_stand_in_that_is_closed_under_a_map_keeps_its_writes(fresh, key, mode):
    manager, expected = fresh(), np.zeros(32, "int32")
    tensor = manager.asarray(expected)
    handle = tensor[:8:2].handle()
    raw = handle.__enter__()
    with tensor[key].map(mode) as mapped:
        cl.enqueue_copy(manager.queue, raw, np.full(4, 7, "int32"))
        handle.__exit__(None, None, None)
        expected[:8:2] = 7
        if mode == "rw":
            mapped[-1] = expected[-1] = 9
    del raw, mapped
    assert manager.allocator().stats().live_blocks == 1
    assert_same(tensor, expected)


def test_a_stand_in_whose_end_was_interrupted_goes_with_its_storage(fresh, monkeypatch):
    manager = fresh()
    monkeypatch.setattr(StandIn, "end", lambda self: signal.default_int_handler(0, None))
    with contextlib.suppress(KeyboardInterrupt), manager.zeros(8)[::2].handle():
        pass
    gc.collect()
    assert manager.allocator().stats().live_blocks == len(manager._runtime.stand_ins) == 0
