"""`memruntime bench` at a tiny size. No test depends on how long anything takes."""

import dataclasses
import json
import types

import numpy as np
import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.allocators.traces import read_trace
from memruntime.tools.bench import catalog, peers, targets, waste, workbench
from memruntime.tools.bench.loads import GIB, size_label, vector
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.cli import main

CAP = 16384
QUICK = ("--max-size", str(CAP), "--seconds", "0")
NAMES = [row.name for row in catalog.ROWS]
WHOLE = ("--max-size", "16GiB")
SMALL_ROW = "upload/buffer/64B"


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *QUICK, *arguments])


def rows_of(result):
    return {row["name"]: row for row in json.loads(result.stdout)["rows"]}


@pytest.fixture(autouse=True)
def no_real_peers(monkeypatch):
    monkeypatch.setattr(workbench, "find_peers", lambda on_cpu: ([], {}))


@pytest.fixture
def numpy_peer(monkeypatch):
    """Installs NumPy as the only peer, with any of its functions replaced."""
    peer = peers.Peer(
        name="numpy",
        module=np,
        dtype=np.dtype,
        empty=np.empty,
        zeros=np.zeros,
        upload=np.array,
        write=np.copyto,
        read=lambda array, out: np.copyto(out, array),
        numpy=np.array,
        finish=lambda: None,
        trim=lambda: None,
    )

    def install(**changes):
        found = [dataclasses.replace(peer, **changes)], {}
        monkeypatch.setattr(workbench, "find_peers", lambda on_cpu: found)

    return install


def test_every_row_runs_and_is_right(numpy_peer):
    numpy_peer()
    result = bench("--json")
    rows = rows_of(result)
    assert {name: row["reason"] for name, row in rows.items() if row["status"] != "ok"} == {}
    assert result.exit_code == 0
    assert list(rows) == [row.name for row in catalog.within_size(catalog.ROWS, CAP)]
    for name, row in rows.items():
        assert not row["failed_peers"]
        if name.startswith("waste/"):
            assert min(row["waste"]["ours"], row["waste"]["pyopencl"]) >= 1
            continue
        assert bool(row["plain_way"]) == bool(row["best_peer"]) == ("pyopencl" in row["ways"])
        assert row["ways"]["ours"]["samples"] >= 3
        assert ("par" in row["targets"]) == ("pyopencl" in row["ways"])
    assert set(rows[SMALL_ROW]["ways"]) == {"ours", "pyopencl", "limit", "numpy"}


def test_the_rows_of_a_discrete_gpu_run(monkeypatch):
    monkeypatch.setenv("MEMRUNTIME_PATHS", "gpu")
    result = bench("--only", "load/buffer", "--only", "pin", "--only", "spill/")
    assert result.exit_code == 0, result.output


def test_a_wrong_result_fails_the_run(monkeypatch):
    fill = mr.Tensor.fill
    monkeypatch.setattr(mr.Tensor, "fill", lambda tensor, value: fill(tensor, value + 1))
    result = bench("--json", "--only", "fill/buffer/4KiB", "--only", SMALL_ROW)
    rows = rows_of(result)
    assert result.exit_code == 1
    assert "fill/buffer/4KiB" in result.stderr
    assert rows["fill/buffer/4KiB"]["status"] == "wrong"
    assert rows["fill/buffer/4KiB"]["reason"] == "ours gave 8.0 at (0,), not 7.0"
    assert rows[SMALL_ROW]["status"] == "ok"


def test_a_result_that_goes_wrong_once_warm_fails(monkeypatch):
    def build(bench, load):
        answers = iter([np.ones(1)])
        return Contest(np.ones(1), Way(lambda: next(answers, np.zeros(1))), None)

    monkeypatch.setattr(catalog, "ROWS", [Row("fickle", build, vector(64))])
    assert rows_of(bench("--json"))["fickle"]["status"] == "wrong"


