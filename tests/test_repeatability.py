"""A kernel's Python is skipped only where that changes nothing: in graphs and in direct calls."""

import dataclasses
import itertools
import math
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
from oracle import assert_same

import memruntime as mr

SOURCE = """
kernel void add(global const float *x, global float *y, float amount) {
    y[get_global_id(0)] = x[get_global_id(0)] + amount;
}
kernel void bump(global float *x) { x[get_global_id(0)] += 1; }
"""
AMOUNT = 0
TABLE = {"amount": 0}


class Add(mr.Kernel):
    def setup(self, context, inputs, *args):
        return mr.Requirements([inputs[0]])

    def run(self, context, outputs, inputs, *args):
        add = context.compile(SOURCE).add
        add(inputs[0].size, inputs[0], outputs[0], self.amount(*args), local_size=1)

    def amount(self):
        return 1


def adding(amount, base=Add, **members):
    return type("Adding", (base,), {"amount": amount, **members})()


def setter(target, name):
    return lambda value: setattr(target, name, value)


set_global = setter(sys.modules[__name__], "AMOUNT")


def read_global():
    return AMOUNT


def read_attribute(kernel):
    return kernel.value


# Each gives a kernel, a function that sets what it adds, and any further arguments.
CHANGING = {}


def changing(make):
    CHANGING[make.__name__] = make


for name, amount in {
    "attribute": lambda self: self.value,
    "attribute_in_a_comprehension": lambda self: sum(self.value for _ in range(1)),
    "attribute_in_a_helper": lambda self: read_attribute(self),
    "attribute_by_name": lambda self: getattr(self, "value", 0),
    "attribute_through_a_property": lambda self: self.held,
    "attribute_through_indexing": lambda self: self[0],
    "attribute_through_text": lambda self: float(f"{self}"),
    "attribute_through_the_dict": lambda self: self.__dict__["value"],
}.items():

    def make(amount=amount):
        get = {"held": property(read_attribute), "__getitem__": lambda self, at: self.value}
        kernel = adding(amount, **get, __str__=lambda self: str(self.value), value=0)
        return kernel, setter(kernel, "value")

    CHANGING[name] = make

for name, amount in {
    "global": lambda self: AMOUNT,
    "global_in_a_helper": lambda self: read_global(),
    "global_in_a_default": lambda self, read=read_global: read(),
    "global_in_a_static_method": staticmethod(lambda: AMOUNT),
    "global_in_a_class_method": classmethod(lambda cls: AMOUNT),
    "global_through_its_module": lambda self: sys.modules[__name__].AMOUNT,
}.items():
    CHANGING[name] = lambda amount=amount: (adding(amount), set_global)


@changing
def class_attribute():
    kernel = adding(lambda self: self.value)
    return kernel, setter(type(kernel), "value")


@changing
def attribute_that_comes_later():
    def amount(self):
        try:
            return self.value
        except AttributeError:
            return 0

    kernel = adding(amount)
    return kernel, lambda value: value and setattr(kernel, "value", value)


@changing
def slot():
    kernel = adding(lambda self: self.value, __slots__=("value",))
    return kernel, setter(kernel, "value")


@changing
def closure():
    value = 0

    def change(new):
        nonlocal value
        value = new

    return adding(lambda self: value), change


@changing
def global_dict():
    return adding(lambda self: TABLE["amount"]), lambda value: TABLE.update(amount=value)


@changing
def array_in_a_tuple():
    kernel = adding(lambda self: self.values[0][0], values=(np.zeros(1),))
    return kernel, kernel.values[0].fill


@changing
def attribute_of_an_object():
    kernel = adding(lambda self: self.options.value, options=types.SimpleNamespace())
    return kernel, setter(kernel.options, "value")


@changing
def attribute_of_a_function():
    def holder():
        pass

    return adding(lambda self: holder.value), setter(holder, "value")


@changing
def attribute_of_a_class_that_is_an_argument():
    options = type("Options", (), {})
    return adding(lambda self, options: options.value), setter(options, "value"), options


@changing
def list_inside_an_argument():
    inner = [0]
    return adding(lambda self, outer: outer[0][0]), lambda value: inner.insert(0, value), (inner,)


@changing
def function_that_is_an_argument():
    return adding(lambda self, read: read()), set_global, read_global


