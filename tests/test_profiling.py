"""`stats --run` on plain pyopencl programs, and `allocator.report()`."""

import copy
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyopencl.characterize
import pytest

import memruntime as mr
from memruntime.allocators.traces import read_trace
from memruntime.reports.findings import PARTS

START = """\
import numpy as np, pyopencl as cl, pyopencl.array as cla, pyopencl.tools as tools
device = cl.get_platforms()[0].get_devices()[0]; context = cl.Context([device])
queue, RW = cl.CommandQueue(context), cl.mem_flags.READ_WRITE
"""
LIBRARY = """\
import pyopencl.array as cla
def double(queue, host):
    return _double(cla.to_device(queue, host))
def _double(array):
    return array.copy().get() * 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text(LIBRARY)
    path = Path(mr.__file__).parent.parent, tmp_path / "site-packages"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, path)), prepend=os.pathsep)
    monkeypatch.delenv("MEMRUNTIME_DEBUG", raising=False)
    monkeypatch.chdir(tmp_path)


def stats(*arguments):
    command = [sys.executable, "-m", "memruntime", "stats", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def profile(program, *options, start=START):
    """With `START`, the program's first line is line 4."""
    Path("job.py").write_text(start + textwrap.dedent(program))
    return json.loads(stats("--json", *options, "--run", "job.py"))["reports"]


def by_line(entries):
    return {int(entry["site"].rpartition(":")[2]): entry["bytes"] for entry in entries}


def test_every_kind_of_memory_is_in_one_report_for_the_device():
    svm = pyopencl.characterize.has_coarse_grain_buffer_svm(
        pyopencl.get_platforms()[0].get_devices()[0]
    )
    (report,) = profile(
        f"""\
        kept = cl.Buffer(context, RW, 1000)
        other = cl.Buffer(cl.Context([device]), RW, 2000)
        image = cl.image_from_array(context, np.ones((5, 10, 4), "f4"), 4)
        pool = tools.MemoryPool(tools.ImmediateAllocator(queue)); pool(9000); block = pool(9000)
        shared = cl.csvm_empty(context, 100, "u1") if {svm} else None
        import memruntime as mr; ours = mr.MemoryManager(device, paths="plain").empty(300, "u1")
        other.release(); del image
        assert type(kept) is cl.Buffer and pool.managed_bytes == 9215
        """
    )
    kinds = {entry["kind"]: entry["bytes"] for entry in report["kinds"]}
    expected = {"buffers": 3000, "images": 800, "pyopencl pools": 18000, "pooled allocator": 300}
    assert kinds == expected | ({"SVM blocks": 100} if svm else {})
    live = {4: 1000, 7: 9000, 9: 300} | ({8: 100} if svm else {})
    assert by_line(report["end"]["lines"]) == live
    assert by_line(report["peak_live"]["lines"]) == live | {5: 2000, 6: 800}
    figures = report["stats"]
    assert figures["peak_requested_bytes"] == 13100 + 100 * svm
    assert (figures["allocations"], figures["driver_allocations"]) == (6 + svm, 5 + svm)
    *parts, reserved = (report["peak_reserved"][f"{part}_bytes"] for part in PARTS)
    assert sum(parts) == reserved == figures["peak_reserved_bytes"]


def test_each_device_has_its_report(monkeypatch):
    if "Portable" not in pyopencl.get_platforms()[0].name:
        pytest.skip("only PoCL shows a processor twice")
    monkeypatch.setenv("POCL_DEVICES", "basic basic")
    reports = profile(
        """\
        for size, each in enumerate(device.platform.get_devices()[:2], 1):
            cl.Buffer(cl.Context([each]), RW, 100 * size)
        """
    )
    assert [report["stats"]["peak_requested_bytes"] for report in reports] == [100, 200]
    assert reports[0]["device"] != reports[1]["device"]


