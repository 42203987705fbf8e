"""Telling a buffer's lease of the queues on which pyopencl's arrays use it.

An array names a queue, but each operation can be given another, of which its operands never hear.
So the calls that arrays are built on are watched too. Like `hooks`, this begins with the first loan.
"""

import functools
from typing import Any

import pyopencl as cl

from memruntime.interop.patches import Patches

_driver: Any = cl._cl
_NEVER_MEMORY = {int, float, tuple, list, type(None), cl.Kernel, cl.CommandQueue}


@functools.cache
def watch() -> Patches:
    import pyopencl.array

    array: Any = pyopencl.array.Array
    array.queue, array.base_data = _ObservedQueue(), _ObservedData()
    patches, observing = Patches(), functools.partial(_observing, array)
    patches.wrap(cl.Kernel, "__call__", functools.partial(observing, 1))
    patches.wrap(cl, "enqueue_map_buffer", functools.partial(observing, 0))
    for name in [
        name for name in vars(_driver) if name.startswith("_enqueue") and "buffer" in name
    ]:
        patches.wrap(_driver, name, functools.partial(observing, 0))
    return patches


def unwatch() -> None:
    """Until the next loan, pyopencl's calls cost what they do without us: for a fair benchmark."""
    if watch.cache_info().currsize:
        watch().undo()
        watch.cache_clear()


def _observing(array: Any, queue_at: int, inner: Any) -> Any:
    buffer_type = cl.Buffer

    def enqueue(*args: Any, **named: Any) -> Any:
        queue, unused = args[queue_at] if len(args) > queue_at else named.get("queue"), []
        for each in (*args, *named.values()) if named else args:
            if type(each) is not buffer_type:
                if type(each) in _NEVER_MEMORY or not isinstance(each, array):
                    continue
                each = each.base_data
            if (lease := _note(each, queue)) and lease.first_use is None:
                unused.append(lease)
        event = inner(*args, **named)
        if unused and isinstance(event, cl.Event):
            # Not one that holds a host array.
            plain = event if type(event) is cl.Event else cl.Event.from_int_ptr(event.int_ptr)
            for lease in unused:
                lease.first_use = plain
        return event

    return enqueue


def _note(buffer: Any, queue: Any) -> Any:
    """The buffer's lease, if it has one and this is its manager's queue."""
    lease = getattr(buffer, "memruntime_lease", None)
    if lease is None or queue is lease.storage.allocator.device.public_queue:
        return lease
    if isinstance(queue, cl.CommandQueue):
        lease.use_on(queue)
    return None


class _ObservedQueue:
    """With no `__get__`, reading the attribute costs what it did."""

    def __set__(self, array: Any, queue: Any) -> None:
        attributes = array.__dict__
        attributes["queue"] = queue
        if "base_data" in attributes:
            _note(attributes["base_data"], queue)


class _ObservedData:
    def __set__(self, array: Any, data: Any) -> None:
        attributes = array.__dict__
        attributes["base_data"] = data
        _note(data, attributes.get("queue"))
