"""The trace of PyTorch's profiler: `profile(profile_memory=True)`, then `export_chrome_trace`.

It is in Chrome's trace format. Each allocation and free is an instant named "[memory]", with an
address and a signed count of bytes. Operators and Python calls are spans around those.
"""

import os
import re
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from memruntime.allocators.inputs import read_json
from memruntime.allocators.lifetimes import Ints
from memruntime.allocators.snapshot import Snapshot, from_data
from memruntime.allocators.stacks import NOWHERE, Site
from memruntime.allocators.traces import MAX_VALUE, Trace
from memruntime.errors import FileError

_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}  # c10::DeviceType
_OPERATOR, _PYTHON, _ANNOTATION = "cpu_op", "python_function", "user_annotation"
_SPANS = (_OPERATOR, "Operator", _PYTHON, _ANNOTATION)  # the second before PyTorch 1.10
_FRAME = re.compile(r"(.*)\((\d+)\): (.*)")
_BEFORE = Site("before the trace began")


class Profile(NamedTuple):
    """One device's allocations."""

    device: str
    trace: Trace
    sites: list[Site]
    clock: Ints  # the nanoseconds of each of the trace's times. The last ends what is never freed
    peak_bytes: int
    unlisted_bytes: int  # allocated before the trace began, and not freed in it


class _Span(NamedTuple):
    start: float
    stop: float
    thread: str
    category: str
    name: str


class _Memory(NamedTuple):
    time: float
    thread: str
    device: str
    address: int
    change: int
    total: int | None


def read_snapshot_or_profiles(path: str | os.PathLike[str]) -> Snapshot | list[Profile]:
    """The profiles come with the highest peak first. Any fault is a FileError of one line."""
    data = read_json(path, _event)
    events = data.get("traceEvents") if isinstance(data, dict) else data
    if not isinstance(events, list) or (events is data and not _any(events, _Memory, _Span)):
        return from_data(data, path)
    if not _any(events, _Memory):
        raise FileError(
            f"{os.fspath(path)}: the trace has no [memory] events of PyTorch's; record with "
            "torch.profiler.profile(profile_memory=True)"
        )
    # The sort is stable, and the profiler writes a thread's events in their order.
    memory = sorted((e for e in events if type(e) is _Memory), key=lambda event: event.time)
    blamed = _blame(memory, [event for event in events if type(event) is _Span])
    by_device = defaultdict(list)
    for event, blame in zip(memory, blamed, strict=True):
        by_device[event.device].append((event, *blame))
    began, ended = memory[0].time, memory[-1].time
    profiles = (_profile(device, listed, began, ended) for device, listed in by_device.items())
    return sorted(profiles, key=lambda profile: -profile.peak_bytes)


def _any(events: list[Any], *kinds: type) -> bool:
    return any(type(event) in kinds for event in events)


