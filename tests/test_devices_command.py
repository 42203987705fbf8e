import dataclasses
import json

import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.device import discovery
from memruntime.tools import devices
from memruntime.tools.cli import main


@pytest.fixture(autouse=True)
def own_paths(monkeypatch):
    monkeypatch.delenv("MEMRUNTIME_PATHS", raising=False)


def run(*arguments, **env):
    return CliRunner().invoke(main, ["devices", *arguments], env=env)


def test_json_gives_the_limits_and_paths_that_a_manager_gets(manager):
    entries = json.loads(run("--json").stdout)["devices"]
    assert [entry["name"] for entry in entries] == list(map(discovery.describe, mr.devices()))
    (default,) = (entry for entry in entries if entry["default"])
    assert mr.devices()[default["index"]] == manager.device
    assert default["paths"] == dataclasses.asdict(manager.paths)
    assert default["max_allocation_bytes"] == manager.device.max_mem_alloc_size
    assert default["max_image_extent"][0] == manager.device.image2d_max_width
    assert "uint8" in default["padded_textures"]["3"]


def test_the_table_is_whole_in_a_narrow_pipe(manager):
    output = run(COLUMNS="20").stdout
    assert f"{discovery.describe(manager.device)} [default]" in output
    assert manager.device.version.strip() in output
    assert "tracked images, synced when needed" in output


@pytest.mark.parametrize(
    ("paths", "words"), [("images=0", "has no images"), ("gpu", "pinned staging from 4.0 MiB")]
)
def test_forced_paths_show(paths, words):
    assert words in run(MEMRUNTIME_PATHS=paths).stdout


def test_a_choice_that_matches_nothing_does_not_hide_the_list():
    result = run(MEMRUNTIME_DEVICE="no such thing")
    assert result.exit_code == 0 and "matches no device" in result.stderr
    assert result.stdout.startswith("0: ") and "[default]" not in result.stdout


def test_a_device_that_cannot_be_opened_is_listed_with_the_cause(monkeypatch):
    def refuse(device):
        raise mr.DeviceError("the device is busy")

    monkeypatch.setattr(devices, "MemoryManager", refuse)
    result = run()
    assert result.exit_code == 0 and "the device is busy" in result.stdout


def test_no_device_is_one_line_with_a_remedy(monkeypatch):
    monkeypatch.setattr("pyopencl.get_platforms", list)
    result = run()
    assert result.exit_code == 1
    assert "install" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("paths", "label", "words"),
    [
        ("amd", "pinning", "by mapping"),
        ("amd", "transfers", "overlap kernels"),
        ("mobile", "host <-> buffer", "mapped"),
        ("plain", "buffer <-> image", "only from a buffer's start"),
    ],
)
def test_the_paths_of_other_gpus_show(paths, label, words):
    lines = run(MEMRUNTIME_PATHS=paths).stdout.splitlines()
    assert any(line.startswith(label) and words in line for line in lines)
