"""`manager.capture`: a function that is recorded once for each kind of arguments."""

from __future__ import annotations

import functools
import inspect
import numbers
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from memruntime.capture.arena import Arena
from memruntime.capture.elision import note_uses
from memruntime.capture.recording import ARGUMENT, Placeholder, Recording, Source
from memruntime.capture.replay import Replay
from memruntime.capture.stopwatch import Stopwatch, Timing
from memruntime.capture.values import Samples, Variable, constant_key
from memruntime.errors import ArgumentError, ArgumentTypeError, CaptureError
from memruntime.layout.layout import Layout, is_dense, placed
from memruntime.layout.scopes import GLOBAL
from memruntime.locking import locked
from memruntime.storage.debug import calling_line
from memruntime.storage.runtime import runtimes
from memruntime.tensor import Tensor

MOST_RECORDINGS = 64
_CONTAINERS = (tuple, list, dict)


class _Returned(NamedTuple):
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
        self._arena = Arena(self._heap, f"arena of {getattr(function, '__name__', 'a function')}")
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
        if runtime.recorders and runtime.recorder():  # it becomes part of the outer function
            args, kwargs = _mapped((args, kwargs), self._on_device)
            return self._function(*args, **kwargs)
        given: list[Any] = []
        if self._positions:
            args, kwargs, given = self._without_variables(args, kwargs)
        tensors: list[Tensor] = []
        key = self._key(args, tensors), self._key(kwargs, tensors) if kwargs else None
        return locked(self._arena.lock, self._replay, key, args, kwargs, tensors, given, watches)

    def _replay(
        self, key: Hashable, args: Any, kwargs: Any, tensors: list[Tensor], given: Any, watches: Any
    ) -> Any:
        for recorded in self._recorded.get(key, ()):
            if recorded.replay.suits(tensors):
                self._recorded.move_to_end(key)
                break
        else:
            recorded = self._record(key, args, kwargs, tensors, cautious=False)
            if not recorded.replay.suits(tensors):
                recorded = self._record(key, args, kwargs, tensors, cautious=True)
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
        return _mapped(recorded.returned, functools.partial(_result, storages, tensors))

    def _all_recorded(self) -> list[_Recorded]:
        """An `OrderedDict`'s own iteration runs the keys' code, and `_forget` could come between."""
        return [each for alike in list(dict.values(self._recorded)) for each in alike]

    def _record(
        self, key: Hashable, args: Any, kwargs: Any, tensors: list[Tensor], cautious: bool
    ) -> _Recorded:
        forget = functools.partial(_forget, weakref.ref(self._recorded), key)
        watches: list[object] = [
            weakref.ref(each, forget) for each in _contents((args, kwargs)) if _is_unique(each)
        ]
        recording, remaining = Recording(self._heap, cautious), iter(tensors)
        variables = {name: Variable(name) for name in self._positions}
        results: dict[Source, list[Layout]] = {}

        def stand_in(value: Any) -> Any:
            if isinstance(value, _Slot):
                return variables[value.name]
            if not (_is_array(value) or isinstance(value, Samples)):
                return value
            argument = recording.argument(next(remaining))
            if isinstance(value, Samples):
                return type(value)(argument.storage, value.layout)  # type: ignore[call-arg]
            argument.storage.source.uploaded = not isinstance(value, Tensor)
            return argument

        def described(value: Any) -> Any:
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
            args, kwargs = _mapped((args, kwargs), stand_in)
            before = _contents((args, kwargs))
            try:
                returned = _mapped(self._function(*args, **kwargs), described)
            finally:
                _raise_caught(variables.values())
            if list(map(id, before)) != list(map(id, _contents((args, kwargs)))):
                self._refuse("changes a list or dict that it was given", "return the new one")
            del args, kwargs, before
        note_uses(recording.steps)
        recording.check_nothing_is_kept()
        replay = Replay(recording, results, self._arena)
        return _Recorded(replay, returned, list(variables.values()), watches)

    def _refuse(self, what: str, remedy: str) -> None:
        code = getattr(self._function, "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else calling_line()
        raise CaptureError(f"{line}: {self} {what}, which a replay would not do; {remedy}")

    def _key(self, value: Any, tensors: list[Tensor]) -> Any:
        """What the recording depends on. Tensors, and uploads of host arrays, go to `tensors`."""
        if isinstance(value, Tensor):
            if value.storage.allocator.runtime is not self._heap.runtime:
                raise ArgumentError("an argument is of another manager; use manager.asarray on it")
            tensors.append(value)
            return value.layout.form
        if isinstance(value, dict):
            return dict, *(
                (k if type(k) is str else _plain_key(k), self._key(v, tensors))
                for k, v in value.items()
            )
        if isinstance(value, _CONTAINERS):
            return type(value), *[self._key(each, tensors) for each in value]
        if isinstance(value, Samples):
            return value.layout, self._key(value.as_bytes(), tensors)
        if _is_array(value):
            return np.ndarray, self._key(self._manager.asarray(value), tensors)
        return _plain_key(value)

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, Tensor) or not _is_array(value):
            return value
        tensor = self._manager.asarray(value)
        tensor.storage.source.uploaded = True
        return tensor

    def _without_variables(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments with a `_Slot` for each variable, and the variables' values."""
        listed, given = list(args), []
        for name, (position, default, slot) in self._positions.items():
            if position < len(listed):
                value, listed[position] = listed[position], slot
            else:
                value, kwargs[name] = kwargs.get(name, default), slot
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


class _Method:
    """A captured function with its first argument given."""

    def __init__(self, captured: Captured, instance: object) -> None:
        self._captured, self._instance = captured, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._captured(self._instance, *args, **kwargs)

    def timed(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Timing]]:
        return self._captured.timed(self._instance, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self._captured, self._instance))

    def __eq__(self, other: Any) -> bool:
        alike = type(other) is _Method and self._captured is other._captured
        return alike and self._instance is other._instance

    def __hash__(self) -> int:
        return hash((self._captured, id(self._instance)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_captured"), name)


class _Slot:
    def __init__(self, name: str) -> None:
        self.name = name


def _positions(function: Any, names: Sequence[str]) -> dict[str, tuple[int, Any, _Slot]]:
    """Each variable's place among the positional arguments, and its default."""
    parameters = inspect.signature(function).parameters if names else {}
    found = {}
    for name in names:
        parameter = parameters.get(name)
        if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ArgumentError(
                f"variable {name!r} is no parameter of the function, which has "
                f"{', '.join(parameters) or 'none'}"
            )
        position = (
            1 << 30 if parameter.kind == parameter.KEYWORD_ONLY else list(parameters).index(name)
        )
        found[name] = position, parameter.default, _Slot(name)
    return found


def _raise_caught(variables: Iterable[Variable]) -> None:
    for variable in variables:
        if variable.refusal is not None:
            raise variable.refusal


def _plain_key(value: Any) -> Any:
    try:
        return constant_key(value)
    except TypeError:
        if isinstance(value, np.void):
            return value.dtype, value.tobytes()
    if _is_unique(value):
        return weakref.ref(value)
    try:
        hash(value)
    except TypeError:
        raise CaptureError(
            f"a captured function cannot take this {type(value).__name__}, as a change to it would "
            "go unseen; pass tensors, arrays and plain values, alone or in tuples, lists and dicts"
        ) from None
    return type(value), value


def _is_unique(value: Any) -> bool:
    """Whether no other object can equal it, so that its recordings are of no use without it."""
    kind: Any = type(value)
    return bool(kind.__hash__ is object.__hash__ and kind.__weakrefoffset__) and not (
        _is_array(value) or isinstance(value, Samples | _Slot | type)
    )


def _forget(recordings: Callable[[], Any], key: Hashable, gone: object) -> None:
    if (alive := recordings()) is not None:
        alive.pop(key, None)


def _contents(value: Any) -> list[Any]:
    """Every object in a nest of tuples, lists and dicts."""
    if not isinstance(value, _CONTAINERS):
        return []
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return [found for each in inside for found in (each, *_contents(each), None)]


def _is_array(value: Any) -> bool:
    if isinstance(value, np.generic | Variable | type):
        return False
    return any(hasattr(value, name) for name in ("__array__", "__array_interface__", "__dlpack__"))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest of tuples, lists and dicts, with each leaf changed."""
    if isinstance(value, dict):
        changed = value.copy()
        changed.update((key, _mapped(each, change)) for key, each in value.items())
        return changed
    if not isinstance(value, _CONTAINERS) or type(value) is _Returned:
        return change(value)
    items = [_mapped(each, change) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _result(storages: dict[Source, Any], tensors: list[Tensor], value: Any) -> Any:
    if type(value) is not _Returned:
        return value.value if isinstance(value, Variable) else value
    source, layout, index, batch = value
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