@pytest.mark.parametrize(("error", "listed"), [(RuntimeError, 3), (KeyboardInterrupt, 1)])
def test_finished_rows_survive_a_later_one(monkeypatch, error, listed):
    def build(bench, load):
        print("noise")
        raise error

    first, last = catalog.select_rows(["view/"])[:2]
    monkeypatch.setattr(catalog, "ROWS", [first, Row("broken", build, vector(64)), last])
    result = bench("--json")
    assert result.exit_code == 1
    assert len(rows_of(result)) == listed
    assert rows_of(result)[first.name]["status"] == "ok"


@pytest.mark.parametrize("write", [lambda array, host: 1 / 0, lambda array, host: array.fill(0)])
def test_a_broken_peer_is_left_out(numpy_peer, write):
    numpy_peer(write=write)
    result = bench("--json", "--only", SMALL_ROW)
    row = rows_of(result)[SMALL_ROW]
    assert result.exit_code == 0
    assert "numpy" in row["failed_peers"]
    assert "numpy" not in row["ways"]


def test_a_peer_that_cannot_load_is_named(monkeypatch):
    monkeypatch.setattr(peers, "_torch", lambda on_cpu: 1 / 0)
    assert peers.find_peers(on_cpu=True) == ([], {"torch": "ZeroDivisionError: division by zero"})


def test_rows_that_the_device_cannot_run_say_why(monkeypatch):
    monkeypatch.setenv("MEMRUNTIME_PATHS", "images=0")
    rows = [*catalog.select_rows(["upload/texture/rgb-u8"]), Row("huge", None, vector(GIB * GIB))]
    monkeypatch.setattr(catalog, "ROWS", rows)
    result = bench("--max-size", f"{GIB}GiB")
    assert result.exit_code == 0
    assert "skipped: the device has no images" in result.stdout
    assert "huge: skipped: the device's largest allocation is" in result.stdout


def test_a_shrunk_row_is_named_after_what_it_ran_and_has_no_target_of_its_own():
    rows = rows_of(bench("--json", "--only", "roundtrip/texture/rgba", "--only", "alloc/block"))
    assert list(rows) == [
        "alloc/block/16KiB",
        "roundtrip/texture/rgba-f32/4KiB",
        "roundtrip/texture/rgba-f32/16KiB",
    ]
    assert [row["shrunk"] for row in rows.values()] == [True, False, True]
    assert list(rows["alloc/block/16KiB"]["targets"]) == ["par"]


@pytest.mark.parametrize("cap", [4096, 1 << 20, 1 << 26])
def test_no_name_outlasts_its_size(cap):
    rows = catalog.within_size(catalog.ROWS, cap)
    assert len({row.name for row in rows}) == len(rows)
    for row in rows:
        assert row.load.nbytes <= cap
        if row.shrunk:
            assert row.name.endswith(f"/{size_label(row.load.nbytes)}")
            assert row.name.count("iB") <= 1


def test_the_fastest_way_is_the_peer_and_our_own_ways_are_none(monkeypatch, numpy_peer):
    def taking(seconds):
        return Way(lambda: np.ones(1), own_clock=lambda _: seconds)

    def build(bench, load):
        plain, own = {"slow": taking(8), "quick": taking(4)}, {"ours too": taking(1)}
        return Contest(np.ones(1), taking(2), plain, peer=lambda _: taking(3), own=own)

    numpy_peer()
    goals = [targets.faster(2, against=name) for name in ("quick", targets.BEST, "ours too")]
    monkeypatch.setattr(catalog, "ROWS", [Row("race", build, vector(64), tuple(goals))])
    row = rows_of(bench("--json"))["race"]
    assert (row["plain_way"], row["speedup"], row["best_peer"]) == ("quick", 2, "numpy")
    assert list(row["targets"].values()) == [True, False, False, True]
    assert "| quick | 2.00x | 1.50x numpy |" in bench("--markdown").stdout


