"""Arguments and results, as nests of tuples, lists and dicts."""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from operator import is_
from types import MemberDescriptorType
from typing import Any

from memruntime.errors import CaptureError

CONTAINERS = (tuple, list, dict)


def check_only_items(container: Any) -> None:
    """For a subclass, which is rebuilt from its items."""
    kind: Any = type(container)
    has_slots = slot_names(kind) and any(vars(each).get("__slots__") for each in kind.__mro__)
    if has_slots or (kind.__dictoffset__ and vars(container)):
        base = next(each for each in CONTAINERS if isinstance(container, each)).__name__
        raise CaptureError(
            f"a captured function cannot take or return this {kind.__name__}, a {base} with "
            f"attributes, which a replay would lose; use a plain {base}, or an object that has one"
        )


def contents(value: Any) -> list[Any]:
    """Every object in it, each followed by its own contents and None."""
    if not isinstance(value, CONTAINERS):
        return []
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return [found for each in inside for found in (each, *contents(each), None)]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest with each leaf changed. No constructor of a subclass runs."""
    if not isinstance(value, CONTAINERS):
        return change(value)
    kind: Any = type(value)
    if kind not in CONTAINERS:
        check_only_items(value)
    if isinstance(value, tuple):
        items = [mapped(each, change) for each in value]
        return value if all(map(is_, items, value, strict=True)) else tuple.__new__(kind, items)
    base: Any = next(each for each in (list, OrderedDict, dict) if isinstance(value, each))
    changed = base.__new__(kind)
    if isinstance(value, list):
        list.extend(changed, [mapped(each, change) for each in value])
        return changed
    if isinstance(value, defaultdict):
        changed.default_factory = value.default_factory
    for key, each in value.items():
        base.__setitem__(changed, key, mapped(each, change))
    return changed


@functools.lru_cache(maxsize=256)
def slot_names(kind: Any) -> tuple[str, ...]:
    found = (pair for each in kind.__mro__ for pair in vars(each).items())
    return tuple(name for name, member in found if isinstance(member, MemberDescriptorType))
