"""What a device is, and what it is called."""

import re

import pyopencl as cl

_EMULATOR = re.compile("emulat|simulat|llvmpipe|swiftshader|basic render", re.IGNORECASE)


def describe(device: cl.Device) -> str:
    """Devices of one driver with the same name are numbered."""
    twins = [other for other in device.platform.get_devices() if other.name == device.name]
    number = f" #{twins.index(device) + 1}" if len(twins) > 1 and device in twins else ""
    return f"{device.name.strip()}{number} ({driver_name(device)} {device.driver_version.strip()})"


def driver_name(device: cl.Device) -> str:
    return "PoCL" if is_pocl(device) else device.platform.name.strip()


def driver_version(device: cl.Device) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", device.driver_version)[:2])


def is_pocl(device: cl.Device) -> bool:
    return device.platform.name == "Portable Computing Language"


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def kind(device: cl.Device) -> str:
    """One of `KINDS`."""
    if _EMULATOR.search(device.name):
        return "emulator"
    if is_cpu(device):
        return "CPU"
    if not device.type & cl.device_type.GPU:
        return "accelerator"
    return "integrated GPU" if device.host_unified_memory else "discrete GPU"


KINDS = "discrete GPU", "integrated GPU", "CPU", "accelerator", "emulator"  # best first
