"""An allocator's state as plain data, which is saved as JSON.

Readers ignore keys that they do not know, so only a change of meaning needs a new version.
"""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from memruntime.allocators.blocks import SLAB_SPACING
from memruntime.allocators.history import NUMBER_COLUMNS, History, Moves, Recorder
from memruntime.allocators.pool import Pool
from memruntime.allocators.stats import Stats
from memruntime.allocators.traces import MAX_VALUE, write_trace
from memruntime.errors import FileError
from memruntime.files import write_whole

FORMAT = "memruntime-snapshot"
FORMAT_VERSION = 1

T = TypeVar("T")

_KINDS = {int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "a map"}
# Other figures are 0 in a file that lacks them.
_REQUIRED_STATS = (
    "requested_bytes",
    "reserved_bytes",
    "peak_requested_bytes",
    "peak_reserved_bytes",
    "allocations",
    "driver_allocations",
)


@dataclass(frozen=True)
class BlockState:
    offset: int
    size: int
    requested: int  # 0 for the library's own use
    name: str
    site: str


@dataclass(frozen=True)
class SlabState:
    size: int
    image: bool
    blocks: list[BlockState]  # by offset


@dataclass(frozen=True, eq=False)
class Snapshot:
    device: str
    allocator: str
    limit: int | None
    stats: Stats
    traffic: dict[str, int]
    slabs: list[SlabState]
    history: History | None


def observe(
    pool: Pool, stats: Stats, device: str, traffic: dict[str, int], recorder: Recorder | None
) -> Snapshot:
    slabs, blocks = pool.contents()
    history = None if recorder is None else recorder.history()
    sites: dict[tuple[int, int], str] = {}
    if history is not None:
        now = history.stays_at(history.end - 1)
        for row, number, offset in zip(now.row, now.slab, now.offset, strict=True):
            sites[number, offset] = history.sites[history.site[row]]
    states = {slab: SlabState(slab.size, slab.is_image, []) for slab in slabs}
    for block in sorted(blocks, key=lambda block: block.offset):
        if block.slab in states:
            site = sites.get((block.slab.address // SLAB_SPACING, block.offset), "")
            state = BlockState(block.offset, block.size, block.charged, str(block.name or ""), site)
            states[block.slab].blocks.append(state)
    limit = pool.budget.limit
    return Snapshot(device, pool.kind, limit, stats, traffic, list(states.values()), history)


def capture(
    pool: Pool, stats: Stats, device: str, traffic: dict[str, int], recorder: Recorder | None
) -> dict[str, Any]:
    snapshot = observe(pool, stats, device, traffic, recorder)
    data = dataclasses.asdict(dataclasses.replace(snapshot, history=None))
    if snapshot.history is not None:
        moves = _plain(snapshot.history.moves._asdict())
        data["history"] = _plain(vars(snapshot.history)) | {"moves": moves}
    return {"format": FORMAT, "version": FORMAT_VERSION, **data}


def _plain(columns: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in columns.items()
    }


def save(snapshot: dict[str, Any], path: str | os.PathLike[str]) -> None:
    write_whole(path, (json.dumps(snapshot) + "\n").encode())


def save_trace(recorder: Recorder, path: str | os.PathLike[str]) -> None:
    write_trace(path, recorder.history().as_trace())


def load(path: str | os.PathLike[str]) -> Snapshot:
    """Read and check a snapshot. Any fault is a FileError of one line."""
    name = os.fspath(path)
    try:
        content = Path(path).read_bytes()
        if not content.strip():
            raise FileError(f"{name}, row 1: the file is empty")
        return _parse(json.loads(content))
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"{name}: cannot read: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise FileError(
            f"{name}, row {error.lineno}: the JSON is cut short or malformed at column "
            f"{error.colno} ({error.msg}); save the snapshot again"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name}: not a usable snapshot: {error}") from None


def _parse(data: Any) -> Snapshot:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"; save one with allocator.snapshot(path)')
    version = _get(data, "version", int)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"its format is version {version}, and this release reads version {FORMAT_VERSION}; "
            "upgrade memruntime"
        )
    stats, traffic = _get(data, "stats", dict), _get(data, "traffic", dict)
    figures = {
        field.name: _get(stats, field.name, int, "stats.")
        for field in dataclasses.fields(Stats)
        if field.name in stats or field.name in _REQUIRED_STATS
    }
    slabs = _items(data, "slabs", dict)
    return Snapshot(
        device=_get(data, "device", str),
        allocator=_get(data, "allocator", str),
        limit=None if data.get("limit") is None else _get(data, "limit", int),
        stats=Stats(**figures),
        traffic={name: _get(traffic, name, int, "traffic.") for name in traffic},
        slabs=[_slab(slab, f"slabs[{index}].") for index, slab in enumerate(slabs)],
        history=None if data.get("history") is None else _history(_get(data, "history", dict)),
    )


