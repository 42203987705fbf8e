"""`manager.capture`: a function that is recorded once for each kind of arguments."""

import functools
import inspect
import numbers
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from memruntime.capture.arena import Arena
from memruntime.capture.elision import note_uses
from memruntime.capture.keys import Arguments, Method, is_array
from memruntime.capture.nests import contents, mapped
from memruntime.capture.recording import ARGUMENT, Placeholder, Recording, Source, as_argument
from memruntime.capture.replay import Replay
from memruntime.capture.stopwatch import Stopwatch, Timing
from memruntime.capture.values import Samples, Variable
from memruntime.errors import ArgumentError, ArgumentTypeError, CaptureError
from memruntime.introspection import signature_of
from memruntime.layout.layout import Layout, is_dense, placed
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.debug import calling_line
from memruntime.storage.runtime import runtimes
from memruntime.tensor import Tensor

MOST_RECORDINGS = 64


@dataclass(slots=True)
class _Returned:
    """A view of a result's Storage, or of an argument's, given by its number."""

    source: Source
    layout: Layout
    argument: int | None
    batch: tuple[Any, tuple[Layout, ...]] | None  # its class and samples, if it is one


class _Recorded(NamedTuple):
    replay: Replay
    returned: Any
    variables: list[Variable]
    watches: list[object]  # forget it when an object that it was recorded for goes


class Captured:
    """Call it as the function. `timed(...)` also gives the device's time for each command."""

    def __init__(
        self, manager: Any, function: Callable[..., Any], variables: Sequence[str]
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"capture takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._manager, self._function, self._heap = manager, function, manager.allocator()
        self._positions = _positions(
            function, [variables] if isinstance(variables, str) else variables
        )
        name = getattr(function, "__name__", "a function")
        self._arena = Arena(self._heap, f"arena of {name}", yields=True)
        self._recorded: OrderedDict[Hashable, list[_Recorded]] = OrderedDict()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)

    def __get__(self, instance: object, owner: object = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return _Method(self, instance) if binds else self

    def timed(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Timing]]:
        watches: list[Stopwatch] = []
        return self._call(args, kwargs, watches), watches[0].timings() if watches else []

    @property
    def arena_bytes(self) -> int:
        """What its temporaries hold now, images included."""
        return self._arena.nbytes

    def close(self) -> None:
        """Forget the recordings, and return their memory. A later call records again."""
        locked(self._arena.lock, self._recorded.clear)
        locked(self._arena.lock, self._arena.release)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], watches: Any) -> Any:
        runtime = self._heap.runtime
        if runtime.recorders and runtime.recorder():
            return self._call_inside(args, kwargs)
        given: list[Any] = []
        if self._positions:
            args, kwargs, given = self._without_variables(args, kwargs)
        found = Arguments(self._manager, runtime)
        key = found.key(args), found.key(kwargs) if kwargs else None
        return locked(self._arena.lock, self._replay, key, args, kwargs, found, given, watches)

    def _call_inside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As part of an outer function that is being recorded."""
        uploads: list[Source] = []

        def on_device(value: Any) -> Any:
            if not (
                value.storage.stands_for_array if isinstance(value, Tensor) else is_array(value)
            ):
                return value
            tensor = self._manager.asarray(value)
            uploads.append(source := tensor.storage.source)
            source.uploaded = True
            return as_argument(tensor)

        try:
            return self._run_body(*mapped((args, kwargs), on_device))
        finally:
            for source in uploads:  # one that is returned is a tensor like any other
                source.uploaded = False

    def _run_body(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = contents((args, kwargs))
        returned = self._function(*args, **kwargs)
        if list(map(id, before)) != list(map(id, contents((args, kwargs)))):
            self._refuse("changes a list or dict that it was given", "return the new one")
        return returned

    def _replay(
        self, key: Hashable, args: Any, kwargs: Any, found: Arguments, given: Any, watches: Any
    ) -> Any:
        tensors = found.tensors
        for recorded in self._recorded.get(key, ()):
            if recorded.replay.suits(tensors):
                self._recorded.move_to_end(key)
                break
        else:
            recorded = self._record(key, args, kwargs, found, cautious=False)
            if not recorded.replay.suits(tensors):
                recorded = self._record(key, args, kwargs, found, cautious=True)
            self._recorded[key] = [*self._recorded.pop(key, [])[1 - MOST_RECORDINGS :], recorded]
            while len(self._all_recorded()) > MOST_RECORDINGS:
                self._recorded.popitem(last=False)
            kept = self._all_recorded()
            self._arena.keep_only({name for each in kept for name in each.replay.needs})
        for variable, value in zip(recorded.variables, given):  # noqa: B905
            variable.value = value
        if watches is not None:
            watches.append(Stopwatch(self._heap.device))
        storages = recorded.replay.run(tensors, None, watches and watches[0])
        if type(recorded.returned) is _Returned:
            return _result(storages, tensors, recorded.returned)
        return mapped(recorded.returned, functools.partial(_result, storages, tensors))

    def _all_recorded(self) -> list[_Recorded]:
        """An `OrderedDict`'s own iteration runs the keys' code, and `_forget` could come between."""
        return [each for alike in list(dict.values(self._recorded)) for each in alike]

    def _record(
        self, key: Hashable, args: Any, kwargs: Any, found: Arguments, cautious: bool
    ) -> _Recorded:
        forget = functools.partial(_forget, weakref.ref(self._recorded), key)
        watches: list[object] = [(each, weakref.ref(each(), forget)) for each in found.objects]
        recording, remaining = Recording(self._heap, cautious), iter(found.tensors)
        variables = {name: Variable(name) for name in self._positions}
        results: dict[Source, list[Layout]] = {}

        def stand_in(value: Any) -> Any:
            if isinstance(value, Variable):
                return variables[value.name]
            if not (is_array(value) or isinstance(value, Samples)):
                return value
            argument = recording.argument(next(remaining))
            if isinstance(value, Samples):
                return type(value)(argument.storage, value.layout)  # type: ignore[call-arg]
            argument.storage.source.uploaded = not isinstance(value, Tensor)
            return argument

        def described(value: Any) -> Any:
            if isinstance(value, Iterator | Coroutine):
                self._refuse("returns work that is yet to be done", "return a list")
            batch = (type(value), value.layout) if isinstance(value, Samples) else None
            view = value.as_bytes() if batch else value
            if not (isinstance(view, Tensor) and isinstance(view.storage, Placeholder)):
                return value
            source = recording.source_of(view.storage)
            if source.kind == ARGUMENT:
                return _Returned(source, view.layout, recording.arguments.index(source), batch)
            results.setdefault(source, []).append(view.layout)
            return _Returned(source, view.layout, None, batch)

        with recording.active(runtimes()):
            try:
                returned = mapped(self._run_body(*mapped((args, kwargs), stand_in)), described)
            finally:
                _raise_caught(variables.values())
        note_uses(recording.steps)
        recording.check_nothing_is_kept()
        replay = Replay(recording, results, self._arena)
        return _Recorded(replay, returned, list(variables.values()), watches)

    def _refuse(self, what: str, remedy: str) -> None:
        code = getattr(self._function, "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else calling_line()
        raise CaptureError(f"{line}: {self} {what}, which a replay would not do; {remedy}")

    def _without_variables(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments with a mark for each variable, and the variables' values."""
        listed, given = list(args), []
        for name, (place, default, defaults, mark) in self._positions.items():
            if len(listed) < len(defaults) and defaults[len(listed)] is not inspect.Parameter.empty:
                listed += defaults[len(listed) :]
            if place < len(listed):
                value, listed[place] = listed[place], mark
            else:
                value, kwargs[name] = kwargs.get(name, default), mark
            if type(value) not in (int, float) and not isinstance(
                value, numbers.Number | np.generic
            ):
                what = (
                    "missing" if value is inspect.Parameter.empty else f"a {type(value).__name__}"
                )
                raise ArgumentTypeError(f"variable {name!r} is {what}; pass a number")
            given.append(value)
        return tuple(listed), kwargs, given

    def __repr__(self) -> str:
        return f"<captured {getattr(self, '__name__', self._function)}>"


