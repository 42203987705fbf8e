"""From a snapshot to the findings of `memruntime stats`, as data that JSON can hold."""

import dataclasses
from typing import Any

import numpy as np

from memruntime.allocators.history import SIZE_CLASSES, History, by_size_class
from memruntime.allocators.snapshot import SlabState, Snapshot, slabs_at
from memruntime.allocators.stats import Stats
from memruntime.reports import blame
from memruntime.reports.blame import TOP

Report = dict[str, Any]

PYOPENCL = "pyopencl"  # in place of an allocator's kind: everything on a device
PARTS = ("requested", "rounding", "mirror", "fragmented", "idle", "reserved")

_MAP_CELLS = 48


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
    history, stats, transfers = snapshot.history, snapshot.stats, snapshot.transfers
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
        "kinds": [],
        "transfers": blame.lines(*transfers[:3]) if transfers else [],
        "sizes": _size_classes(snapshot),
        "notes": [],
    }
    if history:
        peaks = history.peaks()
        report["peak_live"], report["peak_reserved"] = (_past(history, *peak) for peak in peaks)
        report["end"]["lines"] = blame.holders(history, history.end - 1)
        report["sites"] = blame.totals(history, peaks[0][0], "line")[:TOP]
        report["kinds"] = blame.totals(history, peaks[0][0], "kind")
    elif history is None:
        report["notes"].append(
            "To see peaks and lines, record: MemoryManager(record=True) or MEMRUNTIME_RECORD=1."
        )
    return report


def _past(history: History, time: int, reserved: int) -> Report:
    return _moment(slabs_at(history, time), reserved) | {"lines": blame.holders(history, time)}


def parts(slabs: list[SlabState], reserved: int) -> dict[str, int]:
    """Where the reserved bytes are, as `Stats` splits them."""
    owned = [block for slab in slabs for block in slab.blocks if block.requested]
    occupied = sum(block.size for slab in slabs for block in slab.blocks)
    in_use = sum(slab.size for slab in slabs if slab.blocks)
    requested, rounded = sum(b.requested for b in owned), sum(b.size for b in owned)
    return {
        "requested_bytes": requested,
        "rounding_bytes": rounded - requested,
        "mirror_bytes": occupied - rounded,
        "fragmented_bytes": in_use - occupied,
        "idle_bytes": max(reserved - in_use, 0),
        "reserved_bytes": reserved,
    }


def _moment(slabs: list[SlabState], reserved: int) -> Report:
    owned = [block for slab in slabs for block in slab.blocks if block.requested]
    return {
        **parts(slabs, reserved),
        "lines": [],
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


def _size_classes(snapshot: Snapshot) -> list[Report]:
    if history := snapshot.history:
        sizes = history.requested[history.callers_rows()]
    else:
        live = [b.requested for slab in snapshot.slabs for b in slab.blocks if b.requested]
        sizes = np.array(live, np.int64)
    counts, sums = by_size_class(sizes)
    if history and history.earlier:
        counts = counts + history.earlier.dropped.class_allocations
        sums = sums + history.earlier.dropped.class_bytes
    return [
        {"up_to_bytes": int(size), "allocations": int(count), "bytes": int(total)}
        for size, count, total in zip(SIZE_CLASSES, counts, sums, strict=True)
        if count
    ]
