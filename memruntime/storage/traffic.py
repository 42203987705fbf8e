"""Counting the bytes that a manager moves, and while it records, the lines that move them."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

from memruntime.allocators.ledger import TransferLog
from memruntime.allocators.stacks import current_site

DIRECTIONS = {
    "uploaded_bytes": "host -> device",
    "downloaded_bytes": "device -> host",
    "copied_bytes": "device -> device",
    "synced_bytes": "hidden sync of buffer and image",
}


@dataclass(slots=True)
class Traffic:
    """Bytes moved by direction, and the hidden copies that kept buffers and images in step."""

    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    copied_bytes: int = 0
    syncs_to_image: int = 0
    syncs_to_buffer: int = 0
    synced_bytes: int = 0
    realigned_bytes: int = 0  # of those copied: for launches on dense views at odd offsets

    def add_hidden(self, field: str, nbytes: int) -> None:
        """Count a copy that the caller did not ask for."""
        object.__setattr__(self, field, getattr(self, field) + nbytes)


class RecordedTraffic(Traffic):
    """Sees each count grow, so that the code which counts is the same, and as quick, without it."""

    log: TransferLog | None = None  # a copy has none

    def __setattr__(self, field: str, value: Any) -> None:
        log = self.log
        if log is not None and field in DIRECTIONS and (grown := value - getattr(self, field)) > 0:
            log.add(current_site(DIRECTIONS[field]), grown)
        object.__setattr__(self, field, value)

    def add_hidden(self, field: str, nbytes: int) -> None:
        super().add_hidden(field, nbytes)
        if self.log is not None:
            self.log.add(current_site(f"hidden copy, {DIRECTIONS[field]}"), nbytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traffic) and astuple(self) == astuple(other)

    def __reduce__(self) -> Any:
        return Traffic, astuple(self)


def new_traffic(record: bool) -> tuple[Traffic, TransferLog | None]:
    if not record:
        return Traffic(), None
    traffic = RecordedTraffic()
    traffic.log = TransferLog()
    return traffic, traffic.log