@changing
def method_replaced_on_the_class():
    kernel = adding(None)
    return kernel, lambda value: setattr(type(kernel), "amount", lambda self: value)


@changing
def method_replaced_on_the_object():
    kernel = adding(lambda self: 0)
    return kernel, lambda value: value and setattr(kernel, "amount", lambda: value)


@changing
def method_replaced_on_a_base():
    base = type(adding(None))

    class Derived(base):
        def amount(self):
            return super().amount()

    return Derived(), lambda value: setattr(base, "amount", lambda self: value)


@changing
def code_that_is_reloaded():
    kernel = adding(lambda self: 0)
    function = type(kernel).amount
    return kernel, lambda value: setattr(function, "__code__", eval(f"lambda _: {value}").__code__)


@changing
def attribute_lookup():
    def look(self, name):
        return AMOUNT if name == "value" else object.__getattribute__(self, name)

    return adding(lambda self: self.value, value=0, __getattribute__=look), set_global


@changing
def subclass_of_a_built_in():
    class Biased(type(mr.cast)):
        def run(
            self, context, outputs, inputs, dtype, scale=1, bias=0, scope="global", normalized=False
        ):
            super().run(context, outputs, inputs, dtype, bias=AMOUNT)

        def setup(self, context, inputs, dtype, scale=1, bias=0, scope="global", normalized=False):
            return super().setup(context, inputs, dtype)

    return Biased(), set_global, "float32"


class Promising(Add):
    repeatable = True
    run = Add.run

    def amount(self):
        return int(np.sqrt(self.value**2))


@changing
def class_attribute_of_a_repeatable_kernel():
    kernel = type("Derived", (Promising,), {})()
    return kernel, setter(type(kernel), "value")


@changing
def subclass_of_a_repeatable_kernel():
    return adding(lambda self: TABLE["amount"], Promising), lambda value: TABLE.update(amount=value)


@pytest.fixture(params=["direct", "graph"])
def runner(request, fresh):
    """Makes a function that runs a kernel on zeros."""
    manager = fresh()

    def make(kernel, *args):
        if request.param == "direct":
            return lambda: kernel(manager.zeros(4), *args).numpy()
        graph = mr.Graph().upload("x", 4).call(kernel, "x", "y", *args).download("y")
        compiled = graph.compile(manager)
        return lambda: compiled.run([np.zeros(4, "float32")])["y"]

    return make


@pytest.mark.parametrize("name", CHANGING)
def test_a_change_is_seen(runner, name):
    kernel, change, *args = CHANGING[name]()
    change(0)
    run = runner(kernel, *args)
    for value in 0, 5, 7:
        if value:
            change(value)
        assert [run()[0] for _ in range(4)] == [value] * 4


def count_on_self(self):
    self.count = self.count + 1
    return self.count


@pytest.mark.parametrize(
    "amount",
    [
        count_on_self,
        lambda self: next(self.counter),
        lambda self: random.random(),
        lambda self: np.random.default_rng().random(),
        lambda self: time.perf_counter_ns() % 9_999_991,
    ],
)
def test_what_differs_at_each_call_does_so(runner, amount):
    run = runner(adding(amount, count=0, counter=itertools.count()))
    assert len({run()[0] for _ in range(6)}) == 6


def test_a_kernel_may_change_its_own_argument(runner):
    run = runner(adding(lambda self, stack: stack.pop()), [4, 3, 2, 1])
    assert [run()[0] for _ in range(4)] == [1, 2, 3, 4]


def test_a_kernel_may_read_a_tensor_or_an_event_on_the_host(runner):
    class Reading(Add):
        def run(self, context, outputs, inputs, *args):
            try:
                outputs[0].fill(inputs[0].numpy()[0] + 1)
            except RuntimeError:
                outputs[0].fill(-1)

    class Watching(Add):
        def run(self, context, outputs, inputs, *args):
            event = context.compile(SOURCE).add(4, inputs[0], outputs[0], 1, local_size=1)
            assert event.command_type

    for run in runner(Reading()), runner(Watching()):
        assert [run()[0] for _ in range(4)] == [1] * 4


def test_objects_of_one_class_are_told_apart(runner):
    @dataclasses.dataclass
    class Fixed(Add):
        value: float

        def amount(self):
            return self.value

    runs = [runner(Fixed(value)) for value in (1, 2)]
    assert [run()[0] for run in runs for _ in range(3)] == [1, 1, 1, 2, 2, 2]


