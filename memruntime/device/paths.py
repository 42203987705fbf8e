"""Which way each kind of transfer goes on a device, and the switches that force another."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

import pyopencl as cl

from memruntime.device.discovery import is_cpu, is_pocl
from memruntime.errors import ArgumentError

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Paths:
    images: bool  # the device has them at all
    shared_memory: bool  # slabs are fine-grained SVM, which the host reads and writes directly
    aliased_images: bool  # an image can be made over a buffer
    mapped_images: bool  # large image transfers map the image and use every core
    streamed_copies: bool  # huge copies are a kernel whose stores bypass the cache
    pinned_staging: bool  # large transfers go through page-locked chunks, on several threads
    image_kernels: bool  # kernels move data in and out of images, where they prove exact
    gpu_kernels: bool  # copy kernels take an element per work item, and not a tile
    fixed_local_sizes: bool  # the driver compiles again for each work-group size
    short_offsets: bool  # image copies far into a buffer go through another one
    lone_sub_buffers: bool  # no two may overlap: NVIDIA crashes when one of them is released
    small_bytes: int = 64 * KIB  # up to here the host rearranges data, so nothing is compiled
    pooled_bytes: int = 512 * KIB  # from here results come from pooled host memory
    large_bytes: int = 4 * MIB  # from here threads and image kernels pay
    stream_bytes: int = 16 * MIB  # from here a copy is streamed
    stream_after_bytes: int = 1024 * MIB  # of such copies, which pay for building that kernel
    chunk_bytes: int = 4 * MIB  # of a staged transfer
    band_bytes: int = 2 * MIB  # scratch through which a padded image is filled


_PRESETS = {
    "gpu": "shared_memory=0,aliased_images=0,mapped_images=0,streamed_copies=0,"
    "pinned_staging=1,image_kernels=1,gpu_kernels=1,short_offsets=1,lone_sub_buffers=1",
    "plain": "shared_memory=0,aliased_images=0,mapped_images=0,streamed_copies=0,"
    "pinned_staging=0,image_kernels=0",
    "eager": "small_bytes=0,pooled_bytes=64,large_bytes=256,chunk_bytes=512,band_bytes=512,"
    "stream_bytes=2048,stream_after_bytes=0",
}
_NEED_HARDWARE = ("images", "shared_memory", "aliased_images")


def choose_paths(device: cl.Device, overrides: str | None = None) -> Paths:
    """The device's best paths, changed by `overrides` or else by `MEMRUNTIME_PATHS`."""
    discrete = not is_cpu(device) and not device.host_unified_memory
    can_alias = "cl_khr_image2d_from_buffer" in device.extensions
    best = Paths(
        images=bool(device.image_support),
        shared_memory=is_cpu(device) and _has_fine_grained_svm(device),
        aliased_images=can_alias,
        mapped_images=is_cpu(device),
        streamed_copies=is_cpu(device),
        pinned_staging=discrete,
        image_kernels=discrete,
        gpu_kernels=not is_cpu(device),
        fixed_local_sizes=is_pocl(device) and is_cpu(device),
        short_offsets=not is_cpu(device),
        lone_sub_buffers=not is_cpu(device) and not can_alias,
        band_bytes=4 * MIB if discrete else 2 * MIB,
    )
    changes = _parse(os.environ.get("MEMRUNTIME_PATHS", "") if overrides is None else overrides)
    for name in _NEED_HARDWARE:
        if changes.get(name) and not getattr(best, name):
            raise ArgumentError(f"this device cannot do {name}; that path can only be turned off")
    if changes.get("lone_sub_buffers"):  # an aliased image is a sub-buffer that lasts
        changes.update(aliased_images=False, shared_memory=False)
    return dataclasses.replace(best, **changes)  # type: ignore[arg-type]


def _parse(text: str) -> dict[str, int]:
    kinds = {field.name: field.type for field in dataclasses.fields(Paths)}
    changes: dict[str, int] = {}
    for item in filter(None, text.replace(" ", "").split(",")):
        name, _, value = item.partition("=")
        if item in _PRESETS:
            changes.update(_parse(_PRESETS[item]))
        elif name in kinds and value.isdecimal():
            changes[name] = bool(int(value)) if kinds[name] == "bool" else int(value)
        else:
            raise ArgumentError(
                f"unknown path setting {item!r}; use {', '.join(_PRESETS)}, "
                f"or NAME=NUMBER with one of {', '.join(kinds)}"
            )
    return changes


def _has_fine_grained_svm(device: cl.Device) -> bool:
    try:
        return bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)
    except (cl.Error, AttributeError):  # OpenCL 1.2
        return False
