"""Results as JSON, as a table for the terminal, and as Markdown."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from memruntime.allocators.stats import format_bytes
from memruntime.tools import console
from memruntime.tools.bench.loads import MIB
from memruntime.tools.bench.runner import OK, Result
from memruntime.tools.bench.targets import GENERAL, LIMIT, OURS, PYOPENCL, Figures

Setting = Mapping[str, Any]

_COLUMNS = ("row", OURS, PYOPENCL, "ratio", LIMIT, "others", "first call", "target", "met")
_FIGURE_COLUMNS = range(1, 7)
_VERDICTS = {True: "yes", False: "NO", None: "-"}
_LEGEND = (
    "Medians for one call. ratio: pyopencl's time over ours. limit: a plain copy, the pinned link, "
    "or under live/ the same job with next to nothing live. "
    f"{GENERAL.text}: no more than 10% or 3 us behind pyopencl, which every row is held to."
)


@contextlib.contextmanager
def json_writer(stream: IO[str], setting: Setting) -> Iterator[Callable[[Result], None]]:
    """One document, written a row a line, so that even a driver's crash loses no finished row."""
    separators = itertools.chain([""], itertools.repeat(","))

    def write(text: str) -> None:
        stream.write(text)
        stream.flush()

    write(f'{{"setting": {json.dumps(setting)}, "rows": [')
    try:
        yield lambda result: write(f"{next(separators)}\n{json.dumps(dataclasses.asdict(result))}")
    finally:
        write("\n]}\n")


def show_table(setting: Setting, results: Sequence[Result]) -> None:
    table = console.table(_COLUMNS, map(_cells, results), right=_FIGURE_COLUMNS)
    console.show(_heading(setting), "", table, "", *_notes(setting, results))


def show_markdown(setting: Setting, results: Sequence[Result]) -> None:
    rule = ["--:" if index in _FIGURE_COLUMNS else "---" for index in range(len(_COLUMNS))]
    lines = [f"| {' | '.join(cells)} |" for cells in (_COLUMNS, rule, *map(_cells, results))]
    notes = [f"- {note}" for note in _notes(setting, results)]
    console.show(_heading(setting), "", *lines, "", *notes)


def _heading(setting: Setting) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    return f"{setting['device']}, {setting['cores']} host cores; {versions}"


def _notes(setting: Setting, results: Sequence[Result]) -> list[str]:
    verdicts = [_is_met(result) for result in results]
    lines = [_LEGEND]
    if any(result.shrunk for result in results):
        lines.append("Rows marked * were shrunk by --max-size, so their own targets do not apply.")
    lines += [f"{name} is absent: {why}" for name, why in setting["absent_peers"].items()]
    for result in results:
        lines += [f"{result.name}: {peer}: {why}" for peer, why in result.failed_peers.items()]
        if result.status != OK:
            lines.append(f"{result.name}: {result.status}: {result.reason}")
    lines.append(
        f"Rows: {len(results)}. Targets met: {verdicts.count(True)}, missed: "
        f"{verdicts.count(False)}. Wrong or failed: {sum(result.failed for result in results)}."
    )
    return lines


def _is_met(result: Result) -> bool | None:
    verdicts = result.targets.values()
    return False if False in verdicts else True if verdicts and all(verdicts) else None


def _cells(result: Result) -> list[str]:
    name = result.name + "*" * result.shrunk
    if result.status != OK:
        return [name, *[""] * (len(_COLUMNS) - 2), result.status]
    shown = {way: _speed(figures) for way, figures in result.ways.items()}
    ours, plain, limit = (shown.pop(way, "") for way in (OURS, PYOPENCL, LIMIT))
    return [
        name,
        ours,
        plain,
        f"{_digits(result.speedup)}x" if result.speedup else "",
        limit,
        ", ".join(f"{peer} {speed}" for peer, speed in shown.items()),
        _duration(result.ways[OURS].first_seconds),
        _targets(result),
        _VERDICTS[_is_met(result)],
    ]


def _targets(result: Result) -> str:
    """The general rule shows only alone or when missed. Among several, the missed ones are marked."""
    own = [text for text, met in result.targets.items() if text != GENERAL.text or not met]
    if len(own) < 2:
        return ", ".join(own or result.targets)
    return ", ".join(text + " (missed)" * (result.targets[text] is False) for text in own)


def _speed(figures: Figures) -> str:
    """A rate for large jobs and a time for small ones, as each is usually quoted."""
    rate = figures.gb_per_second or 0
    is_large = round(rate * 1e9 * figures.seconds) >= MIB
    speed = f"{_digits(rate)} GB/s" if is_large else _duration(figures.seconds)
    return f"{speed} in {format_bytes(figures.peak_bytes)}" if figures.peak_bytes else speed


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_digits(seconds * scale)} {unit}"


def _digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
