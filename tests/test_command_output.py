"""Commands whose output has nowhere to go: a full disk, or a pipe whose reader has left."""

import os
import subprocess
import sys

import pytest

from memruntime.allocators.traces import read_trace

resource = pytest.importorskip("resource", reason="a limit on file size stands in for a full disk")

TRACE = "id,lower,upper,size,note\n" + "".join(f"b{i},{i},{i + 2},64,n\n" for i in range(500))
PRINTING = [
    "--help",
    "devices",
    "plan in.csv",
    "plan in.csv --json",
    "stats in.csv",
    "roundtrip --case tvm/2",
]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "in.csv").write_text(TRACE)

    def run(arguments, stdout=subprocess.PIPE, room=None):
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); "
        code = limit * (room is not None) + "from memruntime.tools.cli import main; main()"
        return subprocess.run(
            [sys.executable, "-B", "-c", code, *arguments.split()],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": ""},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    return run


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", PRINTING)
def test_a_closed_pipe_is_silent(run, closed_pipe, arguments):
    result = run(arguments, closed_pipe)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", PRINTING)
def test_full_standard_output_is_one_line(run, arguments):
    with open("/dev/full", "wb") as full:
        result = run(arguments, full)
    assert result.returncode == 1
    assert result.stderr == "Error: cannot write the standard output: No space left on device\n"


@pytest.mark.parametrize("arguments", ["plan in.csv -o", "stats in.csv --save-trace"])
def test_files_are_written_before_printing(run, closed_pipe, tmp_path, arguments):
    run(f"{arguments} out.csv --plot out.svg", closed_pipe)
    assert len(read_trace(tmp_path / "out.csv")) == 500
    assert (tmp_path / "out.svg").read_text().endswith("</svg>\n")


@pytest.mark.parametrize(
    "arguments",
    ["plan in.csv -o in.csv", "plan in.csv --plot old.png", "stats in.csv --save-trace old.png"],
)
def test_a_full_disk_leaves_every_file_as_it_was(run, tmp_path, arguments):
    pytest.importorskip("matplotlib.font_manager")  # saves its list of fonts while there is room
    (tmp_path / "old.png").write_text("old")
    result = run(arguments, room=1000)
    assert result.returncode == 1
    assert result.stderr == f"Error: {arguments.split()[-1]}: cannot write: File too large\n"
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"in.csv": TRACE, "old.png": "old"}


def test_no_room_for_the_record_of_a_run_is_one_line(run, tmp_path):
    (tmp_path / "job.py").write_text(
        "import resource, memruntime\n"
        "kept = memruntime.MemoryManager().empty(8)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))\n"
    )
    result = run("stats --run job.py")
    assert result.returncode == 1
    assert "set TMPDIR" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_a_crashed_run_does_not_empty_an_earlier_trace(run, tmp_path):
    (tmp_path / "job.py").write_text("import os; os._exit(3)")
    assert run("stats --save-trace in.csv --run job.py").returncode == 3
    assert (tmp_path / "in.csv").read_text() == TRACE
