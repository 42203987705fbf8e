"""An allocator's figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """`reserved_bytes` is `requested_bytes` plus the rounding, mirror, fragmented and idle bytes."""

    requested_bytes: int = 0  # live, as asked for
    reserved_bytes: int = 0  # held from the driver, images included
    peak_requested_bytes: int = 0
    peak_reserved_bytes: int = 0
    allocations: int = 0
    driver_allocations: int = 0
    rounding_bytes: int = 0  # alignment, guards, and the padding channels of images
    mirror_bytes: int = 0  # second copies that keep views in step, and scratch in use
    fragmented_bytes: int = 0  # free, in slabs that also hold live blocks
    idle_bytes: int = 0  # empty slabs, unused images, and what the driver does not have back yet
    image_bytes: int = 0  # the part of `reserved_bytes` that is images
    live_blocks: int = 0
    host_bytes: int = 0  # the manager's pinned and cached host memory; not in `reserved_bytes`
    moves: int = 0  # of live blocks, so far
    moved_bytes: int = 0
    spilled_bytes: int = 0  # on the host now; not in `requested_bytes`
    fixed_bytes: int = 0  # live, and unable to move: images, and what outside code holds
    fixed_reserved_bytes: int = 0  # the part of `reserved_bytes` that is buffers for outside code

    @property
    def hit_rate(self) -> float:
        """The share of allocations that did not reach the driver."""
        return max(0.0, 1 - self.driver_allocations / self.allocations) if self.allocations else 0.0


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