def test_the_users_line_comes_first_and_the_librarys_frames_below_it():
    (report,) = profile(
        """\
        import library
        def step():
            return library.double(queue, np.ones(1000, "u1"))
        assert step().sum() == 2000
        cla.to_device(queue, np.ones(10, "u1"))
        """,
        *("--compare", "--plot", "out.svg", "--timeline", "out.json"),
    )
    (holder,) = report["peak_live"]["lines"]
    assert (holder["site"], holder["bytes"]) == (f"{Path('job.py').resolve()}:6", 2000)
    assert holder["code"].startswith("return library.double(")
    first, second = holder["stacks"]
    assert first["caller"].endswith("job.py:7 in <module>") and first["above"] == [first["caller"]]
    assert second["below"][:2] == ["library.py:3 in double", "library.py:5 in _double"]
    assert by_line(report["transfers"]) == {6: 3000, 8: 10}
    directions = [report["traffic"][f"{way}_bytes"] for way in ("uploaded", "downloaded", "copied")]
    assert directions == [1010, 1000, 1000]
    compared = report["compare"]
    assert compared["as it ran"]["driver_allocations"] == 3
    assert compared["pooled"]["driver_allocations"] == 1
    assert "job.py:6  return library.double(" in Path("out.svg").read_text()
    events = json.loads(Path("out.json").read_text())["traceEvents"]
    begun = {e["id2"]["local"]: e for e in events if e["ph"] == "b"}
    ended = {e["id2"]["local"]: e for e in events if e["ph"] == "e"}
    assert [(e["name"], e["args"]["bytes"]) for e in begun.values()] == [
        *[("job.py:6, 1000 B", 1000), ("job.py:6, 1000 B", 1000), ("job.py:8, 10 B", 10)]
    ]
    assert all(0 <= begun[key]["ts"] < ended[key]["ts"] for key in begun)
    live = [e["args"]["bytes"] for e in events if e["name"] == "live"]
    assert live == [1000, 2000, 1000, 0, 10, 0]
    assert sum(e["args"]["bytes"] for e in events if e.get("cat") == "transfer") == 3010


@pytest.mark.parametrize(
    ("place", "listed", "blamed"),
    [
        ("target[1]", "elsewhere.py", "job.py:5"),
        ("project", "__editable__.elsewhere.pth", "elsewhere.py:3"),
        (".", "elsewhere.py", "elsewhere.py:3"),
    ],
)
def test_a_library_is_known_by_its_record_in_any_folder(monkeypatch, place, listed, blamed):
    Path(place, "elsewhere-1.dist-info").mkdir(parents=True)
    Path(place, "elsewhere-1.dist-info", "RECORD").write_text(f"\n{listed},sha256=0,1\n")
    Path(place, "broken-1.dist-info").mkdir()
    Path(place, "broken-1.dist-info", "RECORD").write_bytes(b"\xff\0")
    Path(place, "elsewhere.py").write_text(LIBRARY)
    monkeypatch.setenv("PYTHONPATH", place, prepend=os.pathsep)
    (report,) = profile("import elsewhere\nelsewhere.double(queue, np.ones(8))")
    assert blamed in [Path(line["site"]).name for line in report["peak_live"]["lines"]]


def test_the_row_for_run_is_what_the_program_holds_under_install():
    program = """\
        rng, kept = np.random.default_rng(0), [None] * 4
        own = tools.ImmediateAllocator(queue)
        for step in range(300):
            kept[step % 4] = cla.empty(queue, 40_000 * int(rng.integers(20, 50)), "u1")
            if step % 7 == 0:
                cl.Buffer(context, RW, 800_000), cla.empty(queue, 840_000, "u1", allocator=own)
        """
    (alone,) = profile(program, "--compare")
    (installed,) = profile(
        textwrap.dedent(program) + "open('real', 'w').write(json.dumps(vars(ours.stats())))",
        "--compare",
        start=START + "import json, memruntime; ours = memruntime.install()\n",
    )
    real, row = json.loads(Path("real").read_text()), alone["compare"]["memruntime run"]
    for name in "peak_requested_bytes", "peak_reserved_bytes", "allocations", "driver_allocations":
        assert row[name] == real[name]
    assert 86 < row["driver_allocations"] < row["allocations"] == 386
    assert installed["compare"]["memruntime run"] == row


def test_there_is_no_row_for_run_where_it_would_be_a_guess():
    Path("job.py").write_text(START + "tools.MemoryPool(tools.ImmediateAllocator(queue))(100)")
    output = stats("--compare", "--run", "job.py")
    assert "no row for `memruntime run`: the program has pools of its own" in output
    assert "pooled: if every block were a memruntime tensor" in output


@pytest.mark.parametrize("mixed", [False, True])
def test_the_row_for_run_after_a_long_run(mixed):
    (report,) = profile(
        f"""\
        kept = cl.Buffer(context, RW, 64)
        for step in range(52_000):
            cl.Buffer(context, RW, 8) if {mixed} and step % 2 else cla.empty(queue, 8, "u1")
        """,
        "--compare",
    )
    if mixed:
        assert "memruntime run" not in report["compare"] and "too long" in report["notes"][0]
    else:
        row = report["compare"]["memruntime run"]
        assert (row["allocations"], row["driver_allocations"]) == (52_001, 2)


def test_a_pool_that_is_emptied_or_dropped_stops_counting():
    (report,) = profile(
        """\
        make = lambda: tools.MemoryPool(tools.ImmediateAllocator(queue))
        kept = make(); kept(50_000); kept.free_held(); kept(50_000); kept.free_held()
        for _ in range(20):
            make()(50_000)
        cl.Buffer(context, RW, 8)
        """
    )
    assert 50_000 <= report["stats"]["peak_reserved_bytes"] < 54_000
    assert (report["end"]["reserved_bytes"], report["stats"]["driver_allocations"]) == (0, 23)


