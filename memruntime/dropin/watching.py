"""Seeing what any pyopencl program allocates and moves, without changing either.

`undo = watch(observer)` tells the observer, in the program's own thread and call stack, of

- `created(kind, nbytes, context, pool)`: each buffer, image and SVM block, and each block from a
  pyopencl pool. What it returns is kept until `release()`, or until the object and all parts and
  images made over it have died. That can be in any thread, inside any code. If `created` raises,
  the program gets that error in place of the object.
- `moved(context, direction, nbytes)`: each `enqueue_copy`, so each `set`, `get` and `to_device`
  too, and each creation with `COPY_HOST_PTR`.

What memruntime allocates and moves for itself is left out, since its allocators count that.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from math import prod
from typing import Any

import pyopencl as cl
import pyopencl.tools

from memruntime.device.driver import parent_of
from memruntime.interop.patches import Patches

UPLOAD, DOWNLOAD, COPY = "upload", "download", "copy"
BUFFER, IMAGE, SVM, POOLED = "buffer", "image", "svm", "pooled"

_driver: Any = cl._cl
_COPY_HOST_PTR = int(cl.mem_flags.COPY_HOST_PTR)
_CONTEXT, _SIZE = cl.mem_info.CONTEXT, cl.mem_info.SIZE
_KEEPERS = ("memruntime_life", "memruntime_whole", "memruntime_loan")
_Holder = cl.MemoryObjectHolder
_info: Any = _Holder.get_info
_WIDTH, _HEIGHT, _DEPTH = cl.image_info.WIDTH, cl.image_info.HEIGHT, cl.image_info.DEPTH
_LAYERS, _TEXEL = cl.image_info.ARRAY_SIZE, cl.image_info.ELEMENT_SIZE
_OWN_MODULES = tuple(
    f"memruntime.{name}"
    for name in ("device.", "storage.", "transfer.", "launch.", "dropin.transfers")
)
_HOOKS = "memruntime.dropin.hooks", "memruntime.interop.array_queues"


class Observer:
    def created(self, kind: str, nbytes: int, context: cl.Context, pool: Any) -> object:
        """OpenCL ties memory to a context, and not to one of its devices.

        `pool` is the one that it is from, if any: pyopencl's, or the books of `install()`'s.
        """
        return None

    def moved(self, context: cl.Context, direction: str, nbytes: int) -> None:
        pass

    def refused(self, error: cl.Error, retry: Callable[[], Any]) -> Any:
        """The driver has failed an allocation. Raises, or gives what `retry()` does."""
        raise error


_observers: list[Observer] = []
_movers: list[Observer] = []  # those that want to know of transfers
_allocations, _transfers = Patches(), Patches()
# Allocators, pools and descriptors take no attribute or weak reference, so these go by `id`.
_svm_contexts: dict[int, int] = {}  # addresses
_over: dict[int, list[Any]] = {}  # the keepers of each image descriptor's buffer


def watch(observer: Observer) -> Callable[[], None]:
    """Start to tell `observer`. The function returned ends that, and the last one restores pyopencl."""
    if not _observers:
        _watch_allocations()
    _observers.append(observer)
    if type(observer).moved is not Observer.moved:
        if not _movers:
            _watch_transfers()
        _movers.append(observer)

    def undo() -> None:
        for told, patches in ((_movers, _transfers), (_observers, _allocations)):
            if observer in told:
                told.remove(observer)
                if not told:
                    patches.undo()

    return undo


def _is_ours(depth: int = 2, get_frame: Any = sys._getframe) -> bool:
    """Whether memruntime made the call that a wrapper is handling, at `depth` or beyond."""
    try:
        frame = get_frame(depth)
    except ValueError:  # called from C, on a thread with no Python below
        return False
    while frame is not None:
        ours = _verdicts[frame.f_globals.get("__name__")]
        if ours is not None:
            return ours
        frame = frame.f_back
    return False


class _Verdicts(dict[Any, bool | None]):
    """By module. None for those that only pass a call on."""

    def __missing__(self, module: Any) -> bool | None:
        passes_on = module in ("pyopencl", "pyopencl._monkeypatch", __name__, *_HOOKS)
        return self.setdefault(module, None if passes_on else str(module).startswith(_OWN_MODULES))


_verdicts = _Verdicts()


def announce(
    made: Any,
    kind: str,
    nbytes: int,
    context: cl.Context,
    pool: Any = None,
    flags: int = 0,
    told: Iterable[Observer] = _observers,
) -> None:
    life = [observer.created(kind, nbytes, context, pool) for observer in told]
    made.memruntime_life = life  # pyopencl's objects take no weak reference
    if _movers and flags & _COPY_HOST_PTR:
        for observer in _movers:
            observer.moved(context, UPLOAD, nbytes)


def observers() -> list[Observer]:
    """The list itself, which changes."""
    return _observers


def _refused(error: cl.Error, retry: Callable[[], Any]) -> Any:
    for observer in () if _is_ours() else _observers:
        try:
            return observer.refused(error, retry)
        except cl.Error as again:
            error = again
    raise error


def _watch_allocations() -> None:
    wrap, tools = _allocations.wrap, pyopencl.tools
    wrap(cl.Buffer, "__init__", _buffer_init)
    wrap(cl.Image, "_custom_init", _image_init)
    wrap(cl.ImageDescriptor, "buffer", _described_buffer)
    wrap(cl.MemoryObject, "release", _ending)
    for name in ("get_sub_region", "__getitem__"):
        wrap(cl.Buffer, name, _cutting)
    wrap(tools.AllocatorBase, "__call__", _allocating(BUFFER))
    for name in ("__call__", "allocate"):
        wrap(tools.MemoryPool, name, _allocating(POOLED))
    wrap(tools.PooledBuffer, "release", _ending)
    if hasattr(_driver, "SVMAllocation"):  # not on macOS
        wrap(_driver.SVMAllocation, "__init__", _svm_init)
        for kind, source in ((SVM, _driver.SVMAllocator), (POOLED, _driver.SVMPool)):
            wrap(source, "__init__", _svm_source_init)
            wrap(source, "__call__", _allocating(kind))
        for block in (_driver.SVMAllocation, _driver.PooledSVM):
            wrap(block, "release", _ending)
            wrap(block, "enqueue_release", _ending)


def _buffer_init(inner: Any) -> Any:
    def init(
        self: Any, context: Any, flags: Any, size: Any = 0, hostbuf: Any = None, **more: Any
    ) -> None:
        try:
            inner(self, context, flags, size, hostbuf, **more)
        except cl.Error as error:
            _refused(error, partial(inner, self, context, flags, size, hostbuf, **more))
        if not _is_ours():
            nbytes = size if size and type(size) is int else _info(self, _SIZE)
            announce(self, BUFFER, nbytes, context, None, flags)

    return init


def _image_init(inner: Any) -> Any:
    """Below `Image.__init__`, whose warnings must go on naming the program's line."""

    def init(self: Any, context: Any, flags: int, format: Any, described: Any, *rest: Any) -> None:
        keepers = _over.get(id(described)) if _over else None
        if keepers:  # nothing tells when the descriptor dies, so it must not keep them
            _over[id(described)] = []
        try:
            inner(self, context, flags, format, described, *rest)
        except cl.Error as error:
            _refused(error, partial(inner, self, context, flags, format, described, *rest))
        if keepers or (keepers is not None and parent_of(self) is not None):
            self.memruntime_whole = keepers
        elif not _is_ours(3):  # past `Image.__init__`
            announce(self, IMAGE, _info(self, _SIZE) or _image_bytes(self), context, None, flags)

    return init


