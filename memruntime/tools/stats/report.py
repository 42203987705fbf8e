"""From a snapshot to the findings of `memruntime stats`, as data that JSON can hold."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from memruntime.allocators.history import History
from memruntime.allocators.snapshot import BlockState, SlabState, Snapshot
from memruntime.allocators.stats import Stats

Report = dict[str, Any]

TOP = 10
PARTS = ("requested", "rounding", "mirror", "fragmented", "idle", "reserved")

_MAP_CELLS = 48
_SIZE_CLASSES = 256 * 4 ** np.arange(28)


def figures(stats: Stats) -> Report:
    """What policies are compared by. The ratio is None where nothing was requested."""
    requested, reserved = stats.peak_requested_bytes, stats.peak_reserved_bytes
    return {
        "peak_requested_bytes": requested,
        "peak_reserved_bytes": reserved,
        "ratio": reserved / requested if requested else None,
        "allocations": stats.allocations,
        "driver_allocations": stats.driver_allocations,
        "hit_rate": stats.hit_rate,
        "moves": stats.moves,
        "moved_bytes": stats.moved_bytes,
    }


def build_report(source: str, snapshot: Snapshot) -> Report:
    history, stats = snapshot.history, snapshot.stats
    report: Report = {
        "source": source,
        "device": snapshot.device,
        "allocator": snapshot.allocator,
        "limit": snapshot.limit,
        "stats": dataclasses.asdict(stats) | figures(stats),
        "traffic": snapshot.traffic,
        "peak_live": None,
        "peak_reserved": None,
        "end": _moment(snapshot.slabs, stats.reserved_bytes),
        "sites": [],
    }
    if history:
        peaks = history.peaks()
        report["peak_live"], report["peak_reserved"] = (
            _moment(_slabs_at(history, time), reserved) for time, reserved in peaks
        )
        report["sites"] = _sites(history, peaks[0][0])
        sizes = history.requested[history.callers_rows()]
    else:
        sizes = np.array([b.requested for s in snapshot.slabs for b in s.blocks if b.requested])
    return report | {"sizes": _size_classes(sizes)}


def _slabs_at(history: History, time: int) -> list[SlabState]:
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
        block = BlockState(offset, size, requested, history.names[row], history.sites[site])
        slabs[slab].blocks.append(block)
    return list(slabs.values())


def _moment(slabs: list[SlabState], reserved: int) -> Report:
    """Where the reserved bytes are, as `Stats` splits them, with the largest slabs and blocks."""
    owned = [block for slab in slabs for block in slab.blocks if block.requested]
    occupied = sum(block.size for slab in slabs for block in slab.blocks)
    in_use = sum(slab.size for slab in slabs if slab.blocks)
    requested, rounded = sum(b.requested for b in owned), sum(b.size for b in owned)
    return {
        "requested_bytes": requested,
        "rounding_bytes": rounded - requested,
        "mirror_bytes": occupied - rounded,
        "fragmented_bytes": in_use - occupied,
        "idle_bytes": reserved - in_use,
        "reserved_bytes": reserved,
        "block_count": len(owned),
        "largest_blocks": [
            {"bytes": block.requested, "name": block.name, "site": block.site}
            for block in sorted(owned, key=lambda block: -block.requested)[:TOP]
        ],
        "slab_count": len(slabs),
        "largest_slabs": [
            {
                "bytes": slab.size,
                "image": slab.image,
                "blocks": len(slab.blocks),
                "used_bytes": sum(block.size for block in slab.blocks),
                "map": slab_map(slab),
            }
            for slab in largest_slabs(slabs, TOP)
        ],
    }


def largest_slabs(slabs: list[SlabState], count: int) -> list[SlabState]:
    return sorted(slabs, key=lambda slab: -slab.size)[:count]


def slab_map(slab: SlabState) -> str:
    """A character for each equal share of the slab: `#` in use, `+` partly, `.` free."""
    # Addresses are scaled by the number of cells, so that each cell is `slab.size` long.
    used, cell_size = [0] * _MAP_CELLS, max(slab.size, 1)
    for block in slab.blocks:
        start, stop = block.offset * _MAP_CELLS, (block.offset + block.size) * _MAP_CELLS
        for cell in range(start // cell_size, -(-stop // cell_size)):
            used[cell] += min(stop, (cell + 1) * cell_size) - max(start, cell * cell_size)
    return "".join("#" if part == cell_size else "+" if part else "." for part in used)


def _size_classes(sizes: Any) -> list[Report]:
    classes = np.searchsorted(_SIZE_CLASSES, sizes)
    return [
        {
            "up_to_bytes": int(_SIZE_CLASSES[index]),
            "allocations": int((classes == index).sum()),
            "bytes": sum(sizes[classes == index].tolist()),
        }
        for index in np.unique(classes)
    ]


def _sites(history: History, peak: int) -> list[Report]:
    """The lines that allocated the most bytes. Scratch counts for the line that caused it."""

    def by_site(rows: Any, weights: Any = None) -> list[int]:
        totals = np.bincount(history.site[rows], weights, len(history.sites))
        return [int(total) for total in totals]

    held = np.where(history.requested, history.requested, history.size)
    at_peak, at_end = history.live_at(peak), history.live_at(history.end - 1)
    columns = {
        "site": history.sites,
        "allocations": by_site(...),
        "bytes": by_site(..., held),
        "bytes_at_peak": by_site(at_peak, held[at_peak]),
        "bytes_at_end": by_site(at_end, held[at_end]),
    }
    rows: list[Report] = [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]
    return sorted((row for row in rows if row["site"]), key=lambda row: -row["bytes"])[:TOP]
