"""`compile(..., any_alignment=True)` passes a dense view in place, wherever it starts."""

import numpy as np
import pytest
from oracle import assert_same

import memruntime as mr

BODY = "{ int i = get_global_id(0); out[i] = a[i] + gain * b[i]; }"
PLAIN = (
    f"kernel void k(global float *out, global const float *a, float gain, constant float *b) {BODY}"
)
SOURCES = {
    "plain": PLAIN,
    "comments": PLAIN.replace("*b)", "*b // last (of four)\n)"),
    "a decoy": f"/* {PLAIN} */\n#define K k\n{PLAIN.replace('void k', 'void K')}",
    "by macro": "#define MAKE(T, name) kernel void name"
    f"(global T *out, global const T *a, T gain, constant T *b) {BODY}\nMAKE(float, k)",
    "by a macro that swaps names": "#define MAKE(b, a) kernel void k"
    "(global float *out, global const float *b, float gain, constant float *a) "
    "{ int i = get_global_id(0); out[i] = b[i] + gain * a[i]; }\nMAKE(a, b)",
    "a table": "constant float one[] = {1, 1};" + PLAIN.replace("a[i]", "a[i] * one[i % 2]"),
    "const pointers": PLAIN.replace("*out", "*const restrict out"),
    "called by another": PLAIN
    + "kernel void other(global float *p, constant float *q) {k(p,p,1,q);}",
    "local variables": """kernel __attribute__((reqd_work_group_size(4, 1, 1)))
        void k(global float *out, global const float *a, float gain, constant float *b) {
            local float kept[4]; int i = get_global_id(0), l = get_local_id(0);
            kept[3 - l] = a[i]; barrier(CLK_LOCAL_MEM_FENCE); out[i] = kept[3 - l] + gain * b[i];
        }""",
}
SOURCES["local variables, and much in the heading"] = (
    SOURCES["local variables"]
    .replace("void k", "void __attribute__((vec_type_hint(float))) k")
    .replace("*a,", "*const a, // read; never written\n")
    .replace("*b)", "*b) /* { */")
)


def launch_on_a_blob(manager, program):
    expected = np.arange(4000, dtype="f4")
    blob, before = manager.asarray(expected), manager.traffic.copied_bytes
    for out, a, b in [(2001, 8, 3), (3072, 0, 1024), (0, 1001, 1003), (2048, 1, 1)]:
        program.k(500, blob[out : out + 500], blob[a : a + 500], 2, blob[b : b + 500])
        expected[out : out + 500] = expected[a : a + 500] + 2 * expected[b : b + 500]
    assert_same(blob, expected)
    return manager.traffic.copied_bytes - before


@pytest.mark.parametrize("paths", ["", "gpu"])
@pytest.mark.parametrize("case", SOURCES)
def test_nothing_is_copied(fresh, case, paths):
    manager = fresh(paths=paths)
    assert launch_on_a_blob(manager, manager.compile(SOURCES[case], any_alignment=True)) == 0


def test_without_the_promise_the_copies_are_counted(fresh):
    manager = fresh()
    copied = launch_on_a_blob(manager, manager.compile(PLAIN))
    assert copied >= manager.traffic.realigned_bytes > 0


def test_a_kernel_that_cannot_be_shifted_gets_copies(manager):
    source = "#define K k\n" + SOURCES["local variables"].replace("void k", "void K")
    assert launch_on_a_blob(manager, manager.compile(source, any_alignment=True)) > 0


@pytest.mark.parametrize("debug", [False, True])
def test_beside_images_strides_and_parts_of_items(fresh, debug):
    manager = fresh(debug=debug)
    source = """#define NAME k
        kernel void NAME(global float4 *out, read_only image2d_t a, global const float *b) {
            int i = get_global_id(0); out[i] = read_imagef(a, (int2)(i, 0)) + b[i];
        }"""
    kernel, data = manager.compile(source, any_alignment=True).k, np.arange(64, dtype="f4")
    texels = data.reshape(1, 16, 4)
    texture, other = manager.asarray(texels, scope="global.texture"), manager.asarray(data)
    for start, key in [(4, slice(3, 19)), (1, slice(3, 19)), (8, slice(1, 33, 2))]:
        out, expected = manager.zeros(100), np.zeros(100, "f4")
        kernel(16, out[start : start + 64], texture, other[key])
        expected[start : start + 64] = (texels[0] + data[key, None]).ravel()
        assert_same(out, expected)
    del texture, other, out


