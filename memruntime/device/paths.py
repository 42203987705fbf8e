"""Which way each kind of transfer goes on a device, and the switches that force another."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass

import pyopencl as cl

from memruntime.device import driver, probes
from memruntime.device.identity import is_cpu, is_pocl
from memruntime.device.rig import Rig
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
    early_reads: bool  # an upload may read memory that is not page-locked as soon as it is enqueued
    volume_fills_wait: bool  # NVIDIA's fill of a 3D image waits for the queue, holding the GIL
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
    "side_queues=0,image_kernels=0,gpu_kernels=1,short_offsets=1,shared_images=0,early_reads=1",
    "mobile": "integrated,shared_memory=0",
    "intel-gpu": "mobile,mapped_buffers=0,side_queues=1,image_kernels=1",
    "amd": "intel-gpu,pinned_staging=1,pin_by_mapping=1",
    "gpu": "amd,pin_by_mapping=0,lone_sub_buffers=1,volume_fills_wait=1",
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
_NVIDIA_VENDOR = 0x10DE
# Intel's discrete GPUs would back the pages with device memory, and others' ways are unknown.
_PINS_BY_MAPPING = {"NVIDIA CUDA": False, "AMD Accelerated Parallel Processing": True}
_ALIGNMENTS = 0x104A, 0x104B  # of an image's pitch and base, which some wheels do not name
_FINE_GRAIN_BUFFER = 2


def choose_paths(device: cl.Device, overrides: str | None = None) -> Paths:
    """The device's best paths, changed by `overrides` or else by `MEMRUNTIME_PATHS`."""
    changes = _parse(os.environ.get("MEMRUNTIME_PATHS", "") if overrides is None else overrides)
    if changes.get("lone_sub_buffers"):  # an aliased image is a sub-buffer that lasts
        changes.update(aliased_images=False, shared_memory=False)
    best = _best(device, {name for name, value in changes.items() if not value})
    for name in _NEED_HARDWARE:
        if changes.get(name) and not getattr(best, name):
            raise ArgumentError(f"this device cannot do {name}; that path can only be turned off")
    return _consistent(dataclasses.replace(best, **changes))  # type: ignore[arg-type]


def _best(device: cl.Device, off: set[str]) -> Paths:
    """A path that is `off` is not probed either, which is the way round a probe that crashes."""
    rig = Rig(device)
    cpu, pocl, nvidia = is_cpu(device), is_pocl(device), device.vendor_id == _NVIDIA_VENDOR
    discrete = not cpu and not device.host_unified_memory
    images = bool(device.image_support) and "images" not in off
    extensions = device.extensions.split()

    def proven(name: str, probe: Callable[..., bool], *arguments: object) -> bool:
        return name not in off and rig.passes(probe, *arguments)

    svm = not discrete and not nvidia and "shared_memory" not in off and _has_fine_svm(device)
    # Sub-buffers of shared memory crash PoCL 3 and 7, as do those in image copies PoCL 3.
    in_sub_buffers = svm and not pocl and rig.passes(probes.shares_memory, False)
    by_pointer = svm and not in_sub_buffers and proven("shared_ranges", probes.shares_memory, True)
    shared = in_sub_buffers or by_pointer
    may_share_images = shared and cpu and images and "cl_khr_3d_image_writes" in extensions
    copies = images and proven("offset_image_copies", probes.copies_images, False)
    may_alias = "cl_khr_image2d_from_buffer" in extensions and not nvidia
    pitch, base = (driver.device_uint(device, query) if may_alias else 0 for query in _ALIGNMENTS)
    return Paths(
        images=images,
        shared_memory=shared,
        shared_ranges=by_pointer,
        shared_images=may_share_images and proven("shared_images", probes.shares_images),
        aliased_images=(
            images
            and pitch > 0
            and proven("aliased_images", probes.aliases_images, pitch, base or 1)
        ),
        offset_image_copies=copies,
        sub_buffer_image_copies=(
            copies and not pocl and proven("sub_buffer_image_copies", probes.copies_images, True)
        ),
        mapped_buffers=not cpu and not discrete,
        mapped_images=cpu,
        streamed_copies=cpu,
        pinned_staging=discrete and device.platform.name in _PINS_BY_MAPPING,
        pin_by_mapping=_PINS_BY_MAPPING.get(device.platform.name, False),
        side_queues=discrete,
        image_kernels=discrete,
        gpu_kernels=not cpu,
        fixed_local_sizes=pocl and cpu,
        short_offsets=not cpu,
        lone_sub_buffers=not (cpu or may_alias or shared),
        host_frees_sub_buffers=pocl,
        early_reads=not cpu,
        volume_fills_wait=nvidia,
        image_pitch_texels=pitch,
        image_base_texels=base or 1,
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
            changes[name] = bool(int(value)) if kinds[name] is bool else int(value)
        else:
            raise ArgumentError(
                f"unknown path setting {item!r}; use {', '.join(_PRESETS)}, "
                f"or NAME=NUMBER with one of {', '.join(kinds)}"
            )
    return changes


def _has_fine_svm(device: cl.Device) -> bool:
    if driver.create_svm is None:  # pyopencl was built for OpenCL 1.2, as on macOS
        return False
    try:
        return bool(device.svm_capabilities & _FINE_GRAIN_BUFFER)
    except cl.Error, AttributeError:  # a device of OpenCL 1.2
        return False
