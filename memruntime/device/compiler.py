"""Building OpenCL source."""

import contextlib
import hashlib
import re
import shutil
from typing import Any, NamedTuple

import pyopencl as cl

from memruntime.device import binaries, driver, rig
from memruntime.device.discovery import describe, is_pocl
from memruntime.device.includes import Includes, find_includes
from memruntime.errors import BuildError

_COMPILER_REMEDY = (
    "install a newer driver, such as PoCL (`apt install pocl-opencl-icd`, or "
    "`conda install -c conda-forge pocl`), and binutils; PoCL must also be able to write to "
    "~/.cache/pocl, or else to POCL_CACHE_DIR"
)

SIGNATURES = "-cl-kernel-arg-info"
WRITES_3D = "cl_khr_3d_image_writes"


class Declaration(NamedTuple):
    """A kernel's parameter as the driver reports it. Fields are named after `cl.kernel_arg_info`."""

    name: str
    type_name: str
    address_qualifier: int
    access_qualifier: int
    type_qualifier: int


class Built(NamedTuple):
    program: Any
    signatures: dict[str, list[Declaration]]  # by kernel, if the options began with SIGNATURES
    log: str
    includes: Includes


def build(context: cl.Context, device: cl.Device, source: str, options: str) -> Any:
    return build_in_full(context, device, source, options).program


def build_in_full(context: cl.Context, device: cl.Device, source: str, options: str) -> Built:
    # PoCL would only find out at the first launch, and then abort or drop it.
    if is_pocl(device) and shutil.which("ld") is None and (fault := rig.kernel_fault(device)):
        raise BuildError(fault)
    includes = find_includes(source, options)
    entry = binaries.entry_for(device, source, options, includes)
    if entry and (kept := binaries.load(entry)):
        binary, (rows, log) = kept
        with contextlib.suppress(cl.Error):
            program = driver.create_program(context, [device], [binary])
            driver.build(program, options, device)
            signatures = {name: [Declaration(*row) for row in rows[name]] for name in rows}
            return Built(program, signatures, log, includes)
    if includes.files:  # a driver's own cache may look at nothing but the source and the options
        digest = hashlib.sha256(ascii(includes.files).encode()).hexdigest()
        options += f" -DMEMRUNTIME_HEADERS_{digest}"
    program, failure = _attempt(context, device, source, options)
    if failure is not None:
        raise _explain(context, device, failure)
    try:
        signatures = _signatures(program) if options.startswith(SIGNATURES) else {}
        log = program.get_build_info(device, cl.program_build_info.LOG)
    except cl.Error as error:
        raise driver.translate(error) from error
    if entry and includes.unchanged():
        with contextlib.suppress(cl.Error):
            index = program.get_info(cl.program_info.DEVICES).index(device)
            binary = program.get_info(cl.program_info.BINARIES)[index]
            binaries.store(entry, binary, (signatures, log))
    return Built(program, signatures, log, includes)


def writes_3d_images(device: cl.Device) -> bool:
    return WRITES_3D in device.extensions.split()


def no_3d_writes(device: cl.Device) -> str:
    return (
        f"{describe(device)} lacks {WRITES_3D}, so no kernel can write an image3d_t; write an "
        "image2d_array_t (scope 'global.texture-array') or a buffer, and view or copy that"
    )


def _explain(context: cl.Context, device: cl.Device, log: str) -> BuildError:
    if _attempt(context, device, "kernel void probe(global int *p) { *p = 1; }", "")[1] is not None:
        rig.doubt(device)
        return BuildError(
            f"the compiler of {describe(device)} fails on any kernel; {_COMPILER_REMEDY}\n{log}"
        )
    about_3d = re.search(r"3d_image_writes|write\w* image3d_t|image3d_(?:wo|rw)", log)
    cause = f" ({no_3d_writes(device)})" if about_3d and not writes_3d_images(device) else ""
    return BuildError(f"the OpenCL source does not compile{cause}:\n{log}")


def _signatures(program: Any) -> dict[str, list[Declaration]]:
    queries = [getattr(cl.kernel_arg_info, field.upper()) for field in Declaration._fields]
    names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
    kernels: dict[str, Any] = {name: driver.create_kernel(program, name) for name in names if name}
    return {
        name: [
            Declaration(*(kernel.get_arg_info(index, query) for query in queries))
            for index in range(kernel.num_args)
        ]
        for name, kernel in kernels.items()
    }


def _attempt(
    context: cl.Context, device: cl.Device, source: str, options: str
) -> tuple[Any, str | None]:
    """The program, and the compiler's log if it failed."""
    try:
        program = driver.create_program(context, source)
    except cl.Error as error:
        raise driver.translate(error) from error
    try:
        driver.build(program, options, device)
    except cl.Error as error:
        log = ""
        with contextlib.suppress(cl.Error):  # there is none if the build never started
            log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        return program, log or str(error)
    return program, None
