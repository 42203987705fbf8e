"""Copies between managers."""

import numpy as np
import pyopencl as cl
import pytest
from oracle import assert_same

import memruntime as mr


def pair(fresh, paths, **options):
    first = fresh(paths=paths, **options)
    return first, mr.MemoryManager(queue=cl.CommandQueue(first.context), paths=paths)


@pytest.mark.parametrize("paths", ["", "gpu", "plain"])
@pytest.mark.parametrize("scope", ["global", "global.texture"])
@pytest.mark.parametrize("copy", [mr.copy, mr.copy_async])
def test_in_one_context_they_stay_off_the_host_and_in_order(fresh, paths, scope, copy):
    first, second = pair(fresh, paths)
    data = np.arange(48 * 40 * 3, dtype="f4").reshape(48, 40, 3)
    source, target = first.asarray(data, scope=scope), second.zeros((40, 96, 3), scope=scope)
    copy(target[:, ::2], source.transpose(1, 0, 2))
    source.fill(1)
    first.empty(data.shape).fill(2)  # it may get the memory that the copy went through
    assert first.traffic.downloaded_bytes == second.traffic.uploaded_bytes == 0
    assert_same(target[:, ::2], data.transpose(1, 0, 2))
    assert not target[:, 1::2].numpy().any()
    assert first.allocator().stats().mirror_bytes == 0


def test_with_no_room_they_go_through_the_host(fresh):
    first, second = pair(fresh, "", limit="1MiB")
    data = np.arange(200_000, dtype="f4")
    assert_same(second.asarray(first.asarray(data)), data)
