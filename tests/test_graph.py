import threading

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE, assert_same, random_bits, random_values, write_by_kernel
from test_faults import driver_error

import memruntime as mr
from memruntime.device import driver

SHAPE = (8, 32)  # of float32, a multiple of every device's alignment
NBYTES = 1024
SOURCE = """
kernel void add(global const float *x, global float *y, float amount) {
    y[get_global_id(0)] = x[get_global_id(0)] + amount;
}
"""
MIRROR = """
kernel void mirror(read_only image2d_t x, write_only image2d_t y) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(y, at, read_imagef(x, (int2)(get_image_width(x) - 1 - at.x, at.y)));
}
"""


class Add(mr.Kernel):
    """Goes through scratch, so that a plan that lets scratch overlap anything gives wrong values."""

    setups = 0

    def setup(self, context, inputs, amount):
        self.setups += 1
        dense = mr.Layout(inputs[0].shape, "float32")
        return mr.Requirements(dense, scratch=dense)

    def run(self, context, outputs, inputs, amount):
        add, x = context.compile(SOURCE).add, inputs[0]
        between = context.scratch(x.shape, x.dtype).fill(np.nan)
        add(x.size, x, between, amount, local_size=1)
        add(x.size, between, outputs[0], 0.0, local_size=1)


add = Add()


def arrays(count, shape=SHAPE, seed=0):
    rng = np.random.default_rng(seed)
    return [random_values(rng, shape, "float32") for _ in range(count)]


def chain(length):
    graph = mr.Graph().upload("x", SHAPE)
    for _ in range(length):
        graph.call(add, "x", "x", 1.0)
    return graph.download("x")


def test_every_kind_of_instruction(any_manager):
    x, weights = arrays(2)
    graph = mr.Graph().upload("x", SHAPE).constant("w", any_manager.asarray(weights.T).T)
    graph.copy("x", ["a", "b"]).copy("x", "image", TEXTURE).call(add, "a", "a", amount=1.0)
    graph.call(mr.concat, ["a", "b", "image", "w"], "all", axis=1).download(["all", "image"])
    results = graph.keep("a").compile(any_manager).run({"x": x})
    assert list(results) == ["all", "image", "a"]
    assert_same(results["all"], np.concatenate([x + 1, x, x, weights], 1))
    assert_same(results["image"], x)
    assert_same(results["a"].numpy(), x + 1)


def test_buffers_and_scratch_share_the_arena_by_lifetime(manager):
    compiled, (x,) = chain(20).compile(manager), arrays(1)
    assert compiled.arena_bytes == 2 * NBYTES
    assert_same(compiled.run([x])["x"], x + 20)


def test_images_are_shared_by_shape_and_lifetime(fresh):
    class Mirror(mr.Kernel):
        def setup(self, context, inputs):
            return mr.Requirements(inputs[0])

        def run(self, context, outputs, inputs):
            context.compile(MIRROR).mirror(inputs[0].extent, inputs[0], outputs[0])

    manager, (x,) = fresh(paths="shared_images=0,aliased_images=0"), arrays(1, (5, 7))
    graph = mr.Graph().upload(0, (5, 7), scope=TEXTURE)
    for id in range(5):
        graph.call(Mirror(), id, id + 1)
    compiled = graph.download([5, 0]).compile(manager)
    assert manager.allocator().stats().requested_bytes == 3 * x.nbytes
    assert_same(compiled.run([x])[5], x[:, ::-1])


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_a_warm_run_does_no_setup_and_makes_no_driver_object(managers, paths, monkeypatch):
    manager, (x,) = managers(paths), arrays(1)
    compiled = chain(2).copy("x", "image", TEXTURE).download("image").compile(manager)
    for warm in range(4):
        if warm == 3:
            for name in "buffer", "sub_buffer", "image", "svm", "program":
                monkeypatch.setattr(driver, f"create_{name}", None)
        setups = add.setups
        assert_same(compiled.run([x])["image"], x + 2)
        assert_same(compiled.submit([x]).wait()["image"], x + 2)
        assert add.setups == setups


def test_producers_write_straight_into_nested_concats(any_manager):
    graph, (x,) = mr.Graph().upload("x", SHAPE), arrays(1)
    for id in range(3):
        graph.call(add, "x", id, float(id))
    graph.call(mr.concat, [0, 1], "inner").call(mr.concat, ["x", "inner", 2], "outer")
    compiled = graph.call(add, "outer", "y", 1.0).download("y").compile(any_manager)
    before = any_manager.traffic.copied_bytes
    assert_same(compiled.run([x])["y"], np.concatenate([x, x, x + 1, x + 2]) + 1)
    assert any_manager.traffic.copied_bytes == before


