import pickle

import numpy as np
import pytest
from oracle import TEXTURE, assert_same, random_bits, random_values, read_by_kernel

import memruntime as mr
from memruntime.device import driver
from memruntime.kernels.direct import Known

FILTER_ERROR = 1 / 128  # of the range: GPUs filter with 8-bit weights


@pytest.fixture(params=["", "gpu,eager"], ids=["default", "gpu"])
def each_manager(request, managers):
    return managers(request.param)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("dtype", "scope"), [("float32", TEXTURE), ("uint8", "global")])
def test_packing_for_any_channel_count(each_manager, order, dtype, scope):
    rng = np.random.default_rng(0)
    for channels in (0, 1, 3, 4, 5, 10):
        sizes = {"N": 2, "C": channels, "H": 3, "W": 5}
        data = random_bits(rng, [sizes[axis] for axis in order], dtype)
        packed = mr.pack(each_manager.asarray(data), order, scope)
        blocked = mr.pack.reference(data, order)
        assert packed.scope == scope
        assert_same(packed.numpy(), blocked)
        assert_same(mr.unpack(packed, channels, order).numpy(), data)
        assert_same(mr.unpack.reference(blocked, channels, order), data)


def test_a_kernel_finds_channel_c_in_block_c_over_4(manager):
    data = random_values(np.random.default_rng(1), (2, 37, 41, 6), "float32")
    texture = mr.pack(manager.asarray(data).transpose(0, 3, 1, 2))
    found = read_by_kernel(texture)
    assert_same(found[:, 1, :, :, 1], data[..., 5])
    assert not found[:, 1, :, :, 2:].any()
    assert_same(mr.unpack(texture, 6, "NHWC").numpy(), data)


@pytest.mark.parametrize(
    ("source", "target", "scale", "bias"),
    [
        ("uint8", "float32", (0.5, 1 / 255, -3), (1, 2, 0.1)),
        ("float32", "uint8", 25.5, 0.5),
        ("float32", "int8", 1, 0),
        ("float32", "float16", 1, 0),
        ("float16", "int16", 700, 0),
        ("int64", "int32", 1, 0),
        ("int32", "float64", 0.1, 7),
    ],
)
def test_cast(each_manager, source, target, scale, bias):
    if "float64" in (source, target) and not each_manager.device.double_fp_config:
        with pytest.raises(mr.DTypeError, match="no float64"):
            mr.cast(each_manager.zeros(3, source), target, scale, bias)
        return
    rng = np.random.default_rng(2)
    for shape in [(1, 3), (2, 3), (7, 11, 3), (0, 3)]:
        data = random_values(rng, shape, source)
        result = mr.cast(each_manager.asarray(data), target, scale, bias)
        assert_same(result.numpy(), mr.cast.reference(data, target, scale, bias))


def test_cast_rounds_to_even_saturates_and_makes_nan_zero(manager):
    data = np.array([0.5, 1.5, 2.5, -1, 300, np.inf, -np.inf, np.nan, np.nan], "float32") / 2
    expected = np.array([0, 2, 2, 0, 255, 255, 0, 0, 0], "uint8")
    assert_same(mr.cast(manager.asarray(data), "uint8", 2).numpy(), expected)
    assert_same(mr.cast.reference(data, "uint8", 2), expected)


def test_cast_of_every_kind_of_half(each_manager):
    data = (
        np.r_[0:0xFC00:61, 1, 0x3FF, 0x400, 0x7BFF, 0x7C00, 0x8000, 0xFC00].astype("u2").view("f2")
    )
    found = mr.cast(each_manager.asarray(data), "float32").numpy()
    numbers = ~np.isnan(data)
    assert_same(found[numbers], data[numbers].astype("float32"))
    assert np.isnan(found[~numbers]).all()


