"""Where pyopencl's calls turn to the pool and to the fast transfers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import pyopencl as cl
import pyopencl.array

from memruntime.dropin import transfers, watching
from memruntime.dropin.pool import Pool
from memruntime.dropin.queues import Queue
from memruntime.dropin.transfers import ImageCall, Link
from memruntime.interop.hooks import keeping_under_maps
from memruntime.interop.patches import Patches

_driver: Any = cl._cl
_COPY_HOST_PTR = int(cl.mem_flags.COPY_HOST_PTR)
_KERNEL_ACCESS = cl.mem_flags.READ_WRITE | cl.mem_flags.READ_ONLY | cl.mem_flags.WRITE_ONLY


class Installed(Protocol):
    active: bool
    observer: watching.Observer

    def queue(self, queue: Any) -> Queue | None: ...

    def pool(self, owner: Any) -> Pool | None: ...

    def link(self, owner: Any) -> Link | None: ...

    def context_made(self, context: Any) -> None: ...

    def user_event_made(self, context: Any) -> None: ...


def hook(installed: Installed) -> Patches:
    patches, least = Patches(), transfers.least_bytes()
    wrap = patches.wrap
    for cls, told in ((cl.CommandQueue, installed.queue), (cl.Context, installed.context_made)):
        wrap(cls, "__init__", partial(_telling_of_self, told))
        wrap(cls, "from_int_ptr", partial(_telling_of_result, told))
    wrap(cl.UserEvent, "__init__", partial(_user_event, installed))
    wrap(cl.MemoryObjectHolder, "int_ptr", _noting_address)
    wrap(pyopencl.array.Array, "__init__", partial(_pooled_array, installed))
    wrap(pyopencl.array.Array, "_get", partial(_pooled_result, installed, least))
    if hasattr(pyopencl.array, "warn"):
        wrap(pyopencl.array, "warn", _warning_past_hooks)
    for name, inward in (("write", True), ("read", False)):
        for kind, fast in (("buffer", _buffer_transfer), ("image", _image_transfer)):
            wrap(_driver, f"_enqueue_{name}_{kind}", partial(fast, installed, least, inward), True)
    wrap(cl.NannyEvent, "get_profiling_info", transfers.whole_profile)
    wrap(cl.Buffer, "__init__", partial(_filled_buffer, installed, least), True)
    wrap(cl, "enqueue_map_buffer", keeping_under_maps)
    wrap(cl, "create_image", partial(_filled_image, installed, least))
    wrap(cl.MemoryObjectHolder, "flags", _flags_as_given)
    wrap(cl.MemoryObjectHolder, "get_info", _info_as_given)
    # A GPU's driver finds the memory for a buffer only at the first command on it.
    for module in _driver, cl:
        for name in [name for name in vars(_driver) if name.lstrip("_").startswith("enqueue_")]:
            if _takes_memory(name) and hasattr(module, name):
                wrap(module, name, partial(_with_room, installed.observer), True)
    return patches


def _takes_memory(name: str) -> bool:
    return name.endswith(("buffer", "image", "rect", "kernel", "objects"))


def _with_room(observer: watching.Observer, inner: Any) -> Any:
    def enqueue(*arguments: Any, **named: Any) -> Any:
        try:
            return inner(*arguments, **named)
        except cl.Error as error:
            return observer.refused(error, partial(inner, *arguments, **named))

    return enqueue


def _warning_past_hooks(inner: Any) -> Any:
    """Filters, and the rule that shows a warning once, go by the line that it names."""

    def warn(message: Any, category: Any = None, stacklevel: int = 1, **named: Any) -> None:
        frame: Any = sys._getframe(1)
        hidden, left = 1, stacklevel - 1
        while left > 0 and (frame := frame.f_back) is not None:
            if frame.f_globals is globals():
                hidden += 1
            else:
                left -= 1
        inner(message, category, stacklevel + hidden, **named)

    return warn


def _telling_of_self(told: Callable[[Any], object], inner: Any) -> Any:
    def init(self: Any, *arguments: Any, **named: Any) -> None:
        inner(self, *arguments, **named)
        told(self)

    return init


def _user_event(installed: Installed, inner: Any) -> Any:
    def init(self: Any, context: Any) -> None:
        inner(self, context)
        installed.user_event_made(context)

    return init


def _telling_of_result(told: Callable[[Any], object], inner: Any) -> Any:
    def make(*arguments: Any, **named: Any) -> Any:
        told(made := inner(*arguments, **named))
        return made

    return make


def _noting_address(inner: Any) -> Any:
    def int_ptr(self: Any) -> Any:
        if loan := getattr(self, "memruntime_loan", None):
            loan.shown = True
        return inner.fget(self)

    return property(int_ptr)


def _pooled_array(installed: Installed, inner: Any) -> Any:
    observers = watching.observers()

    def init(
        self: Any,
        cq: Any,
        shape: Any,
        dtype: Any,
        order: Any = "C",
        allocator: Any = None,
        data: Any = None,
        offset: Any = 0,
        strides: Any = None,
        events: Any = None,
        _flags: Any = None,
        _fast: Any = False,
        _size: Any = None,
        _context: Any = None,
        _queue: Any = None,
    ) -> None:
        pool = None
        if allocator is None and data is None:
            pool = installed.pool((_queue or _context) if cq is None else cq)
            allocator = pool and pool.lend
        inner(
            self, cq, shape, dtype, order, allocator, data, offset, strides, events,
            _flags, _fast, _size, _context, _queue,
        )  # fmt: skip
        if pool is not None:
            self.allocator = None
            if len(observers) > 1 and self.nbytes:
                others = [each for each in observers if each is not installed.observer]
                memory = watching.BUFFER, self.nbytes, pool.context, pool.books
                watching.announce(self.base_data, *memory, told=others)

    return init


def _pooled_result(installed: Installed, least: int, inner: Any) -> Any:
    """Most of the time of a large `get` goes to the first touch of a new array's pages."""

    def get(self: Any, queue: Any = None, ary: Any = None, async_: Any = False) -> Any:
        if self.nbytes >= least and ary is None and not async_ and self.flags.forc:
            link = installed.link(queue or self.queue)
            if link is not None and self.nbytes >= link.paths.large_bytes:
                if self.flags.c_contiguous:
                    ary = link.result(self.shape, self.dtype)
                else:
                    ary = link.result(self.shape[::-1], self.dtype).T
                if ary.strides == self.strides:
                    ary, event = inner(self, queue, ary)
                    event.wait()  # or it would hold the result for as long as the array holds it
                    return ary, event
                ary = None
        return inner(self, queue, ary, async_)

    return get


