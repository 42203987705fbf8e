"""Single elements, tensors like others, names, and answers that do not depend on what came before."""

import re
import traceback

import numpy as np
import pytest
from oracle import TEXTURE, assert_same, random_bits

import memruntime as mr
from memruntime.allocators import traces


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_one_element_is_a_number(manager, scope):
    tensor = manager.asarray(np.arange(6, dtype="float32").reshape(2, 3), scope=scope)
    five = tensor[1, 2]
    assert five == 5 and five == np.float32(5) and five == tensor[-1, -1] and five != 4
    assert [5.0, np.int8(5), np.array(5)] == [five] * 3 and five == 5 + 0j
    assert not (five != 5 or five == tensor[0, 0]) and np.float32(4) != five
    assert (float(five), int(five), complex(five), five.item()) == (5, 5, 5, 5)
    assert tensor[1:, 2:].item() == 5 and type(five.item()) is float
    assert 5 in tensor and 6 not in tensor and tensor != None  # noqa: E711
    for ambiguous in (lambda: tensor == 0, lambda: tensor != 0, lambda: five == [5], tensor.item):
        with pytest.raises(mr.ArgumentTypeError, match=r"\.numpy\(\)"):
            ambiguous()
    with pytest.raises(TypeError):
        float(tensor)


def test_a_nan_is_not_equal_to_itself(manager):
    nan = manager.asarray(np.float32("nan"))
    assert nan != float("nan") and nan != nan[...]


def launch(manager, *size, **options):
    kernel = manager.compile("kernel void k(global int *x, int n) { x[0] = n; }").k
    return kernel(size[0], manager.empty(1, "int32"), *size[1:], **options)