def test_cast_of_views_textures_and_batches(each_manager):
    rng = np.random.default_rng(3)
    arrays = [random_bits(rng, shape, "uint8") for shape in [(4, 6, 3), (95, 90, 3), (1, 2, 3)]]
    expected = [mr.cast.reference(array, "float32", (1, 2, 3)) for array in arrays]
    batch = mr.Batch.from_arrays(each_manager, arrays, TEXTURE)
    for found, wanted in zip(mr.cast(batch, "float32", (1, 2, 3)).numpy(), expected, strict=True):
        assert_same(found, wanted)
    texture = mr.cast(batch[0][::-1, ::2], "float32", (1, 2, 3), scope=TEXTURE)
    assert_same(read_by_kernel(texture), expected[0][::-1, ::2])


def assert_resized(result, data, size, normalized=False):
    expected = mr.resize.reference(data, size, normalized)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    span = 1 if normalized else float(data.max()) - float(data.min())
    exact = result.manager.device.host_unified_memory
    error = span * (1e-4 if exact else FILTER_ERROR) + 1e-6
    np.testing.assert_allclose(result.numpy(), expected, rtol=0, atol=error)


def test_the_resize_reference_on_known_values():
    assert mr.resize.reference(np.array([[0, 4]]), (1, 4)).tolist() == [[0, 1, 3, 4]]
    assert mr.resize.reference(np.array([[0], [2], [4], [8]]), (2, 1)).tolist() == [[1], [6]]


@pytest.mark.parametrize(
    ("shape", "dtype", "scope"),
    [
        ((9, 14, 3), "uint8", TEXTURE),
        ((9, 14), "float32", TEXTURE),
        ((3, 5, 7, 4), "float16", TEXTURE),
        ((3, 5, 7, 4), "float16", "global.texture-weight"),
        ((2, 9, 14, 3), "uint8", "global"),
        ((1, 6), "float16", "global"),
    ],
)
def test_resize(each_manager, shape, dtype, scope):
    data = random_values(np.random.default_rng(4), shape, dtype)
    normalized = dtype == "uint8" and scope != "global"
    source = each_manager.asarray(data, scope=scope, normalized=normalized)
    for size in [(4, 5), (47, 50), (1, 1)]:
        assert_resized(mr.resize(source, size), data, size, normalized)
    assert_resized(mr.resize(source, (3, 8), TEXTURE), data, (3, 8), normalized)


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_resizing_a_crop_reads_nothing_around_it(manager, scope):
    data = np.full((9, 12, 4), np.nan, "float32")
    data[2:7, 3:9] = random_values(np.random.default_rng(5), (5, 6, 4), "float32")
    source = manager.asarray(data, scope=scope)
    for key in np.s_[2:7, 3:9], np.s_[6:1:-2, 3:9]:
        assert_resized(mr.resize(source[key], (11, 13)), data[key], (11, 13))


def test_resizing_a_batch_stacks_it(each_manager):
    rng = np.random.default_rng(6)
    photos = [random_bits(rng, shape, "uint8") for shape in [(5, 9, 3), (12, 4, 3)]]
    stacked = mr.resize(mr.Batch.from_arrays(each_manager, photos, TEXTURE, True), (6, 7))
    for result, photo in zip(stacked, photos, strict=True):
        assert_resized(result, photo, (6, 7), normalized=True)


def test_refusals_name_their_cause(manager):
    photo, blocked = manager.empty((4, 5, 3)), manager.empty((1, 2, 3, 3, 4))
    for call, message in [
        (lambda: mr.resize(manager.empty((4, 4), "uint8", TEXTURE), (2, 2)), "normalized=True"),
        (lambda: mr.resize(photo, (0, 2)), "height, width"),
        (lambda: mr.resize(manager.empty((3, 4, 5)), (2, 2)), "1 to 4 channels"),
        (lambda: mr.resize(manager.empty(()), (2, 2)), r"not shape \(\)"),
        (lambda: mr.resize([photo, photo], (2, 2)), "Batch"),
        (lambda: mr.resize(mr.Batch.empty(manager, [(2, 2, 3), (2, 2)]), (2, 2)), "same channels"),
        (lambda: mr.cast(photo, "complex64"), "integers and floats"),
        (lambda: mr.cast(photo, "float32", (1, 2)), "last axis"),
        (lambda: mr.cast(photo, "float32", "big"), "must be numbers"),
        (lambda: mr.pack(photo), "rank 4"),
        (lambda: mr.pack(blocked[0], "CHWN"), "NHWC"),
        (lambda: mr.unpack(blocked, 9), "does not hold 9 channels"),
    ]:
        with pytest.raises(mr.Error, match=message):
            call()


