"""`manager.capture`: what it promises, and random functions, captured against eager."""

import collections
import contextlib
import dataclasses
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import TEXTURE, assert_same

import memruntime as mr
from memruntime.capture.function import MOST_RECORDINGS
from memruntime.capture.replay import Replay
from memruntime.device import driver
from memruntime.errors import CaptureError

VOLUME = "global.texture-3d"
PRESETS = ["", "gpu,eager", "plain", "amd", "shared_images=0"]
SOURCE = """
#define I get_global_id(0)
#define AT (int2)(get_global_id(0), get_global_id(1))
kernel void add(global const float *x, global float *y, float amount) { y[I] = x[I] + amount; }
kernel void sum(global const float *a, global const float *b, global float *y) { y[I] = a[I] - b[I]; }
kernel void bump(global float *x, int amount) { x[I] += amount; }
kernel void vector(global float4 *x, float4 value) { x[I] = value; }
kernel void shift(read_only image2d_t x, write_only image2d_t y, float amount) {
    write_imagef(y, AT, read_imagef(x, AT) + amount);
}
kernel void mirror(read_only image2d_t x, write_only image2d_t y) {
    write_imagef(y, AT, read_imagef(x, (int2)(get_image_width(x) - 1 - AT.x, AT.y)));
}
kernel void back(read_only image3d_t x, global float *y) {
    int4 at = (int4)(AT, get_global_id(2), 0), size = get_image_dim(x);
    y[((size.z - 1 - at.z) * size.y + at.y) * size.x + at.x] = read_imagef(x, at).x;
}
"""


@pytest.fixture(params=PRESETS, ids=lambda paths: paths or "default")
def each_manager(request, managers):
    return managers(request.param)


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, shape).astype("float32")


def plus(x, amount):
    y = x.manager.empty(x.shape)
    x.manager.compile(SOURCE).add(x.size, x, y, amount, local_size=1)
    return y


def shifted(x, amount, larger=False):
    y = x.manager.empty(x.shape, scope=TEXTURE)
    program = x.manager.compile(SOURCE, larger_images=larger)
    program.shift(y.extent, x, y, amount, local_size=(1, 1))
    return y


def bump(x, amount):
    return x.manager.compile(SOURCE).bump(x.size, x, amount, local_size=1)