class _Method(Method):
    """A captured function with its first argument given."""

    def __init__(self, captured: Captured, instance: object) -> None:
        self.__func__, self.__self__ = captured, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def timed(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.timed(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(types.MethodType(self.__func__, self.__self__))

    def __eq__(self, other: Any) -> bool:
        alike = type(other) is _Method and self.__func__ is other.__func__
        return alike and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)


class _Position(NamedTuple):
    """Of a variable. One that has no keyword needs the `defaults` up to it, if it is left out."""

    place: int
    default: Any
    defaults: tuple[Any, ...]
    mark: Variable


def _positions(function: Any, names: Sequence[str]) -> dict[str, _Position]:
    parameters = signature_of(function).parameters if names else {}
    found = {}
    for name in names:
        parameter = parameters.get(name)
        if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ArgumentError(
                f"variable {name!r} is no parameter of the function, which has "
                f"{', '.join(parameters) or 'none'}"
            )
        place = (
            1 << 30 if parameter.kind == parameter.KEYWORD_ONLY else list(parameters).index(name)
        )
        count = (place + 1) * (parameter.kind == parameter.POSITIONAL_ONLY)
        defaults = tuple(each.default for each in parameters.values())[:count]
        found[name] = _Position(place, parameter.default, defaults, Variable(name))
    return found


def _raise_caught(variables: Iterable[Variable]) -> None:
    for variable in variables:
        if variable.refusal is not None:
            raise variable.refusal


def _forget(recordings: Callable[[], Any], key: Hashable, gone: object) -> None:
    if (alive := recordings()) is not None:
        alive.pop(key, None)


def _result(storages: dict[Source, Any], tensors: list[Tensor], value: Any) -> Any:
    if type(value) is not _Returned:
        return value.value if isinstance(value, Variable) else value
    source, layout, index, batch = value.source, value.layout, value.argument, value.batch
    if batch is not None:
        return batch[0](storages[source] if index is None else tensors[index].storage, batch[1])
    if index is None:
        storage = storages[source]
    else:
        given = tensors[index]
        storage = given.storage
        layout = placed(layout.form, layout.offset + given.layout.offset - source.offset)
        if layout == given.layout:
            return given
    if layout is source.texture or (layout.scope != GLOBAL and not _is_legal(storage, layout)):
        return storage.allocator.view(storage, layout)
    return storage.view_as(layout)


def _is_legal(storage: Any, layout: Layout) -> bool:
    """Whether a texture view needs an image of its own, unlike a slice of the Storage's."""
    lone = storage.block is not None and storage.block.slab.image is not None
    return not lone and is_dense(layout) and bool(storage.allocator.device.images.find(layout.form))