def _described_buffer(inner: Any) -> Any:
    assign = inner.fset

    def describe(descriptor: Any, buffer: Any) -> None:
        assign(descriptor, buffer)
        if buffer is not None:
            _over[id(descriptor)] = _keepers(buffer)
        elif _over:
            _over.pop(id(descriptor), None)

    return property(inner.fget, describe)


def _image_bytes(image: Any) -> int:
    get = image.get_image_info
    layers = get(_DEPTH) or get(_LAYERS) or 1
    return int(get(_TEXEL) * get(_WIDTH) * (get(_HEIGHT) or 1) * layers)


def _svm_init(inner: Any) -> Any:
    def init(self: Any, *arguments: Any, **named: Any) -> None:
        try:
            inner(self, *arguments, **named)
        except cl.Error as error:
            _refused(error, partial(inner, self, *arguments, **named))
        if _observers and not _is_ours():
            announce(self, SVM, self.size, arguments[0] if arguments else named["context"])

    return init


def _svm_source_init(inner: Any) -> Any:
    def init(self: Any, *arguments: Any, **named: Any) -> None:
        inner(self, *arguments, **named)
        first = arguments[0] if arguments else named.get("context") or named["allocator"]
        known = first.int_ptr if isinstance(first, cl.Context) else _svm_contexts.get(id(first), 0)
        _svm_contexts[id(self)] = known

    return init


def _allocating(kind: str) -> Callable[[Any], Any]:
    def make(inner: Any) -> Any:
        def allocate(self: Any, size: Any) -> Any:
            try:
                made = inner(self, size)
            except cl.Error as error:
                made = _refused(error, partial(inner, self, size))
            if isinstance(made, _Holder):
                context: Any = _info(made, _CONTEXT)
            elif made is not None and (address := _svm_contexts.get(id(self))):
                context = cl.Context.from_int_ptr(address)
            else:  # empty, or from a source that is older than the watch
                return made
            announce(made, kind, int(size), context, self if kind == POOLED else None)
            return made

        return allocate

    return make


