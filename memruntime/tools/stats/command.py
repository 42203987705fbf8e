"""`memruntime stats`: where the memory went, in a script, a trace or a snapshot."""

from __future__ import annotations

import statistics
from pathlib import Path

import click

from memruntime.allocators import snapshot
from memruntime.allocators.pooled import PooledPool
from memruntime.allocators.replay import recorded_replay
from memruntime.allocators.snapshot import Snapshot
from memruntime.allocators.traces import Trace, read_trace, write_trace
from memruntime.errors import ArgumentError, FileError
from memruntime.tools.console import (
    PATH,
    check_outputs,
    json_option,
    plot_option,
    show_json,
    stages,
)
from memruntime.tools.plots import check_plot_path
from memruntime.tools.stats import plot as stats_plot
from memruntime.tools.stats.compare import compare
from memruntime.tools.stats.report import Report, build_report, figures
from memruntime.tools.stats.script import run_script
from memruntime.tools.stats.tables import heading, policies, show_overview, show_report

Finding = tuple[Report, Snapshot]


class _StatsCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = "--run" not in args  # what follows a script is its own
        return super().parse_args(ctx, args)


@click.command("stats", cls=_StatsCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="FILE... | --run SCRIPT.py [ARGS]...")
@click.option("--run", is_flag=True, help="Run a script. Options after its name are its own.")
@click.option(
    "--compare", "comparing", is_flag=True, help="Also replay on naive and on pyopencl's pool."
)
@click.option("--save-trace", type=PATH, metavar="OUT.csv", help="Save the allocations as a trace.")
@plot_option
@json_option
def command(
    inputs: tuple[str, ...],
    run: bool,
    comparing: bool,
    save_trace: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Show where device memory went.

    A FILE is a trace (.csv, with the columns id,lower,upper,size), which is replayed on the pooled
    allocator, or what allocator.snapshot() saved (.json). Neither needs a device. With --run, the
    exit status is the script's.
    """
    paths = [Path(name) for name in (inputs[:1] if run else inputs)]
    if plot:
        check_plot_path(plot)
    check_outputs((plot, save_trace), paths)
    if run:
        status, snapshots = run_script(paths[0], inputs[1:], silence_stdout=as_json)
        if snapshots is None:  # an empty trace would pass for the run's own
            save_trace = None
        findings = [_examine(paths[0], each, comparing) for each in _used(paths[0], snapshots)]
    else:
        status, findings = 0, [_open(path, comparing) for path in paths]
    written = _write_files(findings, save_trace, plot)
    reports = [report for report, _ in findings]
    means = _geometric_means(reports)
    if as_json:
        show_json(
            {"reports": reports, "geometric_mean": means} | ({"exit_code": status} if run else {})
        )
    else:
        for report in reports if run or len(reports) == 1 else ():
            show_report(report)
        if reports and (comparing or (len(reports) > 1 and not run)):
            show_overview(reports, means)
    if status or not written:
        raise SystemExit(status or 1)


def _write_files(findings: list[Finding], trace: Path | None, plot: Path | None) -> bool:
    """Before any printing, which may be cut short. A failure still leaves the run its report."""
    try:
        if trace:
            _save_trace(trace, findings)
        if findings and plot:
            shown = _largest(findings, stats_plot.MAX_PANELS, plot)
            stats_plot.draw(plot, [(heading(report), each) for report, each in shown])
    except FileError as error:
        click.ClickException(str(error)).show()
        return False
    return True


def _used(script: Path, snapshots: list[Snapshot] | None) -> list[Snapshot]:
    """Every manager has a pooled allocator, which says nothing if another did all the work."""
    if not snapshots:
        cause = "ended without Python's clean-up" if snapshots is None else "made no MemoryManager"
        click.echo(f"{script} {cause}, so there is nothing to report.", err=True)
        return []
    return [each for each in snapshots if each.stats.allocations] or snapshots[:1]


def _open(path: Path, comparing: bool) -> Finding:
    if path.suffix.lower() == ".py":
        raise FileError(f"{path}: this is a script; put --run before its name")
    if path.suffix.lower() == ".json":
        return _examine(path, snapshot.load(path), comparing)
    with stages(path.name) as stage:
        trace = read_trace(path, stage("reading"))
        try:
            replayed = recorded_replay(trace, PooledPool(), stage("pooled"))
        except ArgumentError as error:
            raise FileError(f"{path}: {error}") from error
    return _examine(path, replayed, comparing)


def _examine(source: Path, found: Snapshot, comparing: bool) -> Finding:
    report = build_report(str(source), found)
    if comparing:
        trace = _trace_of(report, found)
        with stages(source.name) as stage:
            results = compare(trace, None if found.device else found.stats, stage)
        report["compare"] = {policy: figures(stats) for policy, stats in results.items()}
    return report, found


def _trace_of(report: Report, found: Snapshot) -> Trace:
    if found.history is None:
        raise FileError(
            f"{report['source']}: there is no history to make a trace from; record one with "
            "MemoryManager(record=True) or MEMRUNTIME_RECORD=1"
        )
    return found.history.as_trace()


def _save_trace(path: Path, findings: list[Finding]) -> None:
    largest = _largest(findings, 1, path)
    write_trace(path, _trace_of(*largest[0]) if largest else Trace.empty())


def _largest(findings: list[Finding], count: int, output: Path) -> list[Finding]:
    if len(findings) <= count:
        return findings
    click.echo(f"{output} has the {count} of {len(findings)} with the highest peak.", err=True)
    return sorted(findings, key=lambda finding: -finding[1].stats.peak_reserved_bytes)[:count]


def _geometric_means(reports: list[Report]) -> dict[str, float]:
    """Of peak reserved over peak requested, by policy."""
    ratios: dict[str, list[float]] = {}
    for report in reports:
        for policy, result in policies(report).items():
            if result["ratio"]:
                ratios.setdefault(policy, []).append(result["ratio"])
    return {policy: statistics.geometric_mean(values) for policy, values in ratios.items()}
