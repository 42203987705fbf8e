import numpy as np
import pytest
from oracle import TEXTURE, assert_same, random_bits, random_values, read_by_kernel

import memruntime as mr
from memruntime.device import driver

SOURCE = """
kernel void add(global const float *x, global float *y, float amount) {
    y[get_global_id(0)] = x[get_global_id(0)] + amount;
}
"""


class AddTwice(mr.Kernel):
    def setup(self, context, inputs, amount=1.0):
        self.seen = inputs
        return mr.Requirements(inputs[0], scratch=inputs[0])

    def run(self, context, outputs, inputs, amount=1.0):
        add, x = context.compile(SOURCE).add, inputs[0]
        self.between = context.scratch(x.shape, x.dtype)
        add(x.size, x, self.between, amount)
        add(x.size, self.between, outputs[0], amount)


class Greedy(mr.Kernel):
    def setup(self, context, inputs, declared, asked):
        return mr.Requirements([], declared)

    def run(self, context, outputs, inputs, declared, asked):
        self.pieces = [context.scratch(*each) for each in asked]


class Halves(mr.Kernel):
    """Two outputs: a batch of the two halves of a tensor, and a copy of it."""

    def setup(self, context, inputs):
        return mr.Requirements([[inputs[0][:2], inputs[0][2:]], inputs[0]])

    def run(self, context, outputs, inputs):
        outputs[0].copy_from([inputs[0][:2], inputs[0][2:]])
        outputs[1].copy_from(inputs[0])


@pytest.fixture
def data():
    return random_values(np.random.default_rng(0), (5, 6), "float32")


def test_a_call_sets_up_allocates_and_runs(fresh, data):
    manager, kernel = fresh(), AddTwice()
    x = manager.asarray(data)
    result = kernel(x.T, amount=2.0)
    assert kernel.seen == [x.layout.T]
    assert_same(result.numpy(), data.T + 4)
    assert kernel.between.storage.released
    assert manager.allocator().stats().requested_bytes == 2 * data.nbytes


def test_source_is_compiled_once(manager, data, monkeypatch):
    x = manager.asarray(data)
    AddTwice()(x)
    monkeypatch.setattr(driver, "create_program", None)
    assert_same(AddTwice()(x).numpy(), data + 2)


def test_out_may_be_strided_or_overlap_an_input(manager, data):
    x, out = manager.asarray(data), manager.empty((6, 5)).T
    assert AddTwice()(x, out=out) is out
    assert_same(out.numpy(), data + 2)
    AddTwice()(x[:-1], out=x[1:])
    assert_same(x.numpy()[1:], data[:-1] + 2)


def test_out_is_checked_before_anything_is_written(manager, data):
    x = manager.asarray(data)
    for out, message in [
        (manager.zeros((6, 5)), r"shape \(5, 6\), and out has \(6, 5\)"),
        (manager.zeros((5, 6), "int32"), "dtype float32, and out has int32"),
        (manager.zeros((5, 6), scope=TEXTURE), "scope global, and out has global.texture"),
    ]:
        with pytest.raises(mr.ArgumentError, match=message):
            AddTwice()(x, out=out)
        assert not out.numpy().any()
    with pytest.raises(mr.ArgumentError, match="1 outputs, and out has 2"):
        AddTwice()(x, out=[x, x])
    with pytest.raises(mr.ArgumentError, match="gives a tensor, and out is a batch of 1"):
        AddTwice()(x, out=mr.Batch.empty(manager, [(5, 6)]))


def test_scratch_is_bounded_by_what_was_declared(manager):
    x, kernel = manager.empty(1), Greedy()
    image = mr.Layout((2, 3), "float32", TEXTURE)
    kernel(x, [64, image], [(8, "float32"), ((2, 3), "float32", TEXTURE), (32,)])
    assert [(p.offset, p.scope) for p in kernel.pieces] == [
        (0, "global"),
        (0, TEXTURE),
        (32, "global"),
    ]
    for declared, asked in [(64, [(65,)]), (64, [(64,), (1,)]), ((), [(1,)]), (image, [(4,)])]:
        with pytest.raises(mr.ArgumentError, match="more than was declared"):
            kernel(x, declared, asked)


def test_several_outputs_and_batches_among_them(manager, data):
    halves, whole = Halves()(manager.asarray(data))
    assert halves[0].storage is halves[1].storage
    assert_same(np.concatenate(halves.numpy()), whole.numpy())
    assert_same(whole.numpy(), data)


