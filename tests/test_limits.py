"""Cores and memory follow cgroups, here as trees of files like the kernel's."""

import os

import psutil
import pytest

from memruntime.host import limits

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 100 GiB, of which 80 are free."""

    def forget():
        limits._groups.cache_clear()
        limits._core_quota.cache_clear()

    def make(own, mounts, files):
        escaped = str(tmp_path).replace("\\", r"\134").replace(" ", r"\040")
        files["self/cgroup"] = own
        files["self/mountinfo"] = "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + "".join(
            f"2 1 0:9 {root} {escaped}/{folder} rw shared:4 - {kind} cgroup rw,{options}\n"
            for root, folder, kind, options in mounts
        )
        files["meminfo"] = f"MemTotal: {100 << 20} kB\nMemFree: 1 kB\nMemAvailable: {80 << 20} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        return limits.usable_cores(), limits.memory_limit(), limits.available_memory()

    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    forget()
    yield make
    forget()


def test_version_2_takes_the_tightest_of_nested_groups(machine):
    files = {
        "c g/pod/cpu.max": "250000 100000\n",
        "c g/pod/box/cpu.max": "max 100000\n",
        "c g/pod/memory.max": 8 * GIB,
        "c g/pod/memory.current": 7 * GIB,
        "c g/pod/memory.stat": f"anon 5\ninactive_file {GIB}\n",
        "c g/pod/box/memory.max": 4 * GIB,
        "c g/pod/box/memory.high": "max\n",
        "c g/pod/box/memory.current": GIB,
    }
    found = machine("0::/pod/box\n", [("/", r"c\040g", "cgroup2", "")], files)
    assert found == (3, 4 * GIB, 2 * GIB)


def test_version_1_as_a_container_mounts_it(machine):
    files = {
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "cpu/job/cpu.cfs_quota_us": "50000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": 2 * GIB,
        "memory/memory.usage_in_bytes": 2 * GIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}\n",
    }
    mounts = [("/box", "cpu", "cgroup", "cpu,cpuacct"), ("/box", "memory", "cgroup", "memory")]
    own = "4:memory:/box\n3:cpu,cpuacct:/box/job\n2:cpuset:/\n0::/\n"
    assert machine(own, mounts, files) == (1, 2 * GIB, GIB)


def test_with_no_quota_the_machine_is_the_limit(machine):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}
    found = machine("4:memory:/\n", [("/", "memory", "cgroup", "memory")], files)
    assert found == (64, 100 * GIB, 80 * GIB)


def test_with_no_proc_and_no_affinity(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert limits.usable_cores() == os.cpu_count()
    assert 0 < limits.available_memory() <= limits.memory_limit() == psutil.virtual_memory().total
