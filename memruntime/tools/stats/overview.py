"""Several reports, or policies, side by side."""

from memruntime.allocators.stats import format_bytes
from memruntime.reports.findings import Report
from memruntime.reports.text import ratio
from memruntime.tools.console import show, table

_MEANINGS = {
    "memruntime run": "the unchanged program under that command, if it uses one in-order queue",
    "pooled": "if every block were a memruntime tensor, on the default allocator",
    "naive": "the same on the naive allocator, which keeps nothing",
    "pyopencl": "if every block came from one pyopencl MemoryPool, with its default bins",
    "pyopencl tuned": "the same with the best leading_bits_in_bin_id for this trace",
}


def show_overview(reports: list[Report], means: dict[str, float]) -> None:
    """A row for each file and policy."""
    headers = (
        "trace",
        "policy",
        "peak live",
        "peak reserved",
        "ratio",
        "driver calls",
        "hit rate",
        "moved",
    )
    rows = [
        [
            "" if index else _title(report),
            policy,
            format_bytes(figures["peak_requested_bytes"]),
            format_bytes(figures["peak_reserved_bytes"]),
            ratio(figures["ratio"]),
            f"{figures['driver_allocations']:,}",
            f"{figures['hit_rate']:.1%}",
            format_bytes(figures["moved_bytes"]),
        ]
        for report in reports
        for index, (policy, figures) in enumerate(policies(report).items())
    ]
    if len(reports) > 1:
        for index, (policy, mean) in enumerate(means.items()):
            rows.append(["" if index else "geometric mean", policy, "", "", ratio(mean)])
    show(table(headers, rows, right=range(2, len(headers))))
    compared = {policy for report in reports for policy in report.get("compare", ())}
    if compared:
        show("", *(f"{name}: {text}" for name, text in _MEANINGS.items() if name in compared))


def policies(report: Report) -> dict[str, Report]:
    return report.get("compare") or {report["allocator"]: report["stats"]}


def _title(report: Report) -> str:
    return " on ".join(filter(None, (report["source"], report["device"])))
