"""When the driver fails or the user interrupts, only the bytes being written may be lost."""

import ast
import contextlib
import dis
import gc
import inspect
import itertools
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import isolated
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from oracle import SLOW_KERNEL, TEXTURE, assert_same, random_bits, read_by_kernel, write_by_kernel

import memruntime as mr
from memruntime.allocators import pool
from memruntime.device import compiler, discovery, driver
from memruntime.host import copies
from memruntime.interop import leases
from memruntime.storage import heap, storage
from memruntime.transfer import images, link, staging

pytestmark = pytest.mark.usefixtures("quick_collections")

EXHAUSTIVE = bool(os.environ.get("MEMRUNTIME_EXHAUSTIVE"))
DRIVER_CALLS = [
    *("create_buffer", "create_image", "create_svm", "create_sub_buffer", "migrate"),
    *("read_buffer", "write_buffer", "copy_buffer", "fill_buffer"),
    *("read_image", "write_image", "copy_image", "fill_image", "map_image"),
    *("image_to_buffer", "buffer_to_image", "launch", "marker", "barrier"),
]


def driver_error(kind, status):
    code = getattr(cl.status_code, status)
    return kind(cl._cl._ErrorRecord(msg="injected", code=code, routine="clInjected"))


# What is raised, whether all later calls fail too, and what the caller may see.
FAULTS = {
    "once": (lambda: driver_error(cl.RuntimeError, "OUT_OF_RESOURCES"), False, mr.Error),
    "for good": (
        lambda: driver_error(cl.MemoryError, "MEM_OBJECT_ALLOCATION_FAILURE"),
        True,
        mr.OutOfMemoryError,
    ),
    "interrupt": (KeyboardInterrupt, False, KeyboardInterrupt),
}


def in_a_finaliser():
    return any(frame.f_code.co_name == "__del__" for frame, _ in traceback.walk_stack(None))


class Saboteur:
    """Stands between the library and the driver."""

    def __init__(self, monkeypatch):
        self.struck = False
        self._plan = None
        for name in DRIVER_CALLS:
            monkeypatch.setattr(driver, name, self._wrap(getattr(driver, name)))
        # Out of memory means a collection, which would take most of the time here.
        monkeypatch.setattr(gc, "collect", lambda collect=gc.collect: collect(0))

    def survives(self, action, fault, nth):
        """Run `action` with its `nth` driver call failing. False if it raised."""
        make_error, lasting, expected = FAULTS[fault]
        self.struck, self._plan = False, (itertools.count(), nth, lasting, make_error)
        try:
            action()
        except expected:
            if not self.struck:
                raise
            return False
        finally:
            self._plan = None
        return True

    def _wrap(self, call):
        def unreliable(*args, **kwargs):
            if self._plan is not None:
                counter, nth, lasting, make_error = self._plan
                number = next(counter)
                if number == nth or (lasting and number > nth):
                    self.struck = True
                    # Python discards an interrupt in a finaliser, so no caller would see it.
                    if not (make_error is KeyboardInterrupt and in_a_finaliser()):
                        raise make_error()
            return call(*args, **kwargs)

        return unreliable


@pytest.fixture
def saboteur(monkeypatch):
    return Saboteur(monkeypatch)


@pytest.fixture
def refusing(monkeypatch):
    def refuse(name, kind, status):
        def call(*args, **kwargs):
            raise driver_error(kind, status)

        monkeypatch.setattr(driver, name, call)

    return refuse


