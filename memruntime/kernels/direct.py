"""A direct call that comes again is a list of commands that is already known.

It is kept where `setup` and `run` need not run again, and all the commands are on the call's own
tensors. It is keyed by forms, so a fresh view finds it as a held one does.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from memruntime.allocator import Allocator
from memruntime.capture.recording import CALL, Recording
from memruntime.capture.values import constant_key
from memruntime.errors import Error
from memruntime.kernels import purity
from memruntime.layout.layout import Layout
from memruntime.storage.commands import Action
from memruntime.tensor import Tensor

_KEPT = 256
_ALIGNMENT = 32  # the widest that a kernel may choose its way by


@dataclass(frozen=True, slots=True)
class Known:
    """Each command has the positions of its views among the outputs and then the inputs."""

    output: Layout
    commands: list[tuple[Action, list[int] | None, Sequence[int], Any]]
    guards: purity.Guards


def key_of(kernel: Any, inputs: list[Any], args: Any, kwargs: dict[str, Any]) -> Hashable | None:
    """None unless the inputs are tensors of one allocator, and the other arguments constants."""
    key: list[Any] = [type(kernel), id(kernel) if vars(kernel) else 0]  # guards catch a reused id
    try:
        allocator = inputs[0].storage.allocator
        for each in inputs:
            if each.storage.allocator is not allocator:
                return None
            key += each.layout.form, each.layout.offset % _ALIGNMENT
        if args:
            key.append(constant_key(args))
        for name, value in kwargs.items():
            key += name, constant_key(value)
    except TypeError, AttributeError, IndexError:
        return None
    return tuple(key)


def note(
    allocator: Allocator, key: Hashable, kernel: Any, inputs: list[Tensor], call: Callable[..., Any]
) -> None:
    """After a call that went the whole way. The second of its kind is recorded."""
    calls = allocator.known_calls
    if key not in calls:
        if len(calls) >= _KEPT:
            del calls[next(iter(calls))]
        calls[key] = True
    elif calls[key] is True:
        calls[key] = False  # for good, unless this works
        guards = purity.guards_of(kernel, ("setup", "run"))
        if guards is not None and not any(isinstance(value, Tensor) for _, value in guards):
            calls[key] = _recorded(allocator, inputs, call, guards) or False


def _recorded(
    allocator: Allocator, inputs: list[Tensor], call: Callable[..., Any], guards: purity.Guards
) -> Known | None:
    recording = Recording(allocator)
    try:
        with recording.active():
            operands = [recording.argument(each) for each in inputs]
            operands.insert(0, call(operands[:]))
    except Error:
        return None
    if not isinstance(operands[0], Tensor) or not all(each.size for each in operands):
        return None
    positions = {(each.storage.source, each.layout): at for at, each in enumerate(operands)}
    commands: list[tuple[Action, list[int] | None, Sequence[int], Any]] = []
    for action, views, intents, detail in (step.command for step in recording.steps):
        found = [positions.get((view.storage, view.layout), -1) for view in views]
        if -1 in found or action is CALL:
            return None
        commands.append(
            (action, None if found == list(range(len(operands))) else found, intents, detail)
        )
    return Known(operands[0].layout, commands, guards) if commands else None
