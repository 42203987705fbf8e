"""Taking down a thread's commands in place of running them. Its new tensors get no memory."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memruntime.errors import CaptureError
from memruntime.layout.dtypes import Array
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.commands import DOWNLOADS, REPLACE, UPLOADS, Action, Command, Late
from memruntime.storage.debug import calling_line
from memruntime.storage.heap import Heap
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import Bytes, View
from memruntime.tensor import BufferView, Storage, Tensor, TextureView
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
    needs_offset: bool = False  # the function has looked past this argument, at its Storage
    uploaded: bool = False  # the caller gave a host array, which no command here can change
    copy_of: Source | None = None  # such an array, so that this would be one too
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

    @property
    def stands_for_array(self) -> bool:
        return (self.source.copy_of or self.source).uploaded

    def release(self) -> None:
        if self.source.kind == ARGUMENT:
            self.recording.refuse("releasing an argument")
        self.source.released = True

    def view_as(self, layout: Layout) -> Tensor:
        self.source.needs_offset = True
        return super().view_as(layout)


class _Argument(Tensor):
    """Notes when the function asks where it lies, which then holds for no other offset."""

    __slots__ = ()

    storage: Placeholder

    @property
    def offset(self) -> int:
        self.storage.source.needs_offset = True
        return self.layout.offset

    def storage_index(self, coord: Any) -> Any:
        self.storage.source.needs_offset = True
        return self.layout.storage_index(coord)

    def copy(self, scope: str | None = None) -> Tensor:
        copied: Any = super().copy(scope)
        if scope is not None or not self.storage.stands_for_array:
            return copied  # type: ignore[no-any-return]
        copied.storage.source.copy_of = self.storage.source.copy_of or self.storage.source
        return as_argument(copied)


class _BufferArgument(_Argument, BufferView):
    __slots__ = ()


class _TextureArgument(_Argument, TextureView):
    __slots__ = ()


def as_argument(buffer: View) -> Tensor:
    return _BufferArgument(buffer.storage, buffer.layout)


class _NoEvent(Late):
    """A recorded launch's event. Only a caller to whom it is returned has anything to wait for."""

    def __init__(self, runtime: Runtime) -> None:
        self.wait = runtime.finish

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CaptureError(
            f"{calling_line()}: a recorded launch has no event, and so no {name}; "
            "for timings, call the captured function's `timed`"
        )


class _Elsewhere:
    """The recorder of another manager, whose commands would run only this once."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def refuse(self, *command: Any) -> Any:
        self._recording.refuse("using another manager")

    add = storage = may_overlap = refuse


class Recording:
    """With `cautious`, an argument is taken to overlap whatever it could."""

    def __init__(self, heap: Heap, cautious: bool = False) -> None:
        self.heap = heap
        self.steps: list[Step] = []
        self.label = ""  # for the next steps, in place of their own text
        self.arguments: list[Source] = []
        self.apart: set[tuple[Source, Source]] = set()  # taken not to overlap
        self.cautious = cautious
        self.over = False
        self.refusal: CaptureError | None = None
        self._state: dict[int, Source] = {}
        self._placeholders: weakref.WeakSet[Placeholder] = weakref.WeakSet()
        self._uploads: list[list[Array]] = []

    @contextlib.contextmanager
    def active(self, others: Iterable[Runtime] = ()) -> Iterator[None]:
        """Meanwhile this thread may not use the `others`."""
        runtime, thread = self.heap.runtime, threading.get_ident()
        runtime.device.check_open()
        outer = {each: each.recorders.get(thread) for each in (runtime, *others)}
        try:
            for each in outer:
                locked(
                    each.lock,
                    each.set_recorder,
                    thread,
                    self if each is runtime else _Elsewhere(self),
                )
            yield
        finally:
            for each, recorder in outer.items():
                locked(each.lock, each.set_recorder, thread, recorder)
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
        kind = _BufferArgument if layout.scope == GLOBAL else _TextureArgument
        return kind(self._placeholder(source), layout)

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
        for view, intent in zip(views, command.intents, strict=True):
            if intent & REPLACE and view.storage.uploaded:
                self.refuse("writing to a host array that was an argument")
        label = self.label or f"{calling_line()}: {command}"
        self.steps.append(Step(command._replace(views=views), label))
        return _NoEvent(self.heap.runtime)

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