def _event(entry: dict[str, Any]) -> Any:
    """Called as the file is parsed, so that a large one's other events take no memory."""
    if "ph" not in entry or "ts" not in entry:
        return entry
    name, start, length = entry.get("name"), entry["ts"], entry.get("dur")
    thread = sys.intern(f"{entry.get('pid')} {entry.get('tid')}")
    if name == "[memory]":
        facts = entry["args"] if isinstance(entry.get("args"), dict) else {}
        kind, number, address, change = (
            _whole(facts, key, start) for key in ("Device Type", "Device Id", "Addr", "Bytes")
        )
        if not (isinstance(start, int | float) and abs(start) < MAX_VALUE // 1000):
            raise ValueError(f"a [memory] event has the time {start!r:.40}")
        device = _DEVICE_TYPES.get(kind, f"device type {kind}") + f":{number}" * (number >= 0)
        total = facts.get("Total Allocated")
        return _Memory(
            start, thread, device, address, change, total if type(total) is int else None
        )
    timed = isinstance(start, int | float) and isinstance(length, int | float)
    if timed and entry["ph"] == "X" and entry.get("cat") in _SPANS:
        return _Span(start, start + length, thread, sys.intern(entry["cat"]), sys.intern(str(name)))
    return None


def _whole(facts: dict[str, Any], key: str, time: Any) -> int:
    value = facts.get(key)
    if type(value) is not int or (key == "Bytes" and abs(value) > MAX_VALUE):
        raise ValueError(f"the [memory] event at {time!r:.40} has no usable {key!r}")
    return value


def _blame(memory: list[_Memory], spans: list[_Span]) -> list[tuple[Site, str]]:
    """The site and the operator of each event, from the spans that are open in its thread."""
    spans.sort(key=lambda span: (-span.start, span.stop))  # the next to open is the last
    opened: defaultdict[str, list[_Span]] = defaultdict(list)
    known: dict[tuple[tuple[str, str], ...], tuple[Site, str]] = {}
    blamed = []
    for event in memory:
        while spans and spans[-1].start <= event.time:
            if (span := spans.pop()).stop >= event.time:
                opened[span.thread].append(span)
        stack = opened[event.thread] = [s for s in opened[event.thread] if s.stop >= event.time]
        key = tuple((span.category, span.name) for span in stack) if event.change > 0 else ()
        blamed.append(known.get(key) or known.setdefault(key, _site(key)))
    return blamed


def _site(stack: tuple[tuple[str, str], ...]) -> tuple[Site, str]:
    """The user's innermost function or label, and else the outermost operator."""
    frames: list[str] = []
    users, operator = [], ""
    for category, name in stack:
        if name.startswith(("<built-in ", "ProfilerStep#")) or name.endswith("_call_impl"):
            continue
        if operator.startswith("aten::") and name.startswith("aten::"):  # how that one is made
            continue
        if frame := _FRAME.fullmatch(name) if category == _PYTHON else None:
            name, package = "{}:{} in {}".format(*frame.groups()), re.split(r"[/\\.]", frame[1])[0]
            if package != "torch" and package not in sys.stdlib_module_names and name[0] != "<":
                users.append(len(frames))
        elif category == _ANNOTATION:
            users.append(len(frames))
        elif category != _PYTHON:
            operator = name
        frames.append(name)
    if not frames:
        return NOWHERE, ""
    at, caller = (users or [0])[-1], frames[users[-2]] if len(users) > 1 else ""
    return Site(frames[at], "", "", caller, tuple(frames[:at]), tuple(frames[at + 1 :])), operator


def _profile(
    device: str, events: list[tuple[_Memory, Site, str]], began: float, ended: float
) -> Profile:
    """Time counts events, from 1. A block that is only seen being freed was live from 0."""
    end, first = len(events) + 1, events[0][0]
    rows: list[list[int]] = []
    sites: list[Site] = []
    names: list[str] = []
    live: dict[int, list[int]] = {}
    for time, (event, site, operator) in enumerate(events, 1):
        if not event.change:
            continue
        known = live.pop(event.address, None)
        if known:  # also if the address is used again: the profiler misses some threads' frees
            known[1] = time
        if event.change > 0:
            rows.append(live.setdefault(event.address, [time, end, event.change]))
        elif not known:
            rows.append([0, time, -event.change])
            site = _BEFORE
        if len(rows) > len(sites):
            sites.append(site)
            names.append(f"{operator} #{len(names)}" if operator else str(len(names)))
    lower, upper, size = np.array(rows, np.int64).reshape(-1, 3).T
    changes = np.zeros(end + 1)
    np.add.at(changes, lower, size)
    np.add.at(changes, upper, -size)
    unlisted = 0 if first.total is None else first.total - first.change - int(changes[0])
    peak = int(changes.cumsum().max())
    times = began, *(event.time for event, _, _ in events), ended
    clock = np.array([round(1000 * (time - began)) for time in times], np.int64)
    return Profile(device, Trace(names, lower, upper, size), sites, clock, peak, max(unlisted, 0))