def test_setup_sees_changes_in_direct_calls(manager):
    class Sized(mr.Kernel):
        def setup(self, context, inputs):
            return mr.Requirements(mr.Layout(self.size, "float32"))

        def run(self, context, outputs, inputs):
            outputs[0].fill(1)

    kernel, x = Sized(), manager.zeros(1)
    for kernel.size in 2, 2, 2, 3:
        assert kernel(x).shape == (kernel.size,)


def test_a_direct_call_may_ask_which_tensors_it_has(manager):
    class Same(Add):
        def run(self, context, outputs, inputs, *args):
            outputs[0].fill(int(inputs[0] is inputs[1]))

    class Where(Add):
        def run(self, context, outputs, inputs, *args):
            outputs[0].fill(inputs[0].offset)

    a, b = manager.zeros((2, 64))
    assert [Same()([a, x])[0].item() for x in (b, b, b, a)] == [0, 0, 0, 1]
    assert [Where()(x)[0].item() for x in (a, a, a, b)] == [0, 0, 0, 256]


def test_one_kernel_may_tell_a_later_one_what_to_do(manager):
    later = adding(lambda self: self.value, value=0)
    earlier = adding(lambda self: setattr(later, "value", later.value + 1) or 0)
    graph = mr.Graph().upload("x", 1).call(earlier, "x", "x").call(later, "x", "x").download("x")
    compiled = graph.compile(manager)
    assert [compiled.run([np.zeros(1, "float32")])["x"][0] for _ in range(3)] == [1, 2, 3]


class Ordinary(Add):
    def __init__(self):
        self.sides = 1, 2

    @property
    def first(self):
        return self.sides[0]

    @staticmethod
    def halved(value):
        return np.float32(math.ceil(value / 2))

    def run(self, context, outputs, inputs, *args):
        if inputs[0].dtype != np.float32 or self.sides is None:
            raise mr.DTypeError(f"not {inputs[0].dtype}")
        if not all(side > 0 for side in inputs[0].shape):
            raise ValueError("it is empty")
        super().run(context, outputs, inputs, *args)

    def amount(self):
        return self.halved(self.first * max([side * self.first for side in self.sides]))


@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        (Add(), ()),
        (Ordinary(), ()),
        (type("Derived", (Promising,), {"value": 1})(), ()),
        (type("Empty", (type(mr.cast),), {})(), ("float32", 1, 1)),
    ],
    ids=["plain", "ordinary", "promising", "subclass of a built-in"],
)
def test_the_python_of_a_plain_kernel_does_not_run_again(runner, kernel, args):
    run, called = runner(kernel, *args), []
    run(), run()
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code))
    try:
        result = run()
    finally:
        sys.setprofile(None)
    assert (result == 1).all()
    assert called
    assert kernel.run.__code__ not in called


# What a graph must get right, or refuse.


class Bump(mr.Kernel):
    def setup(self, context, inputs):
        return mr.Requirements([])

    def run(self, context, outputs, inputs):
        context.compile(SOURCE).bump(inputs[0].size, inputs[0], local_size=1)


class LoudBump(Bump):
    def run(self, context, outputs, inputs):
        self.ran = True
        super().run(context, outputs, inputs)


@pytest.mark.parametrize("bump", [Bump(), LoudBump()], ids=str)
@pytest.mark.parametrize("written", "xabcd")
@pytest.mark.parametrize("result", ["download", "keep"])
def test_a_kernel_that_writes_its_input_changes_only_that(any_manager, bump, written, result):
    graph = mr.Graph().upload("x", 256).call(Add(), "x", "a").call(Add(), "x", "b")
    graph.call(mr.concat, ["a", "b"], "c").copy("c", "d").call(bump, written, [])
    compiled = getattr(graph, result)(list("abcd")).compile(any_manager)
    for _ in range(2):
        for id, values in compiled.run([np.zeros(256, "float32")]).items():
            assert (np.asarray(values) == 1 + (id == written)).all()


def test_a_concat_that_nothing_reads_is_harmless(manager):
    graph = mr.Graph().upload("x", 256).download("x").call(Add(), "x", "a").call(Add(), "x", "b")
    compiled = graph.call(mr.concat, ["a", "b"], "c").compile(manager)
    assert_same(compiled.run([x := np.ones(256, "float32")])["x"], x)


