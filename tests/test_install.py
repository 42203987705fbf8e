"""`install()` and `memruntime run`: plain pyopencl gives what it gave, from a pool."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.characterize
import pyopencl.tools
import pytest
from isolated import ROUNDS, SLOW_KERNEL, resident

import memruntime as mr
from memruntime.device import discovery, driver
from memruntime.dropin import transfers, watching
from memruntime.interop.patches import Patches

KIB, MIB = 1 << 10, 1 << 20
RW, COPIED = cl.mem_flags.READ_WRITE, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
WORDS = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8)
FAILURE = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE


@pytest.fixture(scope="module")
def device():
    return discovery.select()


@pytest.fixture
def installed():
    with mr.install() as installation:
        yield installation


@pytest.fixture
def context(device):
    return cl.Context([device])


@pytest.fixture
def queue(context):
    return cl.CommandQueue(context)


@pytest.fixture(params=["eager", "gpu,eager"])
def fast(request, monkeypatch):
    """Installed with low thresholds. Lists the transfers that took a fast path."""
    monkeypatch.setenv("MEMRUNTIME_PATHS", request.param)
    monkeypatch.setattr(transfers, "usable_threads", lambda: 2)
    taken, spanning = [], transfers._spanning
    monkeypatch.setattr(transfers, "_spanning", lambda *a: taken.append(1) or spanning(*a))
    with mr.install():
        yield taken


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def slowly(queue, target, source):
    kernel = cl.Program(queue.context, SLOW_KERNEL).build().slowly
    kernel(queue, (1,), None, target.data, source.data, np.uint32(target.size), np.uint32(ROUNDS))
    queue.flush()


def test_a_loop_stops_reaching_the_driver(queue, installed):
    host = np.arange(1000, dtype="f4")
    for _ in range(50):
        array = cla.to_device(queue, host)
        np.testing.assert_array_equal((array + array).get(), 2 * host)
    stats = installed.stats()
    assert (stats.allocations, stats.driver_allocations, stats.requested_bytes) == (100, 2, 4000)
    del array
    installed.trim()
    assert installed.stats().reserved_bytes == 0


def test_an_array_looks_as_it_did(queue):
    def looks():
        cla.empty(queue, 5100, "u1")
        array = cla.to_device(queue, noise(5000))
        data, part = array.data, np.empty(904, "u1")
        cl.enqueue_copy(queue, part, data[4096:])
        assert (part == noise(5000)[4096:]).all()
        return [
            *(type(array), array.allocator, (array + 1).allocator, type(data) is cl.Buffer),
            *(data.size, data.flags, data.offset, data.associated_memobject, data.hostbuf),
            *(data.get_sub_region(0, 8).size, cla.empty(queue, 0, "f4").data),
            cla.Array(queue.context, 3, "f4").queue,
        ]

    plain = looks()
    with mr.install():
        assert looks() == looks() == plain


def test_sizes_that_never_repeat_keep_little_idle(queue, installed):
    for step in range(200):
        cla.empty(queue, 4 * MIB + step, "u1")
    assert installed.stats().peak_reserved_bytes < 10 * MIB


def test_a_loop_over_several_sizes_settles(queue, installed):
    counts = []
    for _ in range(6):
        for size in (8, 9, 7):
            cla.empty(queue, size * MIB, "u1")
        counts.append(installed.stats().driver_allocations)
    assert counts[-1] == counts[-2]


@pytest.mark.parametrize("holder", ["part", "handle", "handle, released", "map"])
def test_memory_that_is_still_held_is_not_reused(queue, installed, holder):
    array = cla.to_device(queue, noise(4096))
    held = {
        "part": lambda array: array.data[:],
        "handle": lambda array: cl.Buffer.from_int_ptr(array.data.int_ptr),
        "map": lambda array: array.map_to_host(),
    }[holder.removesuffix(", released")](array)
    if holder.endswith("released"):
        array.data.release()
    del array
    cla.zeros(queue, 4096, "u1").get()
    seen = held if holder == "map" else cla.Array(queue, 4096, "u1", data=held).get()
    assert (seen == noise(4096)).all()
    assert installed.stats().driver_allocations == 2


def test_release_returns_the_buffer(queue, installed):
    array = cla.empty(queue, 64, "u1")
    array.data.release()
    assert installed.stats().requested_bytes == 0
    with pytest.raises(cl.LogicError):
        array.data.release()


@pytest.mark.large
@pytest.mark.parametrize("second", ["before install", "before use", "after the free"])
def test_a_buffer_is_not_reused_under_another_queue(context, queue, second):
    host = np.arange(MIB // 4, dtype="u4")
    other = cl.CommandQueue(context) if second == "before install" else None
    with mr.install():
        other = cl.CommandQueue(context) if second == "before use" else other
        source, target = cla.to_device(queue, host), cla.empty(queue, host.shape, "u4")
        slowly(other or queue, target, source)
        del source
        cla.zeros(queue if other else cl.CommandQueue(context), host.shape, "u4").get()
        np.testing.assert_array_equal(target.get(other), host + 1)


@pytest.mark.large
def test_a_queue_that_is_collected_with_its_array_is_waited_for(context, queue, installed):
    host = np.arange(MIB // 4, dtype="u4")
    target, other = cla.empty(queue, host.shape, "u4"), cl.CommandQueue(context)
    cycle = [cla.to_device(other, host)]
    cycle.append(cycle)
    slowly(other, target, cycle[0])
    done = cl.enqueue_marker(other)
    del cycle, other
    gc.collect()
    for _ in range(3):
        cla.to_device(queue, 0 * host)
    done.wait()
    np.testing.assert_array_equal(target.get(), host + 1)


def test_with_several_queues_buffers_are_still_reused(context, queue, installed):
    other = cl.CommandQueue(context)
    for _ in range(300):
        assert not cla.zeros(queue, 100, "u1").get().any()
        other.finish()
    assert installed.stats().driver_allocations < 100


def test_a_subclass_of_queue_may_use_pyopencls_names(context, installed):
    class Named(cl.CommandQueue):
        device = properties = "mine"

    assert (cla.to_device(Named(context), noise(9)).get() == noise(9)).all()
    assert installed.stats().allocations == 1


def test_a_queue_held_by_a_user_event_holds_up_no_other(context, queue, installed):
    array, gate = cla.to_device(queue, noise(MIB)), cl.UserEvent(context)
    copy = cla.empty_like(array)
    cl.enqueue_copy(queue, copy.data, array.data, wait_for=[gate])
    del array
    try:
        assert not cla.to_device(cl.CommandQueue(context), np.zeros(MIB, "u1")).get().any()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert (copy.get() == noise(MIB)).all()


@pytest.mark.parametrize("queue_is_older", [True, False])
def test_a_user_event_from_before_install_holds_up_no_other_queue(
    context, monkeypatch, queue_is_older
):
    gate, barriers = cl.UserEvent(context), []
    queue = cl.CommandQueue(context) if queue_is_older else None
    monkeypatch.setattr(driver, "barrier", lambda *arguments: barriers.append(arguments))
    try:
        with mr.install():
            queue = queue or cl.CommandQueue(context)
            cl.enqueue_barrier(queue, wait_for=[gate])
            cla.empty(queue, 4, "f4")
            assert (cla.to_device(cl.CommandQueue(context), noise(9)).get() == noise(9)).all()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()
    assert not barriers


def test_threads_never_share_a_buffer(context, installed):
    wrong = []

    def work(value, queue):
        for _ in range(200):
            host = np.full(64 * KIB, value, "u1")
            wrong.extend([value] * bool((cla.to_device(queue, host).get() != value).any()))

    threads = [threading.Thread(target=work, args=(n, cl.CommandQueue(context))) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, installed.stats().requested_bytes) == ([], 0)


def test_a_context_that_is_dropped_takes_its_pool_along(device, installed):
    context = cl.Context([device])
    cla.empty(cl.CommandQueue(context), MIB, "u1")
    del context
    assert installed.stats().reserved_bytes == 0


def test_the_limit_covers_every_kind(context, queue):
    makers = [
        lambda: cla.empty(queue, 768 * KIB, "u1"),
        lambda: cl.Buffer(context, RW, 768 * KIB),
        lambda: cl.create_image(context, RW, WORDS, (768, 256)),
    ]
    if cl.characterize.has_coarse_grain_buffer_svm(queue.device):
        makers.append(lambda: cl.csvm_empty(context, 768 * KIB, "u1"))
    with mr.install("1MiB") as installation:
        for first in makers:
            held = first()
            for second in makers:
                with pytest.raises(cl.MemoryError, match=r"768\.0 KiB is live.*1\.0 MiB") as caught:
                    second()
                assert isinstance(caught.value, mr.OutOfMemoryError)
                assert caught.value.code == FAILURE
            assert installation.stats().requested_bytes == 768 * KIB
            del held
        cycle = [makers[0]()]
        cycle.append(cycle)
        del cycle
        makers[1]()
        assert installation.stats().peak_reserved_bytes == 768 * KIB


def test_the_drivers_refusal_drops_idle_memory_and_is_also_ours(queue, monkeypatch):
    write, refusals = cl._cl._enqueue_write_buffer, [1]

    def refusing(*arguments, **named):
        if refusals:
            refusals.pop()
            raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueWriteBuffer", FAILURE, ""))
        return write(*arguments, **named)

    monkeypatch.setattr(cl._cl, "_enqueue_write_buffer", refusing)
    with mr.install() as installation:
        cla.empty(queue, MIB, "u1")
        assert (cla.to_device(queue, noise(9)).get() == noise(9)).all()
        assert installation.stats().reserved_bytes == 9
        refusals += [1, 1]
        with pytest.raises(mr.OutOfMemoryError) as caught:
            cla.to_device(queue, noise(9))
        assert isinstance(caught.value, cl.MemoryError)


def test_calls_nest_and_the_last_undo_restores_pyopencl(queue):
    owners = [cl, cl._cl, cl.Buffer, cl.Image, cl.MemoryObjectHolder, cl.CommandQueue, cla.Array]
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(mr.ArgumentError, match="no size"):
        mr.install("lots")
    outer = mr.install()
    unwatch = watching.watch(watching.Observer())
    with mr.install("1KiB"), mr.install(), pytest.raises(cl.MemoryError):
        cla.empty(queue, 2 * KIB, "u1")
    kept = cla.to_device(queue, noise(2 * KIB))
    outer.undo()
    outer.undo()
    unwatch()
    for owner, was in zip(owners, before, strict=True):
        assert dict(vars(owner)) == was
    assert (kept.get() == noise(2 * KIB)).all()
    del kept
    assert outer.stats().reserved_bytes == 0


def test_buffers_move_the_same_bytes(queue, fast):
    host, whole = noise(7001), np.zeros(9000, "u1")
    buffer = cl.Buffer(queue.context, RW, 9000)
    cl.enqueue_copy(queue, buffer, whole)
    event = cl.enqueue_copy(queue, buffer, memoryview(host).toreadonly(), dst_offset=77)
    assert (type(event), event.command_type) == (cl.NannyEvent, cl.command_type.WRITE_BUFFER)
    assert (event.command_queue, event.command_execution_status) == (queue, 0)
    whole[77:7078], seen = host, np.ones(8999, "u1")
    cl.enqueue_copy(queue, seen, buffer, src_offset=1)
    assert (seen == whole[1:]).all()
    for order in "CF":
        host = noise(50, 70, 4).view("f4")[..., 0].copy(order)
        seen = cla.to_device(queue, host).get()
        assert (seen.tobytes(), seen.strides) == (host.tobytes(), host.strides)
        assert type(seen) is np.ndarray and seen.flags.writeable
    assert len(fast) >= 5


@pytest.mark.parametrize("integer", [np.int64, np.int32])
def test_a_shape_may_hold_numpy_integers(queue, fast, integer):
    array = cla.empty(queue, (integer(300), integer(301)), "u1")
    array.set(noise(300, 301))
    np.testing.assert_array_equal(array.get(), noise(300, 301), strict=True)


def test_a_result_is_reused_and_needs_no_staging(queue, monkeypatch):
    monkeypatch.setenv("MEMRUNTIME_PATHS", "gpu,eager")
    with mr.install():
        array = cla.to_device(queue, noise(9000))
        monkeypatch.delattr(transfers.Link, "_staged")
        assert len({array.get().base for _ in range(8)}) == 1
        kept = array.get()
        assert not array.fill(0).get().any() and (kept == noise(9000)).all()


@pytest.mark.large
def test_few_dropped_results_stay_resident(queue):
    with mr.install() as installation:
        array = cla.to_device(queue, noise(16 * MIB))
        kept = array.get()
        before, staging = resident(), installation.stats().host_bytes - kept.nbytes
        results = [array.get() for _ in range(16)]
        assert installation.stats().host_bytes == staging + 17 * kept.nbytes
        del results
        assert installation.stats().host_bytes <= staging + 5 * kept.nbytes
        assert resident() - before < 96 * MIB
        laps = [{each.base for each in [array.get() for _ in range(4)]} for _ in range(3)]
        assert laps[0] == laps[1] == laps[2]
        del laps
    assert resident() - before < 32 * MIB and (kept == noise(16 * MIB)).all()


@pytest.mark.parametrize("shape", [(40, 33), (9, 7, 5), (4, 30, 11)])
def test_images_move_the_same_bytes(queue, fast, shape):
    whole, rank = noise(*shape, 4), len(shape)
    image = cl.image_from_array(queue.context, whole, 4)
    assert image.flags == image.get_info(cl.mem_info.FLAGS) == COPIED
    del fast[:]
    part = noise(*(side - 1 for side in shape), 4)
    cl.enqueue_copy(queue, image, part, origin=(1,) * rank, region=part.shape[-2::-1])
    whole[(slice(1, None),) * rank], seen = part, np.empty_like(whole)
    event = cl.enqueue_copy(queue, seen, image, origin=(0,) * rank, region=shape[::-1])
    assert (seen == whole).all() and event.command_type == cl.command_type.READ_IMAGE
    assert fast


def test_a_padded_host_array_is_left_to_pyopencl(queue, fast):
    padded, seen = noise(40, 36, 4), np.empty((40, 33, 4), "u1")
    image = cl.create_image(queue.context, COPIED, WORDS, (33, 40), (144,), padded)
    cl.enqueue_copy(queue, image, padded, origin=(0, 0), region=(33, 40), pitches=(144,))
    assert not fast
    cl.enqueue_copy(queue, seen, image, origin=(0, 0), region=(33, 40))
    assert (seen == padded[:, :33]).all()


def test_pitches_may_be_an_array(queue, fast):
    host, seen = noise(5, 40, 33, 4), np.empty((5, 40, 33, 4), "u1")
    image = cl.create_image(queue.context, COPIED, WORDS, (33, 40, 5), np.array([132, 5280]), host)
    cl.enqueue_copy(queue, seen, image, origin=(0, 0, 0), region=(33, 40, 5))
    assert (seen == host).all()


def test_a_buffer_made_from_host_data_has_it(queue, fast):
    buffer = cl.Buffer(queue.context, COPIED, hostbuf=noise(5000))
    assert (buffer.flags, buffer.size) == (COPIED, 5000)
    assert (cla.Array(queue, 5000, "u1", data=buffer).get() == noise(5000)).all()


def test_bad_transfers_fail_as_they_did(queue, monkeypatch):
    frozen = noise(4000)
    frozen.flags.writeable = False

    def failures():
        buffer = cl.Buffer(queue.context, RW, 4000)
        sealed = cl.Buffer(queue.context, RW | cl.mem_flags.HOST_NO_ACCESS, 4000)
        image = cl.create_image(queue.context, RW, WORDS, (30, 30))
        for target, source, named in [
            (buffer, noise(4001), {}),
            (buffer, noise(4000), {"dst_offset": -1}),
            (buffer, noise(8000)[::2], {}),
            (buffer, noise(4000), {"wait_for": [3]}),
            (buffer, noise(4000), {"offset": 0}),
            (sealed, noise(4000), {}),
            (frozen, buffer, {}),
            (image, noise(4000), {"origin": (1, 0), "region": (30, 30)}),
        ]:
            with pytest.raises(Exception) as caught:
                cl.enqueue_copy(queue, target, source, **named)
            yield caught.type

    plain = list(failures())
    monkeypatch.setenv("MEMRUNTIME_PATHS", "gpu,eager")
    with mr.install():
        assert list(failures()) == plain


@pytest.mark.large
def test_a_transfer_keeps_its_order_and_its_profile(context, fast):
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    other, host = cl.CommandQueue(context), np.arange(4000, dtype="u4")
    source, target = cla.to_device(queue, host), cla.to_device(queue, 0 * host)
    slowly(other, target, source)
    ready, seen = cl.enqueue_marker(other), np.empty_like(host)
    other.flush()
    cl.enqueue_copy(queue, seen, target.data, wait_for=[ready])
    np.testing.assert_array_equal(seen, host + 1)
    parts = []
    with pytest.MonkeyPatch.context() as patch:
        spanning = transfers._spanning
        patch.setattr(transfers, "_spanning", lambda *a: parts.extend(a[1:]) or spanning(*a))
        event = cl.enqueue_copy(queue, target.data, host)
    assert event.profile.start == parts[0].profile.start < event.profile.end


def test_a_watcher_sees_the_program_as_it_is_written(queue, fast):
    seen = []

    class Books(watching.Observer):
        def created(self, kind, nbytes, context, pool):
            seen.append((kind, nbytes))

        def moved(self, context, direction, nbytes):
            seen.append((direction, nbytes))

    undo = watching.watch(Books())
    cla.to_device(queue, noise(5000)).get()
    cl.Buffer(queue.context, COPIED, hostbuf=noise(6000))
    undo()
    assert seen == [
        *[("buffer", 5000), ("upload", 5000), ("download", 5000)],
        *[("buffer", 6000), ("upload", 6000)],
    ]


def test_warnings_name_the_lines_that_they_did(context, queue):
    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cl.Image(context, RW, WORDS, (4, 4))
            cla.empty(queue, 4, "u1").get(ary=np.empty((2, 2), "u1"))
            if cl.characterize.has_coarse_grain_buffer_svm(queue.device):
                elsewhere = pyopencl.tools.SVMAllocator(context, queue=cl.CommandQueue(context))
                cla.Array(queue, 4, "u1", allocator=elsewhere)
        return [(warning.category, warning.filename, warning.lineno) for warning in caught]

    plain = places()
    with mr.install():
        assert places() == plain and len(plain) >= 2


def test_a_manager_works_beside_it(installed):
    with mr.MemoryManager() as manager:
        array = cla.to_device(manager.queue, noise(999))
        assert (manager.adopt(array).numpy() == noise(999)).all()
        assert (manager.asarray(noise(99)).to_pyopencl().get() == noise(99)).all()
        assert installed.stats().peak_requested_bytes == 999


PROGRAM = """
import os, sys
import pyopencl as cl, pyopencl.array as cla