def _ending(inner: Any) -> Any:
    def release(self: Any, *arguments: Any, **named: Any) -> Any:
        result = inner(self, *arguments, **named)
        if loan := self.__dict__.get("memruntime_loan"):
            loan.released()
        for name in _KEEPERS:
            self.__dict__.pop(name, None)
        return result

    return release


def _keepers(whole: Any) -> list[Any]:
    """What keeps an object's memory on the books, for something that is made over it."""
    attributes = vars(whole)
    if "memruntime_loan" in attributes:
        attributes["memruntime_loan"].reusable = False
    return [attributes[name] for name in _KEEPERS if name in attributes]


def _cutting(inner: Any) -> Any:
    def cut(self: Any, *arguments: Any, **named: Any) -> Any:
        part = inner(self, *arguments, **named)
        part.memruntime_whole = _keepers(self)
        return part

    return cut


# Each measure has the parameters of the functions that it is for, which take them by name too.
def _host_bytes(mem: Any, hostbuf: Any, *rest: Any, **others: Any) -> int:
    return int(hostbuf.nbytes if hasattr(hostbuf, "nbytes") else memoryview(hostbuf).nbytes)


def _copied_bytes(src: Any, dst: Any, byte_count: int = -1, *rest: Any, **others: Any) -> int:
    return int(min(src.size, dst.size) if byte_count < 0 else byte_count)


def _region_bytes(at: int, image: tuple[int, str] | None = None) -> Callable[..., int]:
    """From the position of `region` after the queue, and the position and name of the image."""

    def measure(*arguments: Any, **named: Any) -> int:
        def given(position: int, name: str) -> Any:
            return arguments[position] if position < len(arguments) else named[name]

        unit: int = given(*image).get_image_info(_TEXEL) if image else 1
        return unit * prod(map(int, given(at, "region")))

    return measure


# `enqueue_copy` looks these up at each call, so one that was imported by name is seen too.
_TRANSFERS: dict[str, tuple[str, Callable[..., int]]] = {
    "write_buffer": (UPLOAD, _host_bytes),
    "read_buffer": (DOWNLOAD, _host_bytes),
    "copy_buffer": (COPY, _copied_bytes),
    "write_buffer_rect": (UPLOAD, _region_bytes(4)),
    "read_buffer_rect": (DOWNLOAD, _region_bytes(4)),
    "copy_buffer_rect": (COPY, _region_bytes(4)),
    "write_image": (UPLOAD, _region_bytes(2, (0, "mem"))),
    "read_image": (DOWNLOAD, _region_bytes(2, (0, "mem"))),
    "copy_image": (COPY, _region_bytes(4, (0, "src"))),
    "copy_image_to_buffer": (COPY, _region_bytes(3, (0, "src"))),
    "copy_buffer_to_image": (COPY, _region_bytes(4, (1, "dest"))),
}


def _watch_transfers() -> None:
    for name, (direction, measure) in _TRANSFERS.items():
        _transfers.wrap(_driver, f"_enqueue_{name}", _moving(direction, measure))
    if hasattr(_driver, "_enqueue_svm_memcpy"):
        _transfers.wrap(_driver, "_enqueue_svm_memcpy", _moving_svm)


def _moving(direction: str, measure: Callable[..., int]) -> Callable[[Any], Any]:
    def make(inner: Any) -> Any:
        def enqueue(queue: Any, *arguments: Any, **named: Any) -> Any:
            event = inner(queue, *arguments, **named)
            if _movers and not _is_ours():
                nbytes = measure(*arguments, **named)
                for observer in _movers:
                    observer.moved(queue.context, direction, nbytes)
            return event

        return enqueue

    return make


def _moving_svm(inner: Any) -> Any:
    def enqueue(queue: Any, blocking: Any, target: Any, source: Any, **named: Any) -> Any:
        event = inner(queue, blocking, target, source, **named)
        if _movers and not _is_ours():
            to_host, from_host = _is_host(target), _is_host(source)
            direction = COPY if to_host == from_host else DOWNLOAD if to_host else UPLOAD
            given = named.get("byte_count")
            nbytes = min(target.size or 0, source.size or 0) if given is None else int(given)
            for observer in _movers:
                observer.moved(queue.context, direction, nbytes)
        return event

    return enqueue


def _is_host(pointer: Any) -> bool:
    """`enqueue_copy` dresses an ordinary array as SVM."""
    memory = getattr(pointer, "mem", pointer)
    while getattr(memory, "base", None) is not None:
        memory = memory.base
    return not isinstance(memory, _driver.SVMPointer)
