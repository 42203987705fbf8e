"""A variant of a kernel that adds an offset to each pointer, so that a view needs no sub-buffer.

Its parameters are the kernel's own, and then a count of items for each pointer.
"""

import re
from typing import Any

import pyopencl as cl

from memruntime.device.compiler import Declaration
from memruntime.device.kernels import KernelStock
from memruntime.launch.probes import Prober
from memruntime.launch.signature import POINTER, Parameter
from memruntime.launch.sourcetext import SourceText

_SHIFT, _CALLER = "memruntime_shift", "memruntime_shifted"
_COMMENT_OR_TEXT = re.compile(
    r"""/\*.*?\*/|//(?:\\\n|[^\n])*|(["'])(?:\\.|(?!\1)[^\\\n])*\1""", re.S
)
_IN_BRACKETS = r"(?:[^(){};]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*"
_CONST_POINTER = re.compile(r"(\*\s*(?:(?:_*restrict_*|volatile)\s+)*)const\b")
_SPACES, _ACCESSES = cl.kernel_arg_address_qualifier, cl.kernel_arg_access_qualifier
_QUALIFIERS: dict[int, str] = {
    _SPACES.GLOBAL: "__global",
    _SPACES.CONSTANT: "__constant",
    _SPACES.LOCAL: "__local",
    _ACCESSES.READ_ONLY: "__read_only",
    _ACCESSES.WRITE_ONLY: "__write_only",
    _ACCESSES.READ_WRITE: "__read_write",
}


def shifted_kernels(
    name: str,
    parameters: list[Parameter],
    declarations: list[Declaration],
    text: SourceText,
    prober: Prober,
) -> KernelStock | None:
    """The kernel with its heading edited, or else one that calls it. None if neither will do."""
    pointers = [each for each in parameters if each.kind == POINTER]
    extra = "".join(f", ulong {_SHIFT}{each.index}" for each in pointers)
    steps = "".join(f"{each.name} += {_SHIFT}{each.index};" for each in pointers)
    edited = _edited(prober.source, name, extra, steps)
    candidates = [(edited, name)] if edited else []
    if not text.may_declare_locals(name):  # OpenCL does not say what those mean in a called kernel
        declared = ", ".join(map(_declaration, parameters, declarations, strict=True))
        passed = ", ".join(
            f"{_SHIFT}_{each.index}" + f" + {_SHIFT}{each.index}" * (each.kind == POINTER)
            for each in parameters
        )
        caller = f"__kernel void {_CALLER}({declared}{extra}) {{ {name}({passed}); }}"
        candidates.append((f"{prober.source}\n\n{caller}\n", _CALLER))
    for source, kernel in candidates:
        program = prober.built(source)
        if program is not None and not _has_variables(program, prober):
            kernels = KernelStock(program, kernel, prober.device)
            if kernels.idle[0].num_args == len(parameters) + len(pointers):
                return kernels
    return None


def _edited(source: str, name: str, extra: str, steps: str) -> str | None:
    """With `extra` parameters and then `steps`, if the kernel has exactly one heading."""
    code = _COMMENT_OR_TEXT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), source)
    attributes = rf"(?:\s*__attribute__\s*\({_IN_BRACKETS}\))*\s*"
    heading = rf"\bvoid\b{attributes}\b{re.escape(name)}\s*\(({_IN_BRACKETS})\){attributes}\{{"
    found = list(re.finditer(heading, code))
    if len(found) != 1:
        return None
    (start, stop), body = found[0].span(1), found[0].end()
    line = re.split(r"(?<!\\)\n", code[:start])[-1]
    macro = re.match(r"\s*#\s*define\s+\w+\(([^)]*)\)", line)
    if macro and set(re.findall(r"\w+", macro[1])) & set(re.findall(r"\w+", steps)):
        return None  # its arguments would replace the names in `steps`
    declared = _CONST_POINTER.sub(r"\1", code[start:stop])
    return source[:start] + declared + extra + source[stop:body] + steps + source[body:]


def _has_variables(program: Any, prober: Prober) -> bool:
    """Whether any may outlast a launch. A second build would have a set of its own."""
    try:
        nbytes = prober.device.max_global_variable_size and program.get_build_info(
            prober.device, cl.program_build_info.GLOBAL_VARIABLE_TOTAL_SIZE
        )
    except cl.Error, AttributeError:  # OpenCL 1.2 has none
        return False
    # Intel counts constants too, which is all that there can be before OpenCL C 2.0.
    return bool(nbytes) and prober.numbers(["__OPENCL_C_VERSION__ < 200"], "") != [1]


def _declaration(parameter: Parameter, declared: Declaration) -> str:
    _, type_name, space, access, _ = declared
    qualifier = _QUALIFIERS.get(access) or _QUALIFIERS.get(space, "")
    return f"{qualifier} {type_name} {_SHIFT}_{parameter.index}"
