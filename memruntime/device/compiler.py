"""Building OpenCL source, and launching the library's own kernels."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device import driver
from memruntime.device.discovery import describe, driver_version, is_pocl
from memruntime.errors import BuildError

_LINKER_REMEDY = "install it with `apt install binutils` or `dnf install binutils`"
_COMPILER_REMEDY = (
    "install a newer driver, such as PoCL (`apt install pocl-opencl-icd`, or "
    "`conda install -c conda-forge pocl`), and binutils"
)

# Done here, since drivers disagree on how to quote an include path.
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_HERE = Path(__file__).parent


def build(context: cl.Context, device: cl.Device, source: str, options: str) -> Any:
    # PoCL 3.0 would only find out at the first launch, and abort the process.
    if is_pocl(device) and driver_version(device) < (3, 1) and shutil.which("ld") is None:
        raise BuildError(f"PoCL needs the linker `ld` to run kernels; {_LINKER_REMEDY}")
    program, log = _attempt(context, device, source, options)
    if log is None:
        return program
    if _attempt(context, device, "kernel void probe(global int *p) { *p = 1; }", "")[1] is not None:
        raise BuildError(
            f"the compiler of {describe(device)} fails on any kernel; {_COMPILER_REMEDY}\n{log}"
        )
    raise BuildError(f"the OpenCL source does not compile:\n{log}")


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


class Kernels:
    """`cl.Kernel`s of one function. Each launch borrows one, as arguments are not thread-safe."""

    def __init__(self, program: Any, name: str) -> None:
        self._program = program
        self._name = name
        self.idle: list[Any] = []

    def borrow(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            return cl.Kernel(self._program, self._name)

    def launch(
        self,
        queue: cl.CommandQueue,
        global_size: tuple[int, ...],
        local_size: tuple[int, ...] | None,
        memories: Sequence[Any],
        packed: bytes,
    ) -> cl.Event:
        """Run a built-in kernel. These take memory objects, and then one struct by value."""
        kernel = self.borrow()
        for index, memory in enumerate(memories):
            kernel.set_arg(index, memory)
        driver.set_bytes(kernel, len(memories), packed)
        event: cl.Event = driver.launch(queue, kernel, global_size, local_size)
        self.idle.append(kernel)
        return event


class Builtins:
    """The library's `.cl` files, each built at first use for each set of options."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context = context
        self._device = device
        self._programs: dict[tuple[Path, str], Any] = {}
        self._kernels: dict[tuple[Path, str, str], Kernels] = {}

    def get(self, file: Path, name: str, options: str = "") -> Kernels:
        kernels = self._kernels.get((file, name, options))
        if kernels is None:
            if (file, options) not in self._programs:
                source = _INCLUDE.sub(lambda name: _read(_HERE / name[1]), _read(file))
                self._programs[file, options] = build(
                    self._context, self._device, source, f"-w {options}"
                )
            kernels = Kernels(self._programs[file, options], name)
            self._kernels[file, name, options] = kernels
        return kernels


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8")
