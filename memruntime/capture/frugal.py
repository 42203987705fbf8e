"""A replay with no arena, for when that does not fit beside the results.

Each temporary and result gets memory at its first use, and a temporary gives it back after its last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from memruntime.capture.planning import root
from memruntime.capture.recording import TEMPORARY, Source, Step
from memruntime.layout.layout import placed


def located_in_turn(
    steps: list[Step],
    storages: dict[Source, Any],
    shifts: dict[Source, int],
    new: Callable[[Source], Any],
) -> Iterator[Step]:
    """Run each step before asking for the next. `storages` has the arguments', and gains results'."""
    last = {root(view.storage)[0]: step for step in steps for view in step.command.views}
    for step in steps:
        views, sources = [], set()
        for recorded in step.command.views:
            source, offset = root(recorded.storage)
            if source not in storages:
                storages[source] = source.storage or new(source)
            offset += recorded.layout.offset + shifts.get(source, 0)
            views.append(source.heap.view(storages[source], placed(recorded.layout.form, offset)))
            sources.add(source)
        yield step._replace(command=step.command._replace(views=views))
        for source in sources:
            if source.kind == TEMPORARY and last[source] is step:
                storages.pop(source).release()