def counted(manager, function, **options):
    """The captured function, and a list that grows whenever its Python runs."""
    calls = []

    def counting(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    counting.__signature__ = inspect.signature(function)
    return manager.capture(counting, **options), calls


def live_bytes(manager):
    return manager.allocator().stats().requested_bytes


# Recording once.


def test_it_records_once_for_each_kind_of_arguments(each_manager):
    manager, host = each_manager, numbers(5, 3, 3)
    fast, calls = counted(manager, lambda x, amount=1.0: plus(mr.cast(x, "float32"), amount))
    stack = manager.asarray(host)
    for index in range(5):
        assert_same(fast(stack[index]).numpy(), host[index] + 1)
    assert len(calls) == 1
    others = stack, stack[0].T, manager.asarray(host[0], "int32"), stack[0].copy(TEXTURE)
    for count, x in enumerate(others * 2):
        assert_same(fast(x).numpy(), x.numpy().astype("float32") + 1)
        assert len(calls) == 2 + min(count, 3)


def test_plain_values_that_compare_equal_are_told_apart(manager):
    fast = manager.capture(lambda value: repr(value))
    values = 1, 1.0, True, np.float32(1), 0.0, -0.0, (1,), [1], (1.0,), {1: 2}, {True: 2}, "1", None
    for value in (*values, float, np.dtype("f8"), {len: 1}) * 2:
        assert fast(value) == fast(value=value) == repr(value)
    with pytest.raises(CaptureError, match="cannot take this set"):
        fast({1})


def test_it_is_a_decorator_of_functions_and_methods(manager):
    class Model:
        def __init__(self, amount):
            self.amount = amount

        @manager.capture(variables=["extra"])
        def forward(self, x, extra):
            """Adds."""
            return plus(plus(x, self.amount), extra)

    twice = manager.capture(lambda x: plus(x, 2))
    x, models = manager.zeros(3), [Model(1), Model(2)]
    for extra in range(3):
        assert [each.forward(x, extra)[0].item() for each in models] == [1 + extra, 2 + extra]
    assert (Model.forward.__name__, Model.forward.__doc__) == ("forward", "Adds.")
    assert manager.capture()(twice)(x)[0].item() == 2


def test_a_function_that_asks_where_its_argument_lies_gets_the_truth(manager):
    stack = manager.asarray(host := numbers(4, 2))
    asks = manager.capture(lambda x: plus(x, x[1:].offset))
    looks_past = manager.capture(lambda x: x.storage.view((2,), "float32").copy())
    for index in 1, 2, 3, 1:
        assert_same(asks(stack[index]).numpy(), host[index] + 8 * index + 4)
        assert_same(looks_past(stack[index]).numpy(), host[0])


def test_old_recordings_are_dropped_with_their_memory(fresh):
    manager = fresh(paths="gpu")
    fast, calls = counted(manager, lambda x: shifted(shifted(x, 1), 1).copy("global"))
    stack = manager.zeros((2 * MOST_RECORDINGS, 1, 4))
    for height in range(2, 2 * MOST_RECORDINGS):
        for x in stack[:height], stack[:1]:
            assert (fast(x.copy(TEXTURE)).numpy() == 2).all()
    assert len(calls) == 2 * MOST_RECORDINGS - 1  # the one in steady use has stayed
    assert fast.arena_bytes == 2 * 16
    fast(stack[:2].copy(TEXTURE))
    assert len(calls) == 2 * MOST_RECORDINGS


# Arguments, state and results.


def test_host_arrays_are_uploaded_at_each_call(each_manager):
    fast, calls = counted(each_manager, lambda pair: mr.concat([pair["a"], plus(pair["b"][0], 1)]))
    for seed in range(3):
        a, b = numbers(2, 3, 4, seed=seed)
        assert_same(fast({"a": a[::-1], "b": [b]}).numpy(), np.concatenate([a[::-1], b + 1]))
    assert len(calls) == 1


def test_each_asarray_of_a_host_argument_is_a_tensor_of_its_own(each_manager):
    def function(host):
        first = each_manager.asarray(host)
        first[:2] = 9
        return first, each_manager.asarray(host)

    fast = each_manager.capture(function)
    for seed in range(3):
        first, second = fast(host := numbers(4, seed=seed))
        assert_same(first.numpy(), np.array([9, 9, *host[2:]], "float32"))
        assert_same(second.numpy(), host)


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_batches_are_arguments_and_results(each_manager, scope):
    def function(batch):
        doubled = mr.cast(batch, "float32", scale=2, scope=scope)
        batch[0].fill(1)
        return doubled, batch

    (fast, calls), results = counted(each_manager, function), []
    for seed in range(4):
        hosts = [numbers(3, 5, 4, seed=seed), numbers(2, 7, 4, seed=seed)]
        batch = mr.Batch.from_arrays(each_manager, hosts, scope)
        results.append((hosts, batch, *fast(batch)))
    for hosts, batch, doubled, returned in results:
        assert returned.storage is batch.storage and doubled[0].scope == scope
        assert_same(batch[0].numpy(), np.ones_like(hosts[0]))
        for found, host in zip(doubled.numpy(), hosts, strict=True):
            assert_same(found, 2 * host)
    assert len(calls) == 1


def test_a_batch_or_a_method_beside_views_records_once(manager):
    class Scaler:
        @manager.capture
        def more(self, x, amount):
            return plus(x, amount)

    scaler, stack = Scaler(), manager.asarray(host := numbers(5, 32))
    batch = mr.Batch.from_arrays(manager, [host[0]])
    fast, calls = counted(manager, lambda batch, row, step: mr.concat([batch[0], step(row, 1)]))
    for index in range(5):
        found = fast(batch, stack[index], scaler.more).numpy()
        assert_same(found, np.concatenate([host[0], host[index] + 1]))
    assert len(calls) == 1
    varying = manager.capture(scaler.more, variables=["amount"])
    assert_same(varying(stack[0], 2.0).numpy(), host[0] + 2)


def test_an_object_takes_its_recordings_with_it(fresh):
    manager = fresh(limit="4MiB")

    class Layer:
        def __init__(self, value):
            self.weights = manager.empty(1 << 18).fill(value)

        @manager.capture
        def first(self, count):
            return self.weights[:count].copy()

    for value in range(10):
        layer = Layer(value)
        assert layer.first(2).numpy().tolist() == [value] * 2
        result, timings = layer.first.timed(2)
        assert result.numpy().tolist() == [value] * 2 and len(timings) == 1
    del layer, result
    assert manager.allocator().stats().requested_bytes == 0


def test_a_bound_method_does_not_keep_its_object(fresh):
    manager = fresh()

    class Model:
        def __init__(self):
            self.state = manager.zeros(1000)

        def step(self):
            runs.append(1)
            manager.compile(SOURCE).bump(1000, self.state, 1)

        fast = manager.capture(step)

    call, runs = manager.capture(lambda method: method()), []
    for name in "step", "fast":
        model = Model()
        for _ in range(3):
            call(getattr(model, name))
        assert model.state[0] == 3
    del model
    assert (len(runs), manager.allocator().stats().requested_bytes) == (2, 0)


def test_equal_objects_that_differ_inside_are_told_apart(manager):
    @dataclasses.dataclass(frozen=True)
    class Layer:
        amount: object
        state: object = dataclasses.field(compare=False)

    class Named:
        __eq__, __hash__ = lambda self, other: True, lambda self: 0

        def __init__(self, amount, state):
            self.amount, self.state = amount, state

    def step(layer):
        runs.append(layer.amount)
        manager.compile(SOURCE).bump(4, layer.state, 1)

    class Slotted:
        __slots__ = ("amount", "state")
        __eq__, __hash__, __init__ = Named.__eq__, Named.__hash__, Named.__init__

    fast, states = manager.capture(step), [manager.zeros(4), manager.zeros(4)]
    for kind in Named, Slotted, Layer:
        runs, layers = [], [kind(1, states[0]), kind(1, states[1]), kind(1.0, states[1])]
        for layer in layers * 2:
            fast(layer)
        assert list(map(type, runs)) == [int, int, float]
    fast(Layer(1, states[0]))
    assert (len(runs), states[0][0].item(), states[1][0].item()) == (3, 7, 12)
    for extra in {1}, (cycle := []):
        cycle.append(cycle)
        fast(Layer(2, states[0]))
        held = dataclasses.make_dataclass("Held", [], bases=(Layer,), frozen=True)(2, states[0])
        vars(held)["extra"] = extra
        fast(held)
    assert states[0][0] == 11
    with pytest.raises(CaptureError, match="cannot take this Layer"):
        fast(Layer(np.ones(1), states[0]))


def test_a_method_counts_by_its_object_as_that_would(manager):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Option:
        amounts: object = dataclasses.field(compare=False)

        def first(self):
            runs.append(1)
            return float(self.amounts[0])

    x, runs = manager.zeros(4), []
    by_method = manager.capture(lambda method: plus(x, method()))
    by_object = manager.capture(lambda option: plus(x, option.first()))
    for amount in 1, 2, 1:
        assert by_method(Option([amount]).first)[0] == amount
    assert len(runs) == 2
    for option in [Option(np.full(1, amount)) for amount in (1, 2, 3)]:
        assert by_method(option.first)[0] == by_object(option)[0] == option.amounts[0]


def test_subclasses_of_containers_stay_what_they_are(manager):
    class Options(dict):
        __getattr__ = dict.__getitem__

    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    def function(options):
        y = plus(options.x, options.amount)
        return Pair(y, collections.Counter(y=2)), collections.defaultdict(list, y=y)

    fast = manager.capture(function)
    for seed in range(3):
        pair, table = fast(Options(x=manager.asarray(host := numbers(4, seed=seed)), amount=3))
        assert_same(table["y"].numpy(), host + 3)
        assert (type(pair), pair[1].most_common(), table["new"]) == (Pair, [("y", 2)], [])


def test_slices_and_buffers_are_arguments(manager):
    data, runs = bytearray(b"abcd"), []
    fast = manager.capture(lambda host, part: runs.append(1) or manager.asarray(host)[part])
    for given in data, memoryview(data), data:
        data[1] += 1
        assert fast(given, slice(1, 3)).numpy().tobytes() == data[1:3]
    assert len(runs) == 1


def test_a_variable_without_a_keyword_has_its_default(manager):
    def function(x, unused=None, amount=2.0, /):
        return plus(x, amount)

    fast, x = manager.capture(function, variables=["amount"]), manager.zeros(4)
    assert [fast(x)[0].item(), fast(x, None, 5)[0].item(), fast(x)[0].item()] == [2, 5, 2]


def test_host_arrays_stay_apart_from_their_uploads_at_any_depth(each_manager):
    manager, bump = each_manager, each_manager.compile(SOURCE).bump
    inner = manager.capture(lambda host: bump(4, host, 1) and host)

    def function(host):
        returned, copied = inner(host), host.copy()
        bump(4, manager.asarray(returned), 10)
        returned[0] = copied[1] = 5
        bump(4, manager.asarray(copied), 100)
        batch = mr.Batch.from_arrays(manager, [host, copied[:2]])
        return manager.asarray(host), returned, manager.asarray(copied), *batch

    fast = manager.capture(function)
    nested = manager.capture(lambda host: fast(host))
    for seed in range(3):
        host = numbers(4, seed=seed)
        for got, expected in zip(fast(host) + nested(host), function(host) * 2, strict=True):
            assert_same(got.numpy(), expected.numpy())


def test_a_pyopencl_array_is_refused_by_name(manager):
    with pytest.raises(CaptureError, match="cannot take this Array"):
        manager.capture(lambda x: x)(manager.zeros(4).to_pyopencl())


def test_uploads_inside_have_the_values_of_their_moment(each_manager):
    outside = np.zeros(3, "float32")

    def function():
        staging = np.ones(3, "float32")
        first = each_manager.asarray(staging)
        staging += 1
        return mr.concat([first, each_manager.asarray(staging), each_manager.asarray(outside)])

    fast = each_manager.capture(function)
    for _ in range(3):
        outside += 5
        assert_same(fast().numpy(), function().numpy())


def test_state_is_read_and_written_in_place(each_manager):
    state = each_manager.zeros((2, 4, 4))

    @each_manager.capture
    def step():
        bump(state[0], 1)
        state[1] = shifted(state[0].view(scope=TEXTURE), 1)

    for count in range(1, 5):
        assert step() is None
        assert state[:, 0, 0].numpy().tolist() == [11 * count - 10, 11 * count - 9]
        bump(state, 10)
    state.storage.release()
    with pytest.raises(mr.StateError, match="released"):
        step()


def test_results_are_the_callers_to_keep(each_manager):
    Pair = collections.namedtuple("Pair", "whole part")

    @each_manager.capture
    def fast(x):
        y = shifted(x, 1)
        return {"pair": Pair(y, y[1:, ::2]), "list": [plus(y.view(scope="global"), 1), 7]}

    hosts = [numbers(3, 4, 4, seed=seed) for seed in range(4)]
    results = [fast(each_manager.asarray(host, scope=TEXTURE)) for host in hosts]
    fast.close()
    for host, result in zip(hosts, results, strict=True):
        assert_same(result["list"][0].numpy(), host + 2)
        assert (result["list"][1], result["pair"].whole.scope) == (7, TEXTURE)
        result["pair"].part.fill(0)
        host[1:, ::2] = -1
        assert_same(result["pair"].whole.numpy(), host + 1)


def test_views_of_arguments_and_of_state_stay_views(each_manager):
    state, stack = each_manager.zeros(4), each_manager.zeros((3, 4))
    fast = each_manager.capture(lambda x: (x, x[::-2], state[1:]))
    for index in 1, 2, 0:
        same, part, of_state = fast(row := stack[index])
        assert same is row
        assert (part.storage, part.layout) == (stack.storage, row[::-2].layout)
        assert (type(part), of_state.storage) == (type(row), state.storage)


def test_arguments_may_overlap_each_other_and_the_state(each_manager):
    host = numbers(40)
    state = each_manager.asarray(host)

    @each_manager.capture
    def fast(a, b):
        mr.concat([a[4:], a[:4]], out=b)
        mr.concat([state[4:8], b[:4]], out=a)

    for a, b in (16, 32), (16, 32), (16, 18), (16, 16), (2, 30), (30, 2), (16, 32):
        fast(state[a : a + 8], state[b : b + 8])
        host[b : b + 8] = np.roll(host[a : a + 8], 4)
        host[a : a + 8] = np.concatenate([host[4:8], host[b : b + 4]])
        assert_same(state.numpy(), host)
        fast(each_manager.zeros(8), each_manager.zeros(8))


def test_a_launch_that_eager_code_may_not_make_is_refused_at_a_replay_too(manager):
    program, x = manager.compile(SOURCE), manager.zeros(1024)
    fast = manager.capture(lambda a, b: program.add(a.size, a, b, 1))
    for _ in range(3):
        fast(x[:512], x[512:]).wait()
        with pytest.raises(mr.ArgumentError, match="overlaps"):
            fast(x[:512], x[256:768])
    assert_same(x.numpy(), np.repeat(np.float32([0, 1]), 512))


def test_a_launch_may_wait_for_an_earlier_one(manager):
    program, x = manager.compile(SOURCE), manager.zeros(2)
    fast = manager.capture(lambda: program.bump(2, x, 1, wait_for=[bump(x, 1)]))
    fast(), fast()
    assert x[0].item() == 4


def test_a_function_that_fails_records_nothing(manager):
    failures, x = [ZeroDivisionError()], manager.zeros(2)

    @manager.capture
    def fast(x):
        y = plus(x, 1)
        if failures:
            raise failures.pop()
        return y

    with pytest.raises(ZeroDivisionError):
        fast(x)
    assert plus(x, 3)[0].item() == 3
    assert fast(x)[0].item() == 1


# Variables.


def test_variables_change_with_no_new_recording(each_manager):
    program, state = each_manager.compile(SOURCE), each_manager.zeros(4)
    inner = each_manager.capture(lambda x, by: bump(x, by), variables=["by"])

    def function(step, *, rate=0.5):
        program.vector(1, y := each_manager.empty(4), (step, rate, 0, step))
        inner(state, step)
        return plus(y, rate), step

    fast, calls = counted(each_manager, function, variables=["step", "rate"])
    for step in range(5):
        y, returned = fast(np.int64(step), rate=step) if step % 2 else fast(step)
        rate = step if step % 2 else 0.5
        assert (y.numpy().tolist(), returned) == ([step + rate, 2 * rate, rate, step + rate], step)
    assert (len(calls), state[0].item()) == (1, 10)
    for wrong in 1.5, 1 << 40, "1", None:
        with pytest.raises((mr.ArgumentError, mr.ArgumentTypeError)):
            fast(wrong)
    fast(1)
    assert state[0].item() == 11
    with pytest.raises(mr.ArgumentError, match="'steps' is no parameter"):
        each_manager.capture(function, variables=["steps"])


USES_OF_A_VARIABLE = [
    lambda x, n: n + 1,
    lambda x, n: 2 * n,
    lambda x, n: 1 if n else 2,
    lambda x, n: n == 1,
    lambda x, n: n in (1, 2),
    lambda x, n: x[n],
    lambda x, n: x[:n],
    lambda x, n: x.manager.empty(n),
    lambda x, n: x.manager.empty((n, 2)),
    lambda x, n: x.reshape(n, -1),
    lambda x, n: x.fill(n),
    lambda x, n: x.manager.asarray([n]),
    lambda x, n: mr.cast(x, "float32", scale=n),
    lambda x, n: x.manager.compile(SOURCE).bump(n, x, 1),
    lambda x, n: range(n),
    lambda x, n: np.float32(n),
    lambda x, n: np.ones(2) * n,
    lambda x, n: f"{n}",
]


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}:"