@pytest.fixture
def trace(tmp_path):
    """4 MiB twice, and then 5 MiB once those are free."""
    path, sizes = tmp_path / "mine.csv", (4 << 20, 4 << 20, 5 << 20)
    path.write_text("id,lower,upper,size\na,0,2,{}\nb,1,2,{}\nc,2,3,{}\n".format(*sizes))
    return path


def test_a_named_trace_is_measured_as_it_is_and_larger(trace):
    rows = rows_of(bench("--json", *WHOLE, "--only", SMALL_ROW, "--trace", str(trace)))
    assert list(rows) == [SMALL_ROW, "waste/mine/8MiB", "waste/mine/128MiB"]
    row = rows["waste/mine/8MiB"]
    assert 1 <= row["waste"]["ours"] <= 13 / 8
    assert row["waste"]["pyopencl"] == pytest.approx(12 / 8)  # where 4 and 5 share a bin of 6
    assert row["plain_way"] == "1 bin bits"


def test_each_cuda_allocator_answers_from_its_own_process(trace, tmp_path, monkeypatch, manager):
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    (tmp_path / "cupy.py").write_text("raise ImportError('no CUDA')")
    monkeypatch.syspath_prepend(tmp_path)
    table = workbench.Workbench(manager, with_peers=False)
    table.kind = targets.DISCRETE_GPU
    table.peers = [types.SimpleNamespace(name=name) for name in ("torch", "cupy")]
    with table.row_end, table.run_end:
        found = waste.measure(lambda: read_trace(trace), table, vector(8 << 20))
    assert {name: ratio for name, ratio in found.ratios.items() if "torch" in name} == {
        "torch": 3,
        "torch expandable_segments": 1,
        "torch cudaMallocAsync": 2,
    }
    assert found.failed_peers == {"cupy": "ImportError: no CUDA"}


FAKE_TORCH = """
import os, types
setting = os.environ["PYTORCH_CUDA_ALLOC_CONF"].split(":")[1]
factor = {"True": 1, "cudaMallocAsync": 2, "native": 3}[setting]
uint8, live, peaks = None, {}, []
class empty:
    def __init__(self, size, dtype, device):
        live[id(self)] = size
        peaks.append(sum(live.values()))
    def __del__(self):
        del live[id(self)]
cuda = types.SimpleNamespace(
    synchronize=int, empty_cache=int, reset_peak_memory_stats=peaks.clear,
    max_memory_reserved=lambda: factor * max(peaks),
)
"""

PAGE = f"""Before.
<!-- bench:rows -->
| row | cause |
| --- | --- |
| `{SMALL_ROW}` | Its `cause` |
<!-- /bench -->
Between.
<!-- bench:waste -->
<!-- /bench -->
<!-- bench:machines -->
<!-- /bench -->
<!-- bench:all -->
stale
<!-- /bench -->
After.
"""


@pytest.fixture
def saved(tmp_path):
    path = str(tmp_path / "saved.json")
    return path, bench(
        "--only", SMALL_ROW, "--only", "waste/churn", "--markdown", "-o", path
    ).stdout


def test_saved_results_fill_a_page_and_keep_its_own_words(saved, tmp_path):
    (path, shown), page = saved, tmp_path / "page.md"
    assert bench("--load", path, "--markdown").stdout == shown
    page.write_text(PAGE)
    texts = []
    for _ in range(2):
        assert bench("--load", path, "--load", path, "--fill", str(page)).exit_code == 0
        texts.append(page.read_text())
    assert texts[0] == texts[1]
    lines = texts[0].splitlines()
    assert texts[0].count(shown) == 2
    assert {"Before.", "Between.", "After."} <= set(lines)
    assert "stale" not in lines
    (line,) = (line for line in lines if line.startswith(f"| `{SMALL_ROW}`"))
    assert line.count("x enqueue_copy") == 2
    assert line.endswith("| Its `cause` |")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("No markers.", "nothing to fill"),
        (PAGE.replace("64B", "65B"), "no row upload/buffer/65B"),
        (PAGE.replace("bench:all", "bench:some"), "no block 'some'"),
    ],
)
def test_no_page_changes_if_one_cannot_be_filled(saved, tmp_path, text, message):
    good, bad = tmp_path / "good.md", tmp_path / "bad.md"
    good.write_text(PAGE)
    bad.write_text(text)
    result = bench("--load", saved[0], "--fill", str(good), "--fill", str(bad))
    assert result.exit_code == 1
    assert message in result.stderr
    assert (good.read_text(), bad.read_text()) == (PAGE, text)


