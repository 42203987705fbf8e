"""Which way each kind of transfer goes on a device, and the switches that force another."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

import pyopencl as cl

from memruntime.device import driver, embedded
from memruntime.device.discovery import is_cpu, is_pocl
from memruntime.errors import ArgumentError

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Paths:
    images: bool  # the device has them at all
    shared_memory: bool  # slabs are fine-grained SVM, which the host reads and writes directly
    shared_ranges: bool  # their ranges are buffers over inner pointers, and not sub-buffers
    shared_images: bool  # an image over part of a shared slab, at a multiple of 16, is that memory
    aliased_images: bool  # an image over a sub-buffer is that memory
    offset_image_copies: bool  # buffer/image copies are right at any offset and origin
    sub_buffer_image_copies: bool  # and on sub-buffers
    mapped_buffers: bool  # slabs are host memory of the driver's, and transfers map them
    mapped_images: bool  # large image transfers map the image and use every core
    streamed_copies: bool  # huge copies are a kernel whose stores bypass the cache
    pinned_staging: bool  # large transfers go through page-locked chunks, on several threads
    pin_by_mapping: bool  # pages are locked by a map, and not by a migration
    side_queues: bool  # transfers on other queues overlap kernels
    image_kernels: bool  # kernels move data in and out of images, where they prove exact
    gpu_kernels: bool  # copy kernels take an element per work item, and not a tile
    fixed_local_sizes: bool  # the driver compiles again for each work-group size
    short_offsets: bool  # image copies far into a buffer go through another one
    lone_sub_buffers: bool  # no two may overlap: NVIDIA crashes when one of them is released
    host_frees_sub_buffers: bool  # the driver aborts if its own thread makes the last release
    image_pitch_texels: int  # an aliased image's width is a multiple of this; 0 with no aliasing
    image_base_texels: int  # and its offset of this
    small_bytes: int = 64 * KIB  # up to here the host rearranges data, so nothing is compiled
    pooled_bytes: int = 512 * KIB  # from here results come from pooled host memory
    large_bytes: int = 4 * MIB  # from here threads and image kernels pay
    stream_bytes: int = 16 * MIB  # from here a copy is streamed
    stream_after_bytes: int = 1024 * MIB  # of such copies, which pay for building that kernel
    chunk_bytes: int = 4 * MIB  # of a staged transfer
    band_bytes: int = 2 * MIB  # scratch through which a padded image is filled


# A preset runs on any device, so it turns on no path that needs hardware and off no quirk.
_PRESETS = {
    "plain": "shared_memory=0,aliased_images=0,offset_image_copies=0,mapped_buffers=0,"
    "mapped_images=0,streamed_copies=0,pinned_staging=0,side_queues=0,image_kernels=0",
    "eager": "small_bytes=0,pooled_bytes=64,large_bytes=256,chunk_bytes=512,band_bytes=512,"
    "stream_bytes=2048,stream_after_bytes=0",
    "integrated": "mapped_buffers=1,mapped_images=0,streamed_copies=0,pinned_staging=0,"
    "side_queues=0,image_kernels=0,gpu_kernels=1,short_offsets=1,shared_images=0",
    "mobile": "integrated,shared_memory=0",
    "intel-gpu": "mobile,mapped_buffers=0,side_queues=1,image_kernels=1",
    "amd": "intel-gpu,pinned_staging=1,pin_by_mapping=1",
    "gpu": "amd,pin_by_mapping=0,lone_sub_buffers=1",
}
_NEED_HARDWARE = (
    "images",
    "shared_memory",
    "shared_ranges",
    "shared_images",
    "aliased_images",
    "offset_image_copies",
    "sub_buffer_image_copies",
)
_NVIDIA, _AMD = 0x10DE, 0x1002
_IMAGE_PITCH_ALIGNMENT, _IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104A, 0x104B  # unnamed in some wheels


def choose_paths(device: cl.Device, overrides: str | None = None) -> Paths:
    """The device's best paths, changed by `overrides` or else by `MEMRUNTIME_PATHS`."""
    changes = _parse(os.environ.get("MEMRUNTIME_PATHS", "") if overrides is None else overrides)
    embedded.name_the_processor(device)
    best = _best(device)
    for name in _NEED_HARDWARE:
        if changes.get(name) and not getattr(best, name):
            raise ArgumentError(f"this device cannot do {name}; that path can only be turned off")
    if changes.get("lone_sub_buffers"):  # an aliased image is a sub-buffer that lasts
        changes.update(aliased_images=False, shared_memory=False)
    return _consistent(dataclasses.replace(best, **changes))  # type: ignore[arg-type]


def _best(device: cl.Device) -> Paths:
    cpu, pocl, images = is_cpu(device), is_pocl(device), bool(device.image_support)
    discrete = not cpu and not device.host_unified_memory
    shared = cpu and _has_fine_grained_svm(device)
    aliased = "cl_khr_image2d_from_buffer" in device.extensions
    return Paths(
        images=images,
        shared_memory=shared,
        shared_ranges=shared and pocl,
        shared_images=shared and images,
        aliased_images=aliased,
        offset_image_copies=images,
        sub_buffer_image_copies=images and not pocl,
        mapped_buffers=not cpu and not discrete,
        mapped_images=cpu,
        streamed_copies=cpu,
        pinned_staging=discrete and device.vendor_id in (_NVIDIA, _AMD),
        pin_by_mapping=discrete and device.vendor_id == _AMD,
        side_queues=discrete,
        image_kernels=discrete,
        gpu_kernels=not cpu,
        fixed_local_sizes=pocl and cpu,
        short_offsets=not cpu,
        lone_sub_buffers=not cpu and not aliased,
        host_frees_sub_buffers=pocl,
        image_pitch_texels=driver.device_uint(device, _IMAGE_PITCH_ALIGNMENT),
        image_base_texels=driver.device_uint(device, _IMAGE_BASE_ADDRESS_ALIGNMENT),
        band_bytes=4 * MIB if discrete else 2 * MIB,
    )


def _consistent(paths: Paths) -> Paths:
    """Turns off each path that builds on one that is off, or that a better one replaces."""
    aliased = paths.aliased_images and paths.images
    return dataclasses.replace(
        paths,
        shared_ranges=paths.shared_ranges and paths.shared_memory,
        shared_images=paths.shared_images and paths.shared_memory and paths.images,
        aliased_images=aliased,
        sub_buffer_image_copies=paths.sub_buffer_image_copies and paths.offset_image_copies,
        mapped_buffers=paths.mapped_buffers and not paths.shared_memory,
        pin_by_mapping=paths.pin_by_mapping and paths.pinned_staging,
        image_pitch_texels=paths.image_pitch_texels * aliased,
        image_base_texels=paths.image_base_texels * aliased,
    )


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
