"""A run of launches whose arguments are set once, so that a replay only enqueues them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from memruntime.capture.recording import Step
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
    """It is bound while each Storage is the one block that it was, where it was.

    `watched` has a view of each Storage, and `moving` those of them whose offset can change.
    """

    def __init__(
        self, runtime: Runtime, steps: list[Step], watched: list[View], moving: list[View]
    ) -> None:
        self._runtime, self._steps, self._watched, self._moving = runtime, steps, watched, moving
        self._bound: list[Bound] = []
        self._launches: list[tuple[Any, ...]] | None = None
        self._refreshers: list[Any] = []
        self._slabs: list[Any] = []
        self._state: list[Any] = []
        self._copied = sum(
            step.command.views[0].layout.nbytes
            for step in steps
            if step.command.action.moves == COPIES
        )
        self._tried = False
        self._split: list[Segment | Step] = []  # around the steps that cannot be bound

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
        """A block has moved, or a slab has gone. The kernels serve the next binding."""
        self._launches, self._state, self._slabs, self._refreshers = None, [], [], []
        while self._bound:
            kernels, kernel, *_ = self._bound.pop()
            kernels.idle.append(kernel)

    def _current(self) -> list[Any]:
        state: list[Any] = [view.storage.block for view in self._watched]
        for view in self._moving:
            state.append(view.layout.offset)
        return state

    def _replay(self) -> bool:
        if (self._launches is None or self._current() != self._state) and not self._bind():
            return False
        for refresh in self._refreshers:
            refresh()
        for slab in self._slabs:
            slab.after = None
        deque(starmap(driver.launch, self._launches), 0)  # type: ignore[arg-type]
        self._runtime.traffic.copied_bytes += self._copied
        return True

    def _bind(self) -> bool:
        self.drop_handles()
        state = self._current()
        if None in state:  # a Storage has replicas, which each command must look at
            return False
        slabs = list({block.slab for block in state[: len(self._watched)]})
        failed = []
        for index, (action, views, _, detail) in enumerate(step.command for step in self._steps):
            count = len(self._bound)
            for view in views:
                view.storage.block.slab.held_by(self)
            bound = action.bind([view.storage.block for view in views], views, detail)  # type: ignore[misc]
            if bound is not None:
                self._bound.append(bound)
            if bound is None or len(self._bound) <= count:  # or its handles displaced others
                failed.append(index)
                self.drop_handles()
            del bound
        if failed:
            self.drop_handles()
            self._split_at(failed)
            return False
        for slab in slabs:
            slab.held_by(self)
        queue = self._runtime.device.queue
        self._refreshers = [bound[4] for bound in self._bound if bound[4] is not None]
        self._slabs, self._state = slabs, state
        self._launches = [(queue, bound[1], *grid) for bound in self._bound for grid in bound[2]]
        return True

    def _split_at(self, failed: list[int]) -> None:
        split: list[Segment | Step] = []
        for start, stop in zip([-1, *failed], [*failed, len(self._steps)], strict=True):
            if between := self._steps[start + 1 : stop]:
                used = [view for step in between for view in step.command.views]
                split.append(Segment(self._runtime, between, used, used * bool(self._moving)))
            split += self._steps[stop : stop + 1]
        self._split = split


def _replay(blocks: list[Any], views: Sequence[View], segment: Segment) -> bool:
    return segment._replay()


_REPLAY = Action("replay", _replay)
