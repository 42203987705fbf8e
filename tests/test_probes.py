"""Probes catch drivers' faults, and their verdicts are kept safely."""

import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE, assert_same, random_values, read_by_kernel
from platforms import run_script

from memruntime.device import driver, identity, paths, probes, verdicts
from memruntime.device.paths import choose_paths
from memruntime.device.pinning import pin_pages
from memruntime.device.rig import Rig

PRESETS = "gpu", "amd", "intel-gpu", "integrated", "mobile", "plain"


@pytest.fixture
def cache(monkeypatch, tmp_path, manager):
    """An empty cache folder. Setting `.folder` moves it, and `.restart()` is as a new process."""
    cache = SimpleNamespace(folder=tmp_path / "cache", restart=lambda: verdicts._known.clear())
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *args, **kwargs: cache.folder)
    return cache


def unasked():
    raise AssertionError("the probe ran again")


@pytest.mark.parametrize("verdict", [True, False])
def test_a_verdict_is_kept_for_one_driver_build_and_probe_version(manager, cache, verdict):
    facts = "platform", "name", "version", "driver_version", "type", "extensions"
    device = SimpleNamespace(**{fact: getattr(manager.device, fact) for fact in facts})
    assert verdicts.remembered(device, "p", lambda: verdict) is verdict
    cache.restart()
    assert verdicts.remembered(device, "p", unasked) is verdict
    assert verdicts.remembered(device, "p", lambda: not verdict, version=2) is not verdict
    device.driver_version += ".1"
    assert verdicts.remembered(device, "p", lambda: not verdict) is not verdict


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-3]),
        lambda file: file.write_bytes(b"\xff\0" * 9999),
        lambda file: file.write_bytes(b"('other',)\npassed\n"),
        lambda file: (file.unlink(), file.mkdir()),
    ],
)
def test_a_damaged_verdict_is_probed_again(manager, cache, damage):
    verdicts.remembered(manager.device, "p", lambda: True)
    (file,) = cache.folder.iterdir()
    damage(file)
    cache.restart()
    assert verdicts.remembered(manager.device, "p", lambda: False) is False
    assert list(cache.folder.iterdir()) == [file]


def test_a_cache_that_cannot_be_written_costs_one_probe_a_process(manager, cache):
    cache.folder.touch()  # unlike a folder's permissions, this stops root too
    assert verdicts.remembered(manager.device, "p", lambda: True)
    assert verdicts.remembered(manager.device, "p", unasked)


def test_writers_at_the_same_time_leave_one_whole_verdict(manager, cache):
    together = threading.Barrier(8)

    def ask(_):
        return verdicts.remembered(manager.device, "p", lambda: together.wait(60) >= 0)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(8)))
    cache.restart()
    assert verdicts.remembered(manager.device, "p", unasked)
    assert len(list(cache.folder.iterdir())) == 1


