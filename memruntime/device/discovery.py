"""Finding and choosing an OpenCL device."""

import os
import sys

import numpy as np
import pyopencl as cl

from memruntime.device.caches import avoid_unwritable_caches
from memruntime.device.identity import (
    KINDS,
    describe,
    driver_name,
    driver_version,
    is_cpu,
    is_pocl,
    kind,
)
from memruntime.device.rig import kernel_fault
from memruntime.errors import ArgumentTypeError, DeviceError
from memruntime.host import forking

__all__ = [
    "DeviceLike",
    "describe",
    "devices",
    "driver_name",
    "driver_version",
    "is_cpu",
    "is_pocl",
    "select",
]

DeviceLike = cl.Device | int | np.integer | str | None

_INSTALL = {
    "linux": "install your GPU's OpenCL driver, or PoCL for the CPU: `apt install pocl-opencl-icd`, "
    "`dnf install pocl`, or on x86-64 `pip install pocl-binary-distribution`",
    "darwin": "install PoCL for the CPU: `conda install -c conda-forge pyopencl pocl`",
    "win32": "install your GPU's driver, or the Intel CPU Runtime for OpenCL Applications",
}


def _available() -> list[cl.Device]:
    forking.starting_opencl()
    avoid_unwritable_caches()
    found: dict[int, cl.Device] = {}
    for platform in _platforms():
        try:
            found.update((d.int_ptr, d) for d in platform.get_devices() if d.available)
        except cl.Error:  # a driver whose hardware is absent
            continue
    return list(found.values())


def devices() -> list[cl.Device]:
    """Every device once, best first: discrete GPUs, integrated ones, CPUs, accelerators, emulators.

    Of two versions of one driver, the newer is first.
    """
    found = _available()
    if not found:
        remedy = _INSTALL.get(sys.platform, "install an OpenCL driver, such as PoCL")
        raise DeviceError(f"no OpenCL device was found; {remedy}")
    drivers = [driver_name(device) for device in found]
    found.sort(key=driver_version, reverse=True)
    return sorted(found, key=lambda d: (KINDS.index(kind(d)), drivers.index(driver_name(d))))


def select(wanted: DeviceLike = None) -> cl.Device:
    """By the argument, else `MEMRUNTIME_DEVICE`, else `PYOPENCL_CTX`, else the best that works."""
    if isinstance(wanted, cl.Device):
        return wanted
    if isinstance(wanted, np.integer):
        wanted = int(wanted)
    if not isinstance(wanted, int | str | None):
        raise ArgumentTypeError(
            f"device must be a cl.Device, an index or part of a name, not {type(wanted).__name__}"
        )
    candidates = devices()
    origin = "device"
    if wanted is None:
        origin, wanted = "MEMRUNTIME_DEVICE", os.environ.get("MEMRUNTIME_DEVICE", "")
        if not wanted and os.environ.get("PYOPENCL_CTX"):
            return _from_pyopencl_ctx(os.environ["PYOPENCL_CTX"])
    text = str(wanted).strip().lower()
    if text.isdecimal() and int(text) < len(candidates):
        return candidates[int(text)]
    if not isinstance(wanted, int) and not (text.isdecimal() and len(text) < 3):
        named = [d for d in candidates if text in f"{describe(d)} {d.platform.name}".lower()]
        if len(named) == 1:
            return named[0]
        if named:  # if none runs kernels the best still moves data, and a build will say why
            return next((d for d in named if kernel_fault(d) is None), named[0])
    listing = "; ".join(f"{index}: {describe(d)}" for index, d in enumerate(candidates))
    raise DeviceError(f"{origin}={wanted!r} matches no device; choose one of {listing}")


def _platforms() -> list[cl.Platform]:
    try:
        return cl.get_platforms()
    except cl.Error:  # how the loader says that there is none
        return []


def _from_pyopencl_ctx(choice: str) -> cl.Device:
    try:
        return cl.choose_devices(interactive=False, answers=choice.split(":"))[0]
    except (cl.Error, RuntimeError, IndexError, ValueError) as error:
        raise DeviceError(
            f"PYOPENCL_CTX={choice!r} matches no device ({error}); unset it, or see "
            "`memruntime devices`"
        ) from error
