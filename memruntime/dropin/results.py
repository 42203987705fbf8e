"""The host memory behind large results, of which only a little is kept once they are dropped."""

import mmap
import weakref
from collections import deque
from typing import Any

from memruntime.host import forking
from memruntime.layout.dtypes import Array
from memruntime.locking import if_free
from memruntime.storage.runtime import Runtime
from memruntime.storage.shortage import host_array

_KEPT, _RECENT = 4, 16  # room for so many idle results, each the largest of so many latest ones
_GRACE_BYTES = 64 << 20


class Results:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        self._most = _GRACE_BYTES
        self._idle: dict[int, int] = {}  # sizes, by the `id` of the pages

    def take(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """pyopencl keeps a shape as it was given, so it may hold NumPy's integers."""
        array = host_array(self._runtime, tuple(map(int, shape)), dtype, True)
        pages: object = array.base
        if isinstance(pages, mmap.mmap):
            self._sizes.append(len(pages))
            self._most = max(_KEPT * max(self._sizes), _GRACE_BYTES)
            self._idle.pop(id(pages), None)
            weakref.finalize(array, self._dropped, id(pages), len(pages)).atexit = False
        return array

    def trim(self) -> None:
        self._idle.clear()
        self._runtime.host.trim()

    def _dropped(self, key: int, nbytes: int) -> None:
        """Runs before the pool has these pages back. As a finaliser, it waits for no transfer."""
        if sum(self._idle.values()) + nbytes > self._most and not forking.inherited():
            if_free(self._runtime.lock, self.trim)
        self._idle[key] = nbytes
