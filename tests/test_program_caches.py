"""Programs are remembered, in memory and on disk, and never stale."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import memruntime as mr
from memruntime.device import binaries, driver
from memruntime.launch import program as programs
from memruntime.launch.program import Program, Programs

SOURCE = "kernel void k(global int *o, short more) { *o = VALUE + more; }"
INCLUDING = '#include "outer.h"\n' + SOURCE


def value_of(manager, program):
    out = manager.zeros(1, "i4")
    program.k(1, out, 0)
    return out.numpy()[0]


@pytest.fixture
def builds(monkeypatch):
    """For each program that the driver is asked for, whether it came from source."""
    made, create = [], driver.create_program

    def spy(context, *given):
        made.append(len(given) == 1)
        return create(context, *given)

    monkeypatch.setattr(driver, "create_program", spy)
    return made


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.setattr(binaries, "worth_keeping", lambda device: True)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "c")
    return tmp_path / "c" / "programs"


def test_a_repeat_builds_nothing(manager, builds, disk, monkeypatch):
    monkeypatch.setattr(programs, "REMEMBERED", 2)
    memory = Programs(manager._runtime)
    first = memory.compile(SOURCE, ["-DVALUE=1"])
    assert memory.compile(SOURCE, "-DVALUE=1") is first
    del first
    assert value_of(manager, memory.compile(SOURCE, "-DVALUE=1")) == 1
    assert len(builds) == 1
    for value in 2, 3, 1:
        assert value_of(manager, memory.compile(SOURCE, f"-DVALUE={value}")) == value
    assert len(builds) == 4


def test_the_memory_does_not_keep_its_runtime(manager, no_collector):
    class Runtime:
        device = manager._runtime.device

    runtime = Runtime()
    runtime.programs, alive = Programs(runtime), weakref.ref(runtime)
    assert runtime.programs.compile(SOURCE, "-DVALUE=1").k.name == "k"
    del runtime
    assert alive() is None


def test_headers_are_always_the_current_ones(manager, disk, tmp_path, monkeypatch):
    memory = Programs(manager._runtime)

    def value():
        return value_of(manager, memory.compile(INCLUDING, "-I first -I second"))

    for place, number in ("a", 1), ("b", 2):
        (tmp_path / place / "first").mkdir(parents=True)
        (tmp_path / place / "second/deep").mkdir(parents=True)
        (tmp_path / place / "second/outer.h").write_text("#  include \\\n <deep/inner.h>\n")
        (tmp_path / place / "second/deep/inner.h").write_text(f"#define VALUE {number}\n")
        monkeypatch.chdir(tmp_path / place)
        assert value() == number
    inner = tmp_path / "b/second/deep/inner.h"
    before = inner.stat()
    inner.write_text("#define VALUE 3\n")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert value() == 3
    (tmp_path / "b/first/outer.h").write_text("#define VALUE 4\n")
    assert value() == 4


def test_a_header_that_a_macro_names_is_seen_too(manager, disk, tmp_path):
    memory, source = Programs(manager._runtime), '#define H "v.h"\n#include H\n' + SOURCE
    for number in 1, 2:
        (tmp_path / "v.h").write_text(f"#define VALUE {number}\n")
        assert value_of(manager, memory.compile(source, ["-I", tmp_path])) == number


def test_a_binary_comes_with_its_signatures(manager, disk, builds):
    first, second = (Program(manager._runtime, SOURCE, "-DVALUE=5") for _ in range(2))
    assert builds == [True, False]
    assert value_of(manager, first) == value_of(manager, second) == 5
    with pytest.raises(mr.DTypeError, match=r"'o'.*int32"):
        second.k(1, manager.zeros(1), 0)


def test_a_damaged_or_unusable_cache_does_no_harm(manager, disk, builds):
    def value():
        return value_of(manager, Program(manager._runtime, SOURCE, "-DVALUE=6"))

    assert value() == 6
    (entry,) = disk.iterdir()
    whole = entry.read_bytes()
    for damaged in b"", whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1]):
        entry.write_bytes(damaged)
        assert value() == 6
    assert builds == [True] * 4
    entry.unlink()
    disk.rmdir()
    disk.write_text("a file in the folder's place")
    assert value() == 6


def test_writers_at_once_leave_whole_files_within_the_bounds(tmp_path, monkeypatch):
    def write_and_read(index):
        entry, binary = tmp_path / f"{index % 9}", bytes([index % 9]) * 1000
        binaries.store(entry, binary, [index % 9])
        return binaries.load(entry) in (None, (binary, [index % 9]))

    monkeypatch.setattr(binaries, "MAX_BYTES", 5500)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(100)))
    for index in range(9):
        write_and_read(index)
    assert len(list(tmp_path.iterdir())) == 5
