"""The copying threads."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from queue import SimpleQueue

import numpy as np
import pytest

from memruntime.host import copies, workers

MAIN = threading.main_thread().ident


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_the_count_follows_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert workers.usable_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert workers.usable_threads() == min(len(allowed), workers.MAX_THREADS)


def test_every_pair_is_copied():
    source = np.arange(100_000).reshape(100, -1)
    target = np.zeros_like(source)
    copies.copy_pairs(list(zip(target, source, strict=True)), 4)
    assert np.array_equal(target, source)
    assert len(copies._inboxes) >= 3


def test_an_interrupt_leaves_no_cycle_that_holds_the_arrays(monkeypatch, no_collector):
    finish, struck, source = copies.Copies._finish, [], np.arange(10)

    def interrupted(self):
        if not struck:
            struck.append(True)
            raise KeyboardInterrupt
        finish(self)

    monkeypatch.setattr(copies.Copies, "_finish", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        copies.copy_pairs([(np.zeros(10), source)], 2)
    gone, source = weakref.ref(source), None
    assert struck and gone() is None


def test_the_caller_copies_for_a_helper_that_is_held_up(monkeypatch, no_collector):
    """As by a finaliser that waits for a lock which the caller holds."""
    monkeypatch.setattr(copies, "_inboxes", [late := SimpleQueue()])
    source, target, done = np.arange(10), np.zeros((2, 10), int), []

    def work(under_way):
        under_way.start(5, target[0], source)
        done.append(under_way.next_done())
        under_way.start(6, target[1], source)

    copies.with_copies(1, work)
    assert done == [5] and (target == source).all()
    target[...], gone = 0, weakref.ref(source)
    source = None
    assert gone() is None
    late.get()(), late.get()()
    assert not target.any()


@pytest.mark.parametrize("helpers", [0, 2])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_failed_copy_is_raised_in_the_caller(helpers, awaited):
    def work(under_way):
        under_way.start(0, np.zeros(3), np.zeros(4))
        if awaited:
            under_way.next_done()

    with pytest.raises(ValueError, match="broadcast"):
        copies.with_copies(helpers, work)


@pytest.mark.parametrize("shape", [(), (1000,), (7, 130), (3, 5, 41), (2, 900)])
def test_pieces_cover_an_array_in_order(shape):
    array = np.arange(np.prod(shape, dtype=int), dtype="i4").reshape(shape)
    parts = [array[key] for key in copies.pieces(shape, 4, 256)]
    assert max(part.nbytes for part in parts) <= 256
    assert np.concatenate([part.ravel() for part in parts]).tolist() == array.ravel().tolist()


def test_sheltered_work_is_done_by_the_caller_if_its_thread_is_held_up(monkeypatch):
    """As by a finaliser that waits for a lock which the caller holds."""
    late = []
    monkeypatch.setattr(workers, "_SECONDS_TO_BEGIN", 0.01)
    monkeypatch.setattr(_thread, "start_new_thread", lambda *given: late.append(given))
    calls = []
    assert workers.sheltered(lambda: calls.append(1) or threading.get_ident()) == MAIN
    ((function, arguments),) = late
    function(*arguments)
    assert calls == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot signal one thread")
def test_an_interrupt_waits_for_sheltered_work(monkeypatch, no_collector):
    """Python's exit would abort a thread that is still inside the driver."""
    monkeypatch.setattr(workers, "_SECONDS_TO_BEGIN", 60)
    threads = []

    def work():
        signal.pthread_kill(MAIN, signal.SIGINT)
        time.sleep(0.1)
        threads.append(threading.get_ident())

    with pytest.raises(KeyboardInterrupt):
        workers.sheltered(work)
    assert len(threads) == 1
    assert threads != [MAIN]
    with pytest.raises(ZeroDivisionError):
        workers.sheltered(lambda: 1 / 0)
