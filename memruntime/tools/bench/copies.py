"""Rows for dense copies on the device: the explicit ones, and those that keep views in step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from memruntime.layout.scopes import GLOBAL, VOLUME
from memruntime.tools.bench.loads import (
    KIB,
    MIB,
    ODD_BYTES,
    RGB_4K,
    TEXTURE,
    Load,
    kind_of,
    rgba,
    vector,
    volume,
)
from memruntime.tools.bench.peers import Peer
from memruntime.tools.bench.plain import Job
from memruntime.tools.bench.rows import Contest, Row, Way, ways_into
from memruntime.tools.bench.targets import share_of_limit
from memruntime.tools.bench.workbench import Series, Workbench
from memruntime.transfer.copying import copy


def view_to_view(from_scope: str, to_scope: str, bench: Workbench, load: Load) -> Contest:
    host, start, end = bench.data(load), load.in_scope(from_scope), load.in_scope(to_scope)
    source, destination = bench.holding(start, host), bench.empty(end)
    memory, plain_source = bench.plain.empty(end), bench.plain.holding(start, host)

    def peer_way(peer: Peer) -> Way:
        return peer.assignment(peer.blank(load), peer.upload(host))

    return Contest(
        host,
        Way.into(destination, lambda: copy(destination, source)),
        ways_into(memory, bench.plain.copies(memory, plain_source)),
        bench.copy_limit(load.nbytes) if load.is_texture else None,
        None if load.is_texture else peer_way,
        load.nbytes,
    )


def sync(written_scope: str, read_scope: str, bench: Workbench, load: Load) -> Contest:
    """A kernel writes one view and the next reads the other. Both are tiny, so the sync is timed."""
    host, plain, queue = bench.data(load), bench.plain, bench.queue
    values, (height, width, _), corners = (
        Series(map(float, range(1, 999))),
        load.shape,
        Load("", (2, 4)),
    )
    names = f"mark_{kind_of(written_scope)}", f"probe_{kind_of(read_scope)}"

    storage, out = bench.manager.allocator().alloc(load.nbytes), bench.empty(corners)
    written, read = (storage.view(load.shape, load.dtype, s) for s in (written_scope, read_scope))
    written.copy_from(host)
    mark, probe = (getattr(bench.program, name) for name in names)

    def ours() -> Any:
        mark(1, written, values.next())
        probe(1, read, out, width, height)
        return out

    plain_written = plain.holding(load.in_scope(written_scope), host)
    plain_read, plain_out = plain.empty(load.in_scope(read_scope)), plain.empty(corners)
    plain_mark = plain.kernel(names[0], np.float32)
    plain_probe = plain.kernel(names[1], np.int32, np.int32)

    def theirs(bring_up_to_date: Job) -> Any:
        plain_mark(queue, (1,), None, plain_written.memory, values.next())
        bring_up_to_date()
        plain_probe(queue, (1,), None, plain_read.memory, plain_out.memory, width, height)
        return plain_out

    return Contest(
        lambda: np.array([[values.latest] * 4, host[-1, -1]], np.float32),
        Way(ours),
        {
            name: Way(functools.partial(theirs, job))
            for name, job in plain.copies(plain_read, plain_written).items()
        },
        bench.copy_limit(load.nbytes),
        moved_bytes=load.nbytes,
    )


def _between(
    prefix: str, job: Callable[..., Contest], start: str, end: str, loads: dict[Load, Any]
) -> list[Row]:
    name, build = f"{prefix}/{kind_of(start)}-to-{kind_of(end)}", functools.partial(job, start, end)
    return [Row(f"{name}/{load.label}", build, load, targets) for load, targets in loads.items()]


_BUFFERS = dict.fromkeys([vector(64), ODD_BYTES, vector(256 * MIB)], ())
_SMALL, _LARGE = rgba(4 * KIB), rgba(256 * MIB)
_SYNCED = dict.fromkeys([_SMALL, rgba(64 * MIB)], ())
_WRITING, _READING = (share_of_limit(60),), (share_of_limit(85),)

ROWS = [
    *_between("copy", view_to_view, GLOBAL, GLOBAL, _BUFFERS),
    *_between("copy", view_to_view, GLOBAL, TEXTURE, {_SMALL: (), _LARGE: _WRITING, RGB_4K: ()}),
    *_between("copy", view_to_view, TEXTURE, GLOBAL, {_LARGE: _READING, RGB_4K: ()}),
    *_between("copy", view_to_view, TEXTURE, TEXTURE, {_LARGE: _WRITING}),
    *_between("copy", view_to_view, GLOBAL, VOLUME, {volume(16): (), volume(512): ()}),
    *_between("copy", view_to_view, VOLUME, GLOBAL, {volume(512): ()}),
    *_between("sync", sync, GLOBAL, TEXTURE, _SYNCED),
    *_between("sync", sync, TEXTURE, GLOBAL, _SYNCED),
]
