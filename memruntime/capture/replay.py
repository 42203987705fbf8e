"""A recording with its memory planned, ready to run on any arguments of its kind."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from memruntime.capture.arena import Arena
from memruntime.capture.elision import without_joins
from memruntime.capture.frugal import located_in_turn
from memruntime.capture.planning import Plan, in_corner, root
from memruntime.capture.recording import ARGUMENT, CALL, RESULT, Recording, Source, Step
from memruntime.capture.room import Room
from memruntime.capture.segment import Segment, labelled, submit
from memruntime.capture.stopwatch import Stopwatch
from memruntime.errors import Error, OutOfMemoryError
from memruntime.layout.layout import Layout, placed
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.storage import Bytes, View

Use = tuple[View, Layout]  # a step's view, and its layout as it was recorded


class Replay:
    """`results` are the sources that get a new Storage at each run, with the layouts returned."""

    def __init__(
        self, recording: Recording, results: dict[Source, list[Layout]], arena: Arena
    ) -> None:
        heap = recording.heap
        self._runtime, self._arena, self._results = heap.runtime, arena, list(results)
        self._arguments, self._apart = recording.arguments, recording.apart
        self._placed = [each for each in enumerate(recording.arguments) if each[1].needs_offset]
        for source in results:
            source.kind = RESULT
        steps = self._unplanned = recording.steps
        if not heap.runtime.debug:
            self._unplanned, steps = without_joins(steps, move_in=False), without_joins(steps)
        plan = Plan(heap, steps)
        limited = arena.yields and heap.runtime.budget.limit is not None
        self._room = Room(steps, self._arguments, results) if limited else None
        self.needs = plan.needs
        self._changing: dict[Source, list[Use]] = defaultdict(list)
        self._as_buffer = {
            s for s, layouts in results.items() if any(e.scope == GLOBAL for e in layouts)
        }
        self._in_corners: dict[Hashable, list[tuple[View, Layout, int]]] = defaultdict(list)
        self._widths: dict[Hashable, int] = {}  # the bytes of a row, in each of their images
        self._sources: dict[int, Source] = {}
        self.steps = [self._located(step, plan) for step in steps]
        self._runs: list[Callable[[], object] | Step] = []
        for bindable, group in groupby(self.steps, self._is_bindable):
            if bindable:
                self._runs.append(Segment(heap.runtime, list(group), self._sources).run)
            else:
                self._runs += map(self._single, group)

    def suits(self, arguments: Sequence[View]) -> bool:
        """Whether all that the function was told of its arguments holds for these."""
        for index, source in self._placed:
            given = arguments[index]
            if (given.layout.offset, given.storage.nbytes) != (source.offset, source.nbytes):
                return False
        if not self._apart:
            return True
        storages: dict[Source, Any] = dict(
            zip(self._arguments, (each.storage for each in arguments), strict=True)
        )
        return not any(
            (first.storage or storages[first]).same_memory(second.storage or storages[second])
            for first, second in self._apart
        )

    def allocate(self) -> None:
        """Now, and not at the first run. One that may yield does so only if there is room."""
        try:
            if self._has_room((), self._arena.growth_for(self.needs)):
                locked(self._arena.lock, self._provide)
        except OutOfMemoryError:
            if not self._arena.yields:
                raise

    def _provide(self) -> None:
        arena = self._arena
        arena.provide(self.needs)
        for key, uses in self._in_corners.items():  # other recordings may have made them larger
            if self._widths.get(key) != (wider := arena.held[key].image.row_bytes):
                self._widths[key] = 0
                for view, layout, own in uses:
                    view.layout = in_corner(layout, own, wider)
                self._widths[key] = wider
        arena.provided = self.needs

    def run(
        self, arguments: Sequence[View], context: Any = None, stopwatch: Stopwatch | None = None
    ) -> dict[Source, Any]:
        """The Storage of each result. `context` goes to the steps that call Python."""
        runtime = self._runtime
        if runtime.recorders and (recorder := runtime.recorder()):
            recorder.refuse("running a compiled graph")
        return locked(self._arena.lock, self._run, arguments, context, stopwatch)

    def _run(
        self, arguments: Sequence[View], context: Any, stopwatch: Stopwatch | None
    ) -> dict[Source, Any]:
        arena, was_busy = self._arena, self._arena.busy
        try:
            arena.busy = True
            if (results := self._with_memory(arguments)) is None:
                return self._run_frugally(arguments, context, stopwatch)
            self._attach(arguments, results)
            if stopwatch is not None:
                self._run_each(self.steps, context, stopwatch)
                return results
            for run in self._runs:
                _call(run, context) if isinstance(run, Step) else run()
            return results
        finally:
            arena.busy = was_busy
            for uses in self._changing.values():  # they must not keep the caller's tensors alive
                for view, _ in uses:
                    view.storage = None

    def _with_memory(self, arguments: Sequence[View]) -> dict[Source, Any] | None:
        """New results, with the arena ready. None if they do not fit, and it may yield."""
        arena, room = self._arena, self._room
        if room and not self._has_room(arguments, room.results + arena.growth_for(self.needs)):
            return None
        try:
            results = {source: self._new(source) for source in self._results}
            if arena.provided is not self.needs:
                self._provide()
                if not self._has_room(arguments, 0):  # it keeps what other recordings needed
                    return None
        except OutOfMemoryError:
            if arena.yields:
                return None
            raise
        return results

    def _has_room(self, arguments: Sequence[View], wanted: int) -> bool:
        """For those bytes and all that the steps need, with nothing of their own spilled."""
        if (room := self._room) is None:
            return True
        budget, wanted = self._runtime.budget, wanted + self._arena.slack
        if (spill := self._runtime.spill) is not None:
            outside = room.outside(arguments)
            wanted += sum(each.nbytes for each in outside if each.is_spilled)
        if budget.spare >= wanted + room.most:
            return True
        for pool in budget.pools:
            pool.settle()
        short = wanted + room.scratch(arguments) - budget.spare
        if short <= 0 or spill is None:
            return short <= 0
        return locked(self._runtime.lock, spill.can_free, short, outside | self._arena.replicas())

    def _run_frugally(
        self, arguments: Sequence[View], context: Any, stopwatch: Stopwatch | None
    ) -> dict[Source, Any]:
        self._arena.release()
        self._attach(arguments, {})
        given = dict(zip(self._arguments, arguments, strict=True))
        storages = {source: view.storage for source, view in given.items()}
        shifts = {source: view.layout.offset - source.offset for source, view in given.items()}
        steps = located_in_turn(self._unplanned, storages, shifts, self._new_as_eager)
        self._run_each(steps, context, stopwatch)
        return {source: storages.get(source) or self._new(source) for source in self._results}

    def _attach(self, arguments: Sequence[View], results: dict[Source, Any]) -> None:
        changing = self._changing
        for source, given in zip(self._arguments, arguments):  # noqa: B905
            storage, shift = given.storage, given.layout.offset - source.offset
            if storage.block is None:
                storage.check_usable()
            elif storage.block.slab.image is not None and source in self._as_buffer:
                self._runtime.perform(storage.replicated)
            for view, layout in changing.get(source, ()):
                view.storage = storage
                if view.layout.offset != layout.offset + shift:
                    view.layout = placed(layout.form, layout.offset + shift)
        for source, storage in results.items():
            for view, _ in changing.get(source, ()):
                view.storage = storage

    def _run_each(self, steps: Iterable[Step], context: Any, stopwatch: Stopwatch | None) -> None:
        for label, alike in groupby(steps, lambda step: step.label):
            for step in alike:
                _call(step, context) if step.command.action is CALL else submit(self._runtime, step)
            if stopwatch is not None:
                stopwatch.lap(label)

    def _new(self, source: Source) -> Bytes:
        if source.texture is None or source in self._as_buffer:
            return source.heap.storage(source.nbytes, source.nbytes)  # type: ignore[no-any-return]
        return source.heap.empty(source.texture).storage  # type: ignore[no-any-return]

    def _new_as_eager(self, source: Source) -> Bytes:
        """A texture gains its buffer only when a step needs that."""
        if source.texture is None:
            return self._new(source)
        storage: Bytes = source.heap.empty(source.texture).storage
        if source in self._as_buffer or any(each.scope == GLOBAL for _, each, _ in source.uses):
            self._runtime.perform(storage.replicated)
        return storage

    def _located(self, step: Step, plan: Plan) -> Step:
        """The step on real Storages, but for those that change from run to run."""
        views = []
        for recorded in step.command.views:
            source, offset = root(recorded.storage)
            layout = placed(recorded.layout.form, recorded.layout.offset + offset)
            storage = source.storage
            if source in plan.places:
                place = plan.places[source]
                storage = self._arena.storage(place.storage)
                if place.pitch:
                    layout = in_corner(layout, layout.nbytes // layout.extent[1], place.pitch)
                layout = placed(layout.form, layout.offset + place.offset)
            views.append(view := source.heap.view(storage, layout))  # type: ignore[arg-type]
            if source in plan.places and place.row_bytes:
                self._in_corners[place.storage].append((view, layout, place.row_bytes))
            self._sources[id(view)] = source
            if source.kind in (ARGUMENT, RESULT):
                self._changing[source].append((view, layout))
                if layout.scope == GLOBAL:
                    self._as_buffer.add(source)
        return step._replace(command=step.command._replace(views=views))

    def _is_bindable(self, step: Step) -> bool:
        return step.command.action.bind is not None and not self._runtime.debug

    def _single(self, step: Step) -> Callable[[], object] | Step:
        return step if step.command.action is CALL else partial(submit, self._runtime, step)


def _call(step: Step, context: Any) -> None:
    try:
        step.command.detail.function(context, *step.command.views)
    except Error as error:
        raise labelled(error, step.label) from error
    except Exception as error:  # the caller's own keeps its type
        notes = vars(error).setdefault("__notes__", [])  # `add_note` fails if it is frozen
        notes.append(f"in {step.label}")
        raise