@pytest.mark.parametrize("scope", ["global", TEXTURE])
def test_a_call_that_repeats_reads_its_own_inputs(any_manager, scope):
    rng, results = np.random.default_rng(0), []
    out = any_manager.empty((6, 9, 4), "f4")
    for turn in range(5):
        a, b = (rng.integers(-9, 9, (6, 9, 4)).astype("f4") for _ in range(2))
        x, y = any_manager.asarray(a, scope=scope), any_manager.asarray(b)
        if turn == 3:  # the newest bytes are in another view
            a = -a
            x.storage.view(a.shape, "f4", "global").copy_from(a)
            y.storage.view((9, 6, 4), "f4", TEXTURE).copy_from(b := -b, flat=True)
        results += [
            (mr.cast(x, "f4", 2), a * 2),
            (mr.cast(x, "f4", 3), a * 3),
            (mr.resize(x, (6, 9)), a),
            (mr.concat([x, y], 1), np.concatenate([a, b], 1)),
            (mr.cast(y, "f4", 2, out=out).copy(), b * 2),
            (mr.cast(y, "f4", 2, out=y), b * 2),
        ]
    for result, expected in results:
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-4)
    assert any(isinstance(each, Known) for each in any_manager.allocator().known_calls.values())


def test_a_batch_can_be_shuffled_and_pickled(manager):
    batch = mr.Batch.from_arrays(manager, [[1, 2], [3, 4]])
    assert [each.tolist() for each in batch.copy_from(batch[::-1]).numpy()] == [[3, 4], [1, 2]]
    assert [each.tolist() for each in pickle.loads(pickle.dumps(batch)).numpy()] == [[3, 4], [1, 2]]
    with pytest.raises(ValueError, match="end to end"):
        mr.Batch(batch.storage, [batch[0][::-1].layout])


@pytest.mark.parametrize("scale", ["255", np.ones((3, 1, 1)), [[1, 2], 3], iter([1]), 10**400])
def test_a_scale_that_is_no_row_of_numbers_is_refused(manager, scale):
    with pytest.raises(mr.ArgumentTypeError, match="must be numbers"):
        mr.cast(manager.zeros((3, 3, 3)), "f4", scale)


def test_resize_spreads_nothing_from_a_tap_with_no_weight(manager):
    depth = np.array([[1, np.inf], [np.nan, 4]], "f4")
    np.testing.assert_array_equal(mr.resize(manager.asarray(depth), (2, 2)).numpy(), depth)


def test_a_scale_that_changes_in_place_is_read_again(manager):
    class Gain:
        value = 2

        def __array__(self, dtype=None, copy=None):
            return np.array(self.value)

    ones, gain = manager.asarray(np.ones(4, "f4")), Gain()
    for value in (2, 3):
        gain.value = value
        assert mr.cast(ones, "f4", gain).numpy().tolist() == [value] * 4


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32"])
def test_cast_from_bool(each_manager, dtype):
    data = np.array([0, 1, 2, 255] * 5, "uint8").view(bool)[1:]
    tensor = each_manager.asarray(data)
    assert_same(mr.cast(tensor, dtype).numpy(), (data.view("uint8") != 0).astype(dtype))
    scaled = mr.cast(tensor[::-1], dtype, scale=4, bias=1).numpy()
    assert_same(scaled, np.where(data[::-1], 5, 1).astype(dtype))


