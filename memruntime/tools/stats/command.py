"""`memruntime stats`: where the memory went, in a script, a trace or a snapshot."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from memruntime.allocators.history import History
from memruntime.allocators.inputs import is_json
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.pytorch import read_snapshot_or_profiles
from memruntime.allocators.replay import recorded_replay
from memruntime.allocators.snapshot import Snapshot
from memruntime.allocators.stacks import Site
from memruntime.allocators.stats import format_bytes
from memruntime.allocators.traces import Trace, read_trace, write_trace
from memruntime.errors import ArgumentError, FileError
from memruntime.files import write_whole
from memruntime.reports.findings import PYOPENCL, Report, build_report, figures
from memruntime.reports.text import heading, printable, render
from memruntime.reports.timeline import chrome_trace
from memruntime.tools.console import (
    PATH,
    check_outputs,
    json_option,
    plot_option,
    show,
    show_json,
    stages,
)
from memruntime.tools.plots import check_plot_path
from memruntime.tools.stats import plot as stats_plot
from memruntime.tools.stats.compare import compare
from memruntime.tools.stats.dry_run import dry_run
from memruntime.tools.stats.overview import policies, show_overview
from memruntime.tools.stats.script import Record, run_script


class Finding(NamedTuple):
    report: Report
    snapshot: Snapshot
    whole: Trace | None = None  # where the snapshot does not list every allocation


class _StatsCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # What follows a program is its own.
        ctx.allow_interspersed_args = not {"--run", "-m"} & set(args)
        return super().parse_args(ctx, args)


@click.command("stats", cls=_StatsCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="FILE... | --run SCRIPT.py [ARGS]...")
@click.option("--run", is_flag=True, help="Run a script. Options after its name are its own.")
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.option(
    "--compare",
    "comparing",
    is_flag=True,
    help="Also replay on the allocators of tensors, on pyopencl's pool, and as `run` would.",
)
@click.option("--save-trace", type=PATH, metavar="OUT.csv", help="Save the allocations as a trace.")
@click.option("--timeline", type=PATH, metavar="OUT.json", help="Save a timeline for Perfetto.")
@plot_option
@json_option
def command(
    inputs: tuple[str, ...],
    run: bool,
    is_module: bool,
    comparing: bool,
    save_trace: Path | None,
    timeline: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Show where device memory went.

    --run takes any program that uses pyopencl or memruntime, and exits with its status. A FILE
    needs no device. It is what allocator.snapshot() saved (.json), or a trace, which is replayed on
    the pooled allocator: .csv with the columns id,lower,upper,size, or .json from PyTorch's profiler.
    """
    run = run or is_module
    paths = [] if is_module else [Path(name) for name in (inputs[:1] if run else inputs)]
    if plot:
        check_plot_path(plot)
    check_outputs((plot, save_trace, timeline), paths)
    if run:
        traces = comparing or save_trace is not None
        status, records = run_script(inputs[0], inputs[1:], is_module, as_json, traces)
        if records is None:  # an empty file would pass for the run's own
            save_trace = timeline = None
        findings = [
            Finding(build_report(inputs[0], snapshot), snapshot, whole)
            for snapshot, whole in _used(inputs[0], records)
        ]
    else:
        status, findings = 0, [finding for path in paths for finding in _open(path)]
    for finding in findings if comparing else ():
        _compare(finding)
    written = _write_files(findings, save_trace, timeline, plot)
    reports = [finding.report for finding in findings]
    means = _geometric_means(reports)
    if as_json:
        show_json(
            {"reports": reports, "geometric_mean": means} | ({"exit_code": status} if run else {})
        )
    else:
        detailed = run or len(inputs) == 1
        for report in reports if detailed else ():
            show(*render(report).split("\n"), "")
        if reports and (comparing or not detailed):
            show_overview(reports, means)
    if status or not written:
        raise SystemExit(status or 1)


