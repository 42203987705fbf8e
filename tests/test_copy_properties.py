"""Random chains of views and copies, against NumPy on the same bytes."""

import numpy as np
import pytest
from oracle import assert_same, random_bits, random_chain, random_factors, raw

import memruntime as mr

DTYPES = ["u1", "f2", "f4", "i4"]


def make(rng, manager, scope, dtype):
    """A tensor, the array that models it, and another view of the same bytes with its model."""
    shape = [
        *rng.integers(1, 9, rng.integers(1, 3)),
        rng.choice([3, 14, 37, 64]),
        rng.integers(1, 5),
    ]
    shape = (1, *shape) if len(shape) < 3 and scope not in ("global", *mr.TEXTURE_SCOPES) else shape
    model = random_bits(rng, tuple(map(int, shape)), dtype)
    if rng.random() < 0.5:
        tensor = manager.asarray(model, scope=scope)
        return tensor, model, lambda: assert_same(tensor.storage.view(model.shape, dtype), model)
    offset = int(rng.choice([0, 1, 3, 256])) * model.itemsize
    whole = random_bits(rng, offset + model.nbytes + 8, "u1")
    backing = manager.asarray(whole)
    tensor = backing.storage.view(model.shape, dtype, scope, offset)
    model = np.ndarray(model.shape, dtype, whole, offset)
    if rng.random() < 0.5:
        tensor.copy_from(model)
    return tensor, model, lambda: assert_same(backing, whole)


def host_like(rng, shape, dtype):
    """An array of that shape with random order, gaps and directions."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, -1, 2, -3], len(shape))
    big = random_bits(rng, tuple(shape[axis] * abs(steps[axis]) for axis in order), dtype)
    return big.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


@pytest.mark.parametrize("scope", mr.SCOPES)
def test_uploads_and_downloads_of_derived_views(any_manager, scope):
    rng = np.random.default_rng(1)
    for turn in range(40):
        dtype = DTYPES[turn % 4]
        tensor, model, check_bytes = make(rng, any_manager, scope, dtype)
        for _ in range(3):
            expected, view = random_chain(rng, model, tensor)
            assert_same(view.numpy(), expected)
            source = host_like(rng, expected.shape, dtype)
            view.copy_from(source)
            raw(expected)[...] = raw(source)
            target = host_like(rng, model.shape, dtype)
            mr.copy(target, tensor)
            assert_same(target, model)
        check_bytes()


@pytest.mark.parametrize("scope", mr.SCOPES)
def test_copies_between_derived_views(any_manager, scope):
    rng = np.random.default_rng(2)
    for turn in range(60):
        dtype = DTYPES[turn % 4]
        tensor, model, check_bytes = make(rng, any_manager, scope, dtype)
        other, other_model = tensor, model
        if turn % 3:
            other, other_model, _ = make(rng, any_manager, rng.choice(mr.SCOPES), dtype)
        for _ in range(3):
            expected, target = random_chain(rng, model, tensor)
            given, source = random_chain(rng, other_model, other)
            while expected.ndim != given.ndim:
                if expected.ndim < given.ndim:
                    expected, target = expected[None], target[None]
                else:
                    given, source = given[None], source[None]
            common = (*map(slice, np.minimum(expected.shape, given.shape).tolist()), ...)
            mr.copy(target[common], source[common])
            raw(expected[common])[...] = raw(given[common]).copy()
            assert_same(tensor.numpy(), model)
        check_bytes()


@pytest.mark.parametrize("scope", mr.SCOPES)
def test_flat_copies_fills_and_broadcasts(any_manager, scope):
    rng = np.random.default_rng(3)
    for turn in range(40):
        dtype = DTYPES[turn % 4]
        tensor, model, check_bytes = make(rng, any_manager, scope, dtype)
        expected, view = random_chain(rng, model, tensor)
        data = random_bits(rng, random_factors(rng, expected.size), dtype)
        source = any_manager.asarray(data).T if turn % 2 else data.T
        mr.copy(view, source, flat=True)
        raw(expected)[...] = raw(data.T).reshape(expected.shape)
        assert_same(tensor.numpy(), model)

        expected, view = random_chain(rng, model, tensor)
        shape = tuple(length if rng.random() < 0.4 else 1 for length in expected.shape)
        value = random_bits(rng, shape[rng.integers(0, len(shape) + 1) :], dtype)
        view[...] = any_manager.asarray(value) if turn % 3 == 0 else value
        raw(expected)[...] = raw(value)
        assert_same(tensor.numpy(), model)
        check_bytes()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "complex128"])
def test_long_rows_are_streamed_from_any_place_to_any(managers, dtype):
    manager, rng = managers("eager"), np.random.default_rng(0)
    data, expected = (random_bits(rng, (9, 400), dtype) for _ in range(2))
    source, target = manager.asarray(data), manager.asarray(expected)
    for of, to, width in (0, 0, 384), (3, 64, 257), (64, 5, 331), (1, 1, 399):
        target[1:, to : to + width] = source[:-1, of : of + width]
        expected[1:, to : to + width] = data[:-1, of : of + width]
        assert_same(target.numpy(), expected)
