import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from memruntime.allocators.planner import check_no_overlap
from memruntime.allocators.traces import read_trace
from memruntime.tools.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("id,lower,upper,size\na,0,2,1000\nb,1,3,3000\nc,2,4,500\n")
    (tmp_path / "bad.csv").write_text("id,lower,upper,size\na,0,2,-1\n")
    (tmp_path / "huge.csv").write_text(f"id,lower,upper,size\na,0,2,{2**61}\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(arguments):
    return CliRunner().invoke(main, ["plan", *arguments.split()])


def test_prints_a_summary_and_writes_offsets():
    result = run("in.csv -o out.csv")
    assert result.exit_code == 0
    assert "4,000 bytes" in result.stdout and "optimal" in result.stdout
    solved = read_trace("out.csv")
    assert solved.ids == ["a", "b", "c"]
    assert (solved.offset + solved.size).max() == 4000
    check_no_overlap(solved.lower, solved.upper, solved.size, solved.offset)


def test_json():
    summary = json.loads(run("in.csv --json --seconds 0").stdout)
    assert summary.pop("seconds") >= 0
    assert summary == {"blocks": 3, "height": 4000, "lower_bound": 4000}


def test_honours_alignment_and_replaces_offsets(folder):
    (folder / "in.csv").write_text(
        "id,lower,upper,size,alignment,offset\na,0,1,10,64,0\nb,0,1,10,64,0\nc,0,1,1,1,0\n"
    )
    assert "over the lower bound" in run("in.csv -o out.csv --seconds 0").stdout
    assert sorted(read_trace("out.csv").offset[:2]) == [0, 64]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '\ufeffMonday\r\nNote;ID;Begin;End;Size\r\n"x;y";a;0;0;1.024\r\n=A1;b;1;1;8\r\n',
            '\ufeffMonday\r\nNote;ID;Begin;End;Size;offset\r\n"x;y";a;0;0;1.024;0\r\n=A1;b;1;1;8;0\r\n',
        ),
        (
            "id,lower,upper,size,offset,op\na,0,1,8,64,conv\nadded,1,2,8\n",
            "id,lower,upper,size,offset,op\na,0,1,8,0,conv\nadded,1,2,8,0,\n",
        ),
    ],
)
def test_planning_in_place_changes_only_the_offsets(folder, before, after):
    (folder / "in.csv").write_bytes(before.encode())
    for _ in range(2):
        assert run("in.csv -o ./in.csv").exit_code == 0
        assert (folder / "in.csv").read_bytes() == after.encode()


def test_another_file_gets_the_plain_format_and_the_other_columns(folder):
    (folder / "in.csv").write_text("Title\nop;id;begin;end;size;gain;\n=A1;a;0;0;1.024;-1.5;\n")
    assert run("in.csv -o out.csv").exit_code == 0
    expected = "id,lower,upper,size,offset,op,gain\na,0,1,1024,0,'=A1,-1.5\n"
    assert (folder / "out.csv").read_text() == expected


@pytest.mark.parametrize(("name", "mark"), [("plan.png", b"\x89PNG"), ("plan.SVG", b"<svg")])
def test_plots(folder, name, mark):
    assert run(f"in.csv --plot {name}").exit_code == 0
    assert mark in (folder / name).read_bytes()[:500]


def test_matplotlib_is_loaded_only_to_plot(request):
    code = "import sys, memruntime.tools.plan; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv", "missing.csv: cannot read"),
        ("bad.csv", "bad.csv, row 2: size is negative"),
        ("huge.csv", "huge.csv: the sizes add up"),
        ("in.csv --plot plan.bmp", "plan.bmp: a plot's name must end in .png or .svg"),
        ("in.csv -o a.svg --plot a.svg", "another output"),
        ("in.csv -o .", "this is a folder"),
        ("in.csv -o nowhere/out.csv", "there is no folder nowhere"),
    ],
)
def test_a_failure_is_one_line(arguments, message):
    result = run(arguments)
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf"])
def test_bad_seconds(seconds):
    result = run(f"in.csv --seconds {seconds}")
    assert result.exit_code == 2 and "--seconds" in result.stderr
