"""Saved results, written into Markdown pages between `<!-- bench:KIND -->` and `<!-- /bench -->`."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from memruntime.errors import FileError
from memruntime.files import write_whole
from memruntime.tools.bench import report
from memruntime.tools.bench.report import Run

_BLOCK = re.compile(r"(<!-- bench:(\w+) -->\n)(.*?)(<!-- /bench -->)", re.DOTALL)
_NAMED_ROW = re.compile(r"^\| *`([^`]+)`(?:.*\|)?([^|\n]*)\| *$", re.MULTILINE)
_CAUSE = "cause"
_AVERAGES: dict[str, Callable[[list[float]], float]] = {
    "best": min,
    "median": statistics.median,
    "geometric mean": statistics.geometric_mean,
    "worst": max,
}


def fill(pages: Sequence[Path], runs: Sequence[Run]) -> None:
    """No page changes unless all can be filled."""
    for page, text in [(page, _filled(page, runs)) for page in pages]:
        write_whole(page, text.encode())


def _filled(page: Path, runs: Sequence[Run]) -> str:
    try:
        text, count = _BLOCK.subn(functools.partial(_block, runs), page.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise FileError(f"{page}: cannot fill: {error}") from None
    if not count:
        raise FileError(
            f"{page}: nothing to fill; add `<!-- bench:all -->`, then `<!-- /bench -->`"
        )
    return text


def _block(runs: Sequence[Run], match: re.Match[str]) -> str:
    opening, kind, old, closing = match.groups()
    if kind not in _KINDS:
        raise ValueError(f"there is no block {kind!r}; use one of {', '.join(_KINDS)}")
    return "\n".join([opening, *_KINDS[kind](runs, old), "", closing])


def _all(runs: Sequence[Run], old: str) -> list[str]:
    return [line for run in runs for line in ("", f"## {_title(run)}", "", *report.markdown(run))][
        1:
    ]


def _machines(runs: Sequence[Run], old: str) -> list[str]:
    return [f"- {_title(run)}: {report.heading(run.setting)}" for run in runs]


def _waste(runs: Sequence[Run], old: str) -> list[str]:
    """Of the run with the most allocators."""
    ratios = max((report.waste_by_allocator(run.results) for run in runs), key=len)
    rows = [
        [name, *(f"{of(each):.2f}" for of in _AVERAGES.values())] for name, each in ratios.items()
    ]
    return report.Grid(["allocator", *_AVERAGES], rows, [1, 2, 3, 4]).markdown()


def _rows(runs: Sequence[Run], old: str) -> list[str]:
    """The rows that the table names already, with each run's figures. A last column of causes stays."""
    has_causes, rows = f"| {_CAUSE} |" in old, []
    for name, cause in _NAMED_ROW.findall(old):
        found = [next((each for each in run.results if each.name == name), None) for run in runs]
        if not any(found):
            raise ValueError(f"the results have no row {name}")
        cells = [cell for each in found for cell in report.summary(each)]
        rows.append([f"`{name}`", *cells, *[cause.strip()] * has_causes])
    titles = [title for run in runs for title in (_title(run), "ratio")]
    return report.Grid(["row", *titles, *[_CAUSE] * has_causes], rows, []).markdown()


def _title(run: Run) -> str:
    return str(run.setting["kind"]).removeprefix("discrete ")


_KINDS = {"all": _all, "machines": _machines, "rows": _rows, "waste": _waste}
