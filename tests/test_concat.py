import numpy as np
import pytest
from oracle import TEXTURE, assert_same, random_bits, random_values, read_by_kernel

import memruntime as mr

PADDED_STRUCT = np.dtype([("a", "u1"), ("b", "f4"), ("c", "u2")], align=True)


def arrays_along(rng, shape, axis, lengths, dtype):
    shapes = [list(shape) for _ in lengths]
    for each, length in zip(shapes, lengths, strict=True):
        each[axis] = length
    return [random_bits(rng, each, dtype) for each in shapes]


def check(manager, arrays, axis, **options):
    result = mr.concat([manager.asarray(array) for array in arrays], axis, **options)
    assert_same(result.numpy(), mr.concat.reference(arrays, axis))
    return result


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128", PADDED_STRUCT])
def test_every_axis(any_manager, dtype):
    rng = np.random.default_rng(0)
    for shape in [(5,), (3, 17), (2, 3, 1, 7)]:
        for axis in range(-1, len(shape)):
            check(any_manager, arrays_along(rng, shape, axis, [3, 0, 1, 19, 2], dtype), axis)


@pytest.mark.parametrize("widths", [(3, 1), (1, 1, 1), (4, 4), (70, 33, 16, 9, 5, 2, 64, 129)])
def test_narrow_rows_of_bytes(any_manager, widths):
    rng = np.random.default_rng(1)
    for rows in (2, 16, 300):
        check(any_manager, arrays_along(rng, (rows, 0), 1, widths, "uint8"), 1)


@pytest.mark.parametrize(("rows", "widths"), [(2, (300_000, 7, 250_001)), (1500, (100, 91))])
def test_more_than_one_work_item_of_a_cpu(manager, rows, widths):
    check(manager, arrays_along(np.random.default_rng(2), (rows, 0), 1, widths, "uint8"), 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_thousands_of_inputs(any_manager, axis):
    rng = np.random.default_rng(3)
    check(any_manager, arrays_along(rng, (2, 2), axis, rng.integers(0, 3, 2000), "int32"), axis)


def test_inputs_in_more_slabs_than_a_launch_takes(any_manager):
    arrays = arrays_along(np.random.default_rng(4), (3, 0), 1, [5] * 40, "int32")
    naive = any_manager.allocator("naive")
    tensors = [naive.alloc(a.nbytes).view(a.shape, a.dtype).copy_from(a) for a in arrays]
    assert_same(mr.concat(tensors, 1).numpy(), mr.concat.reference(arrays, 1))


@pytest.mark.parametrize("scope", mr.SCOPES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_mixed_inputs_into_any_scope(any_manager, scope, axis):
    rng = np.random.default_rng(5)
    a, b, c, d = (random_values(rng, (6, 6, 1), "float32") for _ in range(4))
    wide = any_manager.asarray(np.repeat(c, 2, axis=1))
    tensors = [
        any_manager.asarray(a),
        any_manager.asarray(b, scope=TEXTURE),
        wide[:, ::2],
        any_manager.asarray(d, scope=TEXTURE).transpose(1, 0, 2),
    ]
    result = mr.concat(tensors, axis, scope)
    assert result.scope == scope
    found = result.numpy() if scope == "global" else read_by_kernel(result)
    assert_same(found, mr.concat.reference([a, b, c, d.transpose(1, 0, 2)], axis))


def test_it_sees_what_another_view_wrote_and_other_views_see_it(any_manager):
    data = random_values(np.random.default_rng(6), (4, 6, 4), "float32")
    source, target = (any_manager.allocator().alloc(n * data.nbytes) for n in (1, 2))
    source.view(data.shape, data.dtype, TEXTURE).copy_from(data)
    image = target.view((4, 12, 4), data.dtype, TEXTURE).fill(0)
    inputs = [source.view(data.shape, data.dtype), any_manager.asarray(-data)]
    mr.concat(inputs, 1, out=target.view(image.shape, data.dtype))
    assert_same(read_by_kernel(image), mr.concat.reference([data, -data], 1))


def test_out_may_be_strided_offset_a_texture_or_an_input(any_manager):
    data = random_bits(np.random.default_rng(7), (4, 6), "int32")
    tensor, expected = any_manager.asarray(data), np.roll(data, -2, axis=1)
    halves = [any_manager.asarray(data[:, 2:]), any_manager.asarray(data[:, :2])]
    flat = any_manager.zeros(26, "int32")
    texture = any_manager.empty((4, 6), "int32", TEXTURE)
    for out in any_manager.empty((6, 4), "int32").T, flat[1:25].reshape(4, 6), texture:
        assert mr.concat(halves, 1, out=out) is out
        assert_same(out.numpy(), expected)
    assert flat.numpy()[[0, 25]].tolist() == [0, 0]
    mr.concat([tensor[:, 2:], tensor[:, :2]], 1, out=tensor)
    assert_same(tensor.numpy(), expected)


def test_empty_results_generators_and_normalized_textures(manager):
    assert mr.concat([manager.empty((0, 3)), manager.empty((0, 2))], 1).shape == (0, 5)
    photo = manager.zeros((2, 2, 3), "uint8", TEXTURE, normalized=True)
    assert mr.concat((photo for _ in range(2)), scope=TEXTURE).normalized


def test_mismatches_name_the_input_and_the_axis(manager, fresh):
    a = manager.empty((2, 3))
    released = manager.empty((2, 3))
    released.storage.release()
    for inputs, options, message in [
        ([a, a, manager.empty((2, 4))], {}, "input 2 .* axis 1"),
        ([a, manager.empty(2)], {"axis": 1}, "input 1 .* ranks"),
        ([a, manager.empty((2, 3), "int32")], {}, "input 1 has dtype int32"),
        ([manager.empty(())], {}, "0-d"),
        ([a], {"axis": 2}, "axis 2 is out of range"),
        ([a], {"scope": "local"}, "unknown scope"),
        ([], {}, "no tensors"),
        (3, {}, "list of tensors"),
        ([a, np.zeros((2, 3))], {}, "input 1 is a ndarray"),
        ([a, fresh().empty((2, 3))], {}, "input 1 is of another manager"),
        ([a, released], {}, "released"),
        ([a, a], {"out": a}, r"shape \(4, 3\), and out has \(2, 3\)"),
    ]:
        with pytest.raises(mr.Error, match=message):
            mr.concat(inputs, **options)
