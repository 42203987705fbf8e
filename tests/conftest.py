"""Tests run on the default device. With no device they fail; none is skipped for that."""

import contextlib
import gc
import signal
import threading

import pyopencl as cl
import pytest

import memruntime as mr

# "eager" lowers every size threshold, so that small arrays take the paths of large ones.
PATHS = ["", "eager", "gpu,eager", "plain"]


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with that signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def managers():
    """One manager for each setting of the paths, so that kernels are built once."""
    made = {}

    def get(paths=""):
        if paths not in made:
            made[paths] = mr.MemoryManager(paths=paths)
        return made[paths]

    yield get
    for manager in made.values():
        manager.allocator().validate()
        manager.close()


@pytest.fixture
def manager(managers):
    """A shared manager with the device's own paths."""
    return managers("")


@pytest.fixture(params=PATHS, ids=lambda paths: paths or "default")
def any_manager(request, managers):
    """A shared manager, once for each way of forcing the paths."""
    return managers(request.param)


@pytest.fixture
def quick_collections():
    """Running out of memory means a collection, which would mostly go through pytest's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def blocked(no_collector):
    """Holds a queue up for the length of a `with`, and fails if something inside waited for it.

    What an earlier test left of a closed manager would, if it were collected just then.
    """

    @contextlib.contextmanager
    def block(queue):
        gate, waited = cl.UserEvent(queue.context), threading.Event()

        def open_gate():
            gate.set_status(cl.command_execution_status.COMPLETE)

        rescuer = threading.Timer(20, lambda: (waited.set(), open_gate()))
        cl.enqueue_barrier(queue, wait_for=[gate])
        rescuer.start()
        try:
            yield
        finally:
            rescuer.cancel()
            rescuer.join()
            if not waited.is_set():
                open_gate()
        assert not waited.is_set(), "a call waited for the queue"

    return block


@pytest.fixture
def fresh(manager):
    """Makes managers with clean books, and closes them afterwards."""
    made = []

    def make(**options):
        made.append(mr.MemoryManager(**{"queue": manager.queue, "paths": "", **options}))
        return made[-1]

    yield make
    for each in made:
        each.close()