def test_a_batch_is_one_storage_and_one_transfer(fresh, monkeypatch):
    rng, manager, writes = np.random.default_rng(1), fresh(paths="plain"), []
    arrays = [random_bits(rng, shape, "int16") for shape in [(3, 5), (0, 2), (7,), (2, 2, 2)]]
    manager.empty(1)  # on a GPU, a new slab is written once
    write = driver.write_buffer
    monkeypatch.setattr(driver, "write_buffer", lambda *args: writes.append(write(*args)))
    batch = mr.Batch.from_arrays(manager, [arrays[0].astype(">i2"), *arrays[1:]])
    assert len(writes) == manager.allocator().stats().live_blocks == 1
    for sample, whole, array in zip(batch, batch.numpy(), arrays, strict=True):
        assert_same(sample.numpy(), array)
        assert_same(whole, array)


def test_kernels_see_a_batch_of_textures(any_manager):
    rng = np.random.default_rng(2)
    batch = mr.Batch.empty(any_manager, [(3, 5, 3), (6, 2, 3)], "float32", TEXTURE)
    for _ in range(2):
        arrays = [random_values(rng, sample.shape, "float32") for sample in batch]
        for sample, array in zip(batch.copy_from(arrays), arrays, strict=True):
            assert_same(read_by_kernel(sample), array)
    for wrong, message in [(arrays[:1], "has 2 samples"), ([-arrays[0], arrays[0]], "shape")]:
        with pytest.raises(mr.ArgumentError, match=message):
            batch.copy_from(wrong)
    assert_same(batch[0].numpy(), arrays[0])


@pytest.mark.parametrize(
    ("setup", "run", "message"),
    [
        (None, lambda self, context, outputs, inputs: 0, "no setup method"),
        (None, None, "no setup method.*no run method"),
        (lambda self, context, inputs: 0, lambda self, context, inputs: 0, r"must be run\(self"),
        (lambda self, c, i: 0, lambda self, context, inputs, outputs: 0, r"must be run\(self"),
        (
            lambda self, c, i, size: 0,
            lambda self, c, o, i: 0,
            "setup takes 'size' and run does not",
        ),
        (
            lambda self, c, i: 0,
            lambda self, c, o, i, size: 0,
            "run takes 'size' and setup does not",
        ),
        (lambda self, c, i, a=1: 0, lambda self, c, o, i, a=2: 0, "'a=1' where run takes 'a=2'"),
        (lambda self, c, i, a, b: 0, lambda self, c, o, i, b, a: 0, "'a' where run takes 'b'"),
        (lambda self, c, i, out: 0, lambda self, c, o, i, out: 0, "'out' is reserved"),
    ],
)
def test_the_checker_says_what_is_wrong(setup, run, message):
    methods = {name: method for name, method in [("setup", setup), ("run", run)] if method}
    wrong = type("Wrong", (mr.Kernel,), methods)
    for attempt in wrong, lambda: mr.check_kernel(wrong):
        with pytest.raises(mr.ArgumentTypeError, match=f"Wrong is no valid kernel.*{message}"):
            attempt()


def test_wrong_arguments_and_wrong_requirements(manager):
    class Declares(mr.Kernel):
        def setup(self, context, inputs, answer):
            return answer()

        def run(self, context, outputs, inputs, answer):
            pass

    x = manager.empty(3)
    for call, message in [
        (lambda: AddTwice()(x, amuont=1), "'amuont'; after its inputs it takes amount"),
        (lambda: Declares()(x, lambda: x.layout), "setup returned a Layout"),
        (lambda: Declares()(x, lambda: mr.Requirements([(3, 4)])), "declared as Layout"),
    ]:
        with pytest.raises(mr.ArgumentTypeError, match=message):
            call()


def test_scratch_may_be_asked_for_in_any_order(manager):
    class Parts(mr.Kernel):
        def setup(self, context, inputs):
            return mr.Requirements(mr.Layout(2, "i8"), [800, 400])

        def run(self, context, outputs, inputs):
            parts = [context.scratch(count, "f4") for count in (100, 0, 200)]
            outputs[0].copy_from([parts[0].storage.nbytes, parts[2].storage.nbytes])

    assert Parts()(manager.zeros(1)).numpy().tolist() == [400, 800]
