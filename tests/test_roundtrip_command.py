import io
import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.storage.coherence import Tracker
from memruntime.tools.cli import main
from memruntime.tools.roundtrip.checks import Mismatch, expect


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMRUNTIME_PATHS", raising=False)
    return tmp_path


def run(*arguments, **env):
    return CliRunner().invoke(main, ["roundtrip", *arguments], env=env, catch_exceptions=False)


def report(*arguments, **env):
    return json.loads(run("--json", *arguments, **env).stdout)


def test_the_whole_run_passes_with_nothing_skipped():
    result = run("--json")
    found = json.loads(result.stdout)
    assert found["failures"] == [] and result.exit_code == 0
    assert found["skipped"] == 0 and found["passed"] > 1500
    assert list(found["scopes"]) == [*mr.SCOPES, "tvm"]
    assert found["scopes"]["tvm"]["views"]["passed"] == 5


def test_the_table_is_whole_in_a_narrow_pipe():
    lines = run("--case", "global.texture-weight/uint8-normalized/13x37", COLUMNS="20").stdout
    assert "global.texture-weight 1/1 1/1 1/1 1/1 ok" in " ".join(lines.split())


@pytest.mark.parametrize("broken", ["_flush", "_refresh", "wrote"])
@pytest.mark.parametrize("cases", ["global.texture/float32/3x5x3x7x4", "tvm"])
def test_fails_when_coherence_is_broken(monkeypatch, broken, cases):
    monkeypatch.setattr(Tracker, broken, lambda *arguments: None)
    result = run("--case", cases)
    assert result.exit_code == 1
    assert "FAILED" in result.stdout and "element [" in result.stdout


@pytest.mark.parametrize("files", [[], ["--", "-my [red]photo's.npy"]])
def test_a_failure_gives_a_command_that_repeats_just_it(monkeypatch, files):
    np.save("-my [red]photo's.npy", np.arange(60, dtype="f4").reshape(3, 5, 4))
    monkeypatch.setattr(Tracker, "_flush", lambda *arguments: None)
    arguments = "--seed", "7", "--case", "global.texture-nhwc" + "/float32/13x37" * (not files)
    first = report(*arguments, *files)["failures"][0]
    assert first["repeat"] in run(*arguments, *files).stdout
    again = report(*shlex.split(first["repeat"])[2:])
    assert (again["passed"], again["failures"]) == (0, [first])


def test_an_error_in_a_case_is_a_failure_that_names_forced_paths(monkeypatch):
    def refuse(*arguments):
        raise mr.DeviceError("the driver gave up")

    monkeypatch.setattr(Tracker, "_flush", refuse)
    failure = report("--case", "tvm/3", MEMRUNTIME_PATHS="plain")["failures"][0]
    assert "the driver gave up" in failure["message"]
    assert failure["repeat"].startswith("MEMRUNTIME_PATHS=plain ")


def test_nan_payloads_and_the_first_wrong_element_are_told_apart():
    expected = np.full((2, 3), 0x7FC00001, "u4")
    actual = expected.copy()
    expect("same", actual.view("f4"), expected.view("f4"))
    actual[1, 1:] += 1
    message = r"element \[1, 1\] is nan \(0x7fc00002\), not nan \(0x7fc00001\); 2 of 6"
    with pytest.raises(Mismatch, match=message):
        expect("differs", actual.view("f4"), expected.view("f4"))


def test_a_device_without_images_says_so():
    result = run(MEMRUNTIME_PATHS="images=0")
    assert result.exit_code == 0 and "this device has no images" in result.stdout
    assert "global.texture 0/112 0/112 0/112 0/112 skipped" in " ".join(result.stdout.split())


BITS = np.random.default_rng(0).integers(0, 1 << 32, (6, 10, 3), "u4")
ARRAYS = {
    "nans": (BITS.view("f4"), None),
    "photo": (BITS.astype("u1"), None),
    "big-endian": (BITS.astype(">i2"), None),
    "fortran": (np.asfortranarray(BITS[..., 0].view("f4")), None),
    "double": (BITS.astype("f8"), "cannot hold float64"),
    "vector": (BITS.ravel(), "rank of 2"),
    "scalar": (np.float32(3), "rank of 2"),
    "wide": (BITS.reshape(2, 10, 9), "channels, 1 to 4"),
    "tall": (np.zeros((1 << 17, 1), "u1"), "limit"),
    "empty": (BITS[:0], "an empty array"),
    "text": (np.array(["ab", "c"]), "cannot hold"),
    "dates": (BITS.astype("M8[s]"), "cannot hold"),
    "struct": (np.ones(5, np.dtype([("a", "u1"), ("b", ">f4", 2)], align=True)), "cannot hold"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_the_callers_array_runs_in_every_scope_that_suits_it(name):
    array, reason = ARRAYS[name]
    np.save("array.npy", array)
    found = report("array.npy")
    assert found["failures"] == [] and found["scopes"]["global"]["views"]["passed"] == 1
    assert reason in "".join(found["skip_reasons"]) if reason else not found["skipped"]


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def saved(save, array):
    stream = io.BytesIO()
    save(stream, array)
    return stream.getvalue()


GOOD = saved(np.save, BITS)
BAD_FILES = {
    "empty": b"",
    "text": b"1,2,3\n4,5,6\n",
    "cut header": GOOD[:40],
    "cut data": GOOD[:-1],
    "open bracket": GOOD.replace(b"}", b" ", 1),
    "huge shape": GOOD.replace(b"(6, 10, 3), }" + b" " * 15, b"(6000000000000000, 10, 3), }"),
    "archive": saved(np.savez, BITS),
    "objects": saved(np.save, np.array([Trap()])),
    "missing": None,
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_one_line(folder, name):
    if BAD_FILES[name] is not None:
        (folder / "bad.npy").write_bytes(BAD_FILES[name])
    result = run("bad.npy")
    assert result.exit_code == 1 and not (folder / "unpickled").exists()
    assert "bad.npy: " in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("option", "message"), [("--device", "matches no device"), ("--case", "no case is named")]
)
def test_a_name_that_matches_nothing_is_one_line(option, message):
    result = run(option, "no such thing")
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
