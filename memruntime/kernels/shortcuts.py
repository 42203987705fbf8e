"""Repeating a direct call of a built-in kernel, with no setup, when only the memory differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from memruntime.allocators.blocks import Block
from memruntime.device import driver
from memruntime.layout.layout import Layout
from memruntime.layout.scopes import GLOBAL
from memruntime.storage.allocator import Allocator
from memruntime.storage.storage import Storage
from memruntime.tensor import BufferView, Tensor

# Does the whole of a run, given the output's block and each input's block or lone image.
Repeat = Callable[[Block, list[Any]], object]

Key = tuple[Any, ...]  # the kernel, its arguments, and the id of each input's layout

MOST_INPUTS = 3
_KEPT = 256


class _Shortcut(NamedTuple):
    repeat: Repeat
    output: Layout
    layouts: list[Layout]  # holding them keeps their ids unique


def key_of(kernel: object, inputs: list[Any], *arguments: Any) -> Key | None:
    """None unless the call has a few tensors as its inputs, and arguments that can be hashed."""
    key: Key = kernel, arguments
    for each in inputs:
        if not isinstance(each, Tensor):
            return None
        key += (id(each.layout),)
    try:
        hash(key)
    except TypeError:
        return None
    return key


def remember(
    allocator: Allocator, key: Key, repeat: Repeat, inputs: Sequence[Any], output: Any
) -> None:
    if len(allocator.shortcuts) > _KEPT:
        allocator.shortcuts.clear()
    if not output.layout.offset and _is_constant(key[1]):
        allocator.shortcuts[key] = _Shortcut(
            repeat, output.layout, [each.layout for each in inputs]
        )


def _is_constant(value: object) -> bool:
    """A PyTorch tensor can be hashed too, but may hold other numbers at the next call."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (int, float, str, type, np.dtype, np.number))


def take(key: Key, inputs: list[Tensor], out: Any) -> Tensor | None:
    """The call's result, or None if it has to go the whole way."""
    allocator = inputs[0].storage.allocator
    shortcut, device = allocator.shortcuts.get(key), allocator.device
    if shortcut is None or device.refusal:
        return None
    repeat, layout, _ = shortcut
    if out is not None and not (type(out) is BufferView and out.layout is layout):
        return None
    with device.lock:
        memories: list[Any] = []
        for each in inputs:
            if each.storage.allocator is not allocator:
                return None
            if each.layout.scope == GLOBAL:
                memories.append(each.storage._block)
            else:
                memories.append(each._lone_image() and each._own_image())
        if None in memories:
            return None
        block: Block | None
        if out is None:
            block = allocator.take(layout.nbytes)
            out = BufferView(Storage(allocator, layout.nbytes, block), layout)
        else:
            block = out.storage._block
            if block is None or block in memories or out.storage.allocator is not allocator:
                return None
        try:
            repeat(block, memories)
        except cl.Error as error:
            raise driver.translate(error) from error
    result: Tensor = out
    return result
