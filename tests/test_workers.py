"""The copying threads."""

import _thread
import gc
import os
import threading

import numpy as np
import pytest

from memruntime.host import workers


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_the_count_follows_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert workers.usable_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert workers.usable_threads() == min(len(allowed), workers.MAX_THREADS)


def test_every_item_is_done_once_by_threads_that_do_not_hold_up_exit():
    done = []
    workers.share(lambda lane, items: done.extend(items), list(range(1000)), 4)
    assert sorted(done) == list(range(1000))
    helpers = [thread for thread in threading.enumerate() if thread.name == "memruntime-copy"]
    assert len(helpers) >= 3
    assert all(thread.daemon for thread in helpers)


@pytest.mark.parametrize("shape", [(), (1000,), (7, 130), (3, 5, 41), (2, 900)])
def test_pieces_cover_an_array_in_order(shape):
    array = np.arange(np.prod(shape, dtype=int), dtype="i4").reshape(shape)
    parts = [array[key] for key in workers.pieces(shape, 4, 256)]
    assert max(part.nbytes for part in parts) <= 256
    assert np.concatenate([part.ravel() for part in parts]).tolist() == array.ravel().tolist()


def test_no_collection_starts_on_a_sheltered_thread(monkeypatch):
    """A finaliser there could wait for a lock that the caller holds."""
    at_start, start = [], _thread.start_new_thread
    monkeypatch.setattr(
        _thread, "start_new_thread", lambda *given: at_start.append(gc.isenabled()) or start(*given)
    )
    assert (workers.sheltered(gc.isenabled), at_start, gc.isenabled()) == (False, [False], True)
    with pytest.raises(ZeroDivisionError):
        workers.sheltered(lambda: 1 / 0)
    assert gc.isenabled()