def test_a_concat_that_only_goes_to_the_host_is_never_whole_on_the_device(managers):
    graph, inputs = mr.Graph(), arrays(10)
    for id in range(10):
        graph.upload(id, SHAPE).call(add, id, id, 1.0)
    graph.call(mr.concat, list(range(10)), "all").download("all")
    compiled = graph.compile(managers("gpu,eager"))
    assert compiled.arena_bytes == 2 * NBYTES
    assert_same(compiled.run(inputs)["all"], np.concatenate(inputs) + 1)
    assert_same(compiled.submit(inputs).wait()["all"], np.concatenate(inputs) + 1)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_agree_with_numpy(any_manager, seed):
    rng, graph = np.random.default_rng(seed), mr.Graph()
    inputs = [*arrays(2, seed=seed), *arrays(1, (3, 32)), *arrays(1, (0, 32))]
    values = dict(enumerate(inputs))
    for id, array in values.items():
        graph.upload(id, array.shape)
    for id in range(len(values), 18):
        small = [key for key, value in values.items() if len(value) <= 32]
        picked, roll = rng.choice(small, rng.integers(1, 5)).tolist(), rng.random()
        if roll < 0.5:
            graph.call(mr.concat, picked, id)
            values[id] = np.concatenate([values[key] for key in picked])
        elif roll < 0.7:
            graph.copy(picked[0], id, str(rng.choice(["global", TEXTURE])))
            values[id] = values[picked[0]]
        else:
            graph.copy(picked[0], id, "global").call(add, id, id, float(id))
            values[id] = values[picked[0]] + id
    wanted = rng.choice(list(values), 6, replace=False).tolist()
    compiled = graph.download(wanted).compile(any_manager)
    for results in compiled.run(inputs), compiled.submit(inputs).wait():
        for id in wanted:
            assert_same(results[id], values[id])


def test_a_kernel_may_write_its_buffer_through_a_texture(any_manager):
    (x,) = arrays(1)

    class ThroughImage(mr.Kernel):
        def setup(self, context, inputs):
            return mr.Requirements(mr.Layout(SHAPE, "float32"))

        def run(self, context, outputs, inputs):
            write_by_kernel(outputs[0].storage.view((8, 8, 4), "float32", TEXTURE), x)

    graph = mr.Graph().call(ThroughImage(), [], "a").call(ThroughImage(), [], "b")
    compiled = graph.call(mr.concat, ["a", "b"], "c").keep("c").compile(any_manager)
    for _ in range(2):
        assert_same(compiled.run()["c"].numpy(), np.concatenate([x, x]))


def test_a_piece_is_reused_under_other_ids(manager):
    piece = mr.Graph().call(add, "in", "mid", 1.0).call(add, "mid", "out", 2.0)
    graph, (x,) = mr.Graph().upload("mid", SHAPE), arrays(1)
    graph.include(piece, {"in": "mid", "out": "a"}).include(piece, {"in": "a", "out": "b"})
    results = graph.download(["mid", "b"]).compile(manager).run([x])
    assert_same(results["mid"], x)
    assert_same(results["b"], x + 6)
    for ids, message in [({"out": 1}, "add 'in' to ids"), ({"in": 0, "ou": 1}, "no tensor 'ou'")]:
        with pytest.raises(mr.ArgumentError, match=message):
            graph.include(piece, ids)


def test_results_outlast_later_runs_and_the_graph(any_manager):
    inputs = arrays(4)
    with chain(1).copy("x", "kept").keep("kept").compile(any_manager) as compiled:
        blocking = [compiled.run([x]) for x in inputs]
        streamed = list(compiled.stream([x] for x in inputs))
        reused, pending = np.empty(SHAPE, "float32"), []
        for x in inputs:
            reused[...] = x
            pending.append(compiled.submit([reused]))
    waited = [run.wait() for run in pending[::-1]][::-1]
    assert all(run.done for run in pending)
    for results, x in zip(blocking + streamed + waited, inputs * 3, strict=True):
        assert_same(results["x"], x + 1)
        assert_same(results["kept"].numpy(), x + 1)
    with pytest.raises(mr.StateError, match="closed"):
        compiled.run([reused])


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_with_spill_only_one_instructions_operands_have_to_fit(fresh, paths):
    manager, photo = fresh(paths=paths, limit="640KiB", spill=True), np.ones((4, 4), "float32")
    graph = mr.Graph().upload("x", photo.shape, "float32")
    for name in "ab":
        graph.call(mr.resize, "x", name, (384, 256))
    for name in "ab":
        graph.call(mr.resize, name, name, (4, 4))
    for name in "abab":
        graph.call(mr.cast, name, name, "float32", bias=1)
    compiled = graph.call(mr.concat, ["a", "b"], "out").download("out").compile(manager)
    for _ in range(2):
        np.testing.assert_allclose(compiled.run([photo])["out"], np.full((8, 4), 3), 1e-6)


