"""Taking down a thread's commands in place of running them. Its new tensors get no memory."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memruntime.errors import CaptureError
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout
from memruntime.locking import locked
from memruntime.storage.commands import DOWNLOADS, UPLOADS, Action, Command
from memruntime.storage.debug import calling_line
from memruntime.storage.heap import Heap
from memruntime.storage.storage import Bytes, View
from memruntime.tensor import Storage, Tensor
from memruntime.transfer import copying

TEMPORARY, ARGUMENT, STATE, RESULT = "temporary", "argument", "state", "result"


@dataclass(eq=False)
class Source:
    """The Storage behind some recorded views."""

    kind: str
    heap: Heap
    nbytes: int
    texture: Layout | None = None  # what it was allocated as
    storage: Bytes | None = None  # of state
    offset: int = 0  # of an argument, when it was recorded
    line: str = ""
    released: bool = False
    inside: tuple[Source, int] | None = None  # another that holds its bytes, and their offset
    uses: list[tuple[int, Layout, int]] = field(default_factory=list)  # step, layout and intent


class Call(NamedTuple):
    """The detail of a step that runs Python at each replay: `function(context, *tensors)`."""

    function: Callable[..., object]
    private: bool = False  # it may look at its tensors' Storages, so each must have its own
    for_part: Callable[[int], Call] | None = None  # the same for a part, from that byte on


class Step(NamedTuple):
    """A command whose views have a `Source` for their Storage."""

    command: Command
    label: str


def _never(*command: Any) -> None:
    raise NotImplementedError


CALL = Action("call", _never)


class Placeholder(Storage):
    __slots__ = ("__weakref__", "recording", "source")

    def __init__(self, recording: Recording, source: Source) -> None:
        super().__init__(source.heap, source.nbytes, None)
        self.recording, self.source = recording, source

    @property
    def released(self) -> bool:
        return self.source.released or self.recording.over

    def release(self) -> None:
        if self.source.kind == ARGUMENT:
            self.recording.refuse("releasing an argument")
        self.source.released = True

    def view_as(self, layout: Layout) -> Tensor:
        self.recording.needs_offsets |= self.source.kind == ARGUMENT
        return super().view_as(layout)


class _NoEvent:
    """Commands are in order anyway, so there is nothing to wait for."""

    def wait(self) -> None:
        pass


class Recording:
    """With `cautious`, an argument is taken to overlap whatever it could."""

    def __init__(self, heap: Heap, cautious: bool = False) -> None:
        self.heap = heap
        self.steps: list[Step] = []
        self.label = ""  # for the next steps, in place of their own text
        self.arguments: list[Source] = []
        self.needs_offsets = False  # the function has looked past an argument, at its Storage
        self.apart: set[tuple[Source, Source]] = set()  # taken not to overlap
        self.cautious = cautious
        self.over = False
        self.refusal: CaptureError | None = None
        self._state: dict[int, Source] = {}
        self._placeholders: weakref.WeakSet[Placeholder] = weakref.WeakSet()
        self._uploads: list[list[Array]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        runtime, thread = self.heap.runtime, threading.get_ident()
        runtime.device.check_open()
        outer = runtime.recorders.get(thread)
        try:
            locked(runtime.lock, runtime.set_recorder, thread, self)
            yield
        finally:
            locked(runtime.lock, runtime.set_recorder, thread, outer)
            self.over = True
        if self.refusal is not None:  # the function caught it
            raise self.refusal
        for pair in self._uploads:  # an array that outlives the call is read anew at each replay
            if pair[0].tobytes() == pair[1].tobytes():
                pair[0] = pair[1]
            del pair[1]

    def argument(self, tensor: View) -> Any:
        storage, layout = tensor.storage, tensor.layout
        source = Source(ARGUMENT, storage.allocator, storage.nbytes, offset=layout.offset)
        self.arguments.append(source)
        return type(tensor)(self._placeholder(source), layout)

    def storage(self, allocator: Heap, nbytes: int, texture: Layout | None) -> Placeholder:
        if not 0 <= nbytes <= allocator.device.max_allocation:
            allocator.take(nbytes)  # raises as it should
        return self._placeholder(Source(TEMPORARY, allocator, nbytes, texture, line=calling_line()))

    def add(self, command: Command) -> Any:
        if command.action.moves == DOWNLOADS:
            self.refuse("reading a tensor on the host")
        if command.action.moves == UPLOADS:
            pair = [command.detail.copy(), command.detail]
            self._uploads.append(pair)
            upload = Call(lambda context, tensor: copying.copy(tensor, pair[0]))
            command = command._replace(action=CALL, detail=upload)
        views = [View(self.source_of(view.storage), view.layout) for view in command.views]
        label = self.label or f"{calling_line()}: {command}"
        self.steps.append(Step(command._replace(views=views), label))
        return _NoEvent()

    def call(self, call: Call, tensors: Sequence[View], intents: Sequence[int]) -> None:
        self.add(Command(CALL, tensors, intents, call))

    def may_overlap(self, first: View, second: View) -> bool:
        """For views of different Storages, which may be one at a replay."""
        pair = self.source_of(first.storage), self.source_of(second.storage)
        if {pair[0].kind, pair[1].kind} not in ({ARGUMENT}, {ARGUMENT, STATE}):
            return False
        if not self.cautious:
            self.apart.add(pair)
        return self.cautious

    def refuse(self, what: str) -> None:
        self.refusal = CaptureError(
            f"{calling_line()}: {what} cannot be replayed, so it is refused in a captured function; "
            "do it before or after the call"
        )
        raise self.refusal

    def source_of(self, storage: Bytes) -> Source:
        storage.check_usable()
        if isinstance(storage, Placeholder):
            if storage.recording is not self:
                self.refuse("using a tensor of another function that is being recorded")
            return storage.source
        if id(storage) not in self._state:
            self._state[id(storage)] = Source(
                STATE, storage.allocator, storage.nbytes, None, storage
            )
        return self._state[id(storage)]

    def check_nothing_is_kept(self) -> None:
        if self._placeholders:
            gc.collect()
        for placeholder in self._placeholders:
            source = placeholder.source
            if not source.released:
                what = f"{source.line}: a temporary" if source.line else "an argument"
                raise CaptureError(
                    f"{what} is kept beyond the captured function, which a replay would not do; "
                    "return it, or copy it into a tensor from outside"
                )

    def _placeholder(self, source: Source) -> Placeholder:
        placeholder = Placeholder(self, source)
        self._placeholders.add(placeholder)
        return placeholder
