"""Watching a plain pyopencl program."""

import json
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.characterize
import pyopencl.tools
import pytest
from pyopencl import Buffer, enqueue_copy

import memruntime as mr
from memruntime.dropin.installation import install  # before any watch, as in `stats --run`
from memruntime.dropin.watching import Observer, watch

RW = cl.mem_flags.READ_WRITE
FLOATS = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)


class Books(Observer):
    def __init__(self):
        self.live, self.moves = [], []

    def created(self, kind, nbytes, context, pool):
        self.live.append((kind, nbytes))
        weakref.finalize(life := Observer(), self.live.remove, (kind, nbytes))
        return life

    def moved(self, context, direction, nbytes):
        self.moves.append((direction, nbytes))


@pytest.fixture
def queue():
    with mr.MemoryManager() as manager:
        yield cl.CommandQueue(manager.context)


@pytest.fixture
def books():
    books = Books()
    undo = watch(books)
    yield books
    undo()


def test_each_kind_is_seen_until_it_is_released_or_dies(queue, books):
    context, tools = queue.context, pyopencl.tools
    makers = [
        ("buffer", lambda: Buffer(context, RW, 320)),
        ("buffer", lambda: Buffer(context=context, flags=RW, size=320)),
        ("buffer", lambda: cla.empty(queue, 80, "f4").data),
        ("buffer", lambda: tools.ImmediateAllocator(queue)(320)),
        ("pooled", lambda: tools.MemoryPool(tools.ImmediateAllocator(queue))(320)),
        ("image", lambda: cl.create_image(context, RW, FLOATS, (5, 4))),
    ]
    if cl.characterize.has_coarse_grain_buffer_svm(queue.device):
        makers += [
            ("svm", lambda: cl.csvm_empty(context, 80, "f4").base),
            ("svm", lambda: tools.SVMAllocator(context)(320)),
            ("pooled", lambda: tools.SVMPool(tools.SVMAllocator(context))(320)),
        ]
    for kind, make in makers:
        first, second = make(), make()
        assert books.live == [(kind, 320)] * 2
        first.release()
        del second
        assert books.live == []


def test_a_part_keeps_its_buffer_on_the_books(queue, books):
    whole = Buffer(queue.context, RW, 8192)
    assert type(whole) is cl.Buffer
    part = whole[:4096]
    del whole
    assert books.live == [("buffer", 8192)]
    del part
    assert books.live == []


def test_images_over_a_buffer_add_nothing_though_they_share_a_descriptor(queue, books):
    form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    descriptor = cl.ImageDescriptor()
    descriptor.image_type, descriptor.shape = cl.mem_object_type.IMAGE1D_BUFFER, (4,)
    descriptor.buffer = buffer = Buffer(queue.context, RW, 64)
    images = [cl.Image(queue.context, RW, form, desc=descriptor) for _ in range(2)]
    assert books.live == [("buffer", 64)]
    del images, buffer
    assert books.live == []


def test_an_image_that_is_refused_does_not_keep_its_buffer(queue, books):
    descriptor = cl.ImageDescriptor()
    descriptor.image_type, descriptor.shape = cl.mem_object_type.IMAGE1D_BUFFER, (4,)
    descriptor.buffer = Buffer(queue.context, RW, 64)
    with pytest.raises(TypeError):
        cl.Image(queue.context, RW, None, desc=descriptor)
    assert books.live == []


def test_transfers_are_counted_by_direction(queue, books):
    host = np.ones((4, 5, 4), "f4")
    array = cla.to_device(queue, host)
    array.copy().get()
    image = cl.image_from_array(queue.context, host, 4)
    enqueue_copy(queue, array.data, image, offset=0, origin=(0, 0), region=(5, 2))
    enqueue_copy(queue, host, image, origin=(0, 0), region=(5, 1))
    assert books.moves == [
        *[("upload", 320), ("copy", 320), ("download", 320)],
        *[("upload", 320), ("copy", 160), ("download", 80)],
    ]


def test_a_count_of_svm_bytes_is_a_plain_number(queue, books):
    if not cl.characterize.has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("no SVM")
    block, host = cl.SVM(cl.csvm_empty(queue.context, 64, "u1")), np.ones(64, "u1")
    enqueue_copy(queue, block, host)
    enqueue_copy(queue, block, host, byte_count=np.int32(8))
    assert json.dumps(books.moves) == '[["upload", 64], ["upload", 8]]'


def test_the_librarys_own_memory_is_left_out(books):
    with mr.MemoryManager() as manager:
        tensor = manager.asarray(np.ones((8, 8, 4), "f4"), scope="global.texture")
        assert tensor.numpy().all()
        assert books.live == books.moves == []


def test_undoing_restores_pyopencl(queue):
    owners = (cl._cl, cl.Buffer, cl.Image, cl.MemoryObject, pyopencl.tools.MemoryPool)
    before, books = [dict(vars(owner)) for owner in owners], Books()
    watch(books)()
    assert [dict(vars(owner)) for owner in owners] == before
    assert Buffer(queue.context, RW, 8).size == 8
    assert books.live == []


def test_the_functions_below_enqueue_copy_take_arguments_either_way(queue, books):
    """Older libraries call them directly."""
    host, (one, other) = np.ones(4096, "u1"), (Buffer(queue.context, RW, 4096) for _ in "12")
    image = cl.create_image(queue.context, RW, FLOATS, (16, 16))
    with install():
        cl._cl._enqueue_write_buffer(queue=queue, mem=one, hostbuf=host)
        cl._cl._enqueue_read_buffer(queue, one, host[:9], 0, None, True)
        cl._cl._enqueue_copy_buffer(queue, one, other, 8, 0, 0)
        cl._cl._enqueue_copy_buffer_rect(queue, one, other, (0, 0), (0, 0), (3, 2))
        cl._cl._enqueue_write_image(queue, image, (0, 0), np.array([16, 16], "u1"), host, 0, 0)
        cl._cl._enqueue_copy_buffer_to_image(queue, one, image, 0, (0, 0), (2, 1))
        cl._cl._enqueue_copy_image_to_buffer(queue, image, one, (0, 0), (3, 1), 0).wait()
    assert [nbytes for _, nbytes in books.moves] == [4096, 9, 8, 6, 4096, 32, 48]
