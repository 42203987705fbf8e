"""The caller's compiled OpenCL source."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime import compiler, driver
from memruntime.errors import ArgumentTypeError, BuildError, KernelNameError
from memruntime.launch import Launcher
from memruntime.runtime import Runtime
from memruntime.signature import Parameter, number_type
from memruntime.sourcetext import SourceText

# Gives the size, fractionality, sign and width of a type that the preprocessor chose.
_TYPE_PROBE = """
kernel void memruntime_type_probe(global int *out) {{
    {0} half_value = ({0})(0.5f), minus_one = ({0})(-1), zero = ({0})(0);
    out[0] = sizeof({0}) / vec_step({0});
    out[1] = half_value{1} != zero{1};
    out[2] = minus_one{1} < zero{1};
    out[3] = vec_step({0});
}}
"""


class Program:
    """Its kernels are attributes: `program.name(global_size, *args, local_size=None)`."""

    def __init__(self, runtime: Runtime, source: str, options: str | Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise ArgumentTypeError(f"the source must be a str, not {type(source).__name__}")
        runtime.device.check_open()
        given = options if isinstance(options, str) else " ".join(map(_quoted, options))
        headers = f" -I {_quoted(str(Path(cl.__file__).parent / 'cl'))}" * ("<pyopencl-" in source)
        self._runtime = runtime
        self._source = source
        self._options = f"-cl-kernel-arg-info {given}{headers}"
        self._built = self._build(source)
        self._text = SourceText(source, given)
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
        resolve = functools.cache(self._resolve)
        try:
            kernels = compiler.Kernels(self._built, name)
            kernel = kernels.borrow()
            parameters = [Parameter(kernel, i, self._text, resolve) for i in range(kernel.num_args)]
            kernels.idle.append(kernel)
            launcher = Launcher(self._runtime, kernels, parameters, self._text)
        except cl.Error as error:
            raise driver.translate(error) from error
        setattr(self, name, launcher)
        return launcher

    def __dir__(self) -> list[str]:
        return self._names

    def __repr__(self) -> str:
        return f"Program({', '.join(self._names)})"

    def _build(self, source: str) -> Any:
        device = self._runtime.device
        return compiler.build(device.context, device.cl, source, self._options)

    def _resolve(self, name: str) -> tuple[str, int] | None:
        """The number type behind a typedef. If the text leaves a choice, the compiler is asked."""
        candidates = {number_type(target) for target in self._text.typedefs(name)}
        if not candidates or (
            None in candidates and "struct" in " ".join(self._text.typedefs(name))
        ):
            return None
        if len(candidates) == 1 and None not in candidates:
            return candidates.pop()
        is_vector = any(candidate and candidate[1] > 1 for candidate in candidates)
        try:
            probe = self._build(self._source + _TYPE_PROBE.format(name, ".x" * is_vector))
        except BuildError:
            return None
        device, answer = self._runtime.device, np.zeros(4, np.int32)
        buffer = driver.create_buffer(device.context, cl.mem_flags.READ_WRITE, answer.nbytes)
        cl.Kernel(probe, "memruntime_type_probe")(device.queue, (1,), (1,), buffer)
        driver.read_buffer(device.queue, buffer, answer)
        size, fractional, signed, width = answer.tolist()
        kind = "f" if fractional else "i" if signed else "u"
        return np.dtype(f"{kind}{size}").char.replace("l", "q").replace("L", "Q"), width


def _quoted(option: str) -> str:
    """A path with a space stays one word. "-D NAME" is meant as two."""
    return f'"{option}"' if " " in option and not option.startswith(("-", '"')) else option