def test_arrays_under_install_count_once():
    (report,) = profile(
        """\
        import memruntime; memruntime.install()
        for _ in range(3):
            cla.to_device(queue, np.ones(1000, "u1")).get()
        """
    )
    assert (report["stats"]["allocations"], report["stats"]["peak_requested_bytes"]) == (3, 1000)
    assert by_line(report["transfers"]) == {6: 6000}


def test_a_module_runs_and_its_options_are_its_own():
    Path("job.py").write_text(START + "import sys; cl.Buffer(context, RW, int(sys.argv[2]))\n")
    assert "peak live          77 B" in stats("--run", "-m", "job", "--json", "77")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_program_may_set_variables_and_fork_before_it_starts_opencl():
    (report,) = profile(
        """\
        import os, sys
        assert not {"numpy", "pyopencl", "memruntime"} & set(sys.modules)
        os.environ["PYOPENCL_NO_CACHE"] = "1"
        import pyopencl as cl, pyopencl.array as cla
        os.environ["POCL_MAX_PTHREAD_COUNT"] = "1"
        child = os.fork()
        device = cl.get_platforms()[0].get_devices()[0]
        assert device.max_compute_units == 1 or "Portable" not in device.platform.name
        queue = cl.CommandQueue(context := cl.Context([device]))
        assert cl._PYOPENCL_NO_CACHE and (cla.zeros(queue, 10 if child else 99, "u1") + 1).get().all()
        assert not child or os.waitpid(child, 0)[1] == 0
        """,
        start="",
    )
    assert report["stats"]["peak_requested_bytes"] == 20


def test_a_long_run_keeps_its_peak_and_its_whole_trace():
    (report,) = profile(
        """\
        cl.Buffer(context, RW, 5000)
        for size in range(60_000):
            cl.Buffer(context, RW, 1 + size % 100)
        """,
        *("--save-trace", "run.csv", "--plot", "run.svg"),
    )
    assert by_line(report["peak_live"]["lines"]) == {4: 5000}
    assert by_line(report["sites"]) == {4: 5000, 6: 600 * 5050}
    assert "of 60,001)" in Path("run.svg").read_text()
    assert read_trace("run.csv").size.tolist() == [5000] + list(range(1, 101)) * 600


def test_names_and_paths_stay_text():
    name = "_$^$ <b>&\x1b[2J.py"
    Path(name).write_text(START + "kept = cl.Buffer(context, RW, 8)  # $\\frac$ </svg>\x1b\n")
    output = stats("--plot", "out.svg", "--timeline", "out.json", "--run", name)
    assert "_$^$ <b>&\\x1b[2J.py:4" in output and "\x1b" not in output
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")
    assert f"{name}:4, 8 B" in [
        e["name"] for e in json.loads(Path("out.json").read_text())["traceEvents"]
    ]


def test_the_report_from_python_is_the_commands(fresh):
    manager = fresh(record=True, paths="plain")
    allocator = manager.allocator()
    kept = allocator.alloc(1000, name="<i>$x$</i>\n")
    kept.view((5, 7, 4), "uint8", "global.texture").copy_from(np.ones((5, 7, 4), "u1"))
    kept.view(100, "uint8").numpy()
    report = allocator.report()
    allocator.snapshot("pool.json")
    assert stats("pool.json") == f"pool.json: {report}\n\n"
    moved = " ".join(report.partition("bytes moved")[2].split())
    synced = f"{manager.traffic.synced_bytes} B 1 - hidden sync of buffer and image"
    assert f".numpy() {synced} 100 B 1 - device -> host" in moved
    assert repr(report) == report and "<i>$x$</i>\\n" in report
    assert ElementTree.fromstring(report._repr_html_()).text == report
    assert "record=True" in fresh(record=False).allocator().report()


def test_spills_are_blamed_on_the_line_that_caused_them(fresh):
    manager = fresh(record=True, debug=False, limit=3 << 20, spill=True)
    kept = [manager.zeros(2 << 20, "uint8")]
    kept.append(manager.zeros(2 << 20, "uint8"))
    before = copy.copy(manager.traffic)
    before.uploaded_bytes += 1
    assert before != manager.traffic == copy.copy(manager.traffic)
    transfers = manager.allocator().snapshot()["transfers"]
    assert transfers["bytes"] == [manager.traffic.downloaded_bytes] == [2 << 20]
    (stack,) = transfers["stacks"]
    assert (stack["kind"], stack["code"][:11]) == ("hidden copy, device -> host", "kept.append")
