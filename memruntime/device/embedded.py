"""Makes the PoCL 3.0 that pip installs build kernels on processors newer than its compiler.

Its LLVM 14 calls a Zen 5 "generic", and then refuses that name. It takes a Zen 4 for a Zen 3, and
then aborts on wide vectors. No setting overrides the name, so it is replaced in the driver's own
record of the device. That is done for one binary and no other.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Set

import pyopencl as cl

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_LIBRARY = b"libpocl-21062cec.so"  # named in the wheel after a hash of its content
_NAME_AT = 640  # `llvm_cpu`, in that binary's `struct _cl_device_id`

# PoCL picks its library of built-in functions by these features, best first. Kernels must be built
# for the processor that the library was, or the two pass wide vectors in different ways.
_PROCESSORS = {
    "skylake-avx512": "avx512f",
    "haswell": "avx avx2 cx16 popcnt abm f16c fma bmi1 bmi2",
    "bdver1": "avx cx16 popcnt xop fma4",
    "ivybridge": "avx cx16 popcnt f16c",
    "sandybridge": "avx cx16 popcnt",
    "penryn": "sse4_1 cx16",
    "core2": "ssse3 cx16",
    "x86-64": "",
}


def is_embedded(device: cl.Device) -> bool:
    if device.platform.version != _BUILD:
        return False
    # Every OpenCL object starts with a pointer to a table in its driver's library.
    table, found = ctypes.c_void_p.from_address(device.int_ptr), (ctypes.c_char_p * 4)()
    known = ctypes.CDLL(None).dladdr(table, found)
    return bool(known) and os.path.basename(found[0] or b"") == _LIBRARY


def name_the_processor(device: cl.Device) -> None:
    """Call it before the first build. It leaves other drivers and known processors alone."""
    if not is_embedded(device):
        return
    for each in device, *device.platform.get_devices():  # a sub-device builds through its parent
        given = ctypes.c_char_p.from_address(each.int_ptr + _NAME_AT).value
        if given == b"generic" or (given == b"znver3" and "avx512f" in _features()):
            strdup = ctypes.CDLL(None).strdup  # the driver owns the text from here on
            strdup.restype = ctypes.c_void_p
            if name := strdup(processor_for(_features()).encode()):
                ctypes.c_void_p.from_address(each.int_ptr + _NAME_AT).value = name


def processor_for(features: Set[str]) -> str:
    return next(name for name, needs in _PROCESSORS.items() if features >= set(needs.split()))


@functools.cache
def _features() -> set[str]:
    try:
        with open("/proc/cpuinfo", encoding="latin-1") as lines:
            return set(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return set()