def test_cast_to_and_from_bfloat16(each_manager):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

    def check(data, dtype):
        with np.errstate(all="ignore"):
            expected, wide = data.astype(dtype), data.astype("float64")
            actual = mr.cast(each_manager.asarray(data), dtype).numpy()
        normal = (np.abs(wide) >= np.finfo("float32").tiny) | (wide == 0)
        assert_same(actual[normal], expected[normal])
        assert_same(np.isnan(actual), np.isnan(wide))

    every = np.arange(1 << 16, dtype="uint32")
    check(every.astype("uint16").view(bfloat16), "float32")
    for low in 0, 1, 0x7FFF, 0x8000, 0x8001:  # ties go to even
        check((every << 16 | low).view("float32"), bfloat16)
    check(np.arange(-3000, 3000, dtype="int16"), bfloat16)
    values = each_manager.asarray(np.array([-1, 0.5, 1.5, 300, np.nan], bfloat16))
    assert mr.cast(values, "uint8").numpy().tolist() == [0, 0, 2, 255, 0]


@pytest.mark.parametrize("paths", ["eager", "gpu,eager"])
def test_every_kernel_respects_a_small_work_group_limit(fresh, monkeypatch, paths):
    groups, launch = {}, driver.launch

    def spy(queue, kernel, size, local=None, *rest):
        groups[kernel.function_name] = max(groups.get(kernel.function_name, 0), np.prod(local or 1))
        return launch(queue, kernel, size, local, *rest)

    monkeypatch.setattr(driver, "group_limit", lambda kernel, device: 6)
    monkeypatch.setattr(driver, "launch", spy)
    manager, data = fresh(paths=paths), random_values(np.random.default_rng(0), (40, 70, 4), "f4")
    for scope in "global", TEXTURE:
        tensor = manager.asarray(data, scope=scope)
        assert_same(tensor.transpose(1, 0, 2).copy().numpy(), data.transpose(1, 0, 2))
        assert_same(tensor.T.copy().numpy(), data.T)
        assert_same(tensor[..., :3].copy().numpy(), data[..., :3])
        assert_same(mr.cast(tensor, "float16").numpy(), data.astype("float16"))
        assert_same(mr.concat([tensor, tensor], axis=1).numpy(), np.concatenate([data] * 2, 1))
        assert_same(mr.resize(tensor, (40, 70)).numpy(), data)
        assert_same(mr.unpack(mr.pack(tensor[None], "NHWC", scope), 4, "NHWC").numpy(), data[None])
        assert (tensor[::2, ::3].fill(2).numpy() == 2).all()
    assert len(groups) > 4 and {name: n for name, n in groups.items() if n > 6} == {}


def test_the_scope_of_out_is_the_default(each_manager):
    data = np.arange(96, dtype="uint8").reshape(4, 6, 4)
    source = each_manager.asarray(data)
    texture = each_manager.empty(data.shape, "uint8", TEXTURE, normalized=True)
    small = each_manager.empty((2, 3, 4), "float32", TEXTURE)
    for turn in range(4):
        assert_same(mr.cast(source, "uint8", bias=turn, out=texture).numpy(), data + turn)
        assert_same(mr.resize(source, (2, 3), out=small).numpy(), mr.resize(source, (2, 3)).numpy())
    with pytest.raises(mr.ArgumentError, match="gives scope global, and out has"):
        mr.cast(source, "uint8", scope="global", out=texture)


def test_float64_is_rounded_to_bfloat16_once(manager):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    if not manager.device.double_fp_config:
        pytest.skip("the device has no float64")
    ties, nudge = np.array([1 + 1 / 256, 1 + 3 / 256]), 2.0**-40
    values = np.concatenate([ties - nudge, ties, ties + nudge])
    nearest = 1 + np.array([0, 2, 0, 4, 2, 4]) / 256
    for sign in 1, -1:
        result = mr.cast(manager.asarray(sign * values), bfloat16).numpy()
        assert_same(result.astype("float64"), sign * nearest)


def test_a_cast_keeps_the_sign_of_a_zero_whatever_came_before(manager):
    ones = manager.asarray(np.ones(4, "float32"))
    for zero in -0.0, 0.0, -0.0:
        assert_same(mr.cast(ones, "float32", zero, zero).numpy(), np.full(4, zero, "float32"))