@pytest.mark.parametrize(
    ("target", "ours", "other", "met"),
    [
        (targets.GENERAL, 3.9e-6, 1e-6, True),
        (targets.GENERAL, 4.1e-6, 1e-6, False),
        (targets.GENERAL, 1.09, 1, True),
        (targets.GENERAL, 1.11, 1, False),
        (targets.faster(2), 1, 2.1, True),
        (targets.faster(2), 1, 1.9, False),
        (targets.within(1.2), 1.1, 1, True),
        (targets.within(1.2), 1.3, 1, False),
        (targets.share_of_limit(95), 1.05, 1, True),
        (targets.share_of_limit(95), 1.06, 1, False),
        (targets.near(1.2, 1), 2.9e-6, 2e-6, True),
        (targets.near(1.2, 1), 3.1e-6, 2e-6, False),
        (targets.faster(2, against="cupy"), 1, 1, None),
    ],
)
def test_targets(target, ours, other, met):
    times = {"ours": ours, "pyopencl": other, "limit": other}
    ways = {name: targets.Figures(time, time, 3, 1 / time, None) for name, time in times.items()}
    assert target.is_met(ways) is met


def test_names_are_unique_and_chosen_by_part_or_glob():
    assert bench("--list", *WHOLE).stdout.split() == NAMES
    assert len(set(NAMES)) == len(NAMES)
    chosen = bench("--list", "--json", *WHOLE, "--only", "*load/buffer/1mib", "--only", "among")
    assert json.loads(chosen.stdout) == [
        "upload/buffer/1MiB",
        "download/buffer/1MiB",
        "launch/among/5000-live",
    ]
    rest = bench("--list", *WHOLE, "--only", "*load/buffer/1mib", "--skip", "down")
    assert rest.stdout.split() == ["upload/buffer/1MiB"]


def test_tables_are_whole_and_json_can_be_saved_beside_them(tmp_path):
    path, name = tmp_path / "bench.json", "copy/buffer-to-texture/rgba-f32/4KiB"
    (line,) = (line for line in bench("--only", name).stdout.splitlines() if name in line)
    assert line.split()[-1] in ("yes", "NO")
    lines = bench("--only", name, "--markdown", "-o", str(path)).stdout.splitlines()
    assert [line.count("|") for line in lines if line.startswith("|")] == [12] * 3
    assert json.loads(path.read_text())["rows"][0]["name"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nonsense"], "no row matches 'nonsense'"),
        (["--max-size", "12"], "from 4KiB up"),
        (["--max-size", "large"], "such as 16MiB"),
        (["--seconds", "nan"], "finite"),
        (["--json", "--markdown"], "--json or --markdown"),
        (["--fill", "page.md"], "then give --load"),
        (["--load", "missing.json"], "missing.json: cannot read"),
        (["--load", __file__], "not what `memruntime bench --json` writes"),
        (["--trace", "missing.csv"], "missing.csv: cannot read"),
        (["--device", "nonsense"], "matches no device"),
        (["-o", "no/such/folder.json"], "Could not open file"),
    ],
)
def test_bad_arguments(arguments, message):
    result = bench(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not result.stdout
