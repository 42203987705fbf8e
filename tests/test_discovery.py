"""The order of devices, their names, and passing over one that runs no kernels."""

import json
import shutil
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest
from click.testing import CliRunner
from platforms import run_script

import memruntime as mr
from memruntime.device import discovery, driver, identity, rig, verdicts
from memruntime.tools.cli import main

CPU, GPU, ACCELERATOR = cl.device_type.CPU, cl.device_type.GPU, cl.device_type.ACCELERATOR
POCL = "Portable Computing Language"


@pytest.fixture(autouse=True)
def no_choice(monkeypatch):
    for name in "MEMRUNTIME_DEVICE", "PYOPENCL_CTX":
        monkeypatch.delenv(name, raising=False)


class Fake(SimpleNamespace):
    __eq__ = object.__eq__


@pytest.fixture
def install(monkeypatch):
    """Adds a driver with devices of these names to an empty machine."""
    platforms = []
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)

    def add(vendor, version, type, *names, unified=True):
        platform = Fake(name=vendor, version=version, get_devices=lambda: made)
        shared = {"platform": platform, "driver_version": version, "type": type, "available": True}
        made = [Fake(name=name, host_unified_memory=unified, **shared) for name in names]
        for device in made:
            device.int_ptr = id(device)
        platforms.append(platform)
        return made

    return add


def test_real_devices_come_first_and_only_one_drivers_versions_are_compared(install):
    install("rusticl", "25.0", GPU, "llvmpipe (LLVM 19)")
    install("FPGA", "2026.1", ACCELERATOR, "board", unified=False)
    install(POCL, "5.0", CPU, "old")
    install("Other", "2026.2", CPU, "other")
    install(POCL, "7.1", CPU, "new")
    install("Small", "99.0", GPU, "integrated")
    install("Large", "1.0", GPU, "discrete", unified=False)
    names = [device.name.split()[0] for device in mr.devices()]
    assert names == ["discrete", "integrated", "new", "old", "other", "board", "llvmpipe"]


def test_identical_devices_are_numbered_and_chosen_by_their_numbers(install):
    twins = install("Large", "1.0", GPU, "X", "Y", "X")
    names = [identity.describe(device) for device in twins]
    assert names == ["X #1 (Large 1.0)", "Y (Large 1.0)", "X #2 (Large 1.0)"]
    assert [discovery.select(name) for name in names] == twins
    assert discovery.select("#2") is twins[2]


def test_a_device_that_runs_no_kernels_is_passed_over_unless_asked_for(install, monkeypatch):
    (gpu,), (cpu,) = install("Large", "1.0", GPU, "gpu"), install("Other", "1.0", CPU, "cpu")
    monkeypatch.setattr(discovery, "kernel_fault", lambda d: "broken" if d is gpu else None)
    assert discovery.select() is cpu
    assert discovery.select(0) is discovery.select("gpu") is gpu
    monkeypatch.setattr(discovery, "kernel_fault", lambda d: "broken")
    assert discovery.select() is gpu


def test_a_failing_compiler_is_reported_and_not_remembered(manager, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *args, **kwargs: tmp_path)
    with monkeypatch.context() as patch:
        create = driver.create_program
        patch.setattr(driver, "create_program", lambda context, _: create(context, "#error rust"))
        entries = json.loads(CliRunner().invoke(main, ["devices", "--json"]).stdout)["devices"]
        assert all("compiler fails" in entry["kernel_fault"] for entry in entries)
        assert "compiler fails" in CliRunner().invoke(main, ["devices"]).stdout
    assert rig.kernel_fault(manager.device) is None


def test_pocl_with_no_linker_says_so_even_after_it_has_worked(manager, tmp_path):
    """PoCL 7.2 and other drivers need no linker."""
    assert rig.kernel_fault(manager.device) is None
    source = """
import memruntime as mr
from memruntime.device.rig import kernel_fault
manager = mr.MemoryManager(int(sys.argv[1]))
assert (manager.asarray(np.arange(9)).numpy() == np.arange(9)).all()
print(kernel_fault(manager.device))
"""
    fault = run_script(source, mr.devices().index(manager.device), PATH=tmp_path)
    version = identity.driver_version(manager.device)
    is_old_pocl = identity.is_pocl(manager.device) and version < (7, 2)
    links = is_old_pocl and shutil.which("ld") is not None
    assert "binutils" in fault or (fault.strip() == "None" and not links)


@pytest.mark.parametrize("noticed_by", ["a build", "the command"])
def test_a_compiler_that_breaks_later_is_doubted(manager, monkeypatch, tmp_path, noticed_by):
    def fail(*arguments):
        raise cl.RuntimeError("no compiler")

    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "_known", dict(verdicts._known))
    assert rig.kernel_fault(manager.device) is None
    monkeypatch.setattr(driver, "build", fail)
    assert rig.kernel_fault(manager.device) is None
    if noticed_by == "a build":
        with pytest.raises(mr.BuildError, match="fails on any kernel"):
            manager.compile(f"kernel void k() {{}} // {tmp_path.name}")
    else:
        monkeypatch.setattr(discovery, "devices", lambda: [manager.device])
        assert "fails on any kernel" in CliRunner().invoke(main, ["devices", "--json"]).output
    assert "fails on any kernel" in rig.kernel_fault(manager.device)


@pytest.mark.skipif(sys.platform == "win32", reason="its caches are elsewhere")
def test_a_cache_folder_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "file").touch()
    script = """
import memruntime as mr
manager = mr.MemoryManager(paths="plain")
out = manager.zeros(1, "int32")
manager.compile("kernel void k(global int *out) { *out = 7; }").k(1, out)
print(out.item())
"""
    assert run_script(script, XDG_CACHE_HOME=tmp_path / "file/cache", TMPDIR=tmp_path) == "7\n"


@pytest.mark.skipif(sys.platform == "win32", reason="its caches are elsewhere")
@pytest.mark.parametrize("command", ["run", "stats --run"])
def test_nor_does_it_harm_a_pyopencl_program(tmp_path, command):
    (tmp_path / "file").touch()
    (tmp_path / "program.py").write_text("""
import numpy as np, pyopencl as cl, pyopencl.array as cla
context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
queue = cl.CommandQueue(context)
print("twice is", (cla.to_device(queue, np.ones(1, "int32")) * 2).get())
""")
    script = "from memruntime.tools.cli import main; main()"
    environment = {"XDG_CACHE_HOME": tmp_path / "file/cache", "TMPDIR": tmp_path}
    output = run_script(script, *command.split(), tmp_path / "program.py", **environment)
    assert "twice is [2]" in output
