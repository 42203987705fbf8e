"""Refusing a launch in which a copy back would undo what the kernel writes through a raw handle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from memruntime.errors import ExportError
from memruntime.launch.signature import Parameter, overlap_remedy
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View

Arguments = Iterable[tuple[Parameter, Any]]


def check_stand_ins(runtime: Runtime, tensors: Arguments, others: Arguments) -> None:
    """A handle's stand-in is refreshed whole after a write to the view that it stands for."""
    written = [each for each in tensors if each[0].declared_written]
    for parameter, view in [*written, *_written_handles(others)]:
        while (found := runtime.stand_ins.get(id(view.storage.replicas))) and (stand_in := found()):
            view = stand_in.view
            _refuse_overlap(runtime, parameter, view, written)


def check_copy(runtime: Runtime, parameter: Parameter, view: View, others: Arguments) -> None:
    """A tensor that is shown to the kernel as a copy is copied back whole."""
    if parameter.declared_written:
        _refuse_overlap(runtime, parameter, view, _written_handles(others))


def _written_handles(others: Arguments) -> Iterator[tuple[Parameter, View]]:
    for parameter, value in others:
        if parameter.declared_written and (lease := getattr(value, "memruntime_lease", None)):
            yield parameter, lease.reach()


def _refuse_overlap(runtime: Runtime, parameter: Parameter, view: View, written: Arguments) -> None:
    for other, reach in written:
        if runtime.may_overlap(view, reach):
            raise ExportError(
                f"{parameter.label} overlaps {other.label} through a raw handle, and one is a copy, "
                f"so a write would be lost; {overlap_remedy([parameter, other])}"
            )
