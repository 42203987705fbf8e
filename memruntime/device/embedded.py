"""Makes the PoCL 3.0 that pip installs build kernels on processors newer than its compiler."""

from __future__ import annotations

import ctypes

import pyopencl as cl

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_LLVM_CPU_AT = 640


def name_the_processor(device: cl.Device) -> None:
    if device.platform.version != _BUILD:
        return
    name = ctypes.c_void_p.from_address(device.int_ptr + _LLVM_CPU_AT).value
    if name and ctypes.string_at(name) == b"generic":
        with open("/proc/cpuinfo") as file:
            known = b"skx\0" if "avx512f" in file.read() else b"x86-64\0"
        ctypes.memmove(name, known, len(known))
