"""Layouts against NumPy's own views. None of this needs a device."""

import numpy as np
import pytest
from oracle import random_chain, random_factors

import memruntime as mr
from memruntime.layout.overlap import share_bytes


def elements(layout, base):
    return np.ndarray(layout.shape, layout.dtype, base, layout.offset, layout.strides)


def random_view(rng, base, shape):
    return random_chain(rng, base.reshape(shape), mr.Layout(shape, base.dtype))


@pytest.mark.parametrize(
    ("scope", "extents"),
    [
        ("global.texture", [(16, 16), (8, 256), (7, 30)]),
        ("global.texture-weight", [(16, 16), (2048, 1), (105, 2)]),
        ("global.texture-nhwc", [(16, 16), (128, 16), (35, 6)]),
    ],
)
def test_extents(scope, extents):
    shapes = [(16, 16, 4), (1, 16, 16, 8, 4), (2, 3, 5, 7, 4)]
    assert [mr.Layout(shape, "f4", scope).extent for shape in shapes] == extents
    assert mr.Layout((3, 9), "f4", scope).form.folded() == ((9, 3), 1)
    assert mr.Layout((3, 9), "f4").extent == (27, 1)


def test_chains_pick_what_numpy_picks():
    rng, base = np.random.default_rng(0), np.arange(360, dtype="i4")
    for _ in range(1500):
        array, layout = random_view(rng, base, (3, 4, 5, 6))
        np.testing.assert_array_equal(elements(layout, base), array, strict=True)
        assert layout.contiguous == array.flags.c_contiguous
        shape = random_factors(rng, array.size)
        try:
            reshaped = array.reshape(shape, copy=False)
        except ValueError:
            with pytest.raises(ValueError, match="without a copy"):
                layout.reshape(shape)
        else:
            np.testing.assert_array_equal(elements(layout.reshape(shape), base), reshaped)


def test_indices_of_random_views():
    rng, base = np.random.default_rng(1), np.arange(360, dtype="i4")
    for _ in range(200):
        array, layout = random_view(rng, base, (3, 4, 5, 6))
        flat = np.arange(array.size)
        coords = layout.coord(flat)
        assert coords.tolist() == [list(coord) for coord in np.ndindex(array.shape)]
        if array.size and array.ndim:
            assert layout.flat_index(coords).tolist() == flat.tolist()
            assert layout.storage_index(coords).tolist() == array.ravel().tolist()
            assert layout.storage_index(tuple(coords.T)).tolist() == array.ravel().tolist()


def test_overlap_is_exact():
    rng, base = np.random.default_rng(2), np.arange(120, dtype="i2")
    for _ in range(500):
        (a, first), (b, second) = (random_view(rng, base, (4, 5, 6)) for _ in range(2))
        assert share_bytes(first, second) == bool(np.intersect1d(a, b).size)


def test_single_coordinates():
    view = mr.Layout((3, 4), "f4")[1:, ::2]
    assert view.coord(3) == (1, 1)
    assert view.flat_index((1,)) == view.flat_index(1) == 2
    assert view.storage_index((1, 1)) == view.storage_index([1, 1]) == 10
    assert mr.Layout((3, 4), "f4", offset=8).storage_index(()) == 2
    assert mr.Layout((2, 3, 5, 7, 4), "f4", "global.texture-nhwc").texel((1, 2, 3, 4, 1)) == (
        25,
        5,
        1,
    )
    huge = mr.Layout((1 << 20, 1 << 20), "u1")
    assert huge.storage_index(np.array([[(1 << 20) - 1, 5]], "i4")) == (1 << 40) - (1 << 20) + 5


@pytest.mark.parametrize(
    "call",
    [
        lambda v: v.coord(12),
        lambda v: v.coord(-1),
        lambda v: v.coord(np.array([0, 12])),
        lambda v: v.flat_index((3, 0)),
        lambda v: v.flat_index((0, 0, 0)),
        lambda v: v.flat_index((0.5, 0)),
        lambda v: v.storage_index((0, -1)),
        lambda v: v[3],
        lambda v: v[0, 0, 0],
        lambda v: v[..., ...],
        lambda v: v.transpose(0, 2),
    ],
)
def test_out_of_range(call):
    with pytest.raises(IndexError) as caught:
        call(mr.Layout((3, 4), "f4"))
    assert isinstance(caught.value, mr.Error)


@pytest.mark.parametrize("key", [[0, 1], np.array([0, 1]), np.array([True] * 3), True, 1.0])
def test_index_arrays_are_refused(key):
    with pytest.raises(IndexError, match="index arrays and masks"):
        mr.Layout((3, 4), "f4")[key]


def test_reinterpreting():
    base = np.arange(48, dtype="u1")
    layout = mr.Layout((4, 12), "u1")[::2, 1:9].view("u4")
    np.testing.assert_array_equal(elements(layout, base), base.reshape(4, 12)[::2, 1:9].view("u4"))
    with pytest.raises(ValueError, match="not contiguous"):
        mr.Layout((4, 12), "u1").T.view("u4")
    with pytest.raises(ValueError, match="multiple of 8"):
        mr.Layout((4, 12), "u1").view("f8")


def test_a_layout_is_a_value():
    assert mr.Layout([2, 3], np.float32) == mr.Layout((2, 3), "f4").T.T
    assert len({mr.Layout(6, ">f4"), mr.Layout((2, 3), "f4").reshape(-1)}) == 1
