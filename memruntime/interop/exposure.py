"""Keeping a Storage in step with memory that outside code can write at any time."""

import weakref
from functools import partial
from typing import Any

from memruntime.errors import ExportError
from memruntime.host import in_flight
from memruntime.layout.dtypes import BYTE
from memruntime.layout.layout import Layout, layout_of
from memruntime.layout.overlap import share_bytes
from memruntime.storage.replicas import Replicas
from memruntime.storage.runtime import Runtime
from memruntime.storage.storage import View
from memruntime.transfer.copying import copy

_ALREADY_OUT = (
    "these bytes are already exported as another buffer or image, and two raw handles cannot be "
    "kept in step; drop the other one, reach the bytes through it, or export a .copy()"
)


class Exposure:
    """Between commands, `block` alone holds these bytes. With `host`, they are also complete."""

    __slots__ = ("block", "host", "start", "stop", "users")

    in_place = True

    def __init__(self, block: Any, start: int, stop: int, host: bool) -> None:
        self.block, self.start, self.stop, self.host = block, start, stop, host
        self.users = 1

    def before(self, replicas: Replicas, layout: Layout) -> None:
        if replicas.images:  # only an interrupted command can have left this undone
            replicas.claim(self.block, self.start, self.stop)
        if self.host and replicas.host_memory:
            in_flight.wait_for_addresses(*replicas.host_memory, write=True)

    def after(self, replicas: Replicas, layout: Layout, wrote: bool) -> None:
        if replicas.images or replicas.host is not None:
            replicas.fetch(self.block, self.start, self.stop)
            replicas.claim(self.block, self.start, self.stop)
        if self.host:
            replicas.home.device.queue.finish()

    def end(self, replicas: Replicas) -> None:
        """One user fewer. A finaliser may call this."""
        self.users -= 1
        if not self.users:
            replicas.ended.append(self)


def expose(replicas: Replicas, block: Any, start: int, stop: int, host: bool = False) -> Exposure:
    """Inside a command on those bytes."""
    same = None
    for other in replicas.watchers.overlapping(start, stop):
        if isinstance(other, StandIn) and not share_bytes(other.view.layout, _span(start, stop)):
            continue
        if not isinstance(other, Exposure) or (other.users and other.block is not block):
            raise ExportError(_ALREADY_OUT)
        if (other.block, other.start, other.stop, other.host) == (block, start, stop, host):
            same = other
    if same is not None and same.users:
        same.users += 1
        return same
    exposure = Exposure(block, start, stop, host)
    exposure.after(replicas, None, False)  # type: ignore[arg-type]
    replicas.watchers.add(exposure)
    return exposure


def _span(start: int, stop: int) -> Layout:
    return layout_of(stop - start, BYTE, offset=start)


class StandIn:
    """A dense copy that is exported for a view which can have no handle of its own.

    It is copied back before each command on the view's bytes, and refreshed after each write.
    """

    in_place = False

    def __init__(self, replicas: Replicas, view: View, dense: View) -> None:
        self.start, self.stop = view.layout.start, view.layout.stop
        self._replicas, self.view, self._dense = replicas, view, dense
        self._runtime = view.storage.allocator.runtime
        self._copying = self.overdue = False
        for other in replicas.watchers.overlapping(self.start, self.stop):
            theirs = (
                other.view.layout if isinstance(other, StandIn) else _span(other.start, other.stop)
            )
            if share_bytes(theirs, view.layout):
                raise ExportError(_ALREADY_OUT)
        self._copy(dense, view, view.layout)
        self._own = dense.storage.replicated()
        known, key = self._runtime.stand_ins, id(self._own)
        known[key] = weakref.ref(self, partial(known.pop, key))
        replicas.watchers.add(self)

    def before(self, replicas: Replicas, layout: Layout) -> None:
        if not replicas.read_only:
            self._copy(self.view, self._dense, layout)

    def after(self, replicas: Replicas, layout: Layout, wrote: bool) -> None:
        if wrote:
            self._copy(self._dense, self.view, layout)

    def end(self) -> None:
        """Under a map it cannot be copied back, so that is left to `end_overdue`."""
        self.overdue = self._replicas.mapped or self._own.mapped
        if self.overdue:
            return
        try:
            self.before(self._replicas, self.view.layout)
        finally:
            self._replicas.watchers.discard(self)
            self._runtime.stand_ins.pop(id(self._own), None)

    def _copy(self, target: View, source: View, used: Layout) -> None:
        if not self._copying and share_bytes(used, self.view.layout):
            try:
                self._copying = True
                self._runtime.at_rest(copy, target, source)
            finally:
                self._copying = False


def end_overdue(runtime: Runtime) -> None:
    """Inside a command. The latest first, since it may stand in for an earlier one's copy."""
    for reference in reversed(runtime.stand_ins.copy().values()):
        if (stand_in := reference()) and stand_in.overdue:
            stand_in.end()