def work():
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    print(int(cla.sum(cla.arange(queue, 1000, dtype="i4")).get()), sys.argv[1:], flush=True)

if "--fork" in sys.argv:
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
work()
sys.exit(3)
"""


def run(folder, *arguments, program=PROGRAM, command="run", options=()):
    (folder / "program.py").write_text(program)
    search = [str(Path(mr.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, *options, "-m", "memruntime", *command.split(), *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_run_passes_on_the_arguments_and_the_status(tmp_path, program):
    passed = ["--limit", "-m", "-h", *["--fork"] * hasattr(os, "fork")]
    done = run(tmp_path, "--limit", "50%", *program, *passed)
    assert (done.returncode, done.stdout) == (3, f"499500 {passed}\n"), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--limit", "1KiB", "program.py"], "limit is 1.0 KiB"),
        (["--limit", "lots", "program.py"], "is no size"),
        (["missing.py"], "missing.py: cannot read"),
        (["-m", "missing"], "No module named missing"),
    ],
)
def test_run_says_what_went_wrong(tmp_path, arguments, message):
    done = run(tmp_path, *arguments)
    assert done.returncode == 1 and message in done.stderr


def test_run_lets_the_program_set_the_environment_first(tmp_path):
    program = (
        "import os, sys; print('numpy' in sys.modules); os.environ['PYOPENCL_NO_CACHE'] = 'yes'\n"
        "import pyopencl.array, pyopencl as cl; print(cl._PYOPENCL_NO_CACHE)\n"
        "print(hasattr(pyopencl.array.Array.__init__, '__wrapped__'))"
    )
    done = run(tmp_path, "program.py", program=program)
    assert done.stdout.split() == ["False", "True", "True"], done.stderr


@pytest.mark.parametrize("command", ["run", "stats --run"])
@pytest.mark.parametrize("imports", ["queue, pyopencl.array", "pyopencl.array, queue"])
def test_a_module_beside_the_script_may_have_a_standard_name(tmp_path, command, imports):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/queue.py").write_text("import pyopencl\nprint('mine')\nOWN = 7")
    (tmp_path / "app/main.py").write_text(f"import {imports}\nimport queue\nprint(queue.OWN)")
    done = run(tmp_path, "app/main.py", command=command)
    assert (done.returncode, done.stdout) == (0, "mine\n7\n"), done.stderr


@pytest.mark.skipif(os.name != "posix", reason="a process is ended with no signal to catch")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_stats_passes_on_a_request_to_end(tmp_path, monkeypatch, name):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    number = getattr(signal, name)
    program = f"import os, time; os.kill(os.getppid(), {number:d}); time.sleep(60); print('alive')"
    was = signal.signal(number, signal.SIG_DFL)  # the tests may run under `nohup`
    try:
        done = run(tmp_path, "program.py", program=program, command="stats --run")
    finally:
        signal.signal(number, was)
    assert (done.returncode, done.stdout, os.listdir(temporary)) == (128 + number, "", [])


OPENING = """
import memruntime as mr, pyopencl as cl, pyopencl.array as cla
context = cl.create_some_context(interactive=False)  # Intel's queue does not keep it
queue = cl.CommandQueue(context)
"""


def watched(folder, program):
    done = run(folder, "program.py", program=program, command="stats --json --run")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    (report,) = json.loads(done.stdout)["reports"]
    return report["stats"]


def test_stats_reports_after_every_exit_handler(tmp_path):
    early = "import atexit; atexit.register(lambda: cla.empty(queue, 5000, 'u1'))"
    assert watched(tmp_path, early + OPENING)["peak_requested_bytes"] == 5000


def test_stats_sees_the_pool_of_a_program_that_installs_it(tmp_path):
    loop = "mr.install()\nfor size in [5000] * 9 + [300]: cla.empty(queue, size, 'u1')"
    stats = watched(tmp_path, OPENING + loop)
    assert (stats["allocations"], stats["driver_allocations"]) == (10, 2)
    assert (stats["peak_reserved_bytes"], stats["idle_bytes"]) == (5300, 5300)


def test_stats_says_that_workers_are_not_watched(tmp_path):
    program = "import multiprocessing as mp; mp.get_context('spawn').Process(target=int).start()"
    program = f"if __name__ == '__main__': {program}"
    done = run(tmp_path, "program.py", program=program, command="stats --run")
    assert done.returncode == 0 and done.stderr.count("Child processes are not watched") == 1


@pytest.mark.parametrize("options", [[], ["-u"]])
def test_run_keeps_pythons_buffering(tmp_path, monkeypatch, options):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    program = "import sys; print(sys.stdout.write_through)"
    done = run(tmp_path, "program.py", program=program, options=options)
    assert done.stdout == f"{bool(options)}\n"


RACING_IMPORTS = """
import importlib._bootstrap as bootstrap, sys, threading

