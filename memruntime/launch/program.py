"""The caller's compiled OpenCL source."""

import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from memruntime.device import compiler, driver
from memruntime.device.kernels import KernelStock
from memruntime.errors import ArgumentTypeError, KernelNameError, StateError
from memruntime.launch.binding import Promises
from memruntime.launch.cltypes import TypeFinder
from memruntime.launch.launcher import Launcher
from memruntime.launch.probes import Prober
from memruntime.launch.shifting import shifted_kernels
from memruntime.launch.signature import Parameter
from memruntime.launch.sourcetext import SourceText
from memruntime.storage.runtime import Runtime

REMEMBERED = 128  # programs of one runtime
_NO_PROMISES = Promises()

Options = str | Sequence[str]


class _Compiled:
    """All that is slow to make of a program. It does not refer to the runtime."""

    def __init__(self, context: cl.Context, device: cl.Device, source: str, options: str) -> None:
        headers = f" -I {_quoted(str(Path(cl.__file__).parent / 'cl'))}" * ("<pyopencl-" in source)
        options += headers
        self._device = device
        self.built = compiler.build_in_full(
            context, device, source, f"{compiler.SIGNATURES} {options}"
        )
        prober = self._prober = Prober(context, device, source, options, self.built.includes)
        self.text = SourceText(source, options, self.built, prober)
        self._types = TypeFinder(self.text, prober)
        self._kernels: dict[str, tuple[KernelStock, list[Parameter]]] = {}
        self._shifted: dict[str, KernelStock | None] = {}

    def kernel(self, name: str) -> tuple[KernelStock, list[Parameter]]:
        if name not in self._kernels:
            parameters = [
                Parameter(name, index, declared, self.text, self._types)
                for index, declared in enumerate(self.built.signatures[name])
            ]
            self._kernels[name] = KernelStock(self.built.program, name, self._device), parameters
        return self._kernels[name]

    def shifted(self, name: str) -> KernelStock | None:
        if name not in self._shifted:
            self._shifted[name] = shifted_kernels(
                name, self.kernel(name)[1], self.built.signatures[name], self.text, self._prober
            )
        return self._shifted[name]


class Program:
    """Its kernels are attributes: `program.name(global_size, *args, local_size=None)`."""

    def __init__(
        self,
        runtime: Runtime,
        source: str,
        options: Options = (),
        promises: Promises = _NO_PROMISES,
        *,
        _compiled: _Compiled | None = None,
    ) -> None:
        device = runtime.device
        device.check_open()
        self._runtime, self._promises = runtime, promises
        self._compiled = _compiled or _Compiled(
            device.context, device.cl, *_checked(source, options)
        )
        self._names = list(self._compiled.built.signatures)

    def __getattr__(self, name: str) -> Launcher:
        if name.startswith("__") or "_names" not in vars(self):
            raise AttributeError(name)
        if name not in self._compiled.built.signatures:
            raise KernelNameError(
                f"the program has no kernel {name!r}; it has {', '.join(self._names) or 'none'}"
            )
        self._runtime.device.check_open()
        try:
            launcher = Launcher(
                self._runtime,
                *self._compiled.kernel(name),
                self._compiled.text,
                self._promises,
                functools.partial(self._compiled.shifted, name),
            )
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


class _Memory:
    """What is remembered of one source with its options."""

    compiled: _Compiled | None = None
    program: weakref.ref[Program] | None = None


class Programs:
    """The programs that a runtime compiled last. Nothing here keeps the runtime alive."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = weakref.ref(runtime)
        self._memory = functools.lru_cache(REMEMBERED)(lambda source, options: _Memory())

    def compile(
        self,
        source: str,
        options: Options = (),
        larger_images: bool = False,
        any_alignment: bool = False,
    ) -> Program:
        promises = Promises(larger_images, any_alignment)
        runtime = self._runtime()
        if runtime is None:
            raise StateError("the manager is gone; compile with one that is open")
        device = runtime.device
        device.check_open()
        source, options = _checked(source, options)
        memory = self._memory(source, options)
        compiled, program = memory.compiled, memory.program() if memory.program else None
        if compiled is None or not compiled.built.includes.unchanged():
            compiled = memory.compiled = _Compiled(device.context, device.cl, source, options)
        if program is None or (program._compiled, program._promises) != (compiled, promises):
            program = Program(runtime, source, options, promises, _compiled=compiled)
            memory.program = weakref.ref(program)
        return program

    def clear(self) -> None:
        self._memory.cache_clear()


def _checked(source: Any, options: Any) -> tuple[str, str]:
    if not isinstance(source, str):
        raise ArgumentTypeError(f"the source must be a str, not {type(source).__name__}")
    return source, options if isinstance(options, str) else _joined(options)


def _joined(options: Any) -> str:
    try:
        return " ".join(_quoted(os.fspath(option)) for option in options)
    except TypeError:
        raise ArgumentTypeError(f"options are a str or a list of them, not {options!r}") from None


def _quoted(option: str) -> str:
    """A path with a space stays one word. "-D NAME" is meant as two."""
    return f'"{option}"' if " " in option and not option.startswith(("-", '"')) else option
