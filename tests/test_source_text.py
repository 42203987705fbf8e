"""However a kernel is spelled, it gives the right result and is not refused."""

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE, assert_same

import memruntime as mr
from memruntime.device import compiler
from memruntime.launch.grid import plan_grid

HEAD = "kernel void k(global int *o) { int i = get_global_id(0); "
SIZE = "get_global_size(0)"
SPELLINGS = {
    "quotes": HEAD + f"""o[i] = o[i] == '"' ? 0 : {SIZE} + (o[i] == '"'); }}""",
    "CR": "// note\r" + HEAD + f"o[i] = {SIZE}; }}",
    "continuation": HEAD + "o[i] = get_global_\\\r\nsize(0); }",
    "comment ended over a continuation": HEAD + f"/* *\\\n/ o[i] = {SIZE}; /* */ }}",
    "trigraph": HEAD + "o[i] = get_global_??/\nsize(0); ??>",
    "digraphs": "%:define J(a, b) a %:%: b\n" + HEAD + "o<:i:> = J(get_glo, bal_size)(0); %>",
    "pasting": "#define J(a, b) a##b\n" + HEAD + "o[i] = J(get_glo, bal_size)(0); }",
    "apostrophe": "#if 0\ndon't /*\n#endif\n" + HEAD + f"o[i] = {SIZE}; }} /* */",
    "braces in macros": "#define NEXT } kernel void k(global int *o) {\n"
    f"kernel void other(global int *o) {{ NEXT o[get_global_id(0)] = {SIZE}; }}",
    "two heads": "#if 0\nkernel void other(global int *o) {\n#else\n"
    + HEAD
    + f"\n#endif\no[i] = {SIZE}; }}",
    "renamed": "#define other k\n" + HEAD.replace(" k(", " other(") + f"o[i] = {SIZE}; }}",
    "called kernel": f"kernel void other(global int *o) {{ o[get_global_id(0)] = {SIZE}; }}"
    "kernel void k(global int *o) { other(o); }",
    "option": HEAD + "o[i] = FROM_OPTION; }",
    "header": '#include "size.h"\n' + HEAD + "o[i] = FROM_HEADER; }",
    "computed header": '#define NAME "size.h"\n#include NAME\n' + HEAD + "o[i] = FROM_HEADER; }",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_global_size_is_the_whole(manager, tmp_path, spelling):
    (tmp_path / "size.h").write_text(f"#define FROM_HEADER {SIZE}\n")
    options = ["-w", "-I", tmp_path] + [f"-DFROM_OPTION={SIZE}"] * (spelling == "option")
    out = manager.zeros(5001, "i4")
    manager.compile(SPELLINGS[spelling], options).k(5001, out)
    assert_same(out, np.full(5001, 5001, "i4"))


def test_a_plain_kernel_may_still_be_split(manager):
    source = f"""#define TWICE(x) (2 * (x))  // not local
        {HEAD} o[i] = TWICE(i); }}
        kernel void other(global int *o) {{ *o = {SIZE}; }}"""
    text = manager.compile(source)._compiled.text
    assert (text.uses_grid("k"), text.uses_grid("other")) == (False, True)


IMAGE_HEAD = "kernel void k(read_only image2d_t a, global float *o, int flag) {\n"
AS_FLOAT, AS_UINT = "read_imagef(a, (int2)(0)).x", "read_imageui(a, (int2)(0)).x"
BRANCHES = f"{IMAGE_HEAD}#ifdef REAL\n*o = {AS_FLOAT};\n#else\n*o = {AS_UINT};\n#endif\n}}"


@pytest.mark.parametrize(
    "source",
    [
        BRANCHES,
        f"{IMAGE_HEAD}*o = 7;\n#ifdef REAL\n*o = {AS_FLOAT};\n#endif\n}}",
        f"#define GET {AS_UINT}\n{IMAGE_HEAD}*o = flag ? {AS_FLOAT} : GET; }}",
        f"#define GET read_imageui\n{IMAGE_HEAD}*o = flag ? {AS_FLOAT} : GET(a, (int2)(0)).x; }}",
        f"#define SKIP(x) 7\n{IMAGE_HEAD}*o = SKIP({AS_FLOAT}); }}",
        f"#undef read_imagef\n#define read_imagef(a, b) (float2)(7)\n{IMAGE_HEAD}*o = {AS_FLOAT}; }}",
        f"{IMAGE_HEAD}*o = 7; // \\\n *o = {AS_FLOAT};\n}}",
    ],
    ids=range(7),
)
def test_a_valid_image_call_is_not_refused(manager, source):
    texture, out = manager.asarray(np.full((2, 2, 4), 7, "u1"), scope=TEXTURE), manager.zeros(1)
    manager.compile(source, "-w").k(1, texture, out, 0)
    assert out.numpy().tolist() == [7]


def test_the_branch_that_is_compiled_decides(manager):
    texture, out = manager.zeros((2, 2, 4), "u1", TEXTURE), manager.zeros(1)
    with pytest.raises(mr.DTypeError, match="imagef calls"):
        manager.compile(BRANCHES, "-DREAL").k(1, texture, out, 0)


@pytest.mark.parametrize(
    ("before", "statement"),
    [
        ("", "((global float *)p)[i] = 1"),
        ("", "global float *q = (global float *)&p[i]; *q = 1"),
        ("", "union { global const float *a; global float *b; } u; u.a = p; u.b[i] = 1"),
        ("typedef global float *open;", "((open)p)[i] = 1"),
        ("#define OPEN(x) ((global float *)(x))\n", "OPEN(p)[i] = 1"),
        ("void set(global const float *q) { *(global float *)q = 1; }", "set(p + i)"),
        ("void set(global float *q) { *q = 1; }", "set(p + i)"),
    ],
)
def test_a_write_through_const_is_kept(manager, before, statement):
    body = f"int i = get_global_id(0); {statement};"
    tensor = manager.zeros(8)
    manager.compile(f"{before} kernel void k(global const float *p) {{ {body} }}").k(4, tensor[::2])
    assert tensor.numpy().tolist() == [1, 0] * 4


def test_const_inputs_may_overlap_though_they_are_cast(manager):
    k = manager.compile("""kernel void k(global const int *a, global const int *b, global int *o) {
        global int *row = (global int *)a; *o = *row + *b; }""").k
    data, out = manager.asarray([1, 2, 3], "i4"), manager.zeros(1, "i4")
    k(1, data, data[1:], out)
    assert out.numpy().tolist() == [3]


def test_a_typedef_is_believed_only_where_it_is_certain(manager):
    out = manager.zeros(2)
    manager.compile("""#define float short
        typedef float small;
        #undef float
        void f(void) { typedef float whole; }
        typedef int __attribute__((aligned(4))) whole;
        kernel void k(global float *o, small a, whole b) { o[0] = a; o[1] = b; }""").k(1, out, 2, 3)
    assert out.numpy().tolist() == [2, 3]


def test_images_and_samplers_under_other_names(manager, tmp_path):
    (tmp_path / "names.h").write_text("typedef sampler_t how; typedef read_only image2d_t picture;")
    source = """#include "names.h"
        kernel void k(picture a, how s, global float *o) { *o = read_imagef(a, s, (int2)(0)).x; }"""
    texture, out = manager.zeros((2, 2), "f4", TEXTURE), manager.zeros(1)
    k = manager.compile(source, ["-I", tmp_path]).k  # never run: PoCL 7.1 itself crashes on it
    with pytest.raises(mr.ScopeError, match=r"'a'.*texture scope"):
        k(1, out, 0, out)
    with pytest.raises(TypeError, match=r"'s'.*cl\.Sampler"):
        k(1, texture, 0, out)


def test_a_refusal_names_the_scope_that_would_work(manager):
    program = manager.compile("""
        kernel void volume(read_only image3d_t a) {}
        kernel void layers(read_only image2d_array_t a) {}
        kernel void line(read_only image1d_t a, global int *o) { *o = get_image_width(a); }
        kernel void both(read_only image2d_t a, write_only image2d_t b) {}""")
    texture, out = manager.zeros((2, 2, 4), scope=TEXTURE), manager.zeros(1, "i4")
    for tensor in texture, out:
        for call, others, words in [
            (program.volume, (), "scope 'global.texture-3d'"),
            (program.layers, (), "scope 'global.texture-array'"),
            (program.line, (out,), "takes no tensor.*cl.Image"),
        ]:
            with pytest.raises(mr.ScopeError, match=words):
                call(1, tensor, *others)
    with pytest.raises(mr.ArgumentError, match=r"pass a \.copy\(\)$"):
        program.both(1, texture, texture)
    form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    program.line(1, cl.create_image(manager.context, cl.mem_flags.READ_ONLY, form, (5,)), out)
    assert out.numpy().tolist() == [5]


def test_writing_a_volume_needs_the_extension(manager, monkeypatch):
    class Volume:
        scope = "global.texture-3d"

    source = "kernel void k(write_only image3d_t v) { write_imagef(v, (int4)(0), (float4)(1)); }"
    pragma = f"#pragma OPENCL EXTENSION {compiler.WRITES_3D} : enable\n"
    _, (parameter,) = manager.compile(pragma + source)._compiled.kernel("k")
    monkeypatch.setattr(compiler, "writes_3d_images", lambda device: False)
    with pytest.raises(mr.DeviceError, match=f"'v'.*lacks {compiler.WRITES_3D}"):
        parameter.check(Volume)
    log = "error: access qualifier 'write_only' cannot be used for '__write_only image3d_t'"
    monkeypatch.setattr(
        compiler, "_attempt", lambda *args: (None, log if "3d" in args[2] else None)
    )
    with pytest.raises(mr.BuildError, match=f"lacks {compiler.WRITES_3D}"):
        manager.compile(source + "// no such kernel was ever built")


@pytest.mark.parametrize("sizes", [(5.0, None), ((5.0,), None), (5, 5.0), ((5,), (5.0,))])
def test_a_size_is_refused_even_after_its_equal_was_taken(sizes):
    for known in (5, None), ((5,), None), (5, 5), ((5,), (5,)):
        plan_grid(*known, 0, False)
    with pytest.raises(mr.Error, match="size"):
        plan_grid(*sizes, 0, False)


def test_a_macro_counts_only_for_the_kernels_that_use_it(manager):
    program = manager.compile(
        """#define OUTER (INNER + 0)
        #define INNER get_global_size(0)
        kernel void asks(global int *out) { out[get_global_id(0)] = OUTER; }
        kernel void other(global int *out) { out[get_global_id(0)] = 7; }"""
    )
    out = manager.zeros(5001, "int32")
    program.asks(out.size, out)
    assert (out.numpy() == 5001).all()
    assert not program._compiled.text.uses_grid("other")
