"""A graph with its memory planned and allocated, ready to run."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyopencl as cl

from memruntime.errors import ArgumentError, ArgumentTypeError, Error, StateError
from memruntime.host.arrays import as_source
from memruntime.kernels.batch import Spec, allocate, checked_samples, checked_source, in_scope
from memruntime.kernels.graph.actions import bind
from memruntime.kernels.graph.arena import Arena
from memruntime.kernels.graph.elision import drop_emulated_images, without_concats
from memruntime.kernels.graph.instructions import Download, Instruction, Upload
from memruntime.kernels.graph.lanes import Lane
from memruntime.kernels.graph.pending import PendingRun, Stopwatch
from memruntime.kernels.graph.schedule import schedule
from memruntime.kernels.graph.transit import Transit
from memruntime.kernels.ops.dispatch import translated
from memruntime.layout.layout import Layout, layout_of
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor
from memruntime.transfer.link import Link

Inputs = Mapping[Any, Any] | Sequence[Any]
Results = dict[Hashable, Any]


class CompiledGraph:
    """Inputs are a dict by id, or a list in the order of the uploads. Results are a dict by id.

    `arena_bytes` is the size of the one block that holds all its buffers.
    """

    def __init__(self, manager: MemoryManager, instructions: Sequence[Instruction]) -> None:
        allocator = self._allocator = manager.allocator()
        device, runtime = allocator.device, allocator.runtime
        device.check_open()
        steps = schedule(allocator, instructions)
        self._uploads = {each.writes[0]: each for each in instructions if isinstance(each, Upload)}
        self._downloads: dict[Hashable, Spec] = {}
        self._kept: dict[Hashable, Spec] = {}
        self._result_ids: list[Hashable] = []
        for step in steps:
            if isinstance(each := step.instruction, Download):
                spec = step.reads[0].spec
                if each.to_host:
                    self._downloads[each.reads[0]] = spec
                else:
                    self._kept[each.reads[0]] = in_scope(spec, None)
                self._result_ids.append(each.reads[0])
        drop_emulated_images(device, steps)
        if not runtime.debug:  # where every tensor has memory and guards of its own
            steps = without_concats(device, steps)
        self._in_parts: dict[Hashable, Any] = {
            step.instruction.reads[0]: self._downloads[step.instruction.reads[0]]
            for step in steps
            if step.part is not None and isinstance(step.instruction, Download)
        }
        arena = Arena(allocator, steps)
        self.arena_bytes = arena.storage.nbytes
        self._unsettled = arena.unsettled
        self._actions = bind(allocator, arena, steps)
        self._closed = False
        self._idle_lanes: list[Lane] = []
        self._link, self._lane_allocator = runtime.link, allocator
        if device.paths.pinned_staging:
            with translated:
                self._link = Link(device, runtime.host, cl.CommandQueue(device.context, device.cl))
            # Two queues must not use one driver buffer at once, so lanes share no slab.
            self._lane_allocator = manager.allocator("naive")

    def run(self, inputs: Inputs = ()) -> Results:
        """Run, and wait for the downloads."""
        transit = self._transit(inputs)
        for id, whole in self._in_parts.items():
            transit.results[id] = self._link.result(whole.shape, whole.dtype, whole.nbytes)
        self._execute(transit, None)
        return transit.results

    def submit(self, inputs: Inputs = (), *, timed: bool = False) -> PendingRun:
        """Start a run. The inputs may be changed as soon as this returns."""
        transit, device = self._transit(inputs), self._allocator.device
        with translated:
            try:
                lane = self._idle_lanes.pop()
            except IndexError:
                specs = {id: upload.spec for id, upload in self._uploads.items()}
                lane = Lane(self._lane_allocator, self._link, specs, self._downloads)
            lane.load(transit.inputs)
            transit.results.update(lane.targets)
            stopwatch = Stopwatch(device) if timed else None
            self._execute(transit, stopwatch)
            return PendingRun(device, transit.results, lane, self._idle_lanes, stopwatch)

    def stream(self, batches: Iterable[Inputs]) -> Iterator[Results]:
        """The results of each run in turn. On a discrete GPU, transfers overlap the kernels."""
        if not isinstance(batches, Iterable):
            raise ArgumentTypeError(f"stream takes the inputs of many runs, not {batches!r}")
        if not self._allocator.device.paths.pinned_staging:
            yield from map(self.run, batches)
            return
        previous = None
        runs = map(self.submit, batches)
        while True:
            try:
                current = next(runs, None)
            except Exception:  # the run before a bad input is still good
                if previous is not None:
                    yield previous.wait()
                raise
            if previous is not None:
                yield previous.wait()
            if current is None:
                return
            previous = current

    def close(self) -> None:
        """Return the memory to the pool now. Runs that were submitted can still be waited for."""
        with self._allocator.device.lock:
            self._closed, self._actions, self._idle_lanes = True, [], []

    def __enter__(self) -> CompiledGraph:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _transit(self, inputs: Inputs) -> Transit:
        checked, results = self._checked(inputs), dict.fromkeys(self._result_ids)
        for id, spec in self._kept.items():
            results[id] = allocate(self._allocator, spec)
        return Transit(self._allocator.runtime, checked, results)

    def _execute(self, transit: Transit, stopwatch: Stopwatch | None) -> None:
        with self._allocator.device.lock, translated:  # runs share the arena
            self._check_open()
            try:
                for label, action in self._actions:
                    action(transit)
                    if self._unsettled:
                        self._settle()
                    if stopwatch is not None:
                        stopwatch.lap(label)
            finally:
                transit.finish()
                self._settle()

    def _settle(self) -> None:
        while self._unsettled:
            self._unsettled.pop().settle()

    def _check_open(self) -> None:
        self._allocator.device.check_open()
        if self._closed:
            raise StateError("this compiled graph is closed; compile the graph again")

    def _checked(self, inputs: Inputs) -> dict[Hashable, Any]:
        """Every input is checked before any moves."""
        self._check_open()
        uploads = self._uploads
        if isinstance(inputs, (list, tuple)):
            if len(inputs) != len(uploads):
                raise ArgumentError(
                    f"the graph takes inputs {list(uploads)}, not {len(inputs)} of them"
                )
            inputs = dict(zip(uploads, inputs, strict=True))
        elif not isinstance(inputs, Mapping):
            raise ArgumentTypeError(
                f"inputs are a dict by id or a list, not a {type(inputs).__name__}; put it in one"
            )
        elif inputs.keys() != uploads.keys():
            raise ArgumentError(f"the graph takes inputs {list(uploads)}, not {list(inputs)}")
        checked = {}
        try:
            for id, upload in uploads.items():
                checked[id] = _checked_input(upload, inputs[id])
        except Error as error:
            raise type(error)(f"input {id!r}: {error}") from error
        return checked


def _checked_input(upload: Upload, given: Any) -> Any:
    spec = upload.spec
    if isinstance(spec, tuple):
        return checked_samples(spec, given)
    if not isinstance(given, Tensor):
        given = as_source(given, spec.dtype)
    if given.shape != spec.shape:
        if not (upload.or_smaller and _fits(given.shape, spec)):
            raise ArgumentError(
                f"it has shape {given.shape}, and the graph was compiled for {spec.shape}"
                f"{' or smaller' * upload.or_smaller}; compile one for this shape"
            )
        spec = layout_of(given.shape, spec.dtype)
    return checked_source(spec, given)


def _fits(shape: tuple[int, ...], room: Layout) -> bool:
    sides = zip(shape[:2], room.shape, strict=False)
    same_rest = len(shape) == room.ndim and shape[2:] == room.shape[2:]
    return same_rest and all(0 < side <= most for side, most in sides)