@pytest.mark.parametrize("function", USES_OF_A_VARIABLE)
def test_python_may_not_use_a_variable(manager, function):
    with pytest.raises(CaptureError, match="'n' is a variable") as caught:
        manager.capture(function, variables=["n"])(manager.zeros(4), 1)
    assert line_of(function) in str(caught.value)


def test_nor_may_it_catch_that_refusal(manager):
    def function(n):
        with contextlib.suppress(Exception):
            range(n)

    with pytest.raises(CaptureError, match="'n' is a variable"):
        manager.capture(function, variables=["n"])(1)


# Refusals.


def test_a_generator_is_refused(manager):
    state = manager.zeros(4)
    with pytest.raises(CaptureError, match="yet to be done"):
        manager.capture(lambda: (state.fill(n) for n in range(2)))()


HOST_USES = [
    lambda x: x.numpy(),
    lambda x: np.asarray(x),
    lambda x: float(x[0]),
    lambda x: x[0] == 0,
    lambda x: mr.copy(np.empty(4, "float32"), x),
    lambda x: mr.copy_async(np.empty(4, "float32"), x),
    lambda x: pickle.dumps(x),
    lambda x: x.map().__enter__(),
    lambda x: x.handle().__enter__(),
    lambda x: x.to_pyopencl(),
    lambda x: np.from_dlpack(x, device="cpu"),
    lambda x: bump(x, 1).profile,
]