def test_a_driver_error_turns_paths_off_only_while_it_lasts(manager, cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise cl.MemoryError("injected")

    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_copy", refuse)
        found = choose_paths(manager.device, "")
    assert not (found.shared_memory or found.aliased_images or found.offset_image_copies)
    assert not cache.folder.exists()
    assert choose_paths(manager.device, "") == manager.paths


def test_a_warm_start_probes_nothing(manager, tmp_path):
    source = """
import dataclasses, pathlib, platformdirs, memruntime as mr
from memruntime.device import driver, rig
platformdirs.user_cache_path = lambda *args, **kwargs: pathlib.Path(sys.argv[1])
if sys.argv[2] == "warm":
    driver.create_program = rig.Rig.buffer = rig.Rig.copy = None
manager = mr.MemoryManager(paths="")
manager.empty((4, 4, 1), "float32", "global.texture")
print(json.dumps(dataclasses.asdict(manager.paths)))
"""
    for start in "cold", "warm":
        assert json.loads(run_script(source, tmp_path, start)) == dataclasses.asdict(manager.paths)


@pytest.mark.parametrize("towards", [cl.Image, cl.Buffer])
@pytest.mark.parametrize("key", ["offset", "origin"])
def test_a_misplaced_image_copy_is_caught(manager, cache, monkeypatch, towards, key):
    def misplace(queue, target, source, copy=cl.enqueue_copy, **where):
        if "offset" in where and isinstance(target, towards):
            where[key] = where[key] * 4 if key == "offset" else (0,) * len(where[key])
        return copy(queue, target, source, **where)

    monkeypatch.setattr(cl, "enqueue_copy", misplace)
    found = choose_paths(manager.device, "shared_memory=0,aliased_images=0")
    assert not found.offset_image_copies and not found.sub_buffer_image_copies
    assert b"failed" in b"".join(file.read_bytes() for file in cache.folder.iterdir())


def test_an_image_that_is_only_a_copy_of_its_memory_is_caught(manager, cache, monkeypatch):
    def apart(rig, format, kind, extent, host=None, over=None, pitch=0, make=probes._image):
        image = make(rig, format, kind, extent)
        if (data := host if over is None else rig.read(over)) is not None:
            rig.copy(image, data, origin=(0,) * len(extent), region=extent)
        return image

    monkeypatch.setattr(probes, "_image", apart)
    found = choose_paths(manager.device, "")
    assert not found.shared_images and not found.aliased_images
    assert found.image_pitch_texels == found.image_base_texels == 0
    assert found.shared_memory == manager.paths.shared_memory


def test_a_buffer_that_is_only_a_copy_of_shared_memory_is_caught(manager, cache, monkeypatch):
    monkeypatch.setattr(probes, "_OVER_HOST", cl.mem_flags.COPY_HOST_PTR)
    found = choose_paths(manager.device, "")
    assert not (found.shared_memory or found.shared_ranges or found.shared_images)


def test_each_driver_that_is_tested_gets_the_paths_that_it_can_take(manager):
    """A probe that always failed would harm nothing but speed."""
    expected = {
        "PoCL": {"shared_memory", "shared_ranges", "shared_images", "offset_image_copies"},
        "Intel(R) OpenCL": {"shared_memory", "shared_images", "aliased_images"},
        "rusticl": {"shared_memory"},
        "Oclgrind": {"offset_image_copies", "sub_buffer_image_copies"},
        "NVIDIA CUDA": {"offset_image_copies", "pinned_staging", "lone_sub_buffers"},
    }.get(identity.driver_name(manager.device), set())
    assert expected <= {name for name, on in dataclasses.asdict(manager.paths).items() if on}


def test_a_format_that_kernels_misread_is_widened(cache, fresh, monkeypatch):
    def no_alpha(rig, buffer, read=Rig.read):
        seen = read(rig, buffer)
        seen.view("f4")[3::4] = 0
        return seen

    manager = fresh()
    monkeypatch.setattr(Rig, "read", no_alpha)
    data = random_values(np.random.default_rng(0), (3, 5, 1), "float32")
    texture = manager.asarray(data, scope=TEXTURE)
    assert manager.allocator().device.images.of(texture.layout.form).format.stored == 4
    assert_same(read_by_kernel(texture), data)


@pytest.mark.parametrize(
    ("platform", "vendor", "unified", "svm", "wanted"),
    [
        ("NVIDIA CUDA", 0x10DE, False, False, "gpu"),
        ("AMD Accelerated Parallel Processing", 0x1002, False, True, "amd"),
        ("Intel(R) OpenCL Graphics", 0x8086, False, False, "intel-gpu"),
        ("rusticl", 0x1002, False, False, "intel-gpu"),
        ("Intel(R) OpenCL Graphics", 0x8086, True, True, "integrated"),
        ("ARM Platform", 0x13B5, True, False, "mobile"),
    ],
)
def test_a_gpu_gets_what_its_preset_forces(monkeypatch, platform, vendor, unified, svm, wanted):
    device = SimpleNamespace(
        platform=SimpleNamespace(name=platform, version=""),
        type=cl.device_type.GPU,
        vendor_id=vendor,
        host_unified_memory=unified,
        image_support=True,
        extensions="cl_khr_image2d_from_buffer cl_khr_3d_image_writes",
    )
    monkeypatch.setattr(Rig, "passes", lambda *args: True)
    monkeypatch.setattr(paths, "_has_fine_svm", lambda device: svm)
    monkeypatch.setattr(driver, "device_uint", lambda *args: 64)
    found = choose_paths(device, "")
    assert found == choose_paths(device, wanted)
    assert found.shared_memory == (wanted == "integrated")
    assert found.aliased_images == (wanted != "gpu")


@pytest.mark.parametrize("preset", PRESETS)
def test_data_survives_each_preset(managers, preset):
    manager = managers(f"{preset},eager")
    for shape in (6, 64, 4), (7, 9, 3):
        data = random_values(np.random.default_rng(0), shape, "float32")
        buffer = manager.asarray(data)
        texture = buffer[1:].copy(TEXTURE)
        assert_same(read_by_kernel(texture), data[1:])
        assert_same(texture[::-1, 2:].copy("global").numpy(), data[1:][::-1, 2:])


@pytest.mark.parametrize("preset", ["gpu", "amd"])
@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_pinned_pages_keep_their_bytes_and_are_let_go(manager, preset, kind):
    data = np.arange(1 << 14, dtype=np.uint32)
    pages, queue = kind(data.tobytes()), cl.CommandQueue(manager.context)
    pin = pin_pages(queue, choose_paths(manager.device, preset), pages)
    assert_same(manager.asarray(np.frombuffer(pages, np.uint32)).numpy(), data)
    del pin
    assert pages == data.tobytes()
    if kind is bytearray:
        pages.clear()  # refused while anything holds them


def test_amds_pages_stay_mapped_until_they_are_let_go(manager, monkeypatch):
    mapped = Mock()
    monkeypatch.setattr(driver, "map_buffer", lambda *args: (mapped, None))
    pin = pin_pages(manager.queue, choose_paths(manager.device, "amd"), bytearray(4096))
    mapped.base.release.assert_not_called()
    del pin
    mapped.base.release.assert_called_once()
