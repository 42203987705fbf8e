"""Asking the compiler about a program, by building it again with a kernel that tells the answer."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from memruntime.device import compiler, driver
from memruntime.device.includes import Includes
from memruntime.errors import BuildError, StateError

_KERNEL = "memruntime_probe"
_OUT = "memruntime_out"
_OWN_WORDS = "char uchar short ushort int uint long ulong half float double"


class Prober:
    """Every answer is None if the question does not compile."""

    def __init__(
        self, context: cl.Context, device: cl.Device, source: str, options: str, includes: Includes
    ) -> None:
        self.device = device
        self._context = context
        self.source = source
        self._options = options
        self._includes = includes

    def numbers(self, expressions: Sequence[str], names: str) -> list[int] | None:
        """The values of integer expressions. The words in `names` are not taken for macros."""
        body = "".join(f"{_OUT}[{index}] = {each};" for index, each in enumerate(expressions))
        answer = self._run(self.source, names, "long", body, 8 * len(expressions))
        return None if answer is None else np.frombuffer(answer, np.int64).tolist()

    def initialised(self, name: str, size: int, values: Sequence[int]) -> bytes | None:
        """For each value, the bytes of a struct in which every number was set to it."""
        # NVIDIA lays out the 3-vectors of a __constant struct wrongly. Excess values are ignored.
        body = "".join(
            f"{{ {name} {_OUT}_item = {{{f'{value},' * size}}}; {_OUT}[{index}] = {_OUT}_item; }}"
            for index, value in enumerate(values)
        )
        return self._run(self.source, name, name, body, size * len(values))

    def defined(self, source: str, macros: Sequence[str]) -> bytes | None:
        """Whether each macro is defined at the end of a variant of the source."""
        body = "".join(
            f"\n#ifdef {macro}\n{_OUT}[{index}] = 1;\n#else\n{_OUT}[{index}] = 0;\n#endif\n"
            for index, macro in enumerate(macros)
        )
        return self._run(source, "", "char", body, len(macros))

    def _run(self, source: str, names: str, item: str, body: str, nbytes: int) -> bytes | None:
        lines = [f"#undef {word}" for word in re.findall(r"[^\W\d]\w*", f"{names} {_OWN_WORDS}")]
        lines += [
            f"#pragma OPENCL EXTENSION {extension} : enable"
            for extension in ("cl_khr_fp16", "cl_khr_fp64", compiler.WRITES_3D)
            if extension in self.device.extensions
        ]
        kernel = f"__kernel void {_KERNEL}(__global {item} *{_OUT}) {{ {body} }}\n"
        whole = "\n".join([source, "", *lines, kernel])
        program = self.built(whole)
        if program is None:
            return None
        answer = np.zeros(nbytes, np.uint8)
        try:
            queue = cl.CommandQueue(self._context, self.device)  # the caller's may be busy
            buffer = driver.create_buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            driver.write_buffer(queue, buffer, answer)  # padding may be left as it is
            probe = driver.create_kernel(program, _KERNEL)
            probe.set_arg(0, buffer)
            driver.launch(queue, probe, (1,), (1,))
            driver.read_buffer(queue, buffer, answer)
        except cl.Error as error:
            raise driver.translate(error) from error
        return answer.tobytes()

    def built(self, source: str) -> Any:
        """The program of a variant of the source."""
        try:
            return self._build(source)
        except BuildError:
            return None

    def _build(self, source: str) -> Any:
        """With the headers that the program was built from, though they may be edited or gone."""
        options = re.sub(r"(?<!\S)-Werror\S*", "", self._options) + " -w"
        if not self._includes.traceable or self._includes.unchanged():
            return compiler.build(self._context, self.device, source, options)
        with tempfile.TemporaryDirectory() as folder:
            restored = self._includes.restore(source, Path(folder))
            if restored is None:
                raise StateError(
                    "a header of this program has changed since it was compiled, and its name "
                    "is in several folders, so its types cannot be checked; compile it again"
                )
            return compiler.build(self._context, self.device, restored, options)
