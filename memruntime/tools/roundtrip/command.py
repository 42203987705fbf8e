"""`memruntime roundtrip`: does every byte come back, by every way in and out of a device?"""

from __future__ import annotations

import os
import shlex
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from memruntime.device import discovery
from memruntime.errors import ArgumentError, BuildError, Error
from memruntime.manager import MemoryManager
from memruntime.tools.console import PATH, json_option, progress_bar, show, show_json, table
from memruntime.tools.roundtrip.cases import Case, conformance_cases, file_cases, load_array
from memruntime.tools.roundtrip.checks import CHECKS, Mismatch, Trial
from memruntime.tools.roundtrip.kernels import Kernels

_OUTCOMES = ("passed", "failed", "skipped")
_FAILURES_SHOWN = 5
_SWITCHES = ("MEMRUNTIME_PATHS", "MEMRUNTIME_DEBUG")


@click.command("roundtrip")
@click.argument("files", nargs=-1, type=PATH, metavar="[FILE.npy]...")
@click.option("--device", metavar="D", help="An index or part of a name; see `memruntime devices`.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For the data.")
@click.option("--case", "only", metavar="NAME", help="Run one case, or all under a/leading/part.")
@json_option
def command(
    files: tuple[Path, ...], device: str | None, seed: int, only: str | None, as_json: bool
) -> None:
    """Check that data survives every copy, view and kernel on a device.

    With no file, this runs every scope, dtype and channel count. With files, it runs the same
    checks on those arrays. The exit status is 1 if any case fails.
    """
    arrays = {file: load_array(file) for file in files}
    with MemoryManager(device) as manager:
        cases = [case for file in arrays for case in file_cases(manager, file, arrays[file])]
        report = _run(manager, _select(cases or list(conformance_cases(manager)), only), seed)
    if as_json:
        show_json(report)
    else:
        _show(report)
    if report["failed"]:
        raise SystemExit(1)


def _select(cases: list[Case], only: str | None) -> list[Case]:
    if only is None:
        return cases
    chosen = [case for case in cases if f"{case.name}/".startswith(f"{only.rstrip('/')}/")]
    if not chosen:
        raise ArgumentError(f"no case is named {only!r}; names look like {cases[0].name!r}")
    return chosen


def _run(manager: MemoryManager, cases: Sequence[Case], seed: int) -> dict[str, Any]:
    started = time.monotonic()
    outcomes: dict[Case, str] = {}
    failures = []
    with progress_bar() as bar:
        task = bar.add_task("building the kernels", total=len(cases))
        kernels = Kernels(manager)
        for case in cases:
            bar.update(task, description=case.group, advance=1)
            outcomes[case] = "skipped" if case.skip else "passed"
            if not case.skip and (failure := _attempt(manager, kernels, case, seed)):
                outcomes[case] = "failed"
                repeat = _repeat_command(manager, case, seed)
                failures.append({"case": case.name, **failure, "repeat": repeat})
    tallies: dict[str, dict[str, list[str]]] = {}
    for case, outcome in outcomes.items():
        tallies.setdefault(case.group, {}).setdefault(case.check, []).append(outcome)
    return {
        "device": discovery.describe(manager.device),
        "seed": seed,
        "seconds": round(time.monotonic() - started, 2),
        **_count(list(outcomes.values())),
        "scopes": {
            group: {check: _count(results) for check, results in checks.items()}
            for group, checks in tallies.items()
        },
        "skip_reasons": Counter(case.skip for case in cases if case.skip),
        "failures": failures,
    }


def _count(outcomes: list[str]) -> dict[str, int]:
    return {outcome: outcomes.count(outcome) for outcome in _OUTCOMES}


def _attempt(manager: MemoryManager, kernels: Kernels, case: Case, seed: int) -> dict[str, Any]:
    """What went wrong, if anything. A case's data depends on no other, so it can be run alone."""
    rng = np.random.default_rng([seed, zlib.crc32(os.fsencode(case.name))])
    try:
        case.run(Trial(manager, kernels, rng, case.layout, case.given))
    except Mismatch as mismatch:
        return {"message": str(mismatch), **vars(mismatch)}
    except BuildError:
        raise
    except Error as error:
        return {"message": f"{type(error).__name__}: {error}"}
    return {}


def _repeat_command(manager: MemoryManager, case: Case, seed: int) -> str:
    switches = [f"{name}={shlex.quote(os.environ[name])} " for name in _SWITCHES if os.getenv(name)]
    index = discovery.devices().index(manager.device)
    words = f"memruntime roundtrip --device {index} --seed {seed} --case".split()
    file = ["--", str(case.file)] if case.file else []
    return "".join(switches) + shlex.join([*words, case.name, *file])


def _show(report: dict[str, Any]) -> None:
    headers = "scope", *CHECKS, "result"
    rows = [list(_cells(group, checks)) for group, checks in report["scopes"].items()]
    show(report["device"], "", table(headers, rows, right=range(1, len(CHECKS) + 1)), "")
    for reason, count in report["skip_reasons"].items():
        show(f"Skipped {count:,}: {reason}")
    for failure in report["failures"][:_FAILURES_SHOWN]:
        show(f"FAILED {failure['case']}", f"  {failure['message']}")
        show(f"  repeat with: {failure['repeat']}", "")
    if report["failed"] > _FAILURES_SHOWN:
        show(f"--json lists the other {report['failed'] - _FAILURES_SHOWN:,} failures.")
    totals = ", ".join(f"{report[outcome]:,} {outcome}" for outcome in _OUTCOMES)
    show(f"{totals} in {report['seconds']:.1f} s, with seed {report['seed']}")


def _cells(group: str, checks: dict[str, dict[str, int]]) -> Iterator[str]:
    yield "TVM's scenarios" if group == "tvm" else group
    for check in CHECKS:
        counts = checks.get(check)
        yield f"{counts['passed']}/{sum(counts.values())}" if counts else "-"
    passed, failed, skipped = (any(c[outcome] for c in checks.values()) for outcome in _OUTCOMES)
    yield "FAILED" if failed else "skipped" if not passed else "ok" + ", some skipped" * skipped