@pytest.mark.parametrize("use", HOST_USES)
@pytest.mark.parametrize("what", ["argument", "temporary", "state"])
def test_the_host_may_not_see_a_tensor(manager, use, what):
    state = manager.zeros(4)
    fast = manager.capture(lambda x: use({"argument": x, "state": state}.get(what, x.copy())))
    for _ in range(2):
        with pytest.raises(CaptureError) as caught:
            fast(manager.zeros(4))
        assert line_of(use) in str(caught.value)
    assert not state.numpy().any()


@pytest.mark.parametrize("use", [lambda x, n: x.numpy(), lambda x, n: n + 1])
def test_catching_a_refusal_does_not_help(manager, use):
    def function(x, n):
        with contextlib.suppress(Exception):
            use(x, n)

    with pytest.raises(CaptureError):
        manager.capture(function, variables=["n"])(manager.zeros(4), 1)


def test_nothing_may_be_kept(manager):
    kept, x = [], manager.zeros(4)
    for function in (
        lambda x: kept.append(x.copy()),
        lambda x: kept.append(y := x.copy()) or y,
        lambda x: collections.deque([x.copy()]),
    ):
        with pytest.raises(CaptureError, match="a temporary is kept") as caught:
            manager.capture(function)(x)
        assert line_of(function) in str(caught.value)
    with pytest.raises(CaptureError, match="an argument is kept"):
        manager.capture(lambda x: kept.append(x))(x)
    for each in kept:
        with pytest.raises(mr.StateError):
            each.numpy()


