"""Finding and choosing an OpenCL device."""

from __future__ import annotations

import os
import re
import sys

import numpy as np
import pyopencl as cl

from memruntime.device import embedded
from memruntime.errors import ArgumentTypeError, DeviceError
from memruntime.host import forking

DeviceLike = cl.Device | int | np.integer | str | None

_INSTALL = {
    "linux": "install your GPU's OpenCL driver, or PoCL for the CPU: `apt install pocl-opencl-icd`, "
    "`dnf install pocl`, or on x86-64 `pip install pocl-binary-distribution`",
    "darwin": "install PoCL for the CPU: `conda install -c conda-forge pyopencl pocl`",
    "win32": "install your GPU's driver, or the Intel CPU Runtime for OpenCL Applications",
}


def devices() -> list[cl.Device]:
    """Every device once, best first: GPUs, then CPUs by the age of their driver."""
    forking.starting_opencl()
    found: dict[int, cl.Device] = {}
    for platform in _platforms():
        try:
            found.update((d.int_ptr, d) for d in platform.get_devices() if d.available)
        except cl.Error:  # a driver whose hardware is absent
            continue
    if not found:
        remedy = _INSTALL.get(sys.platform, "install an OpenCL driver, such as PoCL")
        raise DeviceError(f"no OpenCL device was found; {remedy}")
    for device in found.values():
        embedded.name_the_processor(device)
    return sorted(found.values(), key=_rank, reverse=True)


def describe(device: cl.Device) -> str:
    return f"{device.name.strip()} ({driver_name(device)} {device.driver_version.strip()})"


def driver_name(device: cl.Device) -> str:
    return "PoCL" if is_pocl(device) else device.platform.name.strip()


def is_pocl(device: cl.Device) -> bool:
    return device.platform.name == "Portable Computing Language"


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def driver_version(device: cl.Device) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", device.driver_version)[:2])


def select(wanted: DeviceLike = None) -> cl.Device:
    """By the argument, else `MEMRUNTIME_DEVICE`, else `PYOPENCL_CTX`, else the best."""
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
        for device in candidates:
            if text in f"{describe(device)} {device.platform.name}".lower():
                return device
    listing = "; ".join(f"{index}: {describe(d)}" for index, d in enumerate(candidates))
    raise DeviceError(f"{origin}={wanted!r} matches no device; choose one of {listing}")


def _platforms() -> list[cl.Platform]:
    try:
        return cl.get_platforms()
    except cl.Error:  # how the loader says that there is none
        return []


def _rank(device: cl.Device) -> tuple[bool, bool, tuple[int, ...]]:
    if is_cpu(device):
        return False, False, driver_version(device)
    return True, not device.host_unified_memory, ()


def _from_pyopencl_ctx(choice: str) -> cl.Device:
    try:
        return cl.choose_devices(interactive=False, answers=choice.split(":"))[0]
    except (cl.Error, RuntimeError, IndexError, ValueError) as error:
        raise DeviceError(
            f"PYOPENCL_CTX={choice!r} matches no device ({error}); unset it, or see "
            "`memruntime devices`"
        ) from error
