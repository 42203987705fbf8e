"""The caller's own kernels."""

import numpy as np
import pyopencl as cl
import pyopencl.cltypes
import pytest
from oracle import TEXTURE, assert_same, random_values, read_by_kernel, write_by_kernel

import memruntime as mr
from memruntime.device import compiler, driver, rig
from memruntime.launch.grid import plan_grid

SOURCE = """
#ifdef WIDE
typedef long whole;
#else
typedef short whole;
#endif
typedef float real;
typedef struct { int a; float b; } Pair;

kernel void add(global real *out, global const float *in, real amount) {
    out[get_global_id(0)] = in[get_global_id(0)] + amount;
}
kernel void scalars(global long *out, uchar a, whole b, ulong c, int3 d, Pair e) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d.z; out[4] = e.a;
}
kernel void triples(global float3 *points) { points[get_global_id(0)].x += 1; }
kernel void place(global int *out, int width) {
    out[get_global_id(1) * width + get_global_id(0)] = get_global_id(0) + get_global_id(1);
}
float4 fetch(sampler_t sampler, read_only image2d_t picture, int2 at) {
    return read_imagef(picture, sampler, at);  // not read_imageui(picture, at)
}
kernel void shift(read_only image2d_t in, write_only image2d_t out, sampler_t sampler) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(out, at, fetch(sampler, in, at + (int2)(1, 0)));
}
"""


@pytest.fixture(scope="module")
def program(managers):
    return managers().compile(SOURCE)


@pytest.fixture(scope="module")
def sampler(managers):
    modes = cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.NEAREST
    return cl.Sampler(managers().context, False, *modes)


def test_numbers_become_the_declared_types(manager, program):
    out, pair = manager.zeros(5, "i8"), np.array((7, 0.5), "i4,f4")
    event = program.scalars(1, out, 200, np.int64(-3), 1 << 40, (4, 5, 6), pair)
    event.wait()
    assert out.numpy().tolist() == [200, -3, 1 << 40, 6, 7]
    wide = manager.compile(SOURCE, ["-D", "WIDE"])
    wide.scalars([1], out, True, 1 << 35, 0, cl.cltypes.make_int3(1, 2, 3), pair[()])
    assert out.numpy().tolist() == [1, 1 << 35, 0, 3, 7]


@pytest.mark.parametrize(
    "pick",
    [np.s_[:256], np.s_[256:512], np.s_[3:259], np.s_[::4], np.s_[600:344:-1]],
    ids=["start", "aligned", "unaligned", "strided", "reversed"],
)
def test_any_view_appears_dense(manager, program, pick):
    data = np.arange(1024, dtype="f4")
    tensor, out = manager.asarray(data), manager.empty(256, "f4")
    program.add(256, out, tensor[pick], 0.5)
    assert_same(out, data[pick] + 0.5)
    program.add(128, tensor[pick], tensor[pick], 2)
    data[pick][:128] += 2
    assert_same(tensor, data)


def test_interleaved_views_do_not_overlap(manager, program):
    tensor = manager.asarray(np.arange(16, dtype="f4"))
    program.add(8, tensor[::2], tensor[1::2], 0)
    assert_same(tensor, np.arange(1, 16, 2, dtype="f4").repeat(2))


def test_a_crop_is_an_image_of_its_own_extent(manager):
    data = random_values(np.random.default_rng(0), (9, 11, 3), "f4")
    texture = manager.asarray(data, scope=TEXTURE)
    assert_same(read_by_kernel(texture[2:7, ::-2]), data[2:7, ::-2])
    write_by_kernel(texture[..., 1].T, data[..., 0].T, rows=4)
    data[:, :4, 1] = data[:, :4, 0]
    assert_same(texture, data)


def test_samplers_and_local_memory_pass_through(manager, program, sampler):
    data = random_values(np.random.default_rng(0), (3, 5, 4), "f4")
    source, out = manager.asarray(data, scope=TEXTURE), manager.empty(data.shape, "f4", TEXTURE)
    program.shift(source.extent, source, out, sampler)
    assert_same(out, data[:, [1, 2, 3, 4, 4]])
    flip = manager.compile("""
        __attribute__((reqd_work_group_size(4, 1, 1)))
        kernel void flip(global int *data, local int *shared) {
            shared[get_local_id(0)] = data[get_global_id(0)];
            barrier(CLK_LOCAL_MEM_FENCE);
            data[get_global_id(0)] = shared[3 - get_local_id(0)];
        }""").flip
    numbers = manager.asarray(range(8), "i4")
    flip(8, numbers, cl.LocalMemory(16))
    assert numbers.numpy().tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    with pytest.raises(mr.ArgumentError, match=r"reqd_work_group_size\(4, 1, 1\)"):
        flip(8, numbers, cl.LocalMemory(16), local_size=8)


def test_the_global_size_is_never_rounded_up(manager, program):
    out = manager.zeros((6, 1100), "i4")
    program.place((1031, 5), out, 1100)
    expected = np.zeros((6, 1100), "i4")
    expected[:5, :1031] = np.add.outer(np.arange(5), np.arange(1031))
    assert_same(out, expected)
    program.place((0, 5), out[:0], 1).wait()


def test_new_shapes_reuse_a_few_group_sizes():
    sizes = {
        local_size
        for width in range(1, 40_000, 7)
        for _, local_size, _ in plan_grid((width, 3), None, 4096, True)
    }
    assert len(sizes) <= 4


