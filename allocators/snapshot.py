"""An allocator's state as plain data, which is saved as JSON."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from memruntime.allocators.history import Recorder
from memruntime.allocators.pool import Pool
from memruntime.allocators.stats import Stats

FORMAT_VERSION = 1


def capture(
    pool: Pool, stats: Stats, device: str, traffic: dict[str, int], recorder: Recorder | None
) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "stats": dataclasses.asdict(stats)}


def save(snapshot: dict[str, Any], path: str | os.PathLike[str]) -> None:
    raise NotImplementedError


def save_trace(recorder: Recorder, path: str | os.PathLike[str]) -> None:
    raise NotImplementedError