def _write_files(
    findings: list[Finding], trace: Path | None, timeline: Path | None, plot: Path | None
) -> bool:
    """Before any printing, which may be cut short. A failure still leaves the run its report."""
    try:
        if trace:
            largest = _largest(findings, 1, trace)
            write_trace(trace, _trace_of(largest[0]) if largest else Trace.empty())
        if timeline:
            for finding in findings:
                _history_of(finding, "a timeline")
            write_whole(timeline, chrome_trace(_titled(findings)))
        if findings and plot:
            stats_plot.draw(plot, _titled(_largest(findings, stats_plot.MAX_PANELS, plot)))
    except FileError as error:
        click.ClickException(str(error)).show()
        return False
    return True


def _titled(findings: list[Finding]) -> list[tuple[str, Snapshot]]:
    return [(heading(finding.report), finding.snapshot) for finding in findings]


def _used(program: str, records: list[Record] | None) -> list[Record]:
    """Every manager has a pooled allocator, which says nothing if another did all the work."""
    if not records:
        cause = "ended without Python's clean-up" if records is None else "used no OpenCL memory"
        click.echo(f"{printable(program)} {cause}, so there is nothing to report.", err=True)
        return []
    return [record for record in records if record[0].stats.allocations] or records[:1]


def _open(path: Path) -> Iterator[Finding]:
    if path.suffix.lower() == ".py":
        raise FileError(f"{path}: this is a script; put --run before its name")
    if not is_json(path):
        with stages(path.name) as stage:
            trace = read_trace(path, stage("reading"))
        yield _replayed(str(path), trace)
    elif isinstance(content := read_snapshot_or_profiles(path), Snapshot):
        yield Finding(build_report(str(path), content), content)
    else:
        for profile in content:
            source = f"{path} ({profile.device})"
            finding = _replayed(source, profile.trace, profile.sites, profile.clock)
            if profile.unlisted_bytes:
                finding.report["notes"].append(
                    f"PyTorch held another {format_bytes(profile.unlisted_bytes)} throughout, "
                    "which was allocated before the trace began."
                )
            yield finding


def _replayed(
    source: str, trace: Trace, sites: Sequence[Site] = (), clock: Ints | None = None
) -> Finding:
    with stages(source) as stage:
        try:
            replayed = recorded_replay(trace, PooledPool(), stage("pooled"), sites, clock)
        except ArgumentError as error:
            raise FileError(f"{source}: {error}") from error
    return Finding(build_report(source, replayed), replayed)


def _compare(finding: Finding) -> None:
    report, found, _ = finding
    trace = _trace_of(finding)
    with stages(report["source"]) as stage:
        results = compare(trace, None if found.device else found.stats, stage)
        if found.allocator == PYOPENCL:
            installed = dry_run(trace, _history_of(finding, "a trace"), stage("memruntime run"))
            if isinstance(installed, str):
                report["notes"].append(f"There is no row for `memruntime run`: {installed}.")
            else:
                results = {"memruntime run": installed} | results
            results = {"as it ran": found.stats} | results
    report["compare"] = {policy: figures(stats) for policy, stats in results.items()}


def _history_of(finding: Finding, wanted: str) -> History:
    if finding.snapshot.history is None:
        raise FileError(
            f"{finding.report['source']}: there is no history to make {wanted} from; record one "
            "with MemoryManager(record=True) or MEMRUNTIME_RECORD=1"
        )
    return finding.snapshot.history


def _trace_of(finding: Finding) -> Trace:
    history, notes = _history_of(finding, "a trace"), finding.report["notes"]
    trace = finding.whole or history.as_trace()
    note = (
        f"The run was long, so its trace has {len(trace):,} of its allocations: the latest, the "
        "largest, and those that were live at a peak."
    )
    if history.earlier and not finding.whole and note not in notes:
        notes.append(note)
    return trace


def _largest(findings: list[Finding], count: int, output: Path) -> list[Finding]:
    if len(findings) <= count:
        return findings
    click.echo(f"{output} has the {count} of {len(findings)} with the highest peak.", err=True)
    return sorted(findings, key=lambda each: -each.snapshot.stats.peak_reserved_bytes)[:count]


def _geometric_means(reports: list[Report]) -> dict[str, float]:
    """Of peak reserved over peak requested, by policy."""
    ratios: dict[str, list[float]] = {}
    for report in reports:
        for policy, result in policies(report).items():
            if result["ratio"]:
                ratios.setdefault(policy, []).append(result["ratio"])
    return {policy: statistics.geometric_mean(values) for policy, values in ratios.items()}
