"""A run of launches whose arguments are set once, so that a replay only enqueues them."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, groupby, starmap
from operator import ne
from typing import Any

from memruntime.capture.recording import ARGUMENT, TEMPORARY, Source, Step
from memruntime.device import driver
from memruntime.device.kernels import Bound
from memruntime.errors import Error
from memruntime.storage.commands import COPIES, Action
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View


def submit(runtime: Runtime, step: Step) -> None:
    try:
        runtime.submit(*step.command)
    except Error as error:
        raise labelled(error, step.label) from error


def labelled(error: Error, label: str) -> Error:
    return type(error)(f"{label}: {error}")


class Segment:
    """A launch stays bound while each of its Storages is the one block that it was, where it was.

    `sources` has what each view's Storage stands for, by the view's id.
    """

    def __init__(self, runtime: Runtime, steps: list[Step], sources: dict[int, Source]) -> None:
        self._runtime, self._steps, self._sources = runtime, steps, sources
        users: dict[object, tuple[View, set[int]]] = {}
        for index, step in enumerate(steps):
            for view in step.command.views:
                source = sources[id(view)]
                key = id(view.storage) if source.kind == TEMPORARY else source
                users.setdefault(key, (view, set()))[1].add(index)
        moving = [each for each in users.values() if sources[id(each[0])].kind == ARGUMENT]
        self._watched = [view for view, _ in users.values()]
        self._moving = [view for view, _ in moving]  # their offsets can change too
        self._users = [indices for _, indices in (*users.values(), *moving)]  # of each in the state
        self._copied = sum(
            step.command.views[0].layout.nbytes
            for step in steps
            if step.command.action.moves == COPIES
        )
        self._tried = False
        self._split: list[Segment | Step] = []  # around the steps that cannot be bound
        self._bound: dict[int, Bound] = {}
        self.drop_handles()

    def run(self) -> None:
        runtime = self._runtime
        if not self._split and self._tried and runtime.submit(_REPLAY, (), (), self):
            return
        for each in self._split or self._steps:
            each.run() if isinstance(each, Segment) else submit(runtime, each)
        if not self._tried:  # the first run goes the general way, which explains errors better
            self._tried = True
            runtime.perform(self._bind)

    def drop_handles(self) -> None:
        """A block has moved, or a slab has gone."""
        self._state: list[Any] = []
        self._slabs: set[Any] = set()
        self._launches: list[tuple[Any, ...]] = []
        self._starts: dict[int, int] = {}  # of each step's launches
        self._refreshers: dict[int, Any] = {}
        self._unbind(list(self._bound))

    def _unbind(self, indices: Iterable[int]) -> None:
        """The kernels serve the next binding."""
        for index in indices:
            kernels, kernel, *_ = self._bound.pop(index)
            kernels.idle.append(kernel)

    def _current(self) -> list[Any]:
        state: list[Any] = [view.storage.block for view in self._watched]
        for view in self._moving:
            state.append(view.layout.offset)
        return state

    def _replay(self) -> bool:
        if not (self._state and self._current() == self._state) and not self._bind():
            return False
        for refresh in self._refreshers.values():
            refresh()
        for slab in self._slabs:
            slab.after = None
        deque(starmap(driver.launch, self._launches), 0)
        self._runtime.traffic.copied_bytes += self._copied
        return True

    def _bind(self) -> bool:
        """Only the launches whose memory has changed, if that is enough."""
        state, before, self._state = self._current(), self._state, []
        if None in state:  # a Storage has replicas, which each command must look at
            self.drop_handles()
            self._set_apart(self._users_of(each is None for each in state), for_good=False)
            return False
        slabs = {block.slab for block in state[: len(self._watched)]}
        if not before or self._bind_some(
            self._users_of(map(ne, state, before, strict=True)), slabs
        ):
            self.drop_handles()
            everything = set(range(len(self._steps)))
            # The first try may only have displaced handles that earlier commands had left.
            if failed := self._bind_some(everything, slabs) and self._bind_some(everything, slabs):
                self._set_apart(failed, for_good=True)
                return False
        self._state = state
        return True

    def _bind_some(self, indices: set[int], slabs: set[Any]) -> set[int]:
        """Those that failed."""
        self._unbind(indices & self._bound.keys())
        queue, failed = self._runtime.device.queue, set()
        for index in sorted(indices):
            if self._slabs is not slabs:
                for slab in slabs - self._slabs:
                    slab.held_by(self)
                self._slabs = slabs
            action, views, _, detail = self._steps[index].command
            bound = action.bind([view.storage.block for view in views], views, detail)  # type: ignore[misc]
            if bound is not None:
                self._bound[index] = bound
                start = self._starts.setdefault(index, len(self._launches))
                for at, grid in enumerate(bound[2], start):
                    self._launches[at : at + 1] = [(queue, bound[1], *grid)]
                if bound[4] is not None:
                    self._refreshers[index] = bound[4]
            if bound is None or self._slabs is not slabs:  # or its handles displaced others
                failed.add(index)
                self.drop_handles()
            del bound
        if failed:
            self.drop_handles()
        return failed

    def _users_of(self, chosen: Iterable[bool]) -> set[int]:
        return set().union(*compress(self._users, chosen))

    def _set_apart(self, indices: set[int], for_good: bool) -> None:
        """So that the other steps can be bound."""
        if not for_good and len(indices) == len(self._steps):
            return
        split: list[Segment | Step] = []
        for apart, group in groupby(enumerate(self._steps), lambda each: each[0] in indices):
            steps = [step for _, step in group]
            split += steps if apart and for_good else [Segment(self._runtime, steps, self._sources)]
        self._split = split


def _replay(blocks: list[Any], views: Sequence[View], segment: Segment) -> bool:
    return segment._replay()


_REPLAY = Action("replay", _replay)