def _slab(data: dict[str, Any], where: str) -> SlabState:
    slab = SlabState(_get(data, "size", int, where), _get(data, "image", bool, where), [])
    free_from = 0
    for index, entry in enumerate(_items(data, "blocks", dict, where)):
        place = f"{where}blocks[{index}]"
        block = BlockState(
            offset=_get(entry, "offset", int, f"{place}."),
            size=_get(entry, "size", int, f"{place}."),
            requested=_get(entry, "requested", int, f"{place}."),
            name=_get(entry, "name", str, f"{place}."),
            site=_get(entry, "site", str, f"{place}."),
        )
        if not free_from <= block.offset <= slab.size - block.size:
            raise ValueError(f"{place} overlaps the block before it, or lies outside its slab")
        free_from = block.offset + block.size
        slab.blocks.append(block)
    return slab


def _history(data: dict[str, Any]) -> History:
    columns = {
        name: np.array(_items(data, name, int, "history."), np.int64) for name in NUMBER_COLUMNS
    }
    history = History(
        end=_get(data, "end", int, "history."),
        sites=_items(data, "sites", str, "history."),
        names=_items(data, "names", str, "history."),
        moves=_moves(_get(data, "moves", dict, "history.") if "moves" in data else None),
        **columns,
    )
    if {len(column) for column in columns.values()} != {len(history.names)}:
        raise ValueError("the columns of history differ in length")
    faults = {
        "upper must be greater than lower": history.upper <= history.lower,
        "upper is past the end": history.upper > history.end,
        "the block lies outside its slab": history.offset > history.slab_size - history.size,
        "its site is not among the sites": history.site >= len(history.sites),
    }
    for cause, wrong in faults.items():
        if wrong.any():
            raise ValueError(f"block {wrong.argmax()} of history: {cause}")
    _check_moves(history)
    return history


def _moves(data: dict[str, Any] | None) -> Moves:
    """A file from before blocks could move has none."""
    columns = [
        [] if data is None else _items(data, name, int, "history.moves.") for name in Moves._fields
    ]
    if len({len(column) for column in columns}) > 1:
        raise ValueError("the columns of history.moves differ in length")
    return Moves(*np.array(columns, np.int64))


def _check_moves(history: History) -> None:
    moves, row = history.moves, history.moves.row
    if (row >= len(history)).any():
        raise ValueError(f"move {row.argmax()} of history: its block is not among the blocks")
    faults = {
        "its block is not live": (moves.time <= history.lower[row])
        | (moves.time >= history.upper[row]),
        "the block lies outside its slab": moves.offset > moves.slab_size - history.size[row],
    }
    for cause, wrong in faults.items():
        if wrong.any():
            raise ValueError(f"move {wrong.argmax()} of history: {cause}")


def _get(data: dict[str, Any], key: str, kind: type[T], where: str = "") -> T:
    if key not in data:
        raise ValueError(f"{where}{key} is missing")
    value: T = data[key]
    if fault := _fault(value, kind):
        raise ValueError(f"{where}{key} {fault}")
    return value


def _items(data: dict[str, Any], key: str, kind: type[T], where: str = "") -> list[T]:
    items: list[T] = _get(data, key, list, where)
    for index, item in enumerate(items):
        if fault := _fault(item, kind):
            raise ValueError(f"{where}{key}[{index}] {fault}")
    return items


def _fault(value: Any, kind: type) -> str | None:
    if type(value) is not kind:
        return f"must be {_KINDS[kind]}, not {json.dumps(value)[:40]}"
    if isinstance(value, int) and not 0 <= value <= MAX_VALUE:
        return f"is negative ({value})" if value < 0 else "is too large"
    return None
