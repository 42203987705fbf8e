import io
import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.tools.cli import main
from memruntime.tools.roundtrip.cases import conformance_cases
from memruntime.tools.roundtrip.checks import Mismatch, expect
from memruntime.tools.roundtrip.kernels import Kernels


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMRUNTIME_PATHS", raising=False)
    return tmp_path


def run(*arguments, **env):
    return CliRunner().invoke(main, ["roundtrip", *arguments], env=env, catch_exceptions=False)


def report(*arguments, **env):
    return json.loads(run("--json", *arguments, **env).stdout)


@pytest.fixture
def views_apart(monkeypatch):
    """Textures that do not share their Storage's bytes."""
    view = mr.Storage.view

    def apart(storage, shape, dtype, scope="global", offset=0, normalized=False):
        made = view(storage, shape, dtype, scope, offset, normalized)
        return made if scope == "global" else made.copy()

    monkeypatch.setattr(mr.Storage, "view", apart)


def test_the_whole_run_passes_with_nothing_skipped():
    result = run("--json")
    found = json.loads(result.stdout)
    assert found["failures"] == [] and result.exit_code == 0
    assert found["skipped"] == 0 and found["passed"] > 500
    assert list(found["scopes"]) == [*mr.SCOPES, "tvm"]
    assert found["scopes"]["tvm"]["views"]["passed"] == 5


def test_the_quick_run_has_every_image_format_and_every_check_in_every_scope():
    def formats(cases):
        layouts = (case.layout for case in cases if case.group == "global.texture")
        return {(v.dtype, v.normalized, v.shape[-1]) for v in layouts if v.ndim > 2}

    full = list(conformance_cases())
    quick = [case for case in full if case.quick]
    assert len(quick) < len(full) / 3 and len({case.name for case in full}) == len(full)
    assert formats(quick) == formats(full) and len(formats(quick)) == 48
    assert {(c.group, c.check) for c in quick} == {(c.group, c.check) for c in full}


def test_full_runs_what_the_quick_run_leaves_out():
    quick, full = (report(*more, MEMRUNTIME_PATHS="images=0") for more in ([], ["--full"]))
    assert full["failures"] == [] and full["passed"] > 3 * quick["passed"]


def test_textures_of_one_memory_are_run_tracked_too(manager, monkeypatch):
    seen, sample = [], Kernels.sample

    def spy(kernels, texture):
        seen.append(texture.manager.paths)
        return sample(kernels, texture)

    monkeypatch.setattr(Kernels, "sample", spy)
    table = run("--case", "tvm/5", MEMRUNTIME_PATHS="band_bytes=4096").stdout
    both = manager.paths.shared_images
    assert "tracked" in table and ("one memory" in table) == both
    assert {paths.shared_images for paths in seen} == {False, both}
    assert {paths.band_bytes for paths in seen} == {4096}
    assert not (both and seen[-1].aliased_images)


def test_a_write_that_lands_in_another_tensor_is_found(monkeypatch):
    small, empty, draw = [], mr.MemoryManager.empty, Kernels.draw

    def remember(manager, shape, *rest, **named):
        made = empty(manager, shape, *rest, **named)
        small.extend([made] * (made.shape == (512,)))
        return made

    def stray(kernels, *arguments):
        draw(kernels, *arguments)
        small[-2][:16].fill(9)

    monkeypatch.setattr(mr.MemoryManager, "empty", remember)
    monkeypatch.setattr(Kernels, "draw", stray)
    found = report("--case", "global.texture/float32/2x3x3x64x4-crowded")
    assert found["passed"] == 0 and "other tensors, after" in found["failures"][0]["message"]


def test_a_wrong_resize_is_found(monkeypatch):
    monkeypatch.setattr(mr.resize, "reference", lambda *_: np.zeros((6, 9, 4), "f4"))
    found = report("--case", "global.texture/int8-normalized/12x18x4-resized")
    assert found["passed"] == 0 and "resized" in found["failures"][0]["message"]


def test_the_table_is_whole_in_a_narrow_pipe():
    lines = run("--case", "global.texture-weight/uint8-normalized/13x37", COLUMNS="20").stdout
    assert "global.texture-weight 1/1 1/1 1/1 1/1 1/1 ok" in " ".join(lines.split())


@pytest.mark.parametrize("cases", ["global.texture/float32/3x5x3x7x4", "tvm"])
def test_fails_when_coherence_is_broken(views_apart, cases):
    result = run("--case", cases)
    assert result.exit_code == 1
    assert "FAILED" in result.stdout and "element [" in result.stdout


@pytest.mark.parametrize("files", [[], ["--", "-my [red]photo's.npy"]])
def test_a_failure_gives_a_command_that_repeats_just_it(views_apart, files):
    np.save("-my [red]photo's.npy", np.arange(60, dtype="f4").reshape(3, 5, 4))
    arguments = "--seed", "7", "--case", "global.texture-nhwc" + "/float32/13x37" * (not files)
    first = report(*arguments, *files)["failures"][0]
    assert first["repeat"] in run(*arguments, *files).stdout
    again = report(*shlex.split(first["repeat"])[2:])
    assert (again["passed"], again["failures"]) == (0, [first])


def test_an_error_in_a_case_is_a_failure_that_names_forced_paths(monkeypatch):
    def refuse(*arguments):
        raise mr.DeviceError("the driver gave up")

    monkeypatch.setattr(Kernels, "sample", refuse)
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
    assert "global.texture 0/58 0/58 0/58 0/58 0/59 0/3 skipped" in " ".join(result.stdout.split())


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
    flat = [
        checks["host"] for scope, checks in found["scopes"].items() if scope in mr.TEXTURE_SCOPES
    ]
    assert reason in "".join(found["skip_reasons"]) if reason else all(c["passed"] for c in flat)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_array_of_an_archive_runs_under_its_key(save):
    save("both.npz", photo=BITS.astype("u1"), vector=BITS.ravel())
    found = report("both.npz")
    assert found["failures"] == [] and found["scopes"]["global"]["views"]["passed"] == 2
    assert all(reason.startswith("both.npz/vector: ") for reason in found["skip_reasons"])
    assert report("--case", "global/both.npz/photo", "both.npz")["passed"] == 4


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
    "cut.npz": saved(np.savez, BITS)[:-30],
    "damaged.npz": saved(np.savez, BITS).replace(BITS.tobytes()[:4], b"oops"),
    "hollow.npz": saved(lambda stream, _: np.savez(stream), None),
    "objects.npz": saved(np.savez, np.array([Trap()])),
    "objects": saved(np.save, np.array([Trap()])),
    "missing": None,
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_one_line(folder, name):
    file = "bad.npz" if name.endswith(".npz") else "bad.npy"
    if BAD_FILES[name] is not None:
        (folder / file).write_bytes(BAD_FILES[name])
    result = run(file)
    assert result.exit_code == 1 and not (folder / "unpickled").exists()
    assert f"Error: {file}" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("option", "message"), [("--device", "matches no device"), ("--case", "no case is named")]
)
def test_a_name_that_matches_nothing_is_one_line(option, message):
    result = run(option, "no such thing")
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
