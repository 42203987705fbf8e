"""`memruntime devices`: each device, its limits, and the paths that it gets."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import click
import pyopencl as cl

from memruntime.allocators.stats import format_bytes
from memruntime.device import discovery, identity
from memruntime.device.rig import doubt, kernel_fault
from memruntime.errors import DeviceError
from memruntime.layout.dtypes import TEXTURE_DTYPES
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import TEXTURE_SCOPES
from memruntime.manager import MemoryManager
from memruntime.tools.console import facts, json_option, show, show_json


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List the OpenCL devices, their limits and their transfer paths.

    An index or part of a name selects one: as --device, MEMRUNTIME_DEVICE or MemoryManager(device).
    """
    found = discovery.devices()
    for device in found:
        doubt(device)
    try:
        default = discovery.select()
    except DeviceError as error:  # this list is how the user mends that
        click.echo(f"Warning: {error}", err=True)
        default = None
    entries = [
        {"index": index, "default": device == default, **_describe(device)}
        for index, device in enumerate(found)
    ]
    if as_json:
        show_json({"devices": entries})
        return
    for entry in entries:
        if entry["index"]:
            show("")
        show(f"{entry['index']}: {entry['name']}{' [default]' * entry['default']}")
        show(facts(_rows(entry)))


def _describe(device: cl.Device) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": identity.describe(device),
        "type": identity.kind(device),
        "version": device.version.strip(),
        "compute_units": device.max_compute_units,
        "memory_bytes": device.global_mem_size,
        "max_allocation_bytes": device.max_mem_alloc_size,
        "max_work_group_size": device.max_work_group_size,
    }
    if fault := kernel_fault(device):
        entry["kernel_fault"] = fault
    try:
        with MemoryManager(device) as manager:
            entry["alignment_bytes"] = manager.allocator().pool.alignment
            entry["paths"] = dataclasses.asdict(manager.paths)
            if manager.paths.images:
                entry["max_image_extent"] = device.image2d_max_width, device.image2d_max_height
                entry["padded_textures"] = _padded_textures(manager)
    except DeviceError as error:
        entry["error"] = str(error)
    return entry


def _padded_textures(manager: MemoryManager) -> dict[int, list[str]]:
    """For each channel count, the dtypes for which a wider image stands in."""
    images = manager.allocator().device.images
    return {
        channels: [
            dtype.name
            for dtype in TEXTURE_DTYPES
            if images.of(Layout((1, 1, channels), dtype, TEXTURE_SCOPES[0]).form).format.padded
        ]
        for channels in (1, 2, 3)
    }


def _rows(entry: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "type", f"{entry['type']}, {entry['compute_units']} compute units"
    yield "version", entry["version"]
    yield "memory", format_bytes(entry["memory_bytes"])
    yield "largest allocation", format_bytes(entry["max_allocation_bytes"])
    yield "largest work group", f"{entry['max_work_group_size']:,}"
    if "kernel_fault" in entry:
        label = "runs no kernels" if entry["default"] else "passed over"
        yield label, entry["kernel_fault"]
    if "error" in entry:
        yield "cannot be used", entry["error"]
        return
    paths = entry["paths"]
    large = f"from {format_bytes(paths['large_bytes'])}"
    staged = f"threads and pinned staging {large}" if paths["pinned_staging"] else "driver copies"
    yield "block alignment", format_bytes(entry["alignment_bytes"])
    unshared = "mapped" if paths["mapped_buffers"] else staged
    yield "host <-> buffer", "direct, in shared memory" if paths["shared_memory"] else unshared
    if paths["pinned_staging"]:
        yield "pinning", "by mapping" if paths["pin_by_mapping"] else "by migration"
    yield "transfers", "overlap kernels" if paths["side_queues"] else "take turns with kernels"
    if not paths["images"]:
        yield "textures", "none: this device has no images"
        return
    unshared = f"mapped, on threads {large}" if paths["mapped_images"] else staged
    yield "host <-> image", "direct, in shared memory" if paths["shared_images"] else unshared
    copies = "driver copies" + ", only from a buffer's start" * (not paths["offset_image_copies"])
    yield "buffer <-> image", f"kernels {large}" if paths["image_kernels"] else copies
    one_memory = paths["aliased_images"] or paths["shared_images"]
    aliased = "alias the buffer where aligned, else " * one_memory
    yield "texture views", f"{aliased}tracked images, synced when needed"
    yield "largest image", "{:,} x {:,}".format(*entry["max_image_extent"])
    padded = [
        f"{channels}-channel" + f" {', '.join(names)}" * (len(names) < len(TEXTURE_DTYPES))
        for channels, names in entry["padded_textures"].items()
        if names
    ]
    yield "padded textures", "; ".join(padded)
