"""Kernel objects, and the library's own `.cl` files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device import driver

# Done here, since drivers disagree on how to quote an include path.
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_HERE = Path(__file__).parent

Grid = tuple[Any, Any, Any]  # the global size, and the local size and the offset or None

# A launch with its arguments set: its `KernelStock`, the kernel borrowed from those, the grids to
# enqueue it over, the handles that must live until then, and what sets its variables anew.
Bound = tuple["KernelStock", Any, Sequence[Grid], Any, Any]


class KernelStock:
    """`cl.Kernel`s of one function. A launch borrows one, as a finaliser may interrupt it."""

    def __init__(self, program: Any, name: str, device: cl.Device) -> None:
        self._program = program
        self._name = name
        self.idle: list[Any] = []
        self.idle.append(self.borrow())
        self.group_limit = driver.group_limit(self.idle[0], device)

    def borrow(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            return driver.create_kernel(self._program, self._name)

    def bind(self, grid: Grid, memories: Sequence[Any], packed: bytes) -> Bound:
        """For built-in kernels, which take memory objects, and then one struct by value."""
        kernel, index = self.borrow(), 0
        for memory in memories:
            kernel.set_arg(index, memory)
            index += 1
        driver.set_bytes(kernel, (index, packed))
        return self, kernel, (grid,), memories, None


def enqueue(queue: cl.CommandQueue, bound: Bound) -> cl.Event:
    """Launch once, and give the kernel back."""
    kernels, kernel, grids, _, _ = bound
    for size, local, offset in grids:
        event: cl.Event = driver.launch(queue, kernel, size, local, offset)
    kernels.idle.append(kernel)
    return event


class Builtins:
    """Each file is built at first use, for each set of options."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context = context
        self._device = device
        self._programs: dict[tuple[str, str], Any] = {}
        self._kernels: dict[tuple[str, str, str], KernelStock] = {}

    @driver.translated
    def _build(self, file: str, name: str, options: str) -> KernelStock:
        from memruntime.device import compiler  # it is slow to import

        if (file, options) not in self._programs:
            source = _INCLUDE.sub(lambda name: _read(_HERE / name[1]), _read(Path(file)))
            self._programs[file, options] = compiler.build(
                self._context, self._device, source, f"-w {options}"
            )
        kernels = KernelStock(self._programs[file, options], name, self._device)
        return self._kernels.setdefault((file, name, options), kernels)

    def get(self, file: str, name: str, options: str = "") -> KernelStock:
        return self._kernels.get((file, name, options)) or self._build(file, name, options)


def source_beside(module_file: str, name: str | None = None) -> str:
    path = Path(module_file)
    return str(path.with_name(name) if name else path.with_suffix(".cl"))


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8")
