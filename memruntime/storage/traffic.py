"""Counting the bytes that a manager moves."""

from dataclasses import dataclass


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

    def add_hidden(self, field: str, nbytes: int, realigned: bool = False) -> None:
        """Count a copy that the caller did not ask for."""
        object.__setattr__(self, field, getattr(self, field) + nbytes)
        self.realigned_bytes += nbytes * realigned