def test_a_shortage_while_it_compiles_leaves_its_arena_whole(fresh, monkeypatch):
    manager = fresh(paths="gpu", spill=True)
    idle, create, made = manager.zeros(1 << 20), driver.create_buffer, []

    def nearly_full(context, flags, size, *host):
        if made and not host and not manager.traffic.downloaded_bytes:
            raise driver_error(cl.MemoryError, "MEM_OBJECT_ALLOCATION_FAILURE")
        made.append(True)
        return create(context, flags, size, *host)

    graph = mr.Graph().upload("x", (1 << 16,), "float32").call(mr.cast, "x", "y", "int32")
    with monkeypatch.context() as patched:
        patched.setattr(driver, "create_buffer", nearly_full)
        compiled = graph.download("y").compile(manager)
    assert manager.allocator().stats().spilled_bytes == idle.nbytes
    assert (compiled.run([np.ones(1 << 16, "float32")])["y"] == 1).all()


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_idle_tensors_spill_once_to_make_room_for_its_arena(fresh, paths):
    manager, names = fresh(paths=paths, limit="8MiB", spill="4MiB"), list("abcdef")
    idle = [manager.empty(1 << 18).fill(number) for number in range(8)]
    graph, part = mr.Graph().upload("x", (1 << 18,), "float32"), np.ones(1 << 18, "float32")
    for number, name in enumerate(names):
        graph.call(mr.cast, "x", name, "float32", bias=number)
    compiled = graph.call(mr.concat, names, "all").download("all").compile(manager)
    allocations = []
    for _ in range(3):
        assert compiled.run([part])["all"][:: part.size].tolist() == [1, 2, 3, 4, 5, 6]
        allocations.append(manager.allocator().stats().allocations)
    assert allocations[1] == allocations[2]
    assert [each[0].item() for each in idle] == list(range(8))


def test_streaming_transfers_on_a_queue_of_its_own(managers, monkeypatch):
    manager, seen = managers("gpu,pooled_bytes=64"), []
    compiled = chain(1).compile(manager)
    list(compiled.stream([x] for x in arrays(3)))  # on a GPU, new memory is written once
    for name in "write_buffer", "read_buffer":
        real = getattr(driver, name)

        def spy(queue, *args, name=name, real=real):
            seen.append((name[0], queue == manager.queue))
            return real(queue, *args)

        monkeypatch.setattr(driver, name, spy)
    assert len(list(compiled.stream([x] for x in arrays(3)))) == 3
    assert seen == [(kind, False) for kind in "wrwrwr"]


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_batches_and_photos_of_changing_size(any_manager, scope):
    rng, normalized, shapes = np.random.default_rng(1), scope != "global", [(4, 6, 3), (7, 2, 3)]
    graph = mr.Graph().upload("photo", (9, 11, 3), "uint8", scope, normalized, or_smaller=True)
    graph.upload("batch", shapes, "uint8", scope).call(mr.cast, "batch", "batch", "int16")
    graph.call(mr.resize, "photo", "small", (5, 4)).download(["small", "batch"])
    compiled = graph.compile(any_manager)
    for size in [(9, 11), (3, 10), (8, 1), (9, 11)]:
        photo, *batch = (random_bits(rng, shape, "uint8") for shape in [(*size, 3), *shapes])
        for results in compiled.run([photo, batch]), compiled.submit([photo, batch]).wait():
            expected = mr.resize.reference(photo, (5, 4), normalized)
            np.testing.assert_allclose(results["small"], expected, atol=0.008)
            for found, sample in zip(results["batch"], batch, strict=True):
                assert_same(found, sample.astype("int16"))
    with pytest.raises(mr.ArgumentError, match=r"\(10, 2, 3\).*\(9, 11, 3\) or smaller"):
        compiled.run([np.zeros((10, 2, 3), "uint8"), batch])


def test_built_in_kernels_give_new_results_at_each_run(any_manager):
    graph = mr.Graph().upload("x", (2, 3, 4, 8)).upload("wide", (1, 2048))
    graph.call(mr.pack, "x", "packed", scope="global").call(mr.unpack, "packed", "same", 3)
    graph.call(mr.cast, "same", "double", "float32", 2).call(mr.concat, ["x", "double"], "both", 3)
    graph.call(mr.concat, ["wide"] * 6, "long", 1).download("both").keep("long")
    compiled = graph.compile(any_manager)
    for x, wide in zip(arrays(3, (2, 3, 4, 8)), arrays(3, (1, 2048)), strict=True):
        results = compiled.run([x, wide])
        assert_same(results["both"], np.concatenate([x, 2 * x], 3))
        assert_same(results["long"].numpy(), np.tile(wide, 6))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
