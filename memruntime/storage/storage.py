"""A Storage is one array of bytes. A view is a layout over it, and an Access is one use of a view."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any

import pyopencl as cl
from numpy.typing import DTypeLike

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.device.formats import Format
from memruntime.errors import ArgumentError, StateError
from memruntime.layout.layout import Layout, is_dense, layout_of
from memruntime.layout.scopes import GLOBAL
from memruntime.layout.strides import ShapeLike
from memruntime.storage.coherence import Tracker
from memruntime.storage.mirrors import Claim, Mirror

if TYPE_CHECKING:
    from memruntime.storage.allocator import Allocator
    from memruntime.tensor import Tensor

_RELEASED = "this Storage was released; allocate a new one, or release it after its last use"


class Storage:
    """Device memory from an allocator. It returns to the pool when its last user goes."""

    # A plain Storage has `_block`. At its first image or export, `_tracker` takes that over.
    __slots__ = ("_block", "_tracker", "allocator", "nbytes")

    _can_stand_alone = True  # its bytes are no part of another Storage

    def __init__(
        self, allocator: Allocator, nbytes: int, block: Block | None, tracker: Tracker | None = None
    ) -> None:
        self._block = block
        self.allocator = allocator
        self._tracker = tracker
        self.nbytes = nbytes

    def __del__(self) -> None:
        try:
            block, self._block = self._block, None  # another finaliser may still come to use us
            if block is not None:
                self.allocator.give(block)
        except AttributeError:  # interrupted in __init__
            pass

    def view(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        scope: str = GLOBAL,
        offset: int = 0,
        normalized: bool = False,
    ) -> Tensor:
        """A dense, C-ordered view that starts `offset` bytes in."""
        return self.view_as(layout_of(shape, dtype, scope, offset, normalized))

    def view_as(self, layout: Layout) -> Tensor:
        """A view with this layout, which for a texture must be dense."""
        allocator = self.allocator
        self._check_usable()
        if layout.stop > self.nbytes or layout.start < 0:
            raise ArgumentError(
                f"a view of shape {layout.shape} and dtype {layout.dtype} at offset {layout.offset} "
                f"needs {layout.stop} bytes, past the end of this Storage of {self.nbytes}; "
                "allocate more, or shrink the view"
            )
        if layout.scope != GLOBAL and not is_dense(layout):
            raise ArgumentError(
                "a new texture view is dense and aligned; make one, and then slice it"
            )
        claim = None
        try:
            if layout.scope != GLOBAL:
                format = allocator.texture_format(layout)
                if layout.size:
                    with allocator.device.lock:
                        claim = self._tracked().mirror(format, layout.offset, *layout.extent)
            elif self._tracker is not None and layout.size:
                with allocator.device.lock:
                    self._tracker.need_block()
        except cl.Error as error:
            raise driver.translate(error) from error
        return allocator.make_view(self, layout, claim)

    def release(self) -> None:
        """Give the memory back now, or when the last exported handle goes. Later use raises."""
        block, self._block, self._tracker = self._block, None, None
        if block is not None:
            self.allocator.give(block)

    @property
    def released(self) -> bool:
        return self._block is None and (self._tracker is None or self._tracker.dead)

    def __enter__(self) -> Storage:
        self._check_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> Any:
        raise ArgumentError("a Storage cannot be pickled or copied; pickle a view of it")

    def __repr__(self) -> str:
        state = ", released" if self.released else ""
        return f"Storage(nbytes={self.nbytes}, device={self.allocator.device.name!r}{state})"

    def _check_usable(self) -> None:
        self.allocator.device.check_open()
        if self._block is None and (self._tracker is None or self._tracker.dead):
            raise StateError(_RELEASED)

    def _tracked(self) -> Tracker:
        """Call with the device's lock held."""
        if self._tracker is None:
            self._check_usable()
            tracker = Tracker(self.allocator, self.nbytes, None)
            self._tracker = tracker
            tracker.block, self._block = self._block, None
        return self._tracker

    def _shares_memory_with(self, other: Storage) -> bool:
        """Adopting one `cl.Buffer` twice gives two Storages of the same bytes."""
        return self is other or (self._tracker is not None and self._tracker is other._tracker)


