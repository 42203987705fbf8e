"""`memruntime roundtrip`: does every byte come back, by every way in and out of a device?"""

import contextlib
import itertools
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

from memruntime import ArgumentError, BuildError, Error, MemoryManager, devices
from memruntime.device.discovery import describe
from memruntime.tools.console import PATH, json_option, progress_bar, show, show_json, table
from memruntime.tools.roundtrip.arrays import load_arrays
from memruntime.tools.roundtrip.cases import (
    ALL_CHECKS,
    ONE_MEMORY,
    TRACKED,
    Case,
    conformance_cases,
    file_cases,
    for_device,
)
from memruntime.tools.roundtrip.checks import Mismatch, Trial
from memruntime.tools.roundtrip.kernels import Kernels

_OUTCOMES = ("passed", "failed", "skipped")
_FAILURES_SHOWN = 5
_SWITCHES = ("MEMRUNTIME_PATHS", "MEMRUNTIME_DEBUG")
_TRACKED_PATHS = "shared_images=0,aliased_images=0"


@click.command("roundtrip")
@click.argument("files", nargs=-1, type=PATH, metavar="[FILE.npy|FILE.npz]...")
@click.option("--device", metavar="D", help="An index or part of a name; see `memruntime devices`.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For the data.")
@click.option("--case", "only", metavar="NAME", help="Run one case, or all under a/leading/part.")
@click.option("--full", is_flag=True, help="Run every combination, and not a selection.")
@json_option
def command(
    files: tuple[Path, ...],
    device: str | None,
    seed: int,
    only: str | None,
    full: bool,
    as_json: bool,
) -> None:
    """Check that data survives every copy, view and kernel on a device.

    With no file, this runs every scope, dtype and channel count. With files, it runs the same
    checks on those arrays. The exit status is 1 if any case fails.
    """
    arrays = [
        (file, *named) for file in dict.fromkeys(files) for named in load_arrays(file).items()
    ]
    with MemoryManager(device) as manager:
        given = [case for each in arrays for case in file_cases(manager, *each)]
        cases = for_device(manager, given or conformance_cases())
        report = _run(manager, _select(cases, only, full), seed)
    if as_json:
        show_json(report)
    else:
        _show(report)
    if report["failed"]:
        raise SystemExit(1)


def _select(cases: list[Case], only: str | None, full: bool) -> list[Case]:
    if only is None:
        return [case for case in cases if full or case.quick]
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
        for second_pass, group in itertools.groupby(cases, lambda case: case.second_pass):
            with _tracking(manager) if second_pass else contextlib.nullcontext(manager) as used:
                kernels = Kernels(used)
                for case in group:
                    bar.update(task, description=case.group + case.ending, advance=1)
                    outcomes[case] = "skipped" if case.skip else "passed"
                    if not case.skip and (failure := _attempt(used, kernels, case, seed)):
                        outcomes[case] = "failed"
                        repeat = _repeat_command(manager, case, seed)
                        failures.append({"case": case.name, **failure, "repeat": repeat})
    textures = ONE_MEMORY if manager.paths.shared_images else TRACKED
    return {
        "device": describe(manager.device),
        "seed": seed,
        "seconds": round(time.monotonic() - started, 2),
        **_count(list(outcomes.values())),
        "textures": textures if manager.paths.images else None,
        "scopes": _tally(outcomes, second_pass=False),
        "tracked_scopes": _tally(outcomes, second_pass=True),
        "skip_reasons": Counter(case.skip for case in cases if case.skip),
        "failures": failures,
    }


def _tracking(manager: MemoryManager) -> MemoryManager:
    """A manager whose images are second copies, as on a GPU."""
    paths = ",".join(filter(None, (os.getenv("MEMRUNTIME_PATHS"), _TRACKED_PATHS)))
    return MemoryManager(queue=manager.queue, paths=paths)


def _tally(outcomes: dict[Case, str], second_pass: bool) -> dict[str, dict[str, dict[str, int]]]:
    tallies: dict[str, dict[str, list[str]]] = {}
    for case, outcome in outcomes.items():
        if case.second_pass == second_pass:
            tallies.setdefault(case.group, {}).setdefault(case.check, []).append(outcome)
    return {
        group: {check: _count(results) for check, results in checks.items()}
        for group, checks in tallies.items()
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
    index = devices().index(manager.device)
    words = f"memruntime roundtrip --device {index} --seed {seed} --case".split()
    file = ["--", str(case.file)] if case.file else []
    return "".join(switches) + shlex.join([*words, case.name, *file])


def _show(report: dict[str, Any]) -> None:
    passes = (report["scopes"], report["textures"]), (report["tracked_scopes"], TRACKED)
    tallies = [(group, each[group], textures) for each, textures in passes for group in each]
    columns = [check for check in ALL_CHECKS if any(check in checks for _, checks, _ in tallies)]
    rows = [
        [*_cells(group, checks, columns), "" if group == "global" else textures or ""]
        for group, checks, textures in tallies
    ]
    headers = "scope", *columns, "result", "textures"
    show(report["device"], "", table(headers, rows, right=range(1, len(columns) + 1)), "")
    for reason, count in report["skip_reasons"].items():
        show(f"Skipped {count:,}: {reason}")
    for failure in report["failures"][:_FAILURES_SHOWN]:
        show(f"FAILED {failure['case']}", f"  {failure['message']}")
        show(f"  repeat with: {failure['repeat']}", "")
    if report["failed"] > _FAILURES_SHOWN:
        show(f"--json lists the other {report['failed'] - _FAILURES_SHOWN:,} failures.")
    totals = ", ".join(f"{report[outcome]:,} {outcome}" for outcome in _OUTCOMES)
    show(f"{totals} in {report['seconds']:.1f} s, with seed {report['seed']}")


def _cells(group: str, checks: dict[str, dict[str, int]], columns: list[str]) -> Iterator[str]:
    yield "TVM's scenarios" if group == "tvm" else group
    for check in columns:
        counts = checks.get(check)
        yield f"{counts['passed']}/{sum(counts.values())}" if counts else "-"
    passed, failed, skipped = (any(c[outcome] for c in checks.values()) for outcome in _OUTCOMES)
    yield "FAILED" if failed else "skipped" if not passed else "ok" + ", some skipped" * skipped
