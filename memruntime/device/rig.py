"""Where probes run: a queue of their own, and their kernels. Also whether any kernel runs at all."""

import contextlib
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import driver, verdicts
from memruntime.device.caches import avoid_unwritable_caches
from memruntime.device.identity import driver_version, is_cpu, is_pocl
from memruntime.errors import BuildError
from memruntime.layout.dtypes import Array

_VERSION = 2  # raise it with any change to a probe, so that old verdicts are not believed
_NO_LINKER = (
    "PoCL needs the linker `ld` to run kernels; install it with `apt install binutils` or "
    "`dnf install binutils`"
)


class Rig:
    """Makes nothing until a probe runs. Each of its commands is over when the call returns."""

    def __init__(self, device: cl.Device, context: cl.Context | None = None) -> None:
        avoid_unwritable_caches()
        self.device = device
        self._context = context
        self._programs: dict[str, Any] = {}

    @cached_property
    def context(self) -> cl.Context:
        return self._context or cl.Context([self.device])

    @cached_property
    def queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.device)

    def passes(self, probe: Callable[..., bool], *arguments: object) -> bool:
        """The verdict on `probe(rig, *arguments)`. An error is a no, but only for this time."""
        name = f"{probe.__name__}{arguments}"
        try:
            return verdicts.remembered(
                self.device, name, lambda: probe(self, *arguments), version=_VERSION
            )
        except cl.Error, BuildError:
            return False

    def buffer(self, data: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=data)

    def copy(self, target: Any, source: Any, **where: Any) -> Any:
        cl.enqueue_copy(self.queue, target, source, **where).wait()
        return target

    def read(self, buffer: cl.Buffer) -> Array:
        data: Array = self.copy(np.empty(buffer.size, np.uint8), buffer)
        return data

    def run(self, section: str, size: tuple[int, ...], *arguments: Any) -> None:
        """Launch the kernel of probes.cl that the macro `section` selects."""
        if section not in self._programs:
            self._programs[section] = self._build(section)
        kernel = driver.create_kernel(self._programs[section], "probe")
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        try:
            cl.enqueue_nd_range_kernel(self.queue, kernel, size, (1,) * len(size)).wait()
        finally:
            self.queue.finish()  # after an interrupt too, as its memory is about to be freed

    def _build(self, section: str) -> Any:
        if _lacks_linker(self.device) and driver_version(self.device) < (7, 0):
            raise BuildError(_NO_LINKER)  # these would abort the process at the launch
        source = Path(__file__).with_name("probes.cl").read_text(encoding="utf-8")
        program = driver.create_program(self.context, source)
        try:
            driver.build(program, f"-w -D{section}", self.device)
        except cl.Error as error:
            log = ""
            with contextlib.suppress(cl.Error):  # there is none if the build never started
                log = program.get_build_info(self.device, cl.program_build_info.LOG).strip()
            raise BuildError(f"its compiler fails on any kernel: {log or error}") from error
        return program


def kernel_fault(device: cl.Device) -> str | None:
    """Why the device runs no kernel, or None if it does. A fault is never remembered."""
    rig, unlinked = Rig(device), _lacks_linker(device)

    def runs() -> bool:
        # A new source each time, or a driver's cache of binaries would hide a broken compiler.
        amount = int.from_bytes(os.urandom(3), "little") | 1
        byte = rig.buffer(np.zeros(1, np.uint8))
        rig.run(f"ADD={amount}", (1,), byte)
        if rig.read(byte)[0] != amount % 256:
            raise BuildError("a kernel that it built gave a wrong result")
        return True

    try:
        verdicts.remembered(device, _runs_kernels(unlinked), runs)
    except BuildError as error:
        return str(error)
    except cl.Error as error:
        return _NO_LINKER if unlinked else f"its driver fails: {error}"
    return None


def doubt(device: cl.Device) -> None:
    """Have `kernel_fault` look again, in later processes too: a compiler can break at any time."""
    verdicts.forget(device, _runs_kernels(_lacks_linker(device)))


def _runs_kernels(unlinked: bool) -> str:
    return "runs kernels" + " with no ld" * unlinked


def _lacks_linker(device: cl.Device) -> bool:
    return is_pocl(device) and is_cpu(device) and shutil.which("ld") is None
