import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyopencl.tools
import pytest
from click.testing import CliRunner

from memruntime.allocators.replay import replay
from memruntime.allocators.snapshot import BlockState, SlabState
from memruntime.allocators.traces import Trace, read_trace, write_trace
from memruntime.reports.findings import PARTS, slab_map
from memruntime.tools.bins import BIN_BITS
from memruntime.tools.cli import main

HEADER = "id,lower,upper,size\n"
VERSION_1 = str(Path(__file__).parent / "data" / "snapshot-v1.json")
SCRIPT = """\
import numpy as np
import memruntime as mr
manager = mr.MemoryManager(paths="plain")
kept = manager.allocator().alloc(1000, name="kept")
for _ in range(9):
    manager.empty(500, "uint8")
image = kept.view((5, 7, 4), "uint8", "global.texture").copy_from(np.ones((5, 7, 4), "u1"))
kept.view(100, "uint8").numpy()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text(HEADER + "b,1,3,3000\na,0,2,1000\nc,3,4,3000\nd,0,9,0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMRUNTIME_DEBUG", raising=False)
    return tmp_path


def run(*arguments, **env):
    return CliRunner().invoke(main, ["stats", *arguments], env=env, catch_exceptions=False)


def reports(*arguments):
    return json.loads(run("--json", *arguments).stdout)["reports"]


def words(text):
    return " ".join(text.split())


@pytest.fixture
def python(request):
    """Runs a real process, with the real standard streams."""

    def call(*arguments, **env):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)

    return call


def random_trace(seed, count=300):
    rng = np.random.default_rng(seed)
    lower = rng.integers(0, count, count)
    size = (2 ** rng.uniform(0, 20, count)).astype(np.int64) * (rng.random(count) > 0.02)
    return Trace(list(map(str, range(count))), lower, lower + rng.integers(1, 30, count), size)


def test_a_trace_is_replayed():
    (report,) = reports("in.csv")
    stats, peak = report["stats"], report["peak_live"]
    assert (stats["peak_requested_bytes"], stats["allocations"]) == (4000, 4)
    assert (stats["driver_allocations"], stats["hit_rate"]) == (1, 0.75)
    assert (peak["requested_bytes"], peak["rounding_bytes"]) == (4000, 96)
    assert [block["name"] for block in peak["largest_blocks"]] == ["b", "a"]
    assert [(c["up_to_bytes"], c["allocations"]) for c in report["sizes"]] == [
        (256, 1),
        (1024, 1),
        (4096, 2),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_waste_adds_up(seed):
    trace = random_trace(seed)
    write_trace("in.csv", trace)
    (report,) = reports("in.csv")
    live = [trace.size[(trace.lower <= t) & (t < trace.upper)].sum() for t in trace.lower]
    assert report["stats"]["peak_requested_bytes"] == max(live)
    assert report["peak_live"]["requested_bytes"] == max(live)
    *parts, reserved = (report["peak_reserved"][f"{part}_bytes"] for part in PARTS)
    assert min(parts) >= 0 and sum(parts) == reserved == report["stats"]["peak_reserved_bytes"]


def test_the_comparison_is_what_pyopencls_real_pool_does(manager):
    trace = random_trace(3)
    write_trace("in.csv", trace)
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(manager.queue))
    replay(trace, pool, lambda buffer: buffer.release())
    compared = reports("in.csv", "--compare")[0]["compare"]
    assert compared["pyopencl"]["peak_reserved_bytes"] == pool.managed_bytes
    assert compared["pyopencl"]["driver_allocations"] == pool.held_blocks
    assert compared["naive"]["driver_allocations"] == np.count_nonzero(trace.size)
    held = []
    for bits in BIN_BITS:
        pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(manager.queue), bits)
        replay(trace, pool, lambda buffer: buffer.release())
        held.append(pool.managed_bytes)
    assert compared["pyopencl tuned"]["peak_reserved_bytes"] == min(held) < max(held)


def test_several_traces_give_a_geometric_mean(folder):
    (folder / "quarter.csv").write_text(HEADER + "a,0,1,128\n")
    (folder / "whole.csv").write_text(HEADER + "a,0,1,512\n")
    (folder / "none.csv").write_text(HEADER)
    files = "quarter.csv", "whole.csv", "none.csv", "--compare"
    means = json.loads(run(*files, "--json").stdout)["geometric_mean"]
    assert means["naive"] == pytest.approx(2)
    assert "naive 2.00" in words(run(*files).stdout).partition("geometric mean")[2]


def test_the_memory_need_not_exist(folder):
    (folder / "in.csv").write_text(HEADER + f"a,0,2,{1 << 50}\nb,1,3,{1 << 50}\n")
    compared = reports("in.csv", "--compare")[0]["compare"]
    assert all(result["peak_reserved_bytes"] >= 1 << 51 for result in compared.values())


def test_the_timeline_has_its_counters_first_and_sizes_on_few_tracks(folder):
    (folder / "few.csv").write_text(HEADER + "a,0,2,100\nb,1,2,2048\n")
    (folder / "many.csv").write_text(HEADER + "".join(f"a,0,1,{n}\n" for n in range(200, 300)))
    run("few.csv", "many.csv", "--timeline", "out.json")
    events = json.loads((folder / "out.json").read_text())["traceEvents"]
    assert {e["pid"] for e in events if e["ph"] == "C"} == {1, 2}
    assert {(e["pid"], e["name"]) for e in events if e["ph"] in "be"} == {
        (3, "blocks, 100 B"),
        (3, "blocks, 2.0 KiB"),
        (4, "blocks, up to 256 B"),
        (4, "blocks, up to 1.0 KiB"),
    }
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = [e["pid"] for e in events if e["ph"] in "bi"]
    as_in_perfetto = sorted(titles, key=lambda pid: (-slices.count(pid), titles[pid]))
    assert as_in_perfetto == [2, 4, 1, 3]


def test_the_briefest_block_shows_in_the_plot(fresh):
    from matplotlib.image import imread

    allocator = fresh(record=True).allocator("naive")
    for step in range(3000):
        allocator.alloc(256, "uint8")
        if step == 1000:
            allocator.alloc(1 << 20, "uint8")
    allocator.snapshot("run.json")
    run("run.json", "--plot", "run.png")
    red, green, blue, _ = np.moveaxis(imread("run.png"), 2, 0)
    coloured = (abs(red - blue) > 0.4) | (abs(green - blue) > 0.4)
    assert np.count_nonzero(coloured.sum(axis=0) > 200) >= 2  # columns of pixels


def test_the_map_of_a_slab():
    blocks = [BlockState(0, 25, 25, "", ""), BlockState(460, 20, 20, "", "")]
    assert slab_map(SlabState(480, False, blocks)) == "##+" + "." * 43 + "##"


def test_a_snapshot_opens_with_no_device(monkeypatch):
    monkeypatch.setattr("pyopencl.get_platforms", list)
    output = words(run(VERSION_1, "--compare", COLUMNS="20").stdout)
    assert "still live name line" in output and "293.0 KiB weights model.py:6" in output
    assert "hidden syncs 0 to images and 1 to buffers" in output and "pyopencl" in output


def test_a_snapshot_without_history(fresh):
    allocator = fresh(record=False).allocator()
    with allocator.alloc(1000, name="weights"):
        allocator.snapshot("pool.json")
    assert "1000 B weights" in words(run("pool.json", "--plot", "pool.png").stdout)
    assert Path("pool.png").read_bytes().startswith(b"\x89PNG")
    assert "record=True" in run("pool.json", "--compare").stderr


def test_an_empty_run_is_read_back(fresh):
    allocator = fresh(record=True).allocator()
    allocator.save_trace("run.csv")
    allocator.snapshot("run.json")
    for file in ("run.csv", "run.json"):
        assert "allocations 0," in words(run(file, "--compare", "--plot", "run.svg").stdout)
    planned = CliRunner().invoke(main, ["plan", "run.csv", "--json", "--plot", "plan.svg"])
    assert planned.exit_code == 0 and json.loads(planned.stdout)["height"] == 0


def test_users_text_stays_text(folder):
    name = "[bold]$^$ <a>&--:smile:\x1b.csv"
    (folder / name).write_text(HEADER + "[/red]\x1b[2J:smile:,0,1,8\n")
    output = run(name, "in.csv", "--plot", "out.svg").stdout + run(name).stdout
    assert "[bold]$^$ <a>&--:smile:\\x1b.csv" in output and "[/red]\\x1b[2J:smile:" in output
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")


def test_a_name_that_the_locale_cannot_spell(folder, python):
    (folder / "in.csv").write_text(HEADER + "poids é,0,1,8\n", encoding="utf-8")
    result = python("-m", "memruntime", "stats", "in.csv", PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and "poids \\xe9" in result.stdout


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", "missing.csv", "missing.csv: cannot read"),
        ("", "missing.json", "missing.json: cannot read"),
        ("", "--run missing.py", "missing.py: cannot read"),
        ("", "script.py", "put --run before"),
        ("", "in.csv", "in.csv, row 1: the file is empty"),
        (HEADER + "a,0,1", "in.csv", "in.csv, row 2: the row is cut short"),
        (HEADER + "a,0,1,-8\n", "in.csv", "in.csv, row 2: size is negative"),
        (HEADER + "a,1,1,8\n", "in.csv", "in.csv, row 2: upper (1) must be greater"),
        (HEADER + f"a,0,1,{2**62}\n" * 2, "in.csv", "in.csv: the sizes add up"),
        (HEADER, "in.csv --plot out.bmp", "must end in .png or .svg"),
        (HEADER, "in.csv --plot nowhere/out.png", "there is no folder"),
        (HEADER, "in.csv --save-trace in.csv", "this is an input"),
    ],
)
def test_a_failure_is_one_line(folder, content, arguments, message):
    (folder / "in.csv").write_text(content)
    result = run(*arguments.split())
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_a_script_is_reported_on(folder):
    (folder / "script.py").write_text(SCRIPT)
    (report,) = reports("--save-trace", "run.csv", "--plot", "run.png", "--run", "script.py")
    assert report["end"]["largest_blocks"] == [
        {"bytes": 1000, "name": "kept", "site": f"{folder / 'script.py'}:4"}
    ]
    top = report["sites"][0]
    assert (top["site"][-11:], top["allocations"], top["bytes"]) == ("script.py:6", 9, 4500)
    traffic = report["traffic"]
    assert (traffic["uploaded_bytes"], traffic["downloaded_bytes"]) == (140, 100)
    assert (traffic["syncs_to_buffer"], traffic["syncs_to_image"]) == (1, 0)
    assert read_trace("run.csv").size.tolist() == [1000] + [500] * 9
    assert reports("run.csv")[0]["stats"]["peak_requested_bytes"] == 1500


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "1 / 0", "def"])
def test_a_script_runs_as_python_would_run_it(folder, python, ending):
    (folder / "sub").mkdir()
    (folder / "sub" / "beside.py").write_text("")
    (folder / "sub" / "script.py").write_text(
        "import beside, sys, __main__\n"
        "print(__name__, __file__, __main__.beside.__name__, sys.argv, sys.path, __spec__)\n"
        f"{ending}\n"
    )
    arguments = "sub/script.py", "--json", "-h", "--", "--plot"
    plain = python(*arguments)
    watched = python("-m", "memruntime", "stats", "--run", *arguments)
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    note = "sub/script.py used no OpenCL memory, so there is nothing to report.\n"
    assert watched.stderr == plain.stderr + note


def test_json_stays_clean_and_a_failed_script_is_reported(folder, python):
    (folder / "script.py").write_text(
        SCRIPT + "import atexit, os\n"
        "print('print'); os.write(1, b'write'); atexit.register(print, 'exit'); os.chdir('..')\n"
        "def fail(local): raise KeyError('oops')\n"
        "fail(manager.allocator().alloc(2000, name='local'))\n"
    )
    result = python("-m", "memruntime", "stats", "--json", "--run", "script.py")
    found = json.loads(result.stdout)
    assert result.returncode == found["exit_code"] == 1
    assert all(text in result.stderr for text in ("print", "write", "exit", "KeyError: 'oops'"))
    live = found["reports"][0]["end"]["largest_blocks"]
    assert [block["name"] for block in live] == ["local", "kept"]


def test_dropped_managers_late_threads_and_garbage(folder):
    (folder / "script.py").write_text(
        "import threading, weakref, memruntime as mr\n"
        "first = mr.MemoryManager(); first.empty(10, 'u1'); gone = weakref.ref(first.allocator())\n"
        "del first; assert gone() is None\n"
        "naive = mr.MemoryManager().allocator('naive'); kept = []\n"
        "cycle = [naive.alloc(20)]; cycle.append(cycle); del cycle\n"
        "threading.Timer(0.1, lambda: kept.append(naive.alloc(30))).start()\n"
    )
    found = json.loads(run("--json", "--run", "script.py").stdout)
    assert found["exit_code"] == 0
    assert [
        (r["allocator"], r["stats"]["allocations"], r["end"]["requested_bytes"])
        for r in found["reports"]
    ] == [("pooled", 1, 0), ("naive", 2, 30)]


def test_a_script_that_is_killed_gives_the_shells_status(folder):
    (folder / "script.py").write_text("import os; os.kill(os.getpid(), 9)")
    result = run("--run", "script.py")
    assert result.exit_code == 137 and "without Python's clean-up" in result.stderr


def test_the_library_loads_none_of_the_commands_libraries(python):
    code = "import sys, memruntime; print({'click', 'rich', 'matplotlib'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