def test_a_smaller_input_never_gives_an_earlier_runs_rows(any_manager):
    graph = mr.Graph().upload("x", (5, 2), or_smaller=True)
    graph.call(adding(Add.amount, takes_any_size=True), "x", "y").download("y")
    compiled = graph.compile(any_manager)
    for shape in (2, 2), (5, 1), (2, 2):
        assert (compiled.run([np.full((5, 2), 41, "float32")])["y"] == 42).all()
        for run in compiled.run, compiled.submit:
            with pytest.raises(mr.ArgumentError, match=r"Adding 'x' -> 'y'.*smaller input"):
                run([np.zeros(shape, "float32")])


def test_writing_a_constants_id_is_refused(manager):
    piece = mr.Graph().copy("in", "out")
    for write in (
        lambda graph: graph.copy("new", "state"),
        lambda graph: graph.copy("new", ["other", "state"]),
        lambda graph: graph.call(Add(), "new", "state"),
        lambda graph: graph.upload("state", 1),
        lambda graph: graph.include(piece, {"in": "new", "out": "state"}),
    ):
        graph = mr.Graph().constant("state", manager.zeros(1)).call(Add(), "state", "new")
        with pytest.raises(mr.ArgumentError, match=r"instruction 2 .* writes 'state'"):
            write(graph).compile(manager)


@pytest.mark.parametrize(
    "returned",
    [
        lambda x, outputs: x.reshape(2, 2),
        lambda x, outputs: [x],
        lambda x, outputs: {"y": x[::-1]},
        lambda x, outputs: mr.cast(x, "float32"),
        lambda x, outputs: outputs.__setitem__(0, x),
        lambda x, outputs: outputs[0][::-1],
        lambda x, outputs: outputs[0][1:],
        lambda x, outputs: np.zeros(x.shape),
    ],
)
def test_a_run_that_returns_its_result_is_refused(runner, returned):
    run = lambda self, context, outputs, inputs, *args: returned(inputs[0], outputs)  # noqa: E731
    with pytest.raises(mr.ArgumentError, match="not one of its outputs"):
        runner(adding(None, run=run))()


@pytest.mark.parametrize(
    "amount", [lambda self: "text", lambda self: time.ctime(), lambda self: 1 // 0]
)
def test_an_error_names_its_instruction(manager, amount):
    graph = mr.Graph().upload("x", 1).call(Add(), "x", "a").call(adding(amount), "a", "b")
    with pytest.raises((mr.ArgumentTypeError, ZeroDivisionError)) as caught:
        graph.compile(manager).run([np.zeros(1, "float32")])
    assert "Adding 'a' -> 'b'" in str([str(caught.value), getattr(caught.value, "__notes__", "")])


@pytest.mark.parametrize("shape", [(64, 64), [(64, 64)]], ids=["tensor", "batch"])
@pytest.mark.parametrize("how", ["run", "submit"])
def test_graphs_of_two_managers_may_read_each_others_tensors(fresh, shape, how):
    managers, done = [fresh(), fresh()], []
    graph = mr.Graph().upload("x", shape).copy("x", "y").download("y")

    def work(compiled, other):
        x = other.zeros((64, 64))
        if isinstance(shape, list):
            x = mr.Batch.from_arrays(other, [x.numpy()])
        for _ in range(200):
            results = getattr(compiled, how)([x])
            done.append(np.any((results if how == "run" else results.wait())["y"]))

    threads = [
        threading.Thread(target=work, args=(graph.compile(own), other), daemon=True)
        for own, other in (managers, managers[::-1])
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert done == [False] * 400


def test_a_change_to_the_class_or_to_a_helpers_defaults_is_seen(manager):
    def amount(value=1):
        return value

    class OfClass(mr.Kernel):
        value = 1

        def setup(self, context, inputs):
            return mr.Requirements(inputs[0])

        def run(self, context, outputs, inputs):
            outputs[0].fill(__class__.value)

    class OfDefault(OfClass):
        def run(self, context, outputs, inputs):
            outputs[0].fill(amount())

    tensor, kernels = manager.zeros(1), (OfClass(), OfDefault())
    for value in 1, 1, 1, 2:
        if value == 2:
            OfClass.value, amount.__defaults__ = 2, (2,)
        assert [kernel(tensor).item() for kernel in kernels] == [value, value]