def test_a_kernel_that_asks_for_the_global_size_gets_it(manager):
    program = manager.compile(
        "kernel void size(global int *o) { o[get_global_id(0)] = get_global_size(0); }"
    )
    out = manager.empty(5003, "i4")
    program.size(5003, out)
    assert_same(out, np.full(5003, 5003, "i4"))


def test_wrong_arguments_name_the_parameter(manager, program, sampler):
    floats, longs = manager.zeros((8, 3), "f4"), manager.zeros(5, "i8")
    texture, pair = manager.zeros((3, 5, 4), "f4", TEXTURE), np.zeros((), "i4,f4")
    integers = manager.zeros((3, 5, 4), "u1", TEXTURE)
    for call, error, words in [
        (lambda: program.add(1, floats, floats), TypeError, "'amount'.* is missing"),
        (lambda: program.add(1, floats, floats, 1, 2), TypeError, "out, in, amount"),
        (lambda: program.add(1, longs, floats, 1), TypeError, "'out'.*float32, not int64"),
        (lambda: program.add(1, floats, texture, 1), TypeError, "'in'.*scope 'global'"),
        (lambda: program.add(1, floats, np.zeros(3), 1), TypeError, "'in'.*needs a tensor"),
        (lambda: program.add(1, floats, floats, "1"), TypeError, "'amount'"),
        (lambda: program.add(1, floats, floats, floats), TypeError, "'amount'"),
        (lambda: program.add(4, floats[1:], floats[:-1], 1), ValueError, "'out'.*overlaps.*'in'"),
        (lambda: program.add(8, floats, floats, 1, local_size=3), ValueError, "never rounded"),
        (lambda: program.add(-1, floats, floats, 1), ValueError, "global size"),
        (lambda: program.triples(6, floats), TypeError, "'points'.*16 bytes"),
        (lambda: program.scalars(1, longs, 256, 0, 0, (0, 0, 0), pair), ValueError, "'a'.*256"),
        (lambda: program.scalars(1, longs, 1.5, 0, 0, (0, 0, 0), pair), TypeError, "'a'"),
        (lambda: program.scalars(1, longs, 0, 0, 0, (0, 0, 0), 1), TypeError, "'e'"),
        (lambda: program.shift((1, 1), floats, texture, sampler), TypeError, "'in'.*texture scope"),
        (lambda: program.shift((1, 1), integers, texture, sampler), TypeError, "normalized=True"),
        (lambda: program.shift((1, 1), texture, texture, sampler), ValueError, "overlaps"),
        (lambda: program.shift((1, 1), texture[:0], texture, sampler), ValueError, "empty"),
        (lambda: program.shift((1, 1), texture, texture.copy(), 0), TypeError, "cl.Sampler"),
        (lambda: program.sub, AttributeError, "no kernel 'sub'.*add"),
    ]:
        with pytest.raises(error, match=words) as caught:
            call()
        assert isinstance(caught.value, mr.Error)
    assert not floats.numpy().any()


def test_a_tensor_of_another_manager_is_refused(fresh, program):
    foreign = fresh().zeros(4, "f4")
    with pytest.raises(ValueError, match="another manager"):
        program.add(4, foreign, foreign, 1)


def test_a_build_failure_shows_the_log(manager):
    with pytest.raises(mr.BuildError, match="no_such_name"):
        manager.compile("kernel void f(global int *p) { *p = no_such_name; }")


def test_a_missing_linker_or_broken_compiler_says_what_to_install(manager, monkeypatch):
    def fail(*arguments):
        raise cl.RuntimeError("unknown target CPU")

    monkeypatch.setattr(driver, "build", fail)
    with pytest.raises(mr.BuildError, match="install a newer driver"):
        manager.compile(SOURCE + "// never built, so not remembered")
    for module in compiler, rig:
        monkeypatch.setattr(module, "is_pocl", lambda device: True)
    monkeypatch.setattr(rig, "is_cpu", lambda device: True)
    monkeypatch.setattr(rig, "driver_version", lambda device: (3, 0))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(mr.BuildError, match="binutils"):
        manager.compile(SOURCE + "// never built, so not remembered")


def test_types_from_a_header_are_checked_too(manager, tmp_path):
    (tmp_path / "types.h").write_text("""
        typedef float real; typedef float4 quad; typedef quad colour; typedef float3 point;
        typedef enum { OFF, ON } mode; typedef struct { int width; float gain; } image_params;
    """)
    source = """#include "types.h"
        kernel void mixed(global real *out, real a, colour b, mode c, image_params d) {
            out[0] = a; out[1] = b.w; out[2] = c; out[3] = d.gain;
        }
        kernel void points(global point *p, global image_params *q) { p[0].x = q[0].gain; }
    """
    program, out = manager.compile(source, ["-I", tmp_path]), manager.zeros(4, "f4")
    params = np.array((7, 0.5), "i4,f4")
    program.mixed(1, out, np.float64(2), np.arange(4.0), 1, params)
    assert out.numpy().tolist() == [2, 3, 1, 0.5]
    for call, words in [
        (lambda: program.mixed(1, out.view("i4"), 0, (0,) * 4, 0, params), "float32, not int32"),
        (lambda: program.mixed(1, out, 0, (0,) * 8, 0, params), "tuple of 4"),
        (lambda: program.mixed(1, out, 0, (0,) * 4, 0, np.int32(2)), "8 bytes, not 4"),
        (lambda: program.points(1, manager.zeros((4, 3)), out), "16 bytes"),
        (lambda: program.points(1, out, manager.zeros(1, "u1")), "items of 8 bytes"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()
