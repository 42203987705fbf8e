"""On a real driver, what fits the limit runs, and with `spill` so does what does not."""

import contextlib

import numpy as np
import pyopencl as cl
import pytest
from oracle import TEXTURE, assert_same, random_bits, read_by_kernel
from test_faults import driver_error

import memruntime as mr
from memruntime.device import driver
from memruntime.storage import hostpool

pytestmark = pytest.mark.usefixtures("quick_collections")

KIB, MIB = 1 << 10, 1 << 20
ADD = """
kernel void add(global uchar *out, global const uchar *a, global const uchar *b) {
    out[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
}
"""


@pytest.fixture(params=["", "gpu", "plain"], ids=lambda paths: paths or "default")
def limited(request, fresh):
    return lambda limit, **options: fresh(paths=request.param, limit=limit, **options)


def noise(shape, seed=0):
    return random_bits(np.random.default_rng(seed), shape, "uint8")


def stats(manager):
    manager.allocator().validate()
    return manager.allocator().stats()


def scattered(manager, slab=8 * MIB, small=128 * KIB):
    """A few small tensors, spread over one large slab, with their data."""
    manager.empty(slab, "uint8")
    data = noise((slab // small, small))
    tensors = [manager.asarray(row) for row in data]
    return list(zip(tensors[3::20], data[3::20], strict=True))


def assert_intact(pairs):
    for tensor, data in pairs:
        assert_same(tensor.numpy(), data)


def test_small_results_do_not_keep_a_large_request_out(limited):
    manager = limited(9 * MIB)
    kept = scattered(manager)
    large = manager.zeros(8 * MIB + 400 * KIB, "uint8")
    assert stats(manager).moved_bytes and stats(manager).peak_reserved_bytes <= 9 * MIB
    assert_intact(kept)
    assert not large.numpy().any()


def test_three_blocks_fit_in_little_more_than_their_size(limited):
    manager, data = limited(2 * MIB), noise((3, 600_000))
    assert_intact([(manager.asarray(row), row) for row in data])


def test_bytes_pass_through_the_host_when_the_device_has_no_room(limited):
    manager, data = limited(4 * MIB), noise(3 * MIB)
    manager.empty(4 * MIB - 64 * KIB, "uint8")
    kept = manager.asarray(data)
    texture = manager.zeros((512, 512, 3), "uint8", TEXTURE)  # an image, which needs that slab gone
    assert stats(manager).peak_reserved_bytes <= 4 * MIB
    del texture
    assert_same(kept.numpy(), data)


def test_trim_compacts(limited):
    manager = limited(None)
    kept = scattered(manager)
    manager.allocator().trim()
    assert stats(manager).reserved_bytes < 1.1 * stats(manager).requested_bytes
    assert_intact(kept)


@pytest.mark.parametrize("way", ["array", "handle", "map", "dlpack", "allocator"])
def test_what_outside_code_holds_stays_put(limited, way):
    manager = limited(9 * MIB)
    (tensor, data), *kept = scattered(manager)

    def churn():
        manager.allocator().trim()
        for size in 3 * MIB, 5 * MIB, 7 * MIB:
            manager.empty(size, "uint8").fill(1)
        manager.finish()

    def write_and_check(raw):
        churn()
        seen = np.empty_like(data)
        cl.enqueue_copy(manager.queue, seen, raw)
        assert_same(seen, data)
        cl.enqueue_copy(manager.queue, raw, ~data)

    if way == "array":
        exported = tensor.to_pyopencl()
        write_and_check(exported.data)
    elif way == "handle":
        with tensor.handle() as raw:
            write_and_check(raw)
    elif way == "allocator":
        tensor = manager.adopt(raw := manager.allocator()(data.size)).copy_from(data)
        write_and_check(raw)
    elif way == "map":
        with tensor.map() as mapped:
            churn()
            np.invert(mapped, mapped)
    elif manager.paths.shared_memory:
        shared = np.from_dlpack(tensor)
        churn()
        np.invert(shared, shared)
    else:
        pytest.skip("DLPack gives a copy")
    assert_intact([(tensor, ~data), *kept])


def test_queued_commands_survive_a_move(limited):
    manager = limited(9 * MIB)
    (a, first), (b, second), (out, _), (last, _) = scattered(manager)
    add, seen = manager.compile(ADD).add, np.empty_like(first)
    for _ in range(50):
        add(a.size, a, a, b)
    transfers = mr.copy_async(seen, a), mr.copy_async(last, first[::-1])
    add(a.size, out, a, b)
    manager.zeros(8 * MIB + 400 * KIB, "uint8")
    assert stats(manager).moves
    add(a.size, out, out, b)
    assert_intact([(out, first + 52 * second), (transfers[1].wait(), first[::-1])])
    assert_same(transfers[0].wait(), first + 50 * second)


@pytest.mark.parametrize("spill", [False, True])
def test_a_compiled_graph_survives_moves_and_spills(limited, spill):
    manager = limited(9 * MIB, spill=spill)
    (weights, data), *kept = scattered(manager)
    graph = mr.Graph().upload("x", 64, "uint8").constant("w", weights)
    graph.call(mr.concat, ["x", "w"], "both").call(mr.cast, "both", "y", "int16").download("y")
    with graph.compile(manager) as compiled:
        for seed in range(3):
            x = noise(64, seed)
            assert_same(compiled.run([x])["y"], np.concatenate([x, data]).astype("int16"))
            manager.zeros(9 * MIB if spill else 7 * MIB + 600 * KIB, "uint8")
            assert stats(manager).spilled_bytes if spill else stats(manager).moves
    assert_intact(kept)


def test_running_out_says_what_holds_the_memory(limited):
    manager = limited(4 * MIB)
    held = manager.zeros(2 * MIB, "uint8", name="weights"), manager.allocator()(MIB)
    with pytest.raises(mr.OutOfMemoryError) as caught:
        manager.empty(2 * MIB, "uint8")
    for part in "3.0 MiB is live", "1.0 MiB is fixed", "0 B is the library's", "2.0 MiB 'weights'":
        assert part in str(caught.value)
    assert "spill=True" in str(caught.value) and not held[0].numpy().any()


def fill_up(manager, count, size=MIB):
    return [(manager.asarray(data), data) for data in noise((count, size))]


def on_device(pairs):
    return [i for i, (t, _) in enumerate(pairs) if t.storage.replicas.buffer is not None]


def test_the_least_recently_used_leave_first(limited):
    manager = limited(4 * MIB, spill=True)
    pairs = fill_up(manager, 4)
    pairs[0][0][:4].fill(0), pairs[2][0].numpy()
    pairs[0][1][:4] = 0
    pairs += fill_up(manager, 1)
    assert on_device(pairs) == [0, 2, 3, 4]
    with pairs[3][0].map("r"):
        pass
    pairs += fill_up(manager, 1)
    assert on_device(pairs) == [2, 3, 4, 5]
    assert (stats(manager).spilled_bytes, stats(manager).requested_bytes) == (2 * MIB, 4 * MIB)
    assert_intact(pairs)
    pairs.clear()
    manager.allocator().trim()
    assert stats(manager).spilled_bytes == stats(manager).host_bytes == 0


@pytest.fixture
def syncs(monkeypatch):
    """The bytes of each copy between replicas, negative where they go to the host."""
    seen, sync = [], mr.Allocator.sync

    def spy(heap, target, source, start, stop):
        seen.append(stop - start if target.slab.address else start - stop)
        sync(heap, target, source, start, stop)

    monkeypatch.setattr(mr.Allocator, "sync", spy)
    return seen


def test_clean_bytes_are_not_copied_again(limited, syncs):
    manager = limited(3 * MIB, spill=True)
    pairs, out = fill_up(manager, 6), manager.empty(MIB, "uint8")
    for turn in range(3):
        syncs.clear()
        if turn == 2:
            pairs[0][0][:100] = pairs[0][1][:100] = 1
        for tensor, _ in pairs:
            out.copy_from(tensor)
    assert [each for each in syncs if each < 0] == [-100]
    assert_intact(pairs)


@pytest.mark.parametrize("way", ["numpy", "part", "copy", "async", "pickle"])
def test_a_download_does_not_bring_it_back(limited, way):
    manager = limited(2 * MIB, spill=True)
    pairs = fill_up(manager, 4)
    (tensor, data), out = pairs[0], np.empty(MIB, "uint8")
    if way == "part":
        assert_same(tensor[5::-2].numpy(), data[5::-2])
    elif way == "pickle":
        assert_same(tensor.__reduce__()[1][0], data)
    elif way == "numpy":
        assert_same(tensor.numpy(), data)
    else:
        mr.copy(out, tensor) if way == "copy" else mr.copy_async(out, tensor).wait()
        assert_same(out, data)
    assert on_device(pairs) == [2, 3]


@pytest.mark.parametrize("scope", [TEXTURE, "global.texture-3d", "global.texture-array"])
@pytest.mark.parametrize("channels", [3, 4])
def test_textures_spill(limited, scope, channels):
    manager, data = limited(MIB, spill=True), noise((40, 4, 32, 64, channels))
    pairs = [(manager.asarray(each, scope=scope), each) for each in data]
    assert stats(manager).spilled_bytes
    manager.empty(MIB, "uint8")
    assert stats(manager).spilled_bytes == data.nbytes
    for tensor, array in pairs[:3]:
        tensor[1, 2:5] = array[1, 2:5] = 9
        assert_same(read_by_kernel(tensor), array)
    assert_intact(pairs)
    assert stats(manager).peak_reserved_bytes <= MIB


@pytest.mark.parametrize("channels", [3, 4])
def test_a_texture_that_fills_the_limit_spills_and_returns(limited, channels):
    manager, data = limited(MIB, spill=True), noise((512, 512, channels))
    texture = manager.asarray(data, scope=TEXTURE)
    manager.empty(MIB, "uint8")
    with texture.handle() as image:
        assert image.shape == (512, 512)
    assert_same(texture.numpy(), data)


def test_only_the_operands_of_one_command_have_to_fit(limited):
    manager = limited(3 * MIB, spill=True)
    pairs, add = fill_up(manager, 8), manager.compile(ADD).add
    for (out, total), (a, x), (b, y) in zip(pairs, pairs[3:], pairs[5:], strict=False):
        add(MIB, out, a, b)
        total[...] = x + y
    large = fill_up(manager, 1, 2 * MIB)
    with pytest.raises(mr.OutOfMemoryError, match="limit"):
        add(MIB, large[0][0], pairs[0][0], pairs[1][0])
    with pytest.raises(mr.OutOfMemoryError):
        manager.empty(4 * MIB, "uint8")
    assert_intact(pairs + large)


@pytest.mark.parametrize("cap", [2 * MIB, "2MiB", 2.2e6])
def test_a_cap_on_the_host(limited, cap):
    manager = limited(2 * MIB, spill=cap)
    pairs = fill_up(manager, 4)
    with pytest.raises(mr.OutOfMemoryError, match="nothing more can spill"):
        manager.empty(MIB, "uint8")
    assert stats(manager).spilled_bytes == 2 * MIB
    assert_intact(pairs)
    del pairs[0]
    for tensor, data in pairs * 2:  # one free place on the host is enough to swap
        tensor[:8] = data[:8] = data[8]
    assert_intact(pairs)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("where", ["_take_back", "np"])
def test_an_interrupt_costs_none_of_the_hosts_share(limited, monkeypatch, where):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    manager, data = limited(MIB, spill=MIB), noise((2, MIB))
    first = manager.asarray(data[0])
    with monkeypatch.context() as patched, contextlib.suppress(KeyboardInterrupt):
        patched.setattr(hostpool, where, interrupt)
        interrupt.ndarray = interrupt
        manager.empty(MIB, "uint8")
    del first
    assert_intact([(manager.asarray(row), row) for row in data])


def test_it_spills_when_the_driver_refuses(fresh, monkeypatch):
    manager, create = fresh(paths="plain", spill=True), driver.create_buffer
    pool = manager.allocator().pool

    def small_device(context, flags, size, *rest):
        if pool.reserved + size > 4 * MIB:
            raise driver_error(cl.MemoryError, "MEM_OBJECT_ALLOCATION_FAILURE")
        return create(context, flags, size, *rest)

    monkeypatch.setattr(driver, "create_buffer", small_device)
    pairs = fill_up(manager, 8)
    for tensor, data in pairs:
        tensor[::2] = data[::2] = 3
    assert_intact(pairs)
    assert stats(manager).spilled_bytes >= 4 * MIB


def test_exports_do_not_spill_until_they_end(limited):
    manager = limited(2 * MIB, spill=True)
    pairs = fill_up(manager, 3)
    exported = pairs[0][0].to_pyopencl()
    pairs += fill_up(manager, 3)
    assert_same(exported.get(), pairs[0][1])
    exported.set(pairs[1][1])
    pairs[0][1][...] = pairs[1][1]
    del exported
    manager.empty(2 * MIB, "uint8")
    assert_intact(pairs)


def test_async_uploads_of_more_than_the_limit(limited):
    manager, data = limited(2 * MIB, spill=True), noise((8, MIB))
    tensors, out = [manager.empty(MIB, "uint8") for _ in data], np.empty_like(data)
    for tensor, row in zip(tensors, data, strict=True):
        mr.copy_async(tensor, row[::-1])
    for tensor, row in zip(tensors, out, strict=True):
        mr.copy_async(row[::-1], tensor)
    manager.finish()
    assert_same(out, data)


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [
        *(("2GiB", 2 << 30), (" 1.5 mib ", 3 << 19), ("500 MB", 500_000_000), ("64K", 64 << 10)),
        *(("4096", 4096), ("2e9", 2 * 10**9), (2e9, 2 * 10**9), (np.int64(512), 512), (0, 0)),
    ],
)
def test_forms_of_a_limit(fresh, monkeypatch, limit, nbytes):
    assert fresh(limit=limit).limit == nbytes
    monkeypatch.setenv("MEMRUNTIME_LIMIT", str(limit))
    assert (fresh().limit, fresh(limit=77).limit) == (nbytes, 77)


def test_a_share_of_the_device(fresh):
    manager = fresh(limit="80%")
    assert manager.limit == manager.device.global_mem_size * 4 // 5


@pytest.mark.parametrize(
    "limit", ["lots", "2 GiBs", "-1", "101%", "1,5G", "0.8", 0.8, -1, True, float("nan"), [1]]
)
def test_a_limit_that_is_none(fresh, monkeypatch, limit):
    with pytest.raises(mr.Error, match="limit"):
        fresh(limit=limit)
    monkeypatch.setenv("MEMRUNTIME_LIMIT", str(limit))
    with pytest.raises(mr.ArgumentError, match="MEMRUNTIME_LIMIT"):
        fresh()


def test_the_default_manager_takes_its_limit_from_the_environment(monkeypatch):
    monkeypatch.setattr("memruntime.manager._default", None)
    monkeypatch.setenv("MEMRUNTIME_LIMIT", "1MiB")
    with mr.default_manager() as manager, pytest.raises(mr.OutOfMemoryError):
        manager.empty(MIB + 1, "uint8")