def _buffer_transfer(installed: Installed, least: int, inward: bool, inner: Any) -> Any:
    offset = "dst_offset" if inward else "src_offset"
    understood = {offset, "wait_for", "is_blocking"}

    def enqueue(queue: Any, mem: Any, hostbuf: Any, *rest: Any, **named: Any) -> Any:
        if getattr(hostbuf, "nbytes", 0) >= least and not rest and _is_plain(named, understood):
            link = _link_for(installed, queue)
            at, wait_for = named.get(offset, 0), named.get("wait_for")
            if link and (
                event := link.with_buffer(inner, queue, mem, hostbuf, at, wait_for, inward)
            ):
                return event
        return inner(queue, mem, hostbuf, *rest, **named)

    return enqueue


def _image_transfer(installed: Installed, least: int, inward: bool, inner: Any) -> Any:
    understood = {"row_pitch", "slice_pitch", "wait_for", "is_blocking"}

    def enqueue(
        queue: Any, mem: Any, origin: Any, region: Any, hostbuf: Any, *rest: Any, **named: Any
    ) -> Any:
        if getattr(hostbuf, "nbytes", 0) >= least and not rest and _is_plain(named, understood):
            link = _link_for(installed, queue)
            pitches = named.get("row_pitch", 0), named.get("slice_pitch", 0)
            call = ImageCall(origin, region, pitches, named.get("wait_for"))
            if link and (event := link.with_image(inner, queue, mem, call, hostbuf, inward)):
                return event
        return inner(queue, mem, origin, region, hostbuf, *rest, **named)

    return enqueue


def _is_plain(named: dict[str, Any], understood: set[str]) -> bool:
    return named.keys() <= understood and named.get("is_blocking", True) is True


def _link_for(installed: Installed, queue: Any) -> Link | None:
    known = installed.queue(queue)
    return installed.link(queue) if known is not None and known.in_order else None


def _filling_link(installed: Installed, context: Any, flags: Any, host: Any) -> Link | None:
    """For memory that is made with `COPY_HOST_PTR`, if it is faster to make it and then fill it."""
    if not isinstance(flags, int) or flags & ~_KERNEL_ACCESS != _COPY_HOST_PTR:
        return None
    if not isinstance(context, cl.Context) or context.num_devices != 1:
        return None
    link, data = installed.link(context), transfers.bytes_of(host, True)
    return link if link is not None and data is not None and link.stages(data) else None


def _filled_buffer(installed: Installed, least: int, inner: Any) -> Any:
    def init(
        self: Any, context: Any, flags: Any, size: Any = 0, hostbuf: Any = None, **more: Any
    ) -> None:
        if hostbuf is not None and getattr(hostbuf, "nbytes", 0) >= least and not more:
            link = _filling_link(installed, context, flags, hostbuf)
            if link is not None and size in (0, hostbuf.nbytes):
                inner(self, context, flags & ~_COPY_HOST_PTR, hostbuf.nbytes)
                link.fill(self, hostbuf)
                self.memruntime_flags = flags
                return
        inner(self, context, flags, size, hostbuf, **more)

    return init


def _filled_image(installed: Installed, least: int, inner: Any) -> Any:
    def create_image(
        context: Any,
        flags: Any,
        format: Any,
        shape: Any = None,
        pitches: Any = None,
        hostbuf: Any = None,
        is_array: Any = False,
        buffer: Any = None,
    ) -> Any:
        if getattr(hostbuf, "nbytes", 0) >= least and not is_array and buffer is None:
            link = _filling_link(installed, context, flags, hostbuf)
            if link is not None and transfers.fills_exactly(hostbuf, format, shape, pitches):
                image = inner(context, flags & ~_COPY_HOST_PTR, format, shape)
                _driver._enqueue_write_image(link.queue, image, (0, 0, 0), shape, hostbuf).wait()
                image.memruntime_flags = flags
                return image
        return inner(context, flags, format, shape, pitches, hostbuf, is_array, buffer)

    return create_image


def _flags_as_given(inner: Any) -> Any:
    return property(lambda self: getattr(self, "memruntime_flags", None) or inner.fget(self))


def _info_as_given(inner: Any) -> Any:
    def get_info(self: Any, name: Any) -> Any:
        return self.flags if name == cl.mem_info.FLAGS else inner(self, name)

    return get_info
