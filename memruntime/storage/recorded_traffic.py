"""While a manager records: the lines that move its bytes."""

from dataclasses import astuple
from typing import Any

from memruntime.allocators.ledger import TransferLog
from memruntime.allocators.stacks import current_site
from memruntime.storage.traffic import Traffic

DIRECTIONS = {
    "uploaded_bytes": "host -> device",
    "downloaded_bytes": "device -> host",
    "copied_bytes": "device -> device",
    "synced_bytes": "hidden sync of buffer and image",
}


class RecordedTraffic(Traffic):
    """Sees each count grow, so that the code which counts is the same, and as quick, without it."""

    log: TransferLog | None = None  # a copy has none

    def __setattr__(self, field: str, value: Any) -> None:
        log = self.log
        if log is not None and field in DIRECTIONS and (grown := value - getattr(self, field)) > 0:
            log.add(current_site(DIRECTIONS[field]), grown)
        object.__setattr__(self, field, value)

    def add_hidden(self, field: str, nbytes: int, realigned: bool = False) -> None:
        super().add_hidden(field, nbytes, realigned)
        if self.log is not None:
            what = "which any_alignment=True avoids" if realigned else DIRECTIONS[field]
            self.log.add(current_site(f"hidden copy, {what}"), nbytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traffic) and astuple(self) == astuple(other)

    def __reduce__(self) -> Any:
        return Traffic, astuple(self)


def recorded_traffic() -> tuple[Traffic, TransferLog]:
    traffic = RecordedTraffic()
    traffic.log = log = TransferLog()
    return traffic, log