def test_changes_that_the_caller_would_miss_are_refused(manager, fresh):
    x, other = manager.zeros(4), fresh().zeros(4)
    for function, argument, message in (
        (lambda cache: cache.append(x.copy()), [], "changes a list or dict"),
        (lambda state: state.update(h=plus(state["h"], 1)), {"h": x}, "changes a list or dict"),
        (lambda host: mr.copy(host, x), np.ones(4, "float32"), "writing to a host array"),
        (lambda host: host.copy_from(x), np.ones(4, "float32"), "writing to a host array"),
        (lambda host: plus(host[:2].fill(0), 1), np.ones(4, "float32"), "writing to a host array"),
        (lambda host: manager.asarray(host, "float32"), np.ones(4), "converting a host array"),
        (lambda _: manager.capture(lambda h: h.fill(0))(np.ones(4)), x, "writing to a host array"),
        (lambda x: x.storage.release(), x, "releasing an argument"),
        (lambda x: other.fill(1), x, "another manager"),
        (lambda x: x.copy_from(other), x, "another manager"),
    ):
        with pytest.raises(CaptureError, match=message) as caught:
            manager.capture(function)(argument)
        assert line_of(function) in str(caught.value)
    assert other.fill(2)[0].item() == 2
    with pytest.raises(mr.ArgumentError, match="another manager"):
        manager.capture(lambda x: x)(other)


def test_an_inner_function_may_not_change_its_list_either(manager):
    inner = manager.capture(lambda found, x: found.append(x))
    with pytest.raises(CaptureError, match="changes a list or dict"):
        manager.capture(lambda x: inner([], x))(manager.zeros(4))


def test_a_container_with_attributes_is_refused(manager):
    class Layers(list):
        pass

    class Slotted(dict):
        __slots__ = ("rate",)

    layers, first = Layers([manager.zeros(4)]), manager.capture(lambda each: plus(each[0], 1))
    assert first(layers)[0] == 1
    layers.rate = 5
    with pytest.raises(CaptureError, match="Layers, a list with attributes"):
        first(layers)
    with pytest.raises(CaptureError, match="Slotted, a dict with attributes"):
        manager.capture(Slotted)()


# Memory.


def chain(x, length=12, larger=False):
    for _ in range(length):
        x = shifted(x, 1, larger)
    return x.copy("global")


def test_temporaries_share_memory_by_lifetime(each_manager):
    fast = each_manager.capture(chain)
    for side in 32, 16, 32:
        host = numbers(side, 64, 4)
        assert_same(fast(each_manager.asarray(host, scope=TEXTURE)).numpy(), host + 12)
        assert 2 * host.nbytes <= fast.arena_bytes <= 2 * 32 * 64 * 16


@pytest.mark.parametrize("larger", [False, True])
def test_only_a_promise_lets_a_kernel_see_a_larger_image(fresh, larger):
    manager = fresh(paths="gpu")

    @manager.capture
    def shrinking(x):
        for side in range(x.shape[0], 0, -1):
            x = shifted(manager.zeros((side, side, 4), scope=TEXTURE), side, larger)
            total[side] = x.copy("global")[-1, -1]

    total = manager.zeros((9, 4))
    for side in 5, 8, 3, 8:
        shrinking(manager.empty(side))
        assert total[: side + 1, 0].numpy().tolist() == list(range(side + 1))
        total.fill(0)
    assert shrinking.arena_bytes == 16 * (64 + 2 * (64 if larger else sum(n * n for n in range(9))))


def test_a_wide_and_a_tall_image_do_not_make_a_huge_one(fresh):
    manager = fresh(paths="gpu")
    fast = manager.capture(lambda x: chain(x, 3, larger=True))
    for shape in [(1, 500, 4), (500, 1, 4)] * 2:
        host = numbers(*shape)
        assert_same(fast(manager.asarray(host, scope=TEXTURE)).numpy(), host + 3)
        assert fast.arena_bytes == 2 * host.nbytes


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_the_pool_does_not_keep_what_the_arena_has_outgrown(fresh, paths):
    def reserved_after(sides):
        manager = fresh(paths=paths)
        fast = manager.capture(
            lambda side: chain(manager.empty((side, side, 4), scope=TEXTURE), 2, True)[:0].shape
        )
        for side in sides:
            fast(side)
        manager.finish()
        return manager.allocator().stats().reserved_bytes

    assert reserved_after([*range(96, 257, 16), 128]) <= 1.1 * reserved_after([256])


def test_only_the_launches_whose_memory_changed_are_bound_again(fresh, monkeypatch):
    manager, bound, set_bytes = fresh(), [], driver.set_bytes
    state, total = manager.zeros(4), manager.zeros(4)

    @manager.capture
    def fast(x):
        for _ in range(5):
            bump(total, 1)
        bump(x, 1), bump(state, 1)

    xs = [manager.zeros(4) for _ in range(2)]
    fast(xs[0])
    monkeypatch.setattr(driver, "set_bytes", lambda *args: bound.append(set_bytes(*args)))
    fast(xs[1])
    assert len(bound) == 1
    exported = state.to_pyopencl()
    fast(xs[1]), fast(xs[1]), bound.clear(), fast(xs[1])
    assert len(bound) == 1
    assert [each[0].item() for each in (total, *xs)] == [25, 1, 4]
    assert exported.get()[0] == 5


