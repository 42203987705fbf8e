"""The PoCL that pip installs works on processors that its compiler does not know."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from platforms import run_script

import memruntime as mr
from memruntime.device import embedded

needs_the_wheel = pytest.mark.skipif(
    find_spec("pocl_binary_distribution") is None, reason="the PoCL wheel is not installed"
)

MISNAME = """
device, = (d for p in cl.get_platforms() if "3.0-rc2" in p.version for d in p.get_devices())
given = ctypes.create_string_buffer(sys.argv[1].encode())
ctypes.c_void_p.from_address(device.int_ptr + 640).value = ctypes.addressof(given)
context = cl.Context([device])
queue = cl.CommandQueue(context)

def wide_vectors_work():
    source = "kernel void k(global float16 *p) { *p = sin(*p) + pow(*p, (float16)2); }"
    data = np.linspace(0, 1, 16, dtype="f4")
    buffer, result = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data), data.copy()
    cl.Program(context, source).build("-w").k(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, result, buffer)
    return np.allclose(result, np.sin(data) + data**2)

import memruntime as mr
from memruntime.device import discovery
"""


def misnamed(name, source, tmp_path):
    return run_script(MISNAME + source, name, POCL_CACHE_DIR=tmp_path, PYOPENCL_NO_CACHE=1)


@needs_the_wheel
def test_the_fault_can_be_brought_about(tmp_path):
    source = "try: wide_vectors_work()\nexcept cl.Error as error: print(error)"
    assert "unknown target CPU 'generic'" in misnamed("generic", source, tmp_path)


@needs_the_wheel
@pytest.mark.parametrize(
    "way_in",
    [
        "mr.MemoryManager('3.0-rc2')",
        "mr.MemoryManager(device)",
        "mr.MemoryManager(queue=queue)",
        "discovery.prepare_devices()",
    ],
)
def test_kernels_run_however_the_device_is_reached(tmp_path, way_in):
    misnamed("generic", f"{way_in}\nassert wide_vectors_work()", tmp_path)


@needs_the_wheel
def test_a_zen_3_is_renamed_only_if_it_is_really_a_zen_4(tmp_path):
    source = """
from memruntime.device import embedded
for features in {"avx2"}, {"avx512f"}:
    embedded._features = lambda: features
    discovery.prepare_devices()
    print(ctypes.c_char_p.from_address(device.int_ptr + 640).value.decode())
"""
    assert misnamed("znver3", source, tmp_path).split() == ["znver3", "skylake-avx512"]


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("sse2", "x86-64"),
        ("ssse3 sse4_1 cx16 popcnt", "penryn"),
        ("ssse3 sse4_1 cx16 popcnt avx avx2 f16c", "ivybridge"),
        ("ssse3 sse4_1 cx16 popcnt avx avx2 f16c fma abm bmi1 bmi2", "haswell"),
        ("ssse3 sse4_1 cx16 popcnt avx avx2 f16c fma abm bmi1 bmi2 avx512f", "skylake-avx512"),
    ],
)
def test_the_name_follows_the_features(features, name):
    assert embedded.processor_for(set(features.split())) == name


def test_another_binary_with_the_same_version_is_not_taken_for_it():
    platform = SimpleNamespace(version=embedded._BUILD)
    for device in mr.devices():
        posing = SimpleNamespace(platform=platform, int_ptr=device.int_ptr)
        assert embedded.is_embedded(posing) == (device.driver_version == "3.0-rc2")
