"""A replay with no arena, for when that leaves too little room.

Each temporary and result gets memory at its first use, and a temporary gives it back after its last.
"""

from collections.abc import Callable, Iterator
from typing import Any

from memruntime.capture.recording import TEMPORARY, Source, Step
from memruntime.layout.layout import placed
from memruntime.storage.commands import Command


def located_in_turn(
    steps: list[Step],
    storages: dict[Source, Any],
    shifts: dict[Source, int],
    new: Callable[[Source], Any],
) -> Iterator[Step]:
    """Run each step before asking for the next. `storages` has the arguments', and gains results'."""
    last = {view.storage: step for step in steps for view in step.command.views}
    for step in steps:
        (action, recorded, intents, detail), label = step
        views, ending = [], set()
        for view in recorded:
            source, layout = view.storage, view.layout
            if source not in storages:
                storages[source] = source.storage or new(source)
            if shift := shifts.get(source):
                layout = placed(layout.form, layout.offset + shift)
            views.append(source.heap.view(storages[source], layout))
            if source.kind == TEMPORARY and last[source] is step:
                ending.add(source)
        yield Step(Command(action, views, intents, detail), label)
        for source in ending:
            storages.pop(source).release()
