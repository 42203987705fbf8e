"""A graph with its memory planned and allocated, ready to run."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from memruntime.capture.arena import Arena
from memruntime.capture.replay import Replay
from memruntime.capture.segment import labelled
from memruntime.capture.stopwatch import Stopwatch, Timing
from memruntime.errors import ArgumentError, ArgumentTypeError, Error, StateError
from memruntime.host.arrays import as_source
from memruntime.kernels import purity
from memruntime.kernels.batch import Batch, checked_samples, checked_source, layouts, unpacked
from memruntime.kernels.context import KernelContext
from memruntime.kernels.graph.instructions import Call, Download, Instruction, Upload
from memruntime.kernels.graph.lowering import Lowered
from memruntime.kernels.graph.schedule import Step, schedule
from memruntime.kernels.graph.traffic import Run
from memruntime.kernels.protocol import requirements_of
from memruntime.layout.layout import Layout, layout_of
from memruntime.locking import locked
from memruntime.manager import MemoryManager
from memruntime.tensor import Tensor
from memruntime.transfer.asynchronous import marked
from memruntime.transfer.handle import Transfer

Inputs = Mapping[Any, Any] | Sequence[Any]
Results = dict[Hashable, Any]

_SIZES_KEPT = 4096


class PendingRun(Transfer):
    """`wait()` gives the results, by id."""

    stopwatch: Stopwatch | None = None

    def timings(self) -> list[Timing]:
        """The device's time from the end of each instruction to the end of the next."""
        if self.stopwatch is None:
            raise StateError("this run was not timed; use submit(inputs, timed=True)")
        return self.stopwatch.timings()


class CompiledGraph:
    """Inputs are a dict by id, or a list in the order of the uploads. Results are a dict by id.

    `arena_bytes` is the memory that holds all its buffers.
    """

    def __init__(self, manager: MemoryManager, instructions: Sequence[Instruction]) -> None:
        allocator = self._allocator = manager.allocator()
        allocator.device.check_open()
        self._steps = schedule(allocator, instructions)
        self._uploads = {each.writes[0]: each for each in instructions if isinstance(each, Upload)}
        self._result_ids = [each.reads[0] for each in instructions if isinstance(each, Download)]
        self._input_ids = {
            step.writes[0]: step.instruction.writes[0]
            for step in self._steps
            if isinstance(step.instruction, Upload) and step.instruction.or_smaller
        }
        self._sized = [step for step in self._steps if any(each.or_smaller for each in step.reads)]
        self._sizes_checked: set[Hashable] = set()
        self._changeable: set[int] = set()
        self._arena = Arena(allocator, "graph arena", yields=allocator.runtime.spill is not None)
        self._replay: Replay | None = None
        self._guards: list[tuple[Any, purity.Guards]] = []
        self._record()

    def run(self, inputs: Inputs = ()) -> Results:
        """Run, and wait for the downloads."""
        run = Run(self._allocator, self._checked(inputs), waited=True)
        try:
            results: Results = locked(self._arena.lock, self._execute, run, None)
        finally:
            if run.stages:
                Transfer(None, *run.stages).wait()
        return results

    def submit(self, inputs: Inputs = (), *, timed: bool = False) -> PendingRun:
        """Start a run. The inputs may be changed as soon as this returns."""
        run = Run(self._allocator, self._checked(inputs), waited=False)
        stopwatch = Stopwatch(self._allocator.device) if timed else None
        results = locked(self._arena.lock, self._execute, run, stopwatch)
        pending = PendingRun(results, *run.stages, marked(self._allocator.runtime))
        pending.stopwatch = stopwatch
        return pending

    def stream(self, batches: Iterable[Inputs]) -> Iterator[Results]:
        """The results of each run in turn. On a discrete GPU, transfers overlap the kernels."""
        if not isinstance(batches, Iterable):
            raise ArgumentTypeError(f"stream takes the inputs of many runs, not {batches!r}")
        if not self._allocator.device.paths.side_queues:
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

        def forget() -> None:
            self._replay, self._steps, self._guards = None, [], []
            self._arena.release()

        locked(self._arena.lock, forget)

    def __enter__(self) -> CompiledGraph:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record(self) -> None:
        lowered = Lowered(self._allocator, self._steps, self._changeable)
        self._kept, self._placed = lowered.kept, lowered.placed
        self._guards = [each for each in lowered.guards.values() if each[1]]
        results = {source: list(layouts(self._placed[id])) for id, source in self._kept.items()}
        self._replay = Replay(lowered.recording, results, self._arena)
        self._replay.allocate()
        needs = self._replay.needs.values()
        self.arena_bytes = sum(need.nbytes for need in needs if need.image is None)

    def _execute(self, run: Run, stopwatch: Stopwatch | None) -> Results:
        self._check_open()
        if changed := {id(each) for each, guards in self._guards if not purity.hold(guards, each)}:
            self._changeable |= changed  # from now on their Python runs each time
            self._record()
        assert self._replay is not None
        storages = self._replay.run((), run, stopwatch)
        return {id: self._result(id, run, storages) for id in self._result_ids}

    def _result(self, id: Hashable, run: Run, storages: dict[Any, Any]) -> Any:
        placed = self._placed[id]
        if id not in self._kept:
            return (
                unpacked(run.downloads[id], placed)
                if isinstance(placed, tuple)
                else run.downloads[id]
            )
        storage = storages[self._kept[id]]
        return (
            Batch(storage, placed)
            if isinstance(placed, tuple)
            else self._allocator.view(storage, placed)
        )

    def _check_open(self) -> None:
        self._allocator.device.check_open()
        if self._replay is None:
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
                checked[id] = self._on_this_manager(_checked_input(upload, inputs[id]))
        except Error as error:
            raise labelled(error, f"input {id!r}") from error
        for step in self._sized:
            self._check_size(step, checked)
        return checked

    def _on_this_manager(self, given: Any) -> Any:
        """Another manager's tensors are read before any lock of ours is taken."""
        if isinstance(given, list):
            return list(map(self._on_this_manager, given))
        foreign = (
            isinstance(given, Tensor)
            and given.storage.allocator.runtime is not self._allocator.runtime
        )
        return given.numpy() if foreign else given

    def _check_size(self, step: Step, inputs: dict[Hashable, Any]) -> None:
        """A kernel that takes any size must still give the outputs that were planned."""
        call, ids = step.instruction, self._input_ids
        key = step, *(inputs[ids[value]].shape for value in step.reads if value.or_smaller)
        if key in self._sizes_checked or not isinstance(call, Call):
            return
        specs = [
            layouts(value.spec)[0].dense(inputs[ids[value]].shape)
            if value.or_smaller
            else value.spec
            for value in step.reads
        ]
        if specs != [value.spec for value in step.reads]:
            context = KernelContext(self._allocator)
            needs = requirements_of(call.kernel, context, specs, call.args, call.kwargs)
            if needs.outputs != [value.spec for value in step.writes]:
                raise ArgumentError(
                    f"{step.label}: a smaller input gives other outputs than those that were planned, "
                    "which takes_any_size rules out; compile a graph for each size, or use "
                    "manager.capture"
                )
        if len(self._sizes_checked) > _SIZES_KEPT:
            self._sizes_checked.clear()
        self._sizes_checked.add(key)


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
