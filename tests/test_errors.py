"""Bad input gets an error that names its cause, and changes nothing."""

import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE, assert_same

import memruntime as mr
from memruntime.device import discovery

DATA = np.arange(24, dtype="f4").reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: t.storage.view(25, "f4"), ValueError, "past the end"),
        (lambda t: t.storage.view(24, "f4", offset=4), ValueError, "past the end"),
        (lambda t: t.storage.view(1, "f4", offset=-4), ValueError, "negative"),
        (lambda t: t.storage.view(1, "f4", offset=2), ValueError, "multiple of 4"),
        (lambda t: t.storage.view((-1, 2), "f4"), ValueError, "negative length"),
        (lambda t: t.storage.view(1, "float99"), TypeError, "not a dtype"),
        (lambda t: t.storage.view(1, "f4", "local"), ValueError, "global.texture-nhwc"),
        (lambda t: t.storage.view((2, 2, 5), "f4", TEXTURE), ValueError, "1 to 4"),
        (lambda t: t.storage.view(4, "f4", TEXTURE), ValueError, "rank of 2"),
        (lambda t: t.storage.view((2, 2), "f8", TEXTURE), TypeError, "cannot hold float64"),
        (lambda t: t.storage.view((2, 2), "f4", TEXTURE, 0, True), TypeError, "8 or 16-bit"),
        (lambda t: t.storage.view((2, 2), "u1", normalized=True), ValueError, "for textures"),
        (lambda t: t.copy_from(DATA.astype("i4")), TypeError, "int32 into dtype float32"),
        (lambda t: t.storage.view_as(mr.Layout((4, 6), "f4", TEXTURE).T), ValueError, "dense"),
        (lambda t: t.copy_from(DATA.T), ValueError, "flat=True"),
        (lambda t: t.copy_from(DATA[1:], flat=True), ValueError, "12 and 24 elements"),
        (lambda t: mr.copy(np.empty((1, 3, 4), "f4"), t), ValueError, "24 and 12 elements"),
        (lambda t: mr.copy(np.broadcast_to(DATA, DATA.shape), t), ValueError, "read-only"),
        (lambda t: t.__setitem__(0, DATA[0, :2]), ValueError, "broadcast"),
        (lambda t: t.T.reshape(-1), ValueError, "without a copy"),
        (lambda t: t.reshape(5, -1), ValueError, "counts must be equal"),
        (lambda t: np.asarray(t, copy=False), ValueError, "always copies"),
        (lambda t: t.manager.allocator("best"), ValueError, "'pooled' or 'naive'"),
    ],
)
@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_refusals(manager, scope, call, error, words):
    tensor = manager.asarray(DATA, scope=scope)
    with pytest.raises(error, match=words) as caught:
        call(tensor)
    assert isinstance(caught.value, mr.Error)
    assert_same(tensor, DATA)


def test_an_extent_over_the_limit_names_a_scope_that_fits(manager):
    limit = manager.device.image2d_max_height
    with pytest.raises(ValueError, match=f"limit of .*{limit}; scope='global.texture-weight'"):
        manager.empty((limit, 2, 3, 4), "u1", TEXTURE)


def test_a_derived_view_that_is_no_texture_still_copies(manager):
    row = manager.asarray(DATA, scope=TEXTURE)[1, 2]
    assert row.scope == TEXTURE
    assert_same(row.copy(), DATA[1, 2])
    with pytest.raises(ValueError, match="rank of 2"):
        _ = row.extent


def test_choosing_a_device(monkeypatch):
    best, last = mr.devices()[0], mr.devices()[-1]
    monkeypatch.delenv("MEMRUNTIME_DEVICE", raising=False)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    assert discovery.select() == discovery.select(0) == discovery.select(best) == best
    assert discovery.select(discovery.describe(last).upper()) == last
    monkeypatch.setenv("PYOPENCL_CTX", str(cl.get_platforms().index(last.platform)))
    assert discovery.select().platform == last.platform
    monkeypatch.setenv("MEMRUNTIME_DEVICE", "no such thing")
    with pytest.raises(mr.DeviceError, match=r"MEMRUNTIME_DEVICE.*choose one of 0: "):
        mr.MemoryManager()
    for index in (-1, 99):
        with pytest.raises(mr.DeviceError, match="matches no device"):
            mr.MemoryManager(index)


@pytest.mark.parametrize(
    ("system", "words"), [("linux", "apt"), ("darwin", "conda"), ("win32", "Intel")]
)
def test_with_no_driver_the_error_says_what_to_install(monkeypatch, system, words):
    monkeypatch.setattr(cl, "get_platforms", list)
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(mr.DeviceError, match=words):
        mr.MemoryManager()


def test_an_out_of_order_queue_is_refused(manager):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(ValueError, match="out-of-order"):
        mr.MemoryManager(queue=cl.CommandQueue(manager.context, properties=unordered))


def test_unknown_paths_are_refused():
    with pytest.raises(ValueError, match="pinned_staging"):
        mr.MemoryManager(paths="fast")


@pytest.mark.parametrize("paths", ["", "gpu"])
def test_the_import_and_a_first_round_trip_stay_light(paths, tmp_path, monkeypatch):
    script = """
import sys, numpy as np, memruntime as mr
from memruntime.device import driver
if sys.argv[2:]:
    driver.create_program = None
manager, photo = mr.MemoryManager(paths=sys.argv[1]), np.arange(90, dtype="u1").reshape(5, 6, 3)
for scope in mr.SCOPES:
    assert (manager.asarray(photo[::-1], scope=scope).numpy() == photo[::-1]).all()
assert not {"click", "rich", "matplotlib", "pyopencl.array"} & set(sys.modules)
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # other tests make the shared one forget
    for warm in ([], ["warm"]):  # the first run has to probe
        subprocess.run([sys.executable, "-c", script, paths, *warm], check=True)
