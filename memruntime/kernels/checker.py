"""Telling the author of a kernel class what is wrong with it."""

import inspect
from itertools import zip_longest

from memruntime.errors import ArgumentTypeError
from memruntime.introspection import signature_of

_LEADING = {"setup": ("context", "inputs"), "run": ("context", "outputs", "inputs")}
_RESERVED = ("out",)


def check_kernel(kernel: object) -> None:
    """Raise `ArgumentTypeError`, naming every fault, unless a class or object fits the protocol."""
    kind = kernel if isinstance(kernel, type) else type(kernel)
    faults: list[str] = []
    arguments = [_arguments(kind, name, faults) for name in _LEADING]
    if not faults:
        faults = _disagreements(*arguments)
    if faults:
        raise ArgumentTypeError(f"{kind.__name__} is no valid kernel: {'; '.join(faults)}")


def _arguments(kind: type, name: str, faults: list[str]) -> list[inspect.Parameter]:
    """The parameters of a method after those that every kernel has."""
    leading = _LEADING[name]
    form = f"{name}(self, {', '.join(leading)}, ...)"
    method = getattr(kind, name, None)
    if not callable(method) or getattr(method, "__isabstractmethod__", False):
        faults.append(f"it has no {name} method, so define {form}")
        return []
    parameters = list(signature_of(method).parameters.values())
    if inspect.isfunction(inspect.getattr_static(kind, name)):
        parameters = parameters[1:]
    first = [p.name for p in parameters[: len(leading)] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    misplaced = any(a != b and a in leading for a, b in zip(first, leading, strict=False))
    if len(first) < len(leading) or misplaced:
        faults.append(f"{name} takes ({', '.join(map(str, parameters))}), but must be {form}")
    return parameters[len(leading) :]


def _disagreements(setup: list[inspect.Parameter], run: list[inspect.Parameter]) -> list[str]:
    faults = [f"{p.name!r} is reserved, so rename it" for p in setup if p.name in _RESERVED]
    for ours, theirs in zip_longest(setup, run):
        if ours is None or theirs is None:
            has, lacks = ("run", "setup") if ours is None else ("setup", "run")
            faults.append(f"{has} takes {(ours or theirs).name!r} and {lacks} does not, so add it")
        elif _plain(ours) != _plain(theirs):
            faults.append(
                f"setup takes {_plain(ours)!r} where run takes {_plain(theirs)!r}, "
                "so make them the same"
            )
    return faults


def _plain(parameter: inspect.Parameter) -> str:
    keyword = "*, " * (parameter.kind == parameter.KEYWORD_ONLY)
    return f"{keyword}{parameter.replace(annotation=parameter.empty)}"