class Scene:
    """Tensors whose newest bytes are in different places, each with its model."""

    def __init__(self, manager, spills=False):
        self.manager, self.spills = manager, spills
        self.rng = np.random.default_rng(0)
        self.views = {}
        self.bytes = {}  # by Storage
        if manager.limit:
            manager.allocator().trim()
            manager.empty(manager.limit * 3 // 4, "uint8")  # a slab that the small blocks then pin
        flat = self._add("flat", manager.empty(2048, "uint8"))
        self._add("rgba", flat.storage.view((2, 64, 4), "uint16", TEXTURE))
        self._add("rgb", flat.storage.view((12, 16, 3), "uint16", TEXTURE, offset=768))
        self._add("lone", manager.empty((12, 16, 4), "uint16", TEXTURE))
        self._add("plain", manager.allocator("naive").alloc(1536).view((12, 16, 4), "uint16"))
        for name in ("flat", "rgb", "lone", "plain"):
            upload(self, *self.views[name])
        if spills:  # all leave, and whatever comes back pushes something else out
            self.ballast = [manager.empty(manager.limit // 8, "uint8") for _ in range(8)]
        elif not manager.limit:
            manager.allocator().trim()  # so that whatever is needed next comes from the driver

    def _add(self, name, tensor):
        storage = tensor.storage
        data = self.bytes.setdefault(storage, np.zeros(storage.nbytes, np.uint8))
        self.views[name] = tensor, np.ndarray(tensor.shape, tensor.dtype, data, tensor.offset)
        return tensor

    def pick(self, name, key=...):
        return [each[key] for each in self.views[name]]

    def noise(self, like):
        return random_bits(self.rng, like.shape, like.dtype)

    def check(self):
        for tensor, array in self.views.values():
            if tensor.scope == TEXTURE:
                assert_same(read_by_kernel(tensor), array)
        for tensor, array in self.views.values():
            assert_same(tensor.numpy(), array)


def upload(scene, tensor, array):
    data = scene.noise(array)
    tensor.copy_from(data)
    array[...] = data


def upload_transposed(scene, tensor, array):
    data = scene.noise(array.T).T
    tensor.copy_from(data)
    array[...] = data


def fill(scene, tensor, array):
    tensor.fill(77)
    array[...] = 77


def reverse(scene, tensor, array):
    tensor[...] = tensor[::-1]
    array[...] = array[::-1].copy()


def copy_from_a_texture(scene, tensor, array):
    data = scene.noise(array)
    tensor.copy_from(scene.manager.asarray(data.reshape(-1, 4, 4), scope=TEXTURE), flat=True)
    array[...] = data


def write_in_a_kernel(scene, tensor, array):
    if tensor.scope == TEXTURE:
        data = scene.noise(array)
        write_by_kernel(tensor, data)
        array[...] = data


def write_through_a_mapping(scene, tensor, array):
    data = scene.noise(array)
    with tensor.map() as mapped:
        mapped[...] = data
    array[...] = data


def lend_a_handle(scene, tensor, array):
    with tensor.handle(cl.CommandQueue(scene.manager.context)):
        pass


def write_while_exported(scene, tensor, array):
    exported = tensor.to_pyopencl()
    upload(scene, tensor, array)
    del exported


def upload_async(scene, tensor, array):
    data = scene.noise(array)
    mr.copy_async(tensor, data).wait()
    array[...] = data


def upload_async_and_drop_the_handle(scene, tensor, array):
    data = scene.noise(array.T).T
    mr.copy_async(tensor, data)
    scene.manager.finish()
    array[...] = data


def reverse_through_the_host(scene, tensor, array):
    between = np.empty_like(array, order="F")
    mr.copy_async(between, tensor)
    mr.copy_async(tensor[::-1], between)
    scene.manager.finish()
    array[...] = array[::-1].copy()


def download_async(scene, tensor, array):
    assert_same(mr.copy_async(np.empty_like(array), tensor).wait(), array)


def take_all_the_room(scene, tensor, array):
    """Every block has to move, or with spilling to leave."""
    manager = scene.manager
    held = sum(
        each.stats().requested_bytes + each.stats().mirror_bytes for each in allocators(manager)
    )
    manager.empty(manager.limit - (0 if scene.spills else held + 8192), "uint8")


def download(scene, tensor, array):
    assert_same(tensor.numpy(), array)


def download_transposed(scene, tensor, array):
    out = np.empty_like(array, order="F")
    mr.copy(out, tensor)
    assert_same(out, array)


def clone(scene, tensor, array):
    assert_same(tensor.copy().numpy(), array)


def export_to_pyopencl(scene, tensor, array):
    scene.manager.adopt(tensor.to_pyopencl())


def export_to_dlpack(scene, tensor, array):
    assert_same(np.from_dlpack(tensor, device="cpu"), array)


def view_as_another_texture(scene, tensor, array):
    other = tensor.storage.view((3, 64, 4), "uint16", TEXTURE)
    assert_same(read_by_kernel(other).ravel().view("uint8"), scene.bytes[tensor.storage][:1536])


def trim_an_unviewed_image(scene, tensor, array):
    del scene.views["rgb"]
    scene.manager.allocator().trim()


WRITES = [upload, upload_transposed, fill, reverse, copy_from_a_texture, write_in_a_kernel]
WRITES += [write_through_a_mapping, lend_a_handle, write_while_exported]
WRITES += [upload_async, upload_async_and_drop_the_handle, reverse_through_the_host]
READS = [download, download_transposed, clone, export_to_pyopencl, export_to_dlpack]
READS += [view_as_another_texture, download_async]
PICKS = [("flat", ...), ("rgba", ...), ("rgb", ...), ("rgb", np.s_[2:10, ::2])]
PICKS += [("lone", ...), ("lone", np.s_[::-1, 4:8]), ("plain", ...), ("plain", np.s_[:, 1::2])]
CASES = [*itertools.product(WRITES + READS, PICKS), (trim_an_unviewed_image, PICKS[0])]


def allocators(manager):
    return [manager.allocator(kind) for kind in ("pooled", "naive")]


def live_blocks(manager):
    for allocator in allocators(manager):
        allocator.validate()
    return sum(allocator.stats().live_blocks for allocator in allocators(manager))


def suffer(manager, saboteur, fault, nth, action, pick, spills):
    scene = Scene(manager, spills)
    tensor, array = scene.pick(*pick)
    if not saboteur.survives(lambda: action(scene, tensor, array), fault, nth):
        for _ in range(2):  # a transfer may fail later than the call that was struck
            with contextlib.suppress(FAULTS[fault][2]):
                manager.finish()
        if action in WRITES:
            array[...] = tensor.numpy()  # these may be anything, as long as every view agrees
    scene.check()
    manager.finish()


def sweep(manager, fault, monkeypatch, cases, spills=False):
    collect = gc.collect
    collect()
    before, strikes, saboteur = live_blocks(manager), 0, Saboteur(monkeypatch)
    for action, pick in cases:
        for nth in itertools.count():
            place = f"{action.__name__} on {pick}, with driver call {nth} failing"
            try:
                suffer(manager, saboteur, fault, nth, action, pick, spills)
            except Exception as error:
                raise AssertionError(place) from error
            for generation in range(3):  # an exception and its frames can form a cycle
                if live_blocks(manager) != before:
                    time.sleep(0.05 * (generation == 2))  # a copying thread may still hold them
                    collect(generation)
            assert live_blocks(manager) == before, place
            if not saboteur.struck:
                break
            strikes += 1
    assert strikes > len(cases)


@pytest.mark.parametrize(
    ("paths", "fault"),
    [
        *(("", "once"), ("eager", "once"), ("gpu,eager", "once")),
        *(("plain", "for good"), ("gpu,eager", "for good"), ("eager", "interrupt")),
    ],
)
def test_each_driver_call_fails_in_turn(managers, paths, fault, monkeypatch):
    sweep(managers(paths), fault, monkeypatch, CASES)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("paths", ["", "gpu,eager"])
def test_each_driver_call_of_a_move_fails_in_turn(fresh, paths, fault, monkeypatch):
    manager = fresh(paths=paths, limit=1 << 16)
    sweep(manager, fault, monkeypatch, [(take_all_the_room, PICKS[0])])
    assert manager.allocator().stats().moves


@pytest.mark.parametrize(
    ("paths", "fault"), [("", "interrupt"), ("plain", "for good"), ("gpu,eager", "once")]
)
def test_each_driver_call_fails_in_turn_while_spilling(fresh, paths, fault, monkeypatch):
    cases = [(take_all_the_room, PICKS[0]), *CASES[:: 1 if EXHAUSTIVE else 7]]
    sweep(fresh(paths=paths, limit=1 << 16, spill=True), fault, monkeypatch, cases, spills=True)


@pytest.mark.parametrize("paths", ["", "gpu,eager"])
@pytest.mark.parametrize("fault", ["once", "for good"])
def test_a_failure_at_first_use_is_not_remembered(fresh, saboteur, paths, fault):
    data = random_bits(np.random.default_rng(0), (12, 16, 4), "float32")
    managers = []

    def use():
        if not managers:
            managers.append(fresh(paths=paths))
        texture = managers[0].asarray(data, scope=TEXTURE)
        assert_same(texture.storage.view(data.shape, "float32").numpy(), data)

    for nth in itertools.count():
        managers.clear()
        saboteur.survives(use, fault, nth)
        use()
        if not saboteur.struck:
            break


@pytest.mark.parametrize("paths", ["", "plain"])
@pytest.mark.parametrize("give_up", ["trim", "allocate"])
def test_an_unviewed_image_is_saved_with_no_memory_to_spare(fresh, paths, give_up):
    data = random_bits(np.random.default_rng(0), (64, 64, 3), "uint8")
    allocator = fresh(limit=64 * 64 * 7, paths=paths).allocator()
    storage = allocator.alloc(data.nbytes)
    storage.view(data.shape, "uint8", TEXTURE).copy_from(data)
    if give_up == "trim":
        allocator.trim()
    else:
        allocator.alloc(64 * 64 * 4)
    assert allocator.stats().image_bytes == 0
    assert_same(storage.view(data.shape, "uint8").numpy(), data)


def interrupted(action, nth, modules=(link, staging, copies, images)):
    """Raise KeyboardInterrupt at the `nth` point in them where Python looks for signals."""
    files, counter = {module.__file__ for module in modules}, itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        entering = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if code.co_filename in files and (entering or event == "c_return") and next(counter) == nth:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt as interrupt:
        return interrupt  # kept, as a prompt keeps it, with all that its frames hold
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.parametrize("paths", ["", "gpu,eager"])
@pytest.mark.parametrize("remedy", ["trim", "shortage"])
def test_a_block_that_an_interrupt_lost_comes_back(fresh, monkeypatch, paths, remedy):
    manager, discarded = fresh(paths=paths, limit=1 << 20), []
    allocator, data = manager.allocator(), np.arange(1024, dtype="int32")
    bystander = manager.asarray(data)
    monkeypatch.setattr(sys, "unraisablehook", lambda event: discarded.append(event.exc_type))

    def churn():
        manager.empty(300_000, "uint8")
        manager.empty((128, 128, 4), "float32", TEXTURE)
        allocator(200_000)
        allocator.pool.recover_lost()

    for nth in itertools.count():
        churn()
        discarded.clear()
        struck = bool(interrupted(churn, nth, (pool, storage, leases, heap)) or discarded)
        assert set(discarded) <= {KeyboardInterrupt}
        if remedy == "trim":
            allocator.trim()
            assert live_blocks(manager) == 1, f"after interrupt {nth}"
        else:
            manager.empty(manager.limit - 65536, "uint8")
        assert_same(bystander.numpy(), data)
        if not struck:
            break
    assert nth > 20


def test_a_collection_during_a_trim_frees_a_block_only_once(fresh):
    manager = fresh()
    allocator, bystander = manager.allocator(), manager.zeros(1024)

    def collect(frame, event, argument):
        if frame.f_code.co_filename == pool.__file__ and next(counter) == nth:
            gc.collect()

    for nth in itertools.count():
        cycle, counter = [manager.empty(1024)], itertools.count()
        cycle.append(cycle)
        del cycle
        sys.setprofile(collect)
        try:
            allocator.pool.recover_lost()
        finally:
            sys.setprofile(None)
        gc.collect()
        tensors = [manager.empty(1024).fill(value) for value in range(3)]
        assert [each[0].item() for each in (bystander, *tensors)] == [0, 0, 1, 2]
        assert live_blocks(manager) == 4
        del tensors
        if next(counter) <= nth:
            break


def test_a_lost_block_is_reused_only_after_other_queues(fresh, monkeypatch):
    manager = fresh()
    allocator, other = manager.allocator(), cl.CommandQueue(manager.context)
    slowly = cl.Kernel(compiler.build(manager.context, manager.device, SLOW_KERNEL, ""), "slowly")
    arrays = [pyopencl.array.zeros(other, 1, "uint32", allocator=allocator)]
    done = slowly(other, (1,), None, *[arrays[0].data] * 2, np.uint32(1), np.uint32(30_000_000))
    monkeypatch.setattr(sys, "unraisablehook", bool)
    interrupted(arrays.clear, 0, [leases])
    assert live_blocks(manager) == 1
    allocator.trim()
    assert done.command_execution_status == cl.command_execution_status.COMPLETE
    assert live_blocks(manager) == 0


def wait_for_stragglers(manager):
    barrier = threading.Barrier(len(copies._inboxes) + 1)
    for inbox in copies._inboxes:
        inbox.put(barrier.wait)
    barrier.wait(60)
    manager.finish()


@pytest.mark.parametrize("paths", ["", "gpu,image_kernels=0"])
@pytest.mark.parametrize(("scope", "channels"), [("global", 4), (TEXTURE, 4), (TEXTURE, 3)])
def test_an_interrupt_leaves_the_callers_array_alone(fresh, monkeypatch, paths, scope, channels):
    for module in (staging, copies):
        monkeypatch.setattr(module, "usable_threads", lambda: 3)
    manager = fresh(paths=f"{paths},large_bytes=65536,chunk_bytes=262144,pooled_bytes=65536")
    data = random_bits(np.random.default_rng(0), (256, 1000, channels), "uint8") & 0x7F
    marker = 0xEE  # not in the data
    tensor, bystander = (manager.asarray(data, scope=scope) for _ in range(2))
    host, busy = np.empty_like(data), manager.zeros(1, "uint32")
    slowly = manager.compile(isolated.SLOW_KERNEL).slowly
    for transfer in (lambda: mr.copy(host, tensor), lambda: mr.copy(tensor, host)):
        for nth in itertools.count():
            host[...] = data
            slowly(1, busy, busy, 1, isolated.ROUNDS // 3)  # a forgotten command then runs late
            interrupt = interrupted(transfer, nth)
            host[::-1] = marker
            wait_for_stragglers(manager)
            assert host.min() == marker, f"written after interrupt {nth}"
            assert tensor.numpy().max() < marker, f"read after interrupt {nth}"
            tensor.copy_from(data)
            if interrupt is None:
                break
        assert nth > 10
    assert_same(tensor.numpy(), data)
    assert_same(bystander.numpy(), data)
    assert live_blocks(manager) == 3


@pytest.mark.parametrize("paths", ["", "plain"])
def test_real_exhaustion_raises(manager, paths):
    device = manager.device
    if not (sys.platform == "linux" and discovery.is_pocl(device) and discovery.is_cpu(device)):
        pytest.skip("an address-space limit bounds the memory of PoCL's CPU device")
    isolated.run_alone(isolated.exhaust_memory, paths)


def check_that_only_textures_are_refused(manager):
    data = random_bits(np.random.default_rng(0), (4, 64, 4), "float32")
    buffer = manager.asarray(data)
    for make in (
        lambda: manager.empty(data.shape, scope=TEXTURE),
        lambda: manager.asarray(data[..., :3], scope=TEXTURE),
        lambda: buffer.storage.view(data.shape, "float32", TEXTURE),
        lambda: buffer.copy(TEXTURE),
    ):
        with pytest.raises(mr.DeviceError, match=r"textures are not available.*scope='global'"):
            make()
    assert_same(buffer.T.copy().numpy(), data.T)
    assert live_blocks(manager) == 1


def test_a_device_without_images(fresh, refusing):
    refusing("create_image", AssertionError, "INVALID_OPERATION")
    check_that_only_textures_are_refused(fresh(paths="images=0"))


@pytest.mark.parametrize(
    ("call", "kind", "status"),
    [
        ("create_image", cl.LogicError, "INVALID_OPERATION"),
        ("create_image", cl.RuntimeError, "IMAGE_FORMAT_NOT_SUPPORTED"),
        ("write_image", cl.LogicError, "INVALID_OPERATION"),
        ("write_image", cl.RuntimeError, "IMAGE_FORMAT_NOT_SUPPORTED"),
    ],
)
def test_a_device_that_claims_images_and_refuses_them(fresh, refusing, call, kind, status):
    refusing(call, kind, status)
    check_that_only_textures_are_refused(fresh())


def test_a_device_whose_images_hold_nothing(fresh, monkeypatch):
    monkeypatch.setattr(driver, "read_image", lambda *args: None)
    check_that_only_textures_are_refused(fresh())


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
@pytest.mark.parametrize(("paths", "spill"), [("", ""), ("gpu,eager", ""), ("eager", "spill")])
def test_random_interrupts(paths, spill):
    isolated.run_alone(isolated.survive_interrupts, paths, "3000" if EXHAUSTIVE else "200", spill)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_interrupts_while_an_error_is_raised():
    isolated.run_alone(isolated.interrupt_refused_calls, "1500")


def unguarded_jumps(code):
    """The lines of backward jumps, where Python looks for signals, that have no handler."""
    entries = getattr(dis.Bytecode(code), "exception_entries", ())

    def is_guarded(offset):
        return any(entry.start <= offset < entry.end for entry in entries)

    for each in dis.get_instructions(code):
        if each.opname == "JUMP_BACKWARD" and is_guarded(each.argval) > is_guarded(each.offset):
            yield each.positions.lineno
    for inner in filter(inspect.iscode, code.co_consts):
        yield from () if inner.co_name.startswith("<") else unguarded_jumps(inner)


def cleans_up(node):
    if isinstance(node, ast.With):
        return not all("suppress" in ast.unparse(item) for item in node.items)
    handlers = [ast.unparse(each.type) for each in getattr(node, "handlers", ())]
    return bool(getattr(node, "finalbody", None)) or "BaseException" in handlers


def test_no_loop_lets_an_interrupt_past_its_cleanup():
    """A loop that ends in an `if` jumps back from outside the `try` around it."""
    found, package = [], Path(mr.__file__).parent
    for path in sorted(set(package.rglob("*.py")) - set(package.glob("tools/**/*.py"))):
        tree = ast.parse(path.read_bytes())
        bodies = [node.body for node in ast.walk(tree) if cleans_up(node)]
        for line in unguarded_jumps(compile(tree, path, "exec")):
            if any(body[0].lineno <= (line or 0) <= body[-1].end_lineno for body in bodies):
                found.append(f"{path.relative_to(package)}:{line}")
    assert not found, f"move these loops into functions of their own: {found}"


def test_an_interrupt_leaves_no_lock_of_pyopencls_or_pythons_held():
    isolated.run_alone(isolated.interrupt_as_locks_are_taken)


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot signal one thread")
@pytest.mark.parametrize("paths", ["", "gpu"])
def test_ctrl_c_during_large_transfers(paths):
    isolated.run_alone(isolated.interrupt_large_transfers, paths, "400" if EXHAUSTIVE else "24")