def test_in_a_captured_function(fresh):
    manager, data = fresh(paths="gpu"), np.arange(600, dtype="f4")
    shifted, plain = manager.compile(PLAIN, any_alignment=True).k, manager.compile(PLAIN + " ").k
    weights = manager.asarray(data)

    @manager.capture
    def layers(x):
        between, out = manager.empty(384), manager.empty(256)
        plain(384, between, x, 1, weights)
        shifted(256, out, between[5:261], 2, weights[7:263])
        plain(256, out, between[128:], 0, weights)
        shifted(256, out, between[5:261], 2, weights[7:263])
        return out

    for turn in range(4):
        x = data[:384] * turn
        assert_same(layers(manager.asarray(x)), (x + data[:384])[5:261] + 2 * data[7:263])


def test_overlap_is_still_refused(manager):
    blob = manager.zeros(100)
    with pytest.raises(mr.ArgumentError, match="overlaps"):
        manager.compile(PLAIN, any_alignment=True).k(8, blob[1:9], blob[2:10], 1, blob[50:58])


def test_lines_keep_their_numbers(manager):
    source = "kernel void k(global int *out) {\n\n*out = __LINE__; }"
    out = manager.zeros(2, "int32")
    manager.compile(source, any_alignment=True).k(1, out[1:])
    assert_same(out, np.int32([0, 3]))


def test_a_programs_variables_are_the_same_for_every_view(manager):
    source = """
        #ifdef __opencl_c_program_scope_global_variables
        global
        #else
        constant
        #endif
        int count = 0;
        kernel void k(global int *out) {
            #ifdef __opencl_c_program_scope_global_variables
            count++;
            #endif
            *out = count + 1;
        }"""
    options, results = "-cl-std=CL3.0" * manager.device.version.startswith("OpenCL 3"), []
    for promise in False, True:
        kernel = manager.compile(f"{source} // {promise}", options, any_alignment=promise).k
        results.append(out := manager.zeros(3, "int32"))
        for at in range(3):
            kernel(1, out[at : at + 1])
    assert_same(results[1], results[0].numpy())


@pytest.mark.parametrize(("name", "step"), [("void", 1), ("void_t", 8)])
def test_only_void_is_counted_in_bytes(manager, name, step):
    source = f"""typedef struct {{ int x, y; }} void_t;
        kernel void k(global {name} *out) {{ *(global char *)out = 1; }}"""
    out = manager.zeros(128, "int8")
    manager.compile(source, any_alignment=True).k(1, out[step : 2 * step])
    assert np.flatnonzero(out.numpy()).tolist() == [step]


@pytest.mark.parametrize("promise", [False, True])
def test_a_constant_pointer_gets_no_buffer_past_the_limit(fresh, promise):
    manager, data = fresh(), np.arange(8, dtype="f4")
    if (limit := manager.device.max_constant_buffer_size) > 64 << 20:
        pytest.skip("the device has no limit to speak of")
    kernel, blob = manager.compile(PLAIN, any_alignment=promise).k, manager.empty(limit // 2)
    for start in 0, 3:
        out, blob[start : start + 8] = manager.empty(8), data
        kernel(8, out, manager.zeros(8), 1, blob[start : start + 8])
        assert_same(out, data)


def test_the_report_names_the_option_beside_such_copies(fresh):
    manager = fresh(record=True)
    launch_on_a_blob(manager, manager.compile(PLAIN))
    assert "any_alignment=True" in str(manager.allocator().report())