def test_a_warm_replay_asks_the_driver_only_to_launch(each_manager, monkeypatch):
    x = each_manager.zeros((8, 64, 4), scope=TEXTURE)
    fast = each_manager.capture(lambda x: shifted(shifted(shifted(x, 1), 1), 1))
    for _ in range(3):
        fast(x)
    before = each_manager.allocator().stats().driver_allocations
    fast(x)
    monkeypatch.setattr(driver, "set_bytes", None)
    fast(x)
    assert each_manager.allocator().stats().driver_allocations == before


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_dropping_or_closing_it_returns_its_memory(fresh, paths, no_collector):
    manager = fresh(paths=paths)
    gc.collect()
    fast, x = manager.capture(chain), manager.zeros((8, 8, 4), scope=TEXTURE)
    results = [weakref.ref(fast(x)) for _ in range(3)]
    assert live_bytes(manager) == x.nbytes + fast.arena_bytes
    fast.close()
    assert (live_bytes(manager), fast.arena_bytes) == (x.nbytes, 0)
    assert fast(x)[0, 0, 0].item() == 12
    del x
    assert live_bytes(manager) == fast.arena_bytes > 0
    del fast
    assert live_bytes(manager) == 0
    assert [each() for each in results] == [None] * 3


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_replays_follow_blocks_that_move(fresh, paths):
    manager, size = fresh(paths=paths, limit="1MiB"), 8192
    manager.empty(1 << 20, "uint8")
    padding = [manager.empty(size) for _ in range(20)]
    state, x = manager.zeros(size), manager.asarray(host := numbers(size))
    fast = manager.capture(lambda x: (bump(state, 1), plus(plus(plus(x, 1), 1), 1))[1])
    for count in range(1, 9):
        assert_same(fast(x).numpy(), host + 3)
        assert (state.numpy() == count).all()
        del padding[count % len(padding)]
        if count % 2:
            manager.empty(manager.limit - live_bytes(manager), "uint8")
        else:
            manager.allocator().trim()
    assert manager.allocator().stats().moved_bytes


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_temporaries_spill_as_those_of_eager_code_do(fresh, paths):
    manager, host = fresh(paths=paths, limit="256KiB", spill=True), numbers(16384)

    @manager.capture
    def fast(x):
        parts, program = [plus(x, amount) for amount in range(8)], manager.compile(SOURCE)
        for part in parts:
            program.sum(x.size, part, x, y := manager.empty(x.shape), local_size=1)
            x = y
        return x

    for _ in range(3):
        assert_same(fast(host).numpy(), host + 4)
    assert manager.allocator().stats().peak_reserved_bytes <= manager.limit