class View:
    """What the transfer code needs of a tensor. `_claim` is the image that it was derived from."""

    __slots__ = ("__weakref__", "_claim", "layout", "storage")

    def __init__(self, storage: Storage, layout: Layout, claim: Claim | None = None) -> None:
        self.storage = storage
        self.layout = layout
        self._claim = claim

    def _own_image(self) -> Mirror | None:
        """The mirror that is exactly this view as an image, if there is one."""
        if self._claim is None:
            return None
        mirror, layout = self._claim.mirror, self.layout
        if layout is mirror.own_layout:
            return mirror
        format: Format = mirror.format
        exact = (
            layout.contiguous
            and layout.start == mirror.start
            and layout.folded() == (*mirror.whole[2:], format.channels)
            and layout.dtype == format.dtype
            and layout.normalized == format.normalized
        )
        if not exact:
            return None
        mirror.own_layout = layout
        return mirror

    def _lone_image(self) -> Mirror | None:
        """The image, if it is all the memory there is. With the lock held, it needs no `Access`."""
        tracker = self.storage._tracker
        if tracker is None or tracker.block or tracker.exposures or tracker.mapped or tracker.dead:
            return None
        return tracker.home


READ, UPDATE, REPLACE = 0, 1, 2  # a kernel's write may be partial, a copy's is not
EITHER, BUFFER, IMAGE = 0, 1, 2


class Access:
    """Brackets one command's use of a non-empty view. Inside, use `mirror` if set, and else `block`."""

    __slots__ = ("_intent", "_side", "_tracker", "_view", "block", "mirror")

    block: Block
    mirror: Mirror | None

    def __init__(self, view: View, intent: int, side: int = EITHER) -> None:
        self._view = view
        self._intent = intent
        self._side = side

    def __enter__(self) -> Access:
        storage = self._view.storage
        device = storage.allocator.device
        self.mirror, self._tracker = None, None
        device.lock.acquire()
        try:
            block = storage._block
            if block is not None and not device.refusal:
                self.block = block
                return self
            tracker = storage._tracker
            if tracker is None or tracker.dead or device.refusal:
                storage._check_usable()
                tracker = storage._tracked()
            if self._intent and tracker.read_only:
                raise StateError("this adopted memory is READ_ONLY; write to a .copy() of it")
            tracker.begin()
            self._tracker = tracker
            self._prepare(tracker)
        except BaseException:
            self._leave(device.lock)
            raise
        return self

    def _prepare(self, tracker: Tracker) -> None:
        layout, claim = self._view.layout, self._view._claim
        mirror = None if claim is None or self._side == BUFFER else claim.mirror
        replace = self._intent == REPLACE and layout.stop - layout.start == layout.nbytes
        if mirror is not None and self._side == EITHER and not mirror.dirty:
            # The buffer is as fresh. But a texture that is replaced whole is next used as an image.
            whole = replace and layout.nbytes == mirror.stop - mirror.start
            if not whole or mirror.aliased:
                mirror = None
        self.mirror = mirror
        if mirror is None:
            self.block = tracker.block or tracker.need_block()
        if mirror is None or not mirror.dirty:
            tracker.prepare(layout.start, layout.stop, mirror, self._intent != READ, replace)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        tracker: Tracker | None = self._tracker
        try:
            if self._intent and tracker is not None and tracker.block is not None:
                layout = self._view.layout
                note = tracker.wrote if kind is None else tracker.abandon
                note(layout.start, layout.stop, self.mirror)
        finally:
            self._leave(self._view.storage.allocator.device.lock)

    def _leave(self, lock: Any) -> None:
        tracker: Tracker | None = self._tracker
        self._tracker = None
        try:
            if tracker is not None:
                tracker.end()
        finally:
            lock.release()
