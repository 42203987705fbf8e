"""Telling a buffer's lease of the queues on which pyopencl's arrays use it.

An array names a queue, but each operation can be given another, of which its operands never hear.
So the calls that arrays are built on are watched too. Like `hooks`, this begins with the first loan.
"""

import functools
from typing import Any

import pyopencl as cl

from memruntime.interop.patches import Patches

_driver: Any = cl._cl
_LEASE = "memruntime_lease"
_BUFFER, _ARRAY = 1, 2
_CLASSES_KEPT = 256


@functools.cache
def watch() -> Patches:
    import pyopencl.array

    array: Any = pyopencl.array.Array
    array.queue, array.base_data = _ObservedQueue(), _ObservedData()
    patches = Patches()
    patches.wrap(cl.Kernel, "__call__", functools.partial(_observing, 1))
    patches.wrap(cl, "enqueue_map_buffer", functools.partial(_observing, 0))
    for name in [
        name for name in vars(_driver) if name.startswith("_enqueue") and "buffer" in name
    ]:
        patches.wrap(_driver, name, functools.partial(_observing, 0))
    return patches


def unwatch() -> None:
    """Until the next loan, pyopencl's calls cost what they do without us: for a fair benchmark."""
    if watch.cache_info().currsize:
        watch().undo()
        watch.cache_clear()


class _Roles(dict[type, int]):
    """What an argument of each class is to us."""

    def __missing__(self, kind: type) -> int:
        import pyopencl.array

        is_array = issubclass(kind, pyopencl.array.Array)
        if len(self) > _CLASSES_KEPT:
            self.clear()
        return self.setdefault(kind, _ARRAY if is_array else _BUFFER * (kind is cl.Buffer))


def _observing(queue_at: int, inner: Any) -> Any:
    roles = _Roles()

    def enqueue(*args: Any, **named: Any) -> Any:
        queue = args[queue_at] if len(args) > queue_at else named.get("queue")
        unused: tuple[Any, ...] = ()
        for each in (*args, *named.values()) if named else args:
            if role := roles[type(each)]:
                lease = getattr(each.base_data if role == _ARRAY else each, _LEASE, None)
                if lease is None:
                    continue
                if queue is not lease.home_queue:
                    _use_on(lease, queue)
                elif lease.first_use is None:
                    unused += (lease,)
        event = inner(*args, **named)
        if unused and isinstance(event, cl.Event):
            # Not one that holds a host array.
            plain = event if type(event) is cl.Event else cl.Event.from_int_ptr(event.int_ptr)
            for lease in unused:
                lease.first_use = plain
        return event

    return enqueue


def _use_on(lease: Any, queue: Any) -> None:
    if isinstance(queue, cl.CommandQueue):
        lease.use_on(queue)


class _ObservedQueue:
    """With no `__get__`, reading the attribute costs what it did."""

    def __set__(self, array: Any, queue: Any) -> None:
        attributes = array.__dict__
        attributes["queue"] = queue
        if "base_data" in attributes:
            array.base_data = attributes["base_data"]


class _ObservedData:
    def __set__(self, array: Any, data: Any) -> None:
        attributes = array.__dict__
        attributes["base_data"] = data
        lease, queue = getattr(data, _LEASE, None), attributes.get("queue")
        if lease is not None and queue is not lease.home_queue:
            _use_on(lease, queue)