def test_a_texture_that_no_kernel_samples_needs_no_image(fresh, dtype):
    photo = random_values(np.random.default_rng(2), (6, 9, 4), dtype)
    photo[0, 0], normalized = 0 if dtype == "uint8" else -128, dtype != "float32"
    graph = mr.Graph().upload(0, photo.shape, dtype, TEXTURE, normalized)
    graph.call(mr.resize, 0, 1, (12, 9)).download(1)
    for paths in ("", "gpu"):
        manager = fresh(paths=paths)
        compiled = graph.compile(manager)
        assert manager.allocator().stats().image_bytes == 0
        expected = mr.resize.reference(photo, (12, 9), normalized)
        np.testing.assert_allclose(compiled.run([photo])[1], expected, atol=0.01)


def test_timings_name_each_instruction(any_manager):
    compiled = chain(1).compile(any_manager)
    timings = compiled.submit(arrays(1), timed=True).timings()
    assert [each.instruction for each in timings] == [
        "upload 'x'",
        "Add 'x' -> 'x'",
        "download 'x'",
    ]
    with pytest.raises(mr.StateError, match="timed=True"):
        compiled.submit(arrays(1)).timings()


def test_threads_share_a_compiled_graph(manager):
    compiled, inputs, found = chain(3).compile(manager), arrays(4), {}

    def work(index):
        found[index] = [compiled.run([inputs[index]])["x"] for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert_same(found[index], [x + 3] * 5)


def test_dropping_a_compiled_graph_returns_its_memory(fresh):
    manager = fresh()
    chain(2).copy("x", "image", TEXTURE).compile(manager).submit(arrays(1)).wait()
    assert manager.allocator().stats().live_blocks == 0
    manager.allocator().validate()


def test_wrong_graphs_are_refused_at_compile(manager, fresh):
    def photo():
        return mr.Graph().upload("x", (4, 4), or_smaller=True)

    for graph, message in [
        (mr.Graph().download("y"), r"instruction 0 \(download 'y'\): it reads 'y', which nothing"),
        (chain(0).call(add, "x", ["a", "b"], 1.0), "has 1 outputs"),
        (chain(0).call(add, "x", "y"), "missing a required argument: 'amount'"),
        (chain(0).download("x"), "new id"),
        (photo().download("x"), "needs a fixed size"),
        (mr.Graph().constant("w", fresh().empty(1)), "another manager"),
    ]:
        with pytest.raises(mr.Error, match=message):
            graph.compile(manager)
    with pytest.raises(mr.ArgumentTypeError, match="is no kernel"):
        photo().call(Add, "x", "y")
    with pytest.raises(mr.ArgumentTypeError, match="no tensor id"):
        photo().call(add, manager.empty(1), "y")


def test_wrong_inputs_are_refused_before_anything_moves(manager):
    compiled, (x,) = chain(1).upload("y", 2).compile(manager), arrays(1)
    before = manager.traffic.uploaded_bytes
    for inputs, message in [
        ([x, x], r"input 'y': it has shape \(8, 32\), and the graph was compiled for \(2,\)"),
        ([x, np.zeros(2)], "input 'y': cannot copy dtype float64"),
        ({"x": x, "z": x}, r"takes inputs \['x', 'y'\], not \['x', 'z'\]"),
        ([x], "not 1 of them"),
        (x, "dict by id or a list"),
    ]:
        with pytest.raises(mr.Error, match=message):
            compiled.run(inputs)
    assert manager.traffic.uploaded_bytes == before


def test_a_stream_gives_every_run_before_a_bad_input(any_manager):
    compiled, (x,), seen = chain(1).compile(any_manager), arrays(1), []
    with pytest.raises(ValueError, match="compiled for"):
        seen.extend(results["x"] for results in compiled.stream([[x], [x + 1], [x[1:]]]))
    assert_same(np.stack(seen), np.stack([x + 1, x + 2]))


@pytest.mark.out_of_bounds
@pytest.mark.filterwarnings("ignore::memruntime.LeakWarning")
def test_debug_mode_guards_the_tensors_of_a_graph(fresh):
    class Overrun(mr.Kernel):
        def setup(self, context, inputs):
            return mr.Requirements(inputs[0])

        def run(self, context, outputs, inputs):
            source = "kernel void ones(global float *out) { out[get_global_id(0)] = 1; }"
            context.compile(source).ones(outputs[0].size + 4, outputs[0])

    graph = mr.Graph().upload(0, SHAPE).call(Overrun(), 0, 1).call(add, 1, 2, 1.0).download(2)
    with pytest.raises(mr.CorruptionError, match="16 bytes past"):
        graph.compile(fresh(debug=True)).run(arrays(1))
