"""Structs by value and by pointer, against the compiler's own layout."""

import shutil

import numpy as np
import pytest
from pyopencl import cltypes

import memruntime as mr

INNER = np.dtype([("c", "i1"), ("v", cltypes.float2)], align=True)

# A declaration, the fields of a dtype, a value, and expressions with what they must give.
CASES = {
    "vector": (
        "struct { int n; float2 scale; long seed; }",
        [("n", "i4"), ("scale", cltypes.float2), ("seed", "i8")],
        (1, (2, 3), 4),
        {"n": 1, "scale.x": 2, "scale.y": 3, "seed": 4},
    ),
    "other names": (
        "struct { int n; float4 v; }",
        [("f0", "i4"), ("f1", "f4", 4)],
        (1, (2, 3, 4, 5)),
        {"n": 1, "v.x": 2, "v.w": 5},
    ),
    "3-vectors": (
        "struct { uchar n; float3 a; short3 b; int3 c; char last; }",
        [("n", "u1"), ("a", cltypes.float3), ("b", "i2", 3), ("c", "i4", 4), ("last", "i1")],
        (1, (2, 3, 4, 0), (5, 6, 7), (8, 9, 10, 0), 11),
        {"n": 1, "a.z": 4, "b.z": 7, "c.z": 10, "last": 11},
    ),
    "3-vectors of bytes": (
        "struct { char n; uchar3 a; char3 b; short last; }",
        [("f0", "i1"), ("f1", cltypes.uchar3), ("f2", "i1", 3), ("f3", "i2")],
        (1, (2, 3, 4, 0), (5, 6, 7), 8),
        {"n": 1, "a.z": 4, "b.z": 7, "last": 8},
    ),
    "nested arrays": (
        "struct { char n; struct { char c; float2 v; } items[2]; ushort table[2][2]; }",
        [("n", "i1"), ("items", INNER, 2), ("table", "u2", (2, 2))],
        (1, [(2, (3, 4)), (5, (6, 7))], [(8, 9), (10, 11)]),
        {"items[0].v.y": 4, "items[1].c": 5, "items[1].v.x": 6, "table[1][0]": 10},
    ),
    "packed": (
        "struct __attribute__((packed)) { char c; int n; short s; }",
        [("c", "i1"), ("n", "i4"), ("s", "i2")],
        (1, 2, 3),
        {"c": 1, "n": 2, "s": 3},
    ),
    "aligned": (
        "struct { int a; int b __attribute__((aligned(16))); }",
        [("f0", "i4"), ("f1", "i4")],
        (1, 2),
        {"a": 1, "b": 2},
    ),
    "union": (
        "struct { char tag; union { float f; int i; float4 wide; } u; }",
        [("tag", "i1"), ("u", [("i", "i4")])],
        (1, (2,)),
        {"tag": 1, "u.i": 2},
    ),
    "another order": (
        "struct { float gain; float bias; }",
        [("bias", "f4"), ("gain", "f4")],
        (1, 2),
        {"gain": 2, "bias": 1},
    ),
}


def source_for(declaration, members):
    by_value, by_pointer = (
        "".join(f"out[{i}] = {item}.{each};" for i, each in enumerate(members))
        for item in ("p", "p[1]")
    )
    return f"""{declaration}
        kernel void by_value(global float *out, P p) {{ {by_value} }}
        kernel void by_pointer(global float *out, global const P *p) {{ {by_pointer} }}"""


def advised(call):
    with pytest.raises(mr.DTypeError, match="make the data with") as caught:
        call()
    return eval(str(caught.value).split("make the data with ")[1], {"np": np})


@pytest.mark.parametrize("case", CASES)
def test_values_are_converted_and_pointers_told_the_dtype(manager, case):
    if case == "packed" and manager.device.platform.name == "rusticl":
        pytest.skip("its kernels misread such a struct by value, whoever passes it")
    declaration, fields, value, expected = CASES[case]
    program = manager.compile(source_for(f"typedef {declaration} P;", expected))
    data, out = np.array([value] * 2, np.dtype(fields, align=True)), manager.zeros(len(expected))
    program.by_value(1, out, data[0])
    assert out.numpy().tolist() == list(expected.values())
    right = advised(lambda: program.by_pointer(1, out, manager.asarray(data)))
    for call, argument in [
        (program.by_pointer, manager.asarray(data.astype(right))),
        (program.by_value, data.astype(right)[0]),
    ]:
        out = manager.zeros(len(expected))
        call(1, out, argument)
        assert out.numpy().tolist() == list(expected.values())


def test_whatever_is_laid_out_right_is_taken(manager):
    program = manager.compile(source_for("typedef struct { int n; float2 v; } P;", ["n", "v.y"]))
    raw = np.array([1, 0, *np.array([2, 3], "f4").view("i4")] * 2, "i4")
    for dtype in [
        [("n", "i4"), ("pad", "V4"), ("v", cltypes.float2)],
        [("count", "u4"), ("unused", "i4"), ("x", "f4"), ("y", "f4")],
        {"names": ["v", "n"], "formats": ["c8", "i4"], "offsets": [8, 0]},
        "u1",
    ]:
        out = manager.zeros(2)
        program.by_pointer(1, out, manager.asarray(raw.view(dtype)))
        assert out.numpy().tolist() == [1, 3]


@pytest.mark.parametrize("others", ["", "typedef union { int i; float f; } Bits;"])
def test_fields_of_other_types_are_refused(manager, others):
    program = manager.compile(source_for(others + "typedef struct { int n; float x; } P;", ["x"]))
    out = manager.zeros(1)
    for fields in [[("n", "f4"), ("x", "i4")], [("n", "i8"), ("x", "f8")]]:
        right = advised(lambda: program.by_value(1, out, np.zeros((), fields)))  # noqa: B023
        assert right == np.dtype([("n", "i4"), ("x", "f4")])
    assert advised(lambda: program.by_value(1, out, np.zeros((), "i4,f4,f4"))) == "i4,f4"


def test_a_struct_made_by_macros_in_a_header_that_is_gone(manager, tmp_path):
    folder = tmp_path / "headers"
    folder.mkdir()
    (folder / "fields.h").write_text("#pragma once\n#define FIELD(type, n) type field_##n;\n")
    (folder / "types.h").write_text(
        '#include "fields.h"\ntypedef struct { FIELD(char, 0) FIELD(WIDE, 1) } P;\n'
    )
    source = source_for("#include <types.h>", ["field_0", "field_1.y"])
    program, out = manager.compile(source, ["-I", folder, "-DWIDE=int2"]), manager.zeros(2)
    shutil.rmtree(folder)
    program.by_value(1, out, np.array((1, (2, 3)), "i1,2i4"))
    assert out.numpy().tolist() == [1, 3]


def test_asking_the_compiler_does_not_wait_for_the_queue(manager, blocked):
    program = manager.compile(source_for("typedef struct { char c; int2 late; } P;", ["late.y"]))
    out = manager.zeros(1)
    with blocked(manager.queue):
        program.by_value(1, out, np.array((1, (2, 3)), "i1,2i4"))
    assert out.numpy().tolist() == [3]
