"""Taking out the commands that only lay tensors end to end.

The producers write straight into the whole. Or, if the whole only goes to a step that can take it
in parts, each part goes there as soon as it is written, and the whole never exists.
"""

from collections import defaultdict

from memruntime.capture.recording import CALL, RESULT, TEMPORARY, Source, Step
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import layout_of
from memruntime.storage.commands import AS_IMAGE, READ, REPLACE, WRITES, Command
from memruntime.storage.storage import View
from memruntime.transfer.actions import COPY

_MOST_COPIES = 4  # beyond these, the one launch is cheaper


def note_uses(steps: list[Step]) -> list[Source]:
    """Every source, in the order of first use, with its `uses` filled in."""
    sources: dict[Source, None] = {}
    for time, step in enumerate(steps):
        for view, intent in zip(step.command.views, step.command.intents, strict=True):
            if view.storage not in sources:
                sources[view.storage], view.storage.uses = None, []
            view.storage.uses.append((time, view.layout, intent))
    return list(sources)


def is_private(source: Source, steps: list[Step]) -> bool:
    commands = (steps[time].command for time, _, _ in source.uses)
    return any(command.action is CALL and command.detail.private for command in commands)


def without_joins(steps: list[Step], move_in: bool = True) -> list[Step]:
    """With no `move_in`, every tensor keeps memory of its own."""
    note_uses(steps)
    instead = [[step] for step in steps]
    following: dict[int, list[Step]] = defaultdict(list)
    for time, step in enumerate(steps):
        if not step.command.action.joins:
            continue
        target, *parts = step.command.views
        whole: Source = target.storage
        others = [use for use in whole.uses if use[0] != time]
        if whole.kind not in (TEMPORARY, RESULT) or target.layout.nbytes != whole.nbytes:
            continue
        if any(when < time or intent & (WRITES | AS_IMAGE) for when, _, intent in others):
            continue
        placed, offset = [], 0
        for part in parts:
            placed.append((part, offset))
            offset += part.layout.nbytes
        reader = steps[others[0][0]] if len(others) == 1 and whole.kind == TEMPORARY else None
        if reader and _takes_parts(reader, whole, len(parts)):
            instead[time], instead[others[0][0]] = [], []
            for part, offset in placed:
                command = Command(
                    CALL, [_own(part)], [READ], reader.command.detail.for_part(offset)
                )
                following[_last_write(part.storage, time)].append(Step(command, reader.label))
            continue
        if not move_in:
            continue
        homes: dict[Source, int] = {}
        copies = []
        for part, offset in placed:
            if part.storage not in homes and _can_move_in(part, offset, time, steps):
                homes[part.storage] = offset
            else:
                there = View(whole, layout_of(part.layout.nbytes, BYTE, offset=offset))
                here = View(
                    part.storage, layout_of(there.layout.nbytes, BYTE, offset=part.layout.start)
                )
                copies.append(Step(Command(COPY, [there, here], [REPLACE, READ]), step.label))
        if homes and len(copies) <= _MOST_COPIES:
            instead[time], whole.uses = copies, []  # no step may be left that names it
            for source, offset in homes.items():
                source.inside = whole, offset
    return [each for time in range(len(steps)) for each in (*instead[time], *following[time])]


def _own(view: View) -> View:
    return View(view.storage, view.layout)


def _takes_parts(reader: Step, whole: Source, count: int) -> bool:
    command = reader.command
    large = whole.nbytes >= count * whole.heap.device.paths.pooled_bytes
    takes = command.action is CALL and command.detail.for_part is not None
    return bool(large and takes and command.views[0].layout.nbytes == whole.nbytes)


def _last_write(source: Source, before: int) -> int:
    """The step after which it has the value that it has at `before`."""
    if source.kind != TEMPORARY:
        return before
    return max(
        (when for when, _, how in source.uses if how & WRITES and when < before), default=before
    )


def _can_move_in(part: View, offset: int, time: int, steps: list[Step]) -> bool:
    source: Source = part.storage
    return (
        source.kind == TEMPORARY
        and source.inside is None
        and part.layout.nbytes == source.nbytes
        and offset % source.heap.device.memory.alignment == 0
        and not any(
            how & AS_IMAGE or (how & WRITES and when > time) for when, _, how in source.uses
        )
        and not is_private(source, steps)
    )