CALLS = {
    "shape": lambda m, n: m.empty((n, 7)),
    "bare shape": lambda m, n: m.empty(n),
    "listed shape": lambda m, n: m.empty([7, n]),
    "texture shape": lambda m, n: m.empty((n, 7), scope=TEXTURE),
    "pinned shape": lambda m, n: m.pinned_empty((n, 7)),
    "bytes": lambda m, n: m.allocator().alloc(n),
    "raw bytes": lambda m, n: m.allocator()(n),
    "offset": lambda m, n: m.allocator().alloc(64).view(4, "uint8", offset=n),
    "layout": lambda m, n: mr.Layout((n, 7), "float32"),
    "index": lambda m, n: m.empty((8, 8))[n],
    "indices": lambda m, n: m.empty((8, 8))[0, n],
    "slice": lambda m, n: m.empty((8, 8))[n:],
    "slices": lambda m, n: m.empty((8, 8))[:, ::n],
    "reshape": lambda m, n: m.empty(8).reshape(n, 8),
    "transpose": lambda m, n: m.empty((2, 3)).transpose(n, 0),
    "global size": lambda m, n: launch(m, (n,), 0),
    "local size": lambda m, n: launch(m, 1, 0, local_size=(n,)),
    "argument": lambda m, n: launch(m, 1, n),
    "axis": lambda m, n: mr.concat([m.zeros((2, 2))] * 2, axis=n),
    "size": lambda m, n: mr.resize(m.zeros((2, 2, 4)), (n, 2)),
    "fill": lambda m, n: m.empty(4, "int32").fill(n),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_cache_never_changes_an_answer(fresh, name):
    """1.0 and True are equal to 1, and hash alike."""
    manager = fresh()

    def outcome(number):
        try:
            return repr(getattr(CALLS[name](manager, number), "shape", None))
        except mr.Error as error:
            return type(error)

    cold = outcome(1.0), outcome(True)
    assert isinstance(outcome(1), str)
    assert (outcome(1.0), outcome(True)) == cold
    assert name == "fill" or not isinstance(cold[0], str)


def test_tensors_like_others(manager):
    texture = manager.empty((6, 5, 4), "uint8", TEXTURE, normalized=True).fill(1)

    def form(tensor):
        return tensor.shape, tensor.dtype.name, tensor.scope, tensor.normalized

    for like in manager.empty_like, manager.zeros_like:
        assert form(like(texture)) == form(texture) and like(texture).storage is not texture.storage
        assert form(like(texture, "float32")) == ((6, 5, 4), "float32", TEXTURE, False)
        assert form(like(texture, scope="global")) == ((6, 5, 4), "uint8", "global", False)
        assert form(like(texture.T)) == ((4, 5, 6), "uint8", "global", False)
        assert form(like(np.ones((2, 3), ">i2").T)) == ((3, 2), "int16", "global", False)
        assert form(like(np.ones((2, 3), "f4"), scope=TEXTURE)) == ((2, 3), "float32", TEXTURE, 0)
        assert form(like(texture.to_pyopencl()))[:2] == ((6, 5, 4), "uint8")
    assert_same(manager.zeros_like(texture[::2]).numpy(), np.zeros((3, 5, 4), "uint8"))


@pytest.mark.parametrize("scope", ["global", TEXTURE, "global.texture-3d"])
def test_ravel_is_a_view_where_numpys_is(any_manager, scope):
    data = random_bits(np.random.default_rng(0), (2, 6, 5, 4), "int16")
    tensor = any_manager.asarray(data, scope=scope)
    for key, is_view in (..., 1), (1, 1), (np.s_[..., 0], 0), (np.s_[:, 1:], 0), ((0,) * 4, 1):
        flat = tensor[key].ravel()
        assert_same(flat.numpy(), data[key].ravel())
        assert (flat.storage is tensor.storage) == is_view
    assert_same(tensor.T.ravel().numpy(), data.T.ravel())
    assert tensor[:0].ravel().shape == (0,)


@pytest.mark.parametrize("spill", [False, True])
def test_names_show_in_reports(fresh, spill):
    manager = fresh(limit=1 << 20, spill=spill)
    held = [manager.empty(64, name="a"), manager.zeros((4, 4, 3), "uint8", TEXTURE, name="b")]
    held += [manager.asarray([1], name="c")]
    held[0].to_pyopencl()
    if spill:
        manager.empty(1 << 20, "uint8")
    for tensor in held:
        tensor.fill(0)
    with pytest.raises(mr.OutOfMemoryError, match=r"(?=.*'a')(?=.*'b')(?=.*'c')"):
        manager.empty(2 << 20, "uint8")
    with pytest.raises(mr.ArgumentTypeError, match="name"):
        manager.empty(4, name=b"d")


def test_a_launcher_knows_its_largest_group(manager):
    kernel = manager.compile("kernel void k(global int *x) { x[0] = get_local_size(0); }").k
    most, out = kernel.max_work_group_size, manager.zeros(1, "int32")
    kernel(most, out, local_size=most)
    assert out.item() == most <= manager.device.max_work_group_size
    beyond = 2 * manager.device.max_work_group_size  # NVIDIA allows more than it says
    with pytest.raises(mr.ArgumentError, match=str(most)):
        kernel(beyond, out, local_size=beyond)


def test_no_private_exception_class_shows(fresh, tmp_path):
    manager, trace = fresh(limit=1 << 20), tmp_path / "trace.csv"
    trace.write_text("id,lower,upper,size\na,0,1,many\n")
    source = "typedef struct { int a; int2 b; } S; kernel void k(global S *s) {}"
    graph = mr.Graph().upload("x", 4).call(mr.resize, "x", "y", (2, 2)).download("y")
    for mistake in (
        lambda: manager.empty(1 << 20),
        lambda: manager.compile("kernel void k() { nonsense }"),
        lambda: manager.compile(source).k(1, manager.empty(1, [("a", "i4"), ("b", "i1")])),
        lambda: graph.compile(manager),
        lambda: traces.read_trace(trace),
        lambda: manager.empty(4).reshape(3),
    ):
        with pytest.raises(mr.Error) as caught:
            mistake()
        assert type(caught.value).__name__ in mr.__all__
        shown = "".join(traceback.format_exception(caught.value))
        assert not re.search(r"^memruntime[\w.]*\._\w+", shown, re.MULTILINE)


def test_a_layout_can_be_the_model_of_a_tensor(manager):
    layout = mr.Layout((3, 5, 4), "uint8", "global.texture")
    assert manager.zeros_like(layout).layout == layout


def test_annotations_may_name_what_only_a_type_checker_imports(manager):
    class Same(mr.Kernel):
        def setup(self, context: Unknown, inputs: Unknown) -> Unknown:  # noqa: F821
            return mr.Requirements(inputs[0])

        def run(self, context: Unknown, outputs: Unknown, inputs: Unknown):  # noqa: F821
            outputs[0].copy_from(inputs[0])

    def same(tile: Unknown, origin: Unknown = 0) -> Unknown:  # noqa: F821
        return Same()(tile)

    data = np.arange(6, dtype="float32")
    assert_same(manager.capture(same, variables=["origin"])(data, 1), data)
    assert_same(mr.map_tiles(same, data, managers=manager), data)
