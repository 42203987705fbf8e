"""An allocator's state as plain data, which is saved as JSON.

Readers ignore keys that they do not know, so only a change of meaning needs a new version.
"""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from memruntime.allocators.blocks import SLAB_SPACING
from memruntime.allocators.history import SIZE_CLASSES, Dropped, Earlier, History, Moves, Outline
from memruntime.allocators.inputs import read_json
from memruntime.allocators.ledger import NUMBER_COLUMNS, Transfers
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.pool import Pool
from memruntime.allocators.recorder import Recorder
from memruntime.allocators.stacks import Site
from memruntime.allocators.stats import Stats
from memruntime.allocators.traces import MAX_VALUE
from memruntime.errors import FileError
from memruntime.files import write_whole

FORMAT = "memruntime-snapshot"
FORMAT_VERSION = 1


_KINDS = {int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "a map"}
_SITE_TEXTS, _SITE_FRAMES = ("kind", "code", "caller"), ("above", "below")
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
    transfers: Transfers | None = None


def observe(
    pool: Pool, stats: Stats, device: str, traffic: dict[str, int], recorder: Recorder | None
) -> Snapshot:
    slabs, blocks = pool.contents()
    history = None if recorder is None else recorder.ledger.history()
    sites: dict[tuple[int, int], str] = {}
    if history is not None:
        now = history.stays_at(history.end - 1)
        for row, number, offset in zip(now.row, now.slab, now.offset, strict=True):
            sites[number, offset] = history.sites[history.site[row]].line
    states = {slab: SlabState(slab.size, slab.is_image, []) for slab in slabs}
    for block in sorted(blocks, key=lambda block: block.offset):
        if block.slab in states:
            site = sites.get((block.slab.address // SLAB_SPACING, block.offset), "")
            state = BlockState(block.offset, block.size, block.charged, str(block.name or ""), site)
            states[block.slab].blocks.append(state)
    log = None if recorder is None else recorder.transfers
    transfers = None if log is None else log.transfers()
    held = list(states.values())
    return Snapshot(device, pool.kind, pool.budget.limit, stats, traffic, held, history, transfers)


def slabs_at(history: History, time: int) -> list[SlabState]:
    """Those that held a block."""
    slabs: dict[int, SlabState] = {}
    stays = history.stays_at(time)
    order = np.argsort(stays.offset)
    order = order[history.size[stays.row[order]] > 0]
    places = (column[order] for column in (stays.row, stays.slab, stays.slab_size, stays.offset))
    columns = history.image, history.size, history.requested, history.site
    values = (*places, *(column[stays.row[order]] for column in columns))
    for row, slab, slab_size, offset, image, size, requested, site in np.stack(values, 1).tolist():
        if slab not in slabs:
            slabs[slab] = SlabState(slab_size, bool(image), [])
        block = BlockState(offset, size, requested, history.names[row], history.sites[site].line)
        slabs[slab].blocks.append(block)
    return list(slabs.values())


def as_data(snapshot: Snapshot) -> dict[str, Any]:
    data = dataclasses.asdict(dataclasses.replace(snapshot, history=None, transfers=None))
    if (history := snapshot.history) is not None:
        data["history"] = _plain(vars(history) | {"sites": ()}) | _plain_sites(history.sites)
    if (transfers := snapshot.transfers) is not None:
        recent = np.array(transfers.recent, np.int64).reshape(-1, len(_Recent._fields))
        data["transfers"] = _plain_sites(transfers.sites) | {
            "counts": transfers.counts,
            "bytes": transfers.nbytes,
            "recent": _plain(_Recent(*recent.T)),
        }
    return {"format": FORMAT, "version": FORMAT_VERSION, **data}


class _Recent(NamedTuple):
    ns: Ints
    site: Ints
    bytes: Ints


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _plain_sites(sites: Sequence[Site]) -> dict[str, Any]:
    stacks = [
        {name: getattr(site, name) for name in _SITE_TEXTS}
        | {name: list(getattr(site, name)) for name in _SITE_FRAMES}
        for site in sites
    ]
    return {"sites": [site.line for site in sites], "stacks": stacks}


def save(snapshot: dict[str, Any], path: str | os.PathLike[str]) -> None:
    write_whole(path, (json.dumps(snapshot) + "\n").encode())


def load(path: str | os.PathLike[str]) -> Snapshot:
    """Read and check a snapshot. Any fault is a FileError of one line."""
    return from_data(read_json(path), path)


def from_data(data: Any, path: str | os.PathLike[str]) -> Snapshot:
    try:
        return _parse(data)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{os.fspath(path)}: not a usable snapshot: {error}") from None


def _parse(data: Any) -> Snapshot:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(
            f'it lacks "format": "{FORMAT}"; save one with allocator.snapshot(path), or a trace '
            "of PyTorch's profiler with export_chrome_trace(path)"
        )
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
        transfers=_transfers(_get(data, "transfers", dict)) if data.get("transfers") else None,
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
    for side in ("lower", "upper"):  # a file from before the clock was read
        if f"ns_at_{side}" not in data:
            times = _items(data, side, int, "history.")
            data = data | {f"ns_at_{side}": [min(1000 * time, MAX_VALUE) for time in times]}
    columns = {
        name: np.array(_items(data, name, int, "history."), np.int64) for name in NUMBER_COLUMNS
    }
    sites = _sites(data, "history.")
    no_moves = Moves(*np.zeros((len(Moves._fields), 0), np.int64))  # before blocks could move
    history = History(
        end=_get(data, "end", int, "history."),
        sites=sites,
        names=_items(data, "names", str, "history."),
        moves=Moves(*_table(data, "moves", Moves, "history.")) if "moves" in data else no_moves,
        earlier=_earlier(data, len(sites)) if data.get("earlier") else None,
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


def _sites(data: dict[str, Any], where: str) -> list[Site]:
    lines = _items(data, "sites", str, where)
    if "stacks" not in data:
        return [Site(line) for line in lines]
    stacks = _items(data, "stacks", dict, where)
    if len(stacks) != len(lines):
        raise ValueError(f"{where}sites and {where}stacks differ in length")
    sites = []
    for index, (line, stack) in enumerate(zip(lines, stacks, strict=True)):
        place = f"{where}stacks[{index}]."
        kind, code, caller = (_get(stack, name, str, place) for name in _SITE_TEXTS)
        above, below = (tuple(_items(stack, name, str, place)) for name in _SITE_FRAMES)
        sites.append(Site(line, kind, code, caller, above, below))
    return sites


def _earlier(history: dict[str, Any], sites: int) -> Earlier:
    data, where = _get(history, "earlier", dict, "history."), "history.earlier."
    totals = _get(data, "dropped", dict, where)
    dropped = [_items(totals, name, int, f"{where}dropped.") for name in Dropped._fields]
    if list(map(len, dropped)) != [sites] * 2 + [len(SIZE_CLASSES)] * 2:
        raise ValueError(f"{where}dropped lacks a total for each site and each class of sizes")
    return Earlier(
        _get(data, "until", int, where),
        Outline(*_table(data, "outline", Outline, where)),
        Dropped(*(np.array(column, np.int64) for column in dropped)),
    )


def _transfers(data: dict[str, Any]) -> Transfers:
    sites = _sites(data, "transfers.")
    counts, nbytes = (_items(data, name, int, "transfers.") for name in ("counts", "bytes"))
    recent = _table(data, "recent", _Recent, "transfers.")
    if {len(counts), len(nbytes)} != {len(sites)} or (recent[1] >= len(sites)).any():
        raise ValueError("the columns of transfers do not match its sites")
    return Transfers(sites, counts, nbytes, list(zip(*recent.tolist(), strict=True)))


def _table(data: dict[str, Any], key: str, kind: Any, where: str) -> Ints:
    """A row for each field of a NamedTuple."""
    table = _get(data, key, dict, where)
    columns = [_items(table, name, int, f"{where}{key}.") for name in kind._fields]
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the columns of {where}{key} differ in length")
    return np.array(columns, np.int64)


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


def _get[T](data: dict[str, Any], key: str, kind: type[T], where: str = "") -> T:
    if key not in data:
        raise ValueError(f"{where}{key} is missing")
    value: T = data[key]
    if fault := _fault(value, kind):
        raise ValueError(f"{where}{key} {fault}")
    return value


def _items[T](data: dict[str, Any], key: str, kind: type[T], where: str = "") -> list[T]:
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