arrived, acquire = threading.Event(), bootstrap._ModuleLock.acquire
second = threading.Thread(target=__import__, args=sys.argv[1:])

def acquiring(lock):
    if lock.name == "pyopencl" and threading.current_thread() is second:
        arrived.set()
    return acquire(lock)

def meet(frame, event, argument):
    if frame.f_globals.get("__name__") == "pyopencl":
        sys.setprofile(None)
        second.start()
        arrived.wait()

bootstrap._ModuleLock.acquire = acquiring
sys.setprofile(meet)
import pyopencl
second.join()
print(hasattr(pyopencl.array.Array.__init__, "__wrapped__"))
"""


@pytest.mark.parametrize("other", ["pyopencl.array", "memruntime"])
def test_run_lets_two_threads_import_at_once(tmp_path, other):
    done = run(tmp_path, "program.py", other, program=RACING_IMPORTS)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_no_part_of_a_part_is_cut_where_they_must_not_overlap(managers):
    part = managers("gpu,eager").zeros(16384, "u1")[4096:].to_pyopencl().data
    with pytest.raises(mr.ExportError, match="itself a part"):
        part[4096:8192]


@pytest.mark.parametrize("kind", ["buffer", "image"])
def test_a_queue_that_left_its_with_block_only_warns(context, fast, kind):
    """pyopencl warns from inside a map without the GIL, which crashes."""
    host, seen = noise(50, 70, 4), np.zeros((50, 70, 4), "u1")
    memory, where = _memory_for(context, kind)
    with cl.CommandQueue(context) as queue:
        pass
    with pytest.warns(cl.CommandQueueUsedAfterExit) as caught:
        cl.enqueue_copy(queue, memory, host, **where)
        cl.enqueue_copy(queue, seen, memory, **where)
    assert (seen == host).all() and len(caught) == len(fast) == 2


@pytest.mark.parametrize("kind", ["buffer", "image"])
def test_an_upload_reads_its_array_only_after_what_comes_before(context, queue, fast, kind):
    """A blocking write may return once the driver has copied the bytes, before its turn comes."""
    host, seen = np.zeros((50, 70, 4), "u1"), np.zeros((50, 70, 4), "u1")
    memory, where = _memory_for(context, kind)
    name = f"_enqueue_write_{kind}"

    class Early:
        def wait(self):
            host[...] = noise(50, 70, 4)  # as an earlier download would

    def returning_early(inner):
        pending = [Early()]
        return lambda *arguments: pending.pop() if pending else inner(*arguments)

    patches = Patches()
    patches.wrap(cl._cl, name, returning_early, True)
    try:
        cl.enqueue_copy(queue, memory, host, **where)
    finally:
        patches.undo()
    cl.enqueue_copy(queue, seen, memory, **where)
    assert (seen == noise(50, 70, 4)).all()


def _memory_for(context, kind):
    if kind == "buffer":
        return cl.Buffer(context, RW, 50 * 70 * 4), {}
    return cl.create_image(context, RW, WORDS, (70, 50)), {"origin": (0, 0), "region": (70, 50)}
