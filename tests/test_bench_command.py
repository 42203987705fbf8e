"""`memruntime bench` at a tiny size. No test depends on how long anything takes."""

import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.tools.bench import catalog, peers, targets, workbench
from memruntime.tools.bench.loads import GIB, vector
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.cli import main

QUICK = ("--max-size", "16KiB", "--seconds", "0")
NAMES = [row.name for row in catalog.ROWS]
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
    assert list(rows) == NAMES
    for row in rows.values():
        assert not row["failed_peers"]
        assert row["ways"]["ours"]["samples"] >= 3
        assert ("par" in row["targets"]) == ("pyopencl" in row["ways"])
    assert set(rows[SMALL_ROW]["ways"]) == {"ours", "pyopencl", "limit", "numpy"}


def test_the_rows_of_a_discrete_gpu_run(monkeypatch):
    monkeypatch.setenv("MEMRUNTIME_PATHS", "gpu")
    result = bench("--only", "load/buffer", "--only", "pinned")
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

    first, last = catalog.ROWS[:2]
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


def test_a_shrunk_row_is_not_held_to_its_own_target():
    rows = rows_of(bench("--json", "--only", "alloc/block"))
    assert list(rows["alloc/block/64B"]["targets"]) == ["within 3x of pyopencl", "par"]
    assert list(rows["alloc/block/256MiB"]["targets"]) == ["par"]
    assert rows["alloc/block/256MiB"]["shrunk"]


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
        (targets.gpu_rate(45), 1 / 46, 1, True),
        (targets.gpu_rate(45), 1 / 44, 1, False),
        (targets.faster(2, against="cupy"), 1, 1, None),
    ],
)
def test_targets(target, ours, other, met):
    times = {"ours": ours, "pyopencl": other, "limit": other}
    ways = {name: targets.Figures(time, time, 3, 1 / time, None) for name, time in times.items()}
    assert target.is_met(ways) is met


def test_names_are_unique_and_chosen_by_part_or_glob():
    assert bench("--list").stdout.split() == NAMES
    assert len(set(NAMES)) == len(NAMES)
    chosen = bench("--list", "--json", "--only", "*load/buffer/1gib", "--only", "live/copy")
    assert json.loads(chosen.stdout) == [
        "upload/buffer/1GiB",
        "download/buffer/1GiB",
        "live/copy/5000",
    ]


def test_tables_are_whole_and_json_can_be_saved_beside_them(tmp_path):
    path, name = tmp_path / "bench.json", "copy/texture-to-texture/rgba-f32/4KiB"
    (line,) = (line for line in bench("--only", name).stdout.splitlines() if name in line)
    assert line.split()[-1] in ("yes", "NO")
    lines = bench("--only", name, "--markdown", "-o", str(path)).stdout.splitlines()
    assert [line.count("|") for line in lines if line.startswith("|")] == [10] * 3
    assert json.loads(path.read_text())["rows"][0]["name"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nonsense"], "no row matches 'nonsense'"),
        (["--max-size", "12"], "from 4KiB up"),
        (["--max-size", "large"], "such as 16MiB"),
        (["--seconds", "nan"], "finite"),
        (["--json", "--markdown"], "--json or --markdown"),
        (["--device", "nonsense"], "matches no device"),
        (["-o", "no/such/folder.json"], "Could not open file"),
    ],
)
def test_bad_arguments(arguments, message):
    result = bench(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not result.stdout
