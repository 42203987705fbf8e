"""Results as JSON, as a table for the terminal, and as Markdown."""

import contextlib
import dataclasses
import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from memruntime.allocators.stats import format_bytes
from memruntime.errors import FileError
from memruntime.tools import console
from memruntime.tools.bench.loads import MIB
from memruntime.tools.bench.runner import OK, Result
from memruntime.tools.bench.targets import GENERAL, LIMIT, OURS, PYOPENCL, Figures

Setting = Mapping[str, Any]

_COLUMNS = ("row", OURS, PYOPENCL, "by", "ratio", "to best", LIMIT, "others", "first call")
_VERDICTS = {True: "yes", False: "NO", None: "-"}
_LEGEND = (
    "Medians for one call. pyopencl: the fastest of its ordinary ways, named under by. "
    "ratio: its time over ours. to best: the same for PyTorch or CuPy, where one is faster still. "
    "limit: a plain copy, the pinned link, or in a -live row the same job with next to nothing live. "
    f"{GENERAL.text}: no more than 10% or 3 us behind pyopencl, which every row is held to. "
    "waste/: peak reserved bytes over the peak live bytes in the row's name."
)


class Run(NamedTuple):
    setting: Setting
    results: list[Result]


class Grid(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    figures: list[int]  # the columns that are aligned to the right

    def markdown(self) -> list[str]:
        rule = ["--:" if index in self.figures else "---" for index in range(len(self.headers))]
        rows = [
            [re.sub(r"([|<\[])", r"\\\1", row[0]), *row[1:]] for row in self.rows
        ]  # a file's name
        return [f"| {' | '.join(cells)} |" for cells in (self.headers, rule, *rows)]


def load(path: Path) -> Run:
    """What `json_writer` wrote."""
    try:
        saved = json.loads(path.read_bytes())
        run = Run(saved["setting"], [Result(**row) for row in saved["rows"]])
        for result in run.results:
            result.ways = {name: Figures(**way) for name, way in cast(Any, result.ways).items()}
        markdown(run)  # so that whatever is missing shows here
    except OSError as error:
        raise FileError(f"{path}: cannot read: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileError(f"{path}: this is not what `memruntime bench --json` writes") from error
    return run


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


def show_table(run: Run) -> None:
    tables = [part for grid in _grids(run.results) for part in (console.table(*grid), "")]
    console.show(heading(run.setting), "", *tables, *_notes(*run))


def show_markdown(run: Run) -> None:
    console.show(*markdown(run))


def markdown(run: Run) -> list[str]:
    tables = [line for grid in _grids(run.results) for line in (*grid.markdown(), "")]
    return [heading(run.setting), "", *tables, *(f"- {note}" for note in _notes(*run))]


def heading(setting: Setting) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    machine = f"{setting['device']}, {setting['cores']} host cores"
    return f"{machine}; {versions}; --seconds {setting['seconds']:g}"


def summary(result: Result | None) -> list[str]:
    """Our figure, and the ratio to each peer that matters."""
    if result is None or OURS not in result.ways:
        return ["", ""]
    plain = f"{_digits(result.speedup)}x {result.plain_way}" if result.speedup else ""
    if plain and (peak := result.ways[PYOPENCL].peak_bytes):
        plain += f" in {format_bytes(peak)}"
    return [_speed(result.ways[OURS]), "; ".join(filter(None, [plain, _to_best(result)]))]


def waste_by_allocator(results: Sequence[Result]) -> dict[str, list[float]]:
    """The ratios of each one that ran every workload."""
    measured = [result.waste for result in results if result.waste]
    names = [name for each in measured[:1] for name in each if all(name in m for m in measured)]
    return {name: [each[name] for each in measured] for name in names}


def _grids(results: Sequence[Result]) -> list[Grid]:
    timed = [_cells(result) for result in results if not result.waste]
    names = list(dict.fromkeys(name for result in results for name in result.waste))
    wasted = [
        [
            _name(result),
            *(f"{result.waste[name]:.2f}" if name in result.waste else "" for name in names),
            result.plain_way,
            *_verdict(result),
        ]
        for result in results
        if result.waste
    ]
    if ratios := waste_by_allocator(results):
        means = {name: statistics.geometric_mean(each) for name, each in ratios.items()}
        cells = (f"{means[name]:.2f}" if name in means else "" for name in names)
        wasted.append(["geometric mean", *cells, "", "", ""])
    grids = (
        Grid([*_COLUMNS, "target", "met"], timed, [1, 2, 4, 5, 6, 8]),
        Grid(["row", *names, "pool", "target", "met"], wasted, [*range(1, len(names) + 1)]),
    )
    return [grid for grid in grids if grid.rows]


def _notes(setting: Setting, results: Sequence[Result]) -> list[str]:
    verdicts = [_is_met(result) for result in results]
    lines = [_LEGEND]
    if any(result.shrunk for result in results):
        lines.append(
            "Rows marked * were shrunk by --max-size to the size named, so have no own targets."
        )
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


def _name(result: Result) -> str:
    return result.name + "*" * result.shrunk


def _verdict(result: Result) -> list[str]:
    return [_targets(result), _VERDICTS[_is_met(result)]]


def _to_best(result: Result) -> str:
    if result.best_peer in ("", PYOPENCL):
        return ""
    ratio = result.ways[result.best_peer].seconds / result.ways[OURS].seconds
    return f"{_digits(ratio)}x {result.best_peer}"


def _cells(result: Result) -> list[str]:
    if result.status != OK:
        return [_name(result), *[""] * len(_COLUMNS), result.status]
    shown = {way: _speed(figures) for way, figures in result.ways.items()}
    ours, plain, limit = (shown.pop(way, "") for way in (OURS, PYOPENCL, LIMIT))
    return [
        _name(result),
        ours,
        plain,
        result.plain_way,
        f"{_digits(result.speedup)}x" if result.speedup else "",
        _to_best(result),
        limit,
        ", ".join(f"{peer} {speed}" for peer, speed in shown.items()),
        _duration(result.ways[OURS].first_seconds),
        *_verdict(result),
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
