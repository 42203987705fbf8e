"""The examples of capture and of volumes. MEMRUNTIME_TEST_DOWNLOADS=1 adds the pretrained weights."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

BOUND = (64 * 112 * 112 + 64 * 56 * 56) * 4  # the first pooling's input and output: 3.83 MiB


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


resnet = example("resnet18.py")


def random_weights(width):
    """With the names of the pretrained ones, whose first layer is 64 wide."""
    rng, weights = np.random.default_rng(0), {}

    def conv(name, inputs, outputs, size):
        w = rng.standard_normal((outputs, inputs, size, size), "float32")
        weights[f"{name}.weight"] = w / (size * inputs**0.5)
        for part in "running_mean", "running_var", "weight", "bias":
            weights[f"{resnet.norm_of(name)}.{part}"] = rng.random(outputs, "float32") + 0.5

    conv("conv1", 3, width, 7)
    for name, stride in resnet.BLOCKS:
        before, width = width, width * stride
        conv(f"{name}.conv1", before, width, 3)
        conv(f"{name}.conv2", width, width, 3)
        if stride > 1:
            conv(f"{name}.downsample.0", before, width, 1)
    weights["fc.weight"] = rng.standard_normal((10, width), "float32")
    weights["fc.bias"] = rng.standard_normal(10, "float32")
    return weights


def test_resnet_agrees_with_numpy_and_so_does_plain_pyopencl(capsys):
    resnet.main(random_weights(4), side=20, runs=2)
    assert "agree with NumPy" in capsys.readouterr().out


@pytest.mark.large
@pytest.mark.parametrize("paths", ["", "gpu"])
def test_resnet_holds_little_more_than_its_largest_size_needs(fresh, paths):
    """At a sixteenth of the channels, and so of the bound."""
    weights, sides = random_weights(4), range(64, 225, 16)

    def held_after(sides):
        manager = fresh(paths=paths)
        fast, before = resnet.captured(manager, weights), manager.allocator().stats()
        for side in sides:
            photo = np.random.default_rng(side).standard_normal((3, side, side), "float32")
            logits = fast(manager.asarray(resnet.packed(photo), scope=resnet.TEXTURE)).numpy()
            np.testing.assert_allclose(logits, resnet.with_numpy(weights, photo), 1e-3, 1e-3)
        assert manager.traffic.copied_bytes == manager.traffic.synced_bytes == 0
        live = manager.allocator().stats().requested_bytes - before.requested_bytes
        assert live == fast.arena_bytes
        return live, manager.paths.shared_images

    largest, aliased = held_after([224])
    assert largest <= BOUND / 16 * (1.05 if aliased else 1.45)
    assert held_after([*sides, 96, 64])[0] <= 1.1 * largest


@pytest.mark.skipif(not os.environ.get("MEMRUNTIME_TEST_DOWNLOADS"), reason="needs the network")
def test_resnet_with_pretrained_weights(capsys):
    resnet.main(resnet.pretrained(), runs=1)
    assert "agree with NumPy" in capsys.readouterr().out


@pytest.mark.parametrize("paths", ["", "gpu", "plain"])
def test_the_decode_loop_copies_nothing(fresh, paths, capsys):
    example("decode_loop.py").main(fresh(paths=paths), count=20, width=12, length=9)
    assert "agree with NumPy, and 0 bytes were copied" in capsys.readouterr().out


def test_a_rotated_volume_agrees_with_scipy(any_manager, capsys):
    example("rotate_volume.py").main(any_manager, (9, 14, 11))
    assert "agrees with SciPy" in capsys.readouterr().out
