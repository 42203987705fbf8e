"""The caller's compiled OpenCL source."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device import compiler, driver
from memruntime.errors import ArgumentTypeError, KernelNameError
from memruntime.launch.cltypes import TypeFinder
from memruntime.launch.launcher import Launcher
from memruntime.launch.signature import Parameter
from memruntime.launch.sourcetext import SourceText
from memruntime.storage.runtime import Runtime


class Program:
    """Its kernels are attributes: `program.name(global_size, *args, local_size=None)`."""

    def __init__(self, runtime: Runtime, source: str, options: str | Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise ArgumentTypeError(f"the source must be a str, not {type(source).__name__}")
        runtime.device.check_open()
        given = options if isinstance(options, str) else _joined(options)
        headers = f" -I {_quoted(str(Path(cl.__file__).parent / 'cl'))}" * ("<pyopencl-" in source)
        device, flags = runtime.device, f"-cl-kernel-arg-info {given}{headers}"
        self._runtime = runtime
        self._built = compiler.build(device.context, device.cl, source, flags)
        self._text = SourceText(source, given)
        self._types = TypeFinder(
            self._text,
            device.queue,
            lambda extra: compiler.build(device.context, device.cl, source + extra, f"{flags} -w"),
        )
        self._names = [
            name for name in self._built.get_info(cl.program_info.KERNEL_NAMES).split(";") if name
        ]

    def __getattr__(self, name: str) -> Launcher:
        if name.startswith("__") or "_names" not in vars(self):
            raise AttributeError(name)
        if name not in self._names:
            raise KernelNameError(
                f"the program has no kernel {name!r}; it has {', '.join(self._names) or 'none'}"
            )
        self._runtime.device.check_open()
        try:
            kernels = compiler.Kernels(self._built, name)
            kernel = kernels.borrow()
            parameters = [
                Parameter(kernel, i, self._text, self._types) for i in range(kernel.num_args)
            ]
            kernels.idle.append(kernel)
            launcher = Launcher(self._runtime, kernels, parameters, self._text)
        except cl.Error as error:
            raise driver.translate(error) from error
        setattr(self, name, launcher)
        return launcher

    def __dir__(self) -> list[str]:
        return self._names

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a program cannot be pickled or copied; compile it in each process")

    def __repr__(self) -> str:
        return f"Program({', '.join(self._names)})"


def _joined(options: Any) -> str:
    try:
        return " ".join(_quoted(os.fspath(option)) for option in options)
    except TypeError:
        raise ArgumentTypeError(f"options are a str or a list of them, not {options!r}") from None


def _quoted(option: str) -> str:
    """A path with a space stays one word. "-D NAME" is meant as two."""
    return f'"{option}"' if " " in option and not option.startswith(("-", '"')) else option
