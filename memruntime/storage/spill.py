"""Sending the Storages that were used least recently to host memory."""

import weakref
from collections import OrderedDict
from itertools import islice
from typing import Any

from memruntime.allocators.blocks import Block
from memruntime.device.releases import Releases
from memruntime.device.slabs import HostSlab
from memruntime.errors import OutOfMemoryError
from memruntime.layout.dtypes import Array
from memruntime.storage.hostpool import HostPool
from memruntime.storage.replicas import Replicas

Ref = weakref.ref[Replicas]

_FIRST_LOOK = 16  # Storages


class Spill:
    """A Storage keeps its host copy when it comes back, so that clean bytes are not copied again."""

    def __init__(self, pool: HostPool, releases: Releases) -> None:
        self.pool = pool
        self._releases = releases
        self._resident: OrderedDict[Ref, None] = OrderedDict()  # least recently used first
        self._on_host: dict[Ref, None] = {}
        self._dead: list[Ref] = []

    def touch(self, replicas: Replicas) -> None:
        while self._dead:
            self._resident.pop(dead := self._dead.pop(), None)
            self._on_host.pop(dead, None)
        try:
            self._resident.move_to_end(weakref.ref(replicas))
        except KeyError:
            self._resident[weakref.ref(replicas, self._dead.append)] = None

    def spilled_bytes(self, heap: object) -> int:
        """Those of an allocator's Storages that only the host has."""
        return sum(
            stop - start
            for ref in list(self._on_host)
            if (replicas := ref()) is not None and replicas.home is heap
            for start, stop, group in replicas.holders.runs
            if group == {replicas.host}
        )

    def can_free(self, nbytes: int, kept: set[Any]) -> bool:
        """Whether so many bytes can leave the device, with none of the `kept` replicas."""
        count, freed = _FIRST_LOOK, 0
        while freed < nbytes:
            oldest = [ref() for ref in list(islice(self._resident, count))]
            freed = sum(
                each.nbytes for each in oldest if each and each not in kept and _can_leave(each)
            )
            if len(oldest) < count:
                break
            count *= 4
        return min(freed, self.pool.spare) >= nbytes

    def evict_one(self, in_use: list[Any]) -> int | None:
        """The bytes that it freed on the device, or None if nothing can leave."""
        refusal = None
        for _ in range(len(self._resident)):
            if not self._resident:  # a copy's scratch has sent the others away
                break
            ref = next(iter(self._resident))
            replicas = ref()
            if replicas is None or replicas.dead:
                del self._resident[ref]
                continue
            if not _can_leave(replicas) or replicas in in_use:
                self._resident.move_to_end(ref)
                continue
            blocks, count = _blocks(replicas), len(in_use)
            try:
                in_use.append(replicas)  # its copy may need scratch, and so come back here
                self._evict(ref, replicas, blocks, in_use)
            except OutOfMemoryError as error:  # another may have its host memory already
                refusal = str(error)
                self._resident.move_to_end(ref)
                continue
            finally:
                del in_use[count:]
            return sum(block.size for block in blocks)
        if refusal is not None:
            raise OutOfMemoryError(refusal)
        return None

    def _evict(self, ref: Ref, replicas: Replicas, blocks: list[Any], in_use: list[Any]) -> None:
        if blocks:
            if replicas.host is None:
                replicas.host = host_block(self._room(replicas.nbytes, in_use))
            self._on_host[ref] = None
            replicas.fetch(replicas.host, 0, replicas.nbytes)
        for block in blocks:
            replicas.drop(block)
        del self._resident[ref]

    def drop_spare_copies(self, in_use: list[Any]) -> None:
        """Free the host copies that hold nothing which the device lacks."""
        for ref in list(self._on_host):
            replicas = ref()
            if replicas is not None and replicas.host is not None and replicas not in in_use:
                if any(group == {replicas.host} for *_, group in replicas.holders.runs):
                    continue
                replicas.drop(replicas.host)
            if replicas is None or replicas.host is None:
                del self._on_host[ref]

    def _room(self, nbytes: int, in_use: list[Any]) -> Array:
        try:
            return self.pool.take(nbytes)
        except OutOfMemoryError:
            self._releases.wait()  # for the uploads from memory that has been freed
            self.drop_spare_copies(in_use)
            return self.pool.take(nbytes)


def _blocks(replicas: Replicas) -> list[Any]:
    return [block for block in (replicas.buffer, *replicas.images.values()) if block]


def _can_leave(replicas: Replicas) -> bool:
    replicas.forget_ended()
    held = replicas.watchers.classes or replicas.mapped or replicas.dead
    return not (held or any(block.pins for block in _blocks(replicas)))


def host_block(data: Array) -> Block:
    return Block(data.nbytes, 0, data.nbytes, HostSlab(data), 0, data.nbytes)
