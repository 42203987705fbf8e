"""A replay with no arena, for when that leaves too little room.

Each temporary and result gets memory at its first use, and a temporary gives it back after its last.
"""

from collections.abc import Callable, Iterator
from typing import Any

from memruntime.capture.planning import image_of
from memruntime.capture.recording import ARGUMENT, RESULT, TEMPORARY, Source, Step
from memruntime.layout.layout import Layout, placed
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.storage import View


def most_scratch(steps: list[Step]) -> int:
    """The bytes of the copies that one step may need of its views, and of the images that last."""
    distinct = {(view.storage, view.layout) for step in steps for view in step.command.views}
    most = max((sum(map(_may_copy, step.command.views)) for step in steps), default=0)
    return most + sum(layout.nbytes for source, layout in distinct if _may_mirror(source, layout))


def _may_mirror(source: Source, layout: Layout) -> bool:
    """Whether it is a texture view of the function's own bytes, on a driver that holds both."""
    if layout.scope == GLOBAL or source.heap.device.paths.shared_images:
        return False
    return source.kind in (TEMPORARY, RESULT) and image_of(source) is None


def _may_copy(view: View) -> int:
    source, layout = view.storage, view.layout
    if layout.scope != GLOBAL:
        return 0 if layout == source.texture else layout.nbytes
    aligned = source.kind != ARGUMENT and not layout.offset % source.heap.device.memory.alignment
    return 0 if aligned and layout.contiguous else layout.nbytes


def located_in_turn(
    steps: list[Step],
    storages: dict[Source, Any],
    shifts: dict[Source, int],
    new: Callable[[Source], Any],
) -> Iterator[Step]:
    """Run each step before asking for the next. `storages` has the arguments', and gains results'."""
    last = {view.storage: step for step in steps for view in step.command.views}
    for step in steps:
        views, sources = [], set()
        for recorded in step.command.views:
            source = recorded.storage
            if source not in storages:
                storages[source] = source.storage or new(source)
            offset = recorded.layout.offset + shifts.get(source, 0)
            views.append(source.heap.view(storages[source], placed(recorded.layout.form, offset)))
            sources.add(source)
        yield step._replace(command=step.command._replace(views=views))
        for source in sources:
            if source.kind == TEMPORARY and last[source] is step:
                storages.pop(source).release()