def test_running_out_of_memory_leaves_it_usable(fresh):
    manager = fresh(limit="256KiB")
    fast = manager.capture(lambda size: plus(plus(manager.zeros(size), 1), 1)[:2].copy())
    for size in 1000, 100_000, 1000, 30_000:
        with pytest.raises(mr.OutOfMemoryError) if size > 30_000 else contextlib.nullcontext():
            assert fast(size)[0].item() == 2


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_what_fits_eagerly_fits_captured(fresh, paths):
    manager, size = fresh(paths=paths, limit="768KiB"), 1 << 17

    def two_in_turn(value):
        few = manager.empty(size).fill(value)[:4].copy()
        result = manager.zeros(size)
        result[:4] = few
        return result

    fast = manager.capture(two_in_turn)
    first, second = (manager.capture(lambda: manager.empty(size).fill(3)[0].copy()) for _ in "12")
    for _ in range(2):
        assert fast(5).numpy().sum() == 20
        assert first().item() == second().item() == 3
    assert first().item() == 3 and first.arena_bytes > 0
    manager.empty(size)
    assert first.arena_bytes == 0


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_and_so_do_its_stand_ins_and_the_parts_of_a_concat(fresh, paths):
    manager, size = fresh(paths=paths, limit="1152KiB"), 1 << 17
    program, state = manager.compile(SOURCE), manager.zeros(size)

    def strided():
        manager.empty(size).fill(1)
        program.bump(size // 2, state[::2], 1)

    def joined():
        first = manager.zeros(4)
        manager.empty(size).fill(1)
        return mr.concat([first, manager.zeros(size // 2)])

    for function in strided, joined:
        fast = manager.capture(function)
        for _ in range(2):
            fast()
    assert state[:2].numpy().tolist() == [2, 0]


def test_and_the_images_that_its_buffers_gain(fresh):
    manager, shape = fresh(paths="gpu", limit="68KiB"), (32, 64, 4)
    source = "kernel void mark(write_only image2d_t t) { write_imagef(t, (int2)0, (float4)1); }"

    def function():
        mark = manager.compile(source).mark
        for rows in 32, 31, 30:  # one at a time, but the arena's Storage would keep all three
            mark(1, manager.zeros(shape)[:rows].view(scope=TEXTURE))

    function()
    fast = manager.capture(function)
    fast()
    assert fast.arena_bytes == 0


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_with_spill_small_temporaries_do_not_bring_large_ones_along(fresh, paths):
    manager, large = fresh(paths=paths, limit="640KiB", spill=True), 96 << 10

    def function():
        first, second = manager.empty(large).fill(1), manager.empty(large).fill(2)
        ends = first[:4].copy(), second[:4].copy()
        return mr.concat([plus(plus(each, 1), 1) for each in ends])

    fast = manager.capture(function)
    for _ in range(2):
        assert fast().numpy().tolist() == [3] * 4 + [4] * 4


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_dead_temporaries_are_not_spilled(fresh, paths):
    manager = fresh(paths=paths, limit="640KiB", spill=True)

    def in_turn():
        manager.empty(96 << 10).fill(1)
        parts = [manager.zeros(32 << 10) for _ in range(4)]
        return mr.concat([part[:1] for part in parts])

    for fast in map(manager.capture, (in_turn, lambda: manager.zeros(96 << 10)[:4].copy())):
        results = [fast(), fast()]
        manager.zeros(128 << 10)
    assert manager.traffic.downloaded_bytes == 0
    assert not any(result.numpy().any() for result in results)


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_a_small_call_after_a_large_one_does_not_fail_midway(fresh, paths):
    manager = fresh(paths=paths, limit="1MiB")
    count = manager.zeros(1)

    @manager.capture
    def fast(x, size):
        bump(count, 1)
        manager.compile(SOURCE).add(x.size, x, temporary := manager.zeros(size), 1)
        return temporary[:2].copy()

    fast(manager.zeros(4), 144 << 10)
    weights, x = manager.zeros(64 << 10), manager.zeros((128, 256))
    assert fast(x.T, x.size).numpy().tolist() == [1, 1]
    assert count.item() == 2 and weights.size


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize("kibibytes", range(896, 1600, 64))
def test_the_channel_that_pads_a_texture_counts_too(fresh, paths, kibibytes):
    manager = fresh(paths=paths, limit=kibibytes << 10)
    program = manager.compile(
        SOURCE + "kernel void look(read_only image2d_t a, write_only image2d_t b) {}"
    )

    def function(x):
        program.look(1, *(manager.empty((128, 128, 3), "float32", TEXTURE) for _ in "ab"))
        program.add(x.size, x[::-1], result := manager.empty(x.shape), 1)
        return result

    fast, x = manager.capture(function), manager.zeros(64 << 10)
    for call in function, fast, fast:
        assert (call(x).numpy() == 1).all()


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_a_large_argument_that_needs_no_copy_leaves_the_arena_in_use(fresh, paths, scope):
    manager = fresh(paths=paths, limit="1MiB")
    fast = manager.capture(lambda x: mr.cast(mr.resize(x, (2, 2)), "int8"))
    x = manager.zeros((192, 192, 4), "float32", scope)
    assert not fast(x).numpy().any() and fast.arena_bytes


def test_an_arena_is_no_leak(fresh, recwarn):
    manager = fresh(debug=True)
    fast = manager.capture(lambda: manager.zeros(100).fill(1).size)
    assert fast() == 100 and fast.arena_bytes
    manager.close()
    assert not recwarn


@pytest.mark.out_of_bounds
def test_debug_mode_guards_temporaries(fresh):
    manager = fresh(debug=True)
    program = manager.compile(SOURCE)
    fast = manager.capture(lambda: program.add(9, manager.zeros(9), manager.empty(8), 1))
    with pytest.raises(mr.CorruptionError, match="add"):
        fast()


def test_timings_name_each_command_and_its_line(each_manager):
    fast = each_manager.capture(lambda x: plus(x, 1).copy(TEXTURE))
    for _ in range(2):
        result, timings = fast.timed(each_manager.zeros((2, 4)))
        assert result[0, 0].item() == 1
        assert [each.instruction.split()[1].partition("(")[0] for each in timings] == [
            "add",
            "copy",
        ]
        assert all(each.instruction.startswith(__file__) and each.seconds >= 0 for each in timings)


def test_threads_share_a_function_beside_eager_work(each_manager):
    fast = each_manager.capture(lambda x, n: plus(chain(x, 3, True), n), variables=["n"])

    def work(thread):
        for step in range(20):
            host = numbers(2 + step % 3, 3 + thread % 2, 4, seed=step)
            x = each_manager.asarray(host, scope=TEXTURE)
            assert_same(fast(x, thread).numpy(), host + 3 + thread)
            assert_same(chain(x, 1).numpy(), host + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


# Random functions. Every tensor is float32, of shape (height, width, 4).


class Difference(mr.Kernel):
    def setup(self, context, inputs):
        return mr.Requirements(mr.Layout(inputs[0].shape, "float32"), inputs[0].nbytes)

    def run(self, context, outputs, inputs):
        program, between = context.compile(SOURCE), context.scratch(inputs[0].shape, "float32")
        program.add(between.size, inputs[0], between, 1, local_size=1)
        program.sum(between.size, between, inputs[1], outputs[0], local_size=1)


def random_function(manager, seed, state, wrap):
    inner = wrap(lambda x, n: plus(x, n)[::-1], variables=["n"])
    program = manager.compile(SOURCE)

    def function(a, b, n):
        rng, tensors = np.random.default_rng(seed), [*state, a, b]

        def pick(options):
            return options[rng.integers(len(options))]

        def some(height=None, width=None):
            """A tensor or a part of one, with these sides."""
            fitting = [
                t for t in tensors if t.shape[0] >= (height or 0) and t.shape[1] >= (width or 0)
            ]
            x = pick(fitting[-3:] if rng.random() < 0.6 else fitting)
            sides = [
                side or (most if rng.random() < 0.8 else int(rng.integers(1, most + 1)))
                for side, most in zip((height, width), x.shape, strict=False)
            ]
            top, left = (rng.integers(x.shape[i] - sides[i] + 1) for i in (0, 1))
            x = x[top : top + sides[0], left : left + sides[1]]
            return x[::-1] if rng.random() < 0.1 else x

        def buffer(x):
            return x if x.scope == "global" else x.view(scope="global")

        def texture(x):
            return x if x.scope == TEXTURE else pick([x.copy, x.view])(scope=TEXTURE)

        def mirror(x):
            y = manager.empty(x.shape, scope=TEXTURE)
            program.mirror(y.extent, texture(x), y, local_size=(1, 1))
            return y

        def through_volume(x):
            volume, y = x.copy(VOLUME), manager.empty(x.shape)
            program.back(volume.extent, volume, y, local_size=(1, 1, 1))
            return y

        def joined(x):
            parts = [x, *(some(None, x.shape[1]) for _ in range(rng.integers(3)))]
            return mr.concat(
                [plus(buffer(p), 1) if rng.random() < 0.5 else p for p in parts], 0, scope()
            )

        def scope():
            return pick(["global", TEXTURE])

        def like(x):
            return some(*x.shape[:2])

        operations = [
            lambda x: plus(buffer(x), pick([n, 2])),
            lambda x: shifted(texture(x), n),
            lambda x: shifted(shifted(texture(x), 1, True), n, True),
            lambda x: shifted(texture(x), 3, True),
            mirror,
            through_volume,
            joined,
            joined,
            lambda x: mr.concat([x, like(x)], 1, scope()),
            lambda x: mr.concat([x[1:], x[:1]], out=like(x)),
            lambda x: mr.cast(x, "float32", -1, 2, scope()),
            lambda x: mr.cast(x, "float32", bias=1, out=buffer(like(x))),
            lambda x: mr.resize(x, (3, pick([2, 8])), scope()),
            lambda x: Difference()([buffer(x), buffer(like(x))], out=pick([None, buffer(like(x))])),
            lambda x: (bump(buffer(x), n), x)[1],
            lambda x: x.copy_from(like(x)),
            lambda x: x.copy(scope()),
            lambda x: x.fill(int(rng.integers(9))),
            lambda x: x.transpose(1, 0, 2),
            lambda x: manager.asarray(numbers(*x.shape, seed=seed), scope=scope()),
            lambda x: inner(buffer(x), n),
        ]
        for _ in range(rng.integers(1, 14)):
            y = pick(operations)(some())
            tensors.append(y[:24, :16])
        return [some() for _ in range(rng.integers(1, 4))]

    return wrap(function, variables=["n"])


def random_calls(manager, seed, wrap):
    """The contents of every result and of all memory from outside, after each of several calls."""
    rng = np.random.default_rng(seed)
    scopes = rng.choice(["global", TEXTURE], 5).tolist()
    width = int(rng.choice([3, 8]))
    shapes = [(4, width, 4), (12, width, 4)] * 2
    outside = [manager.asarray(numbers(*s, seed=i), scope=scopes[i]) for i, s in enumerate(shapes)]
    function, results, seen = random_function(manager, seed, outside[:2], wrap), [], []

    def argument():
        base = outside[rng.integers(4)]
        top = rng.integers(len(base) - 3)
        part = base[top : top + 4]
        return part.copy(scopes[4]) if rng.random() < 0.3 else part.view(scope=scopes[4])

    for call in range(10):
        if call % 3 == 0 or call > 6:
            a, b = argument(), argument()
        results += function(a[:2] if call == 5 else a, b, call)
        seen += [(each.scope, each.numpy()) for each in (*results[-6:], *outside, a, b)]
        results[-1][0] = call  # this shows in whatever shares its memory
        if call == 7:
            manager.allocator().trim()
    return seen


def check_random_function(manager, seed):
    eager = random_calls(manager, seed, lambda function, variables: function)
    for (scope, found), (wanted_scope, wanted) in zip(
        random_calls(manager, seed, manager.capture), eager, strict=True
    ):
        assert scope == wanted_scope
        assert_same(found, wanted)
    manager.allocator().validate()


@pytest.mark.parametrize("seed", range(20))
def test_random_functions(each_manager, seed):
    check_random_function(each_manager, seed + 100 * len(str(each_manager.paths)))


@pytest.mark.parametrize("seed", range(8))
def test_random_functions_whose_arena_does_not_fit(each_manager, monkeypatch, seed):
    monkeypatch.setattr(Replay, "_with_memory", lambda self, arguments: None)
    check_random_function(each_manager, seed)


@pytest.mark.parametrize("paths", ["", "gpu,eager"])
@pytest.mark.parametrize(
    "options", [{"limit": "160KiB"}, {"limit": "32KiB", "spill": True}, {"debug": True}], ids=str
)
def test_random_functions_under_a_limit_and_in_debug_mode(fresh, paths, options):
    manager = fresh(paths=paths, **options)
    for seed in range(12):
        check_random_function(manager, seed)


@pytest.mark.parametrize("width", [61, 127, 250])
def test_textures_of_odd_widths_lie_in_the_arena_wherever_images_alias(fresh, width):
    """With padded rows, where the driver needs them. Elsewhere they are images, and as right."""
    manager = fresh(paths="shared_images=0")
    widen = manager.compile(
        """kernel void widen(write_only image2d_t out, read_only image2d_t in) {
            int2 at = (int2)(get_global_id(0), get_global_id(1));
            write_imagef(out, at, read_imagef(in, at) + get_image_width(in));
        }"""
    ).widen

    @manager.capture
    def chain(x):
        for height in (9, 8, 7, 6):
            given = manager.empty((height, width, 4), scope="global.texture").copy_from(x[:height])
            made = manager.empty_like(given)
            widen((width, height), made, given)
            x[:height] = made

    data = np.arange(9 * width * 4, dtype="f4").reshape(9, width, 4)
    tensor = manager.asarray(data)
    for _ in range(3):
        before = manager.traffic.copied_bytes
        chain(tensor)
        for height in (9, 8, 7, 6):
            data[:height] += width
        assert_same(tensor, data)
    assert manager.traffic.copied_bytes - before == 2 * 30 * width * 16
    if manager.paths.aliased_images:
        assert manager.allocator().stats().image_bytes == 0
        assert chain.arena_bytes <= 2.5 * data.nbytes
