"""Call stacks, and whose line each is blamed on: the user's, with libraries' frames below it."""

import contextlib
import csv
import functools
import glob
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

MAX_SITES = 8192

_FRAMES = range(24)  # past these, a stack is followed only as far as the user's first
_LONGEST_CODE = 200
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# Whose a frame is. The innermost of the lowest rank gets the blame.
_USER, _LIBRARY, _PLUMBING, _PYTHON, _OURS = range(5)


@dataclass(frozen=True)
class Site:
    """Frames read "file:line in function", and are listed from the outermost."""

    line: str = ""  # "file:line"
    kind: str = ""  # of memory, or of transfer
    code: str = ""  # the text of that line
    caller: str = ""  # the nearest of `above` that is the user's too
    above: tuple[str, ...] = ()
    below: tuple[str, ...] = ()


NOWHERE = Site()

Kind = str | Callable[[FrameType], str]  # or what tells it from the stack alone, once for each

_sites: dict[Site, Site] = {}
# By the hash of a stack. Holding its code objects keeps their ids from being used again.
_known: dict[int, tuple[Site | None, list[Any]]] = {}
_floor: FrameType | None = None


def skip_launcher() -> None:
    """Where a tool of ours started the program, its frames lie under every stack of this thread."""
    global _floor
    frame, _floor = sys._getframe().f_back, None
    while frame is not None:
        _floor = (_floor or frame) if frame.f_code.co_filename.startswith(_PACKAGE) else None
        frame = frame.f_back


def current_site(kind: Kind, skipped: int = 1) -> Site:
    """Equal stacks give the same object. A line number is slow to find, so each is found once.

    The `skipped` innermost frames are known to be ours.
    """
    try:
        start = sys._getframe(skipped + 1)
    except ValueError:  # a finaliser or a thread of ours
        return _shared(Site(kind=kind if isinstance(kind, str) else kind(sys._getframe())))
    frame: Any = start
    key: Any = kind
    while True:
        for _ in _FRAMES:
            key = key, id(frame.f_code), frame.f_lasti
            if (frame := frame.f_back) is None or frame is _floor:
                frame = None
                break
        key = hash((key, frame is None))  # one stack may end just where another goes on
        site = (_known.get(key) or _learn(key, start, frame, kind))[0]
        if site is not None:
            return site


def _learn(digest: int, start: Any, stop: Any, kind: Kind) -> tuple[Site | None, list[Any]]:
    frames: list[FrameType] = [start]
    while (frame := frames[-1].f_back) is not stop and frame is not _floor and frame is not None:
        frames.append(frame)
    ranked = [(*_whose(f.f_code.co_filename, f.f_globals.get("__name__")), f) for f in frames]
    enough = stop is None or any(rank == _USER for rank, _, _ in ranked)
    if len(_known) >= 2 * MAX_SITES:
        _known.clear()
    kind = kind if isinstance(kind, str) else kind(start)
    found = _site(ranked, kind) if enough else None, [f.f_code for f in frames]
    _known[digest] = found
    return found


def _site(ranked: list[tuple[int, str, FrameType]], kind: str) -> Site:
    ranked = [entry for entry in ranked if entry[0] != _OURS]
    while ranked and ranked[-1][0] == _PYTHON:  # what starts a module or a thread
        ranked.pop()
    if not ranked:
        return _shared(Site(kind=kind))
    # Of pyopencl and Python itself, only the function that was called says anything.
    outer = [rank for rank, _, _ in ranked[1:]] + [_USER]
    ranked = [
        each for each, rank in zip(ranked, outer, strict=True) if min(each[0], rank) < _PLUMBING
    ]
    ranks = [rank for rank, _, _ in ranked]
    texts = [sys.intern(f"{file}:{f.f_lineno} in {f.f_code.co_name}") for _, file, f in ranked]
    at = ranks.index(min(ranks))
    _, file, frame = ranked[at]
    line = f"{file}:{frame.f_lineno}"
    code = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()[:_LONGEST_CODE]
    callers = (texts[i] for i in range(at + 1, len(ranks)) if ranks[i] == _USER)
    caller = next((text for text in callers if not text.startswith(f"{line} ")), "")
    site = Site(line, kind, code, caller, tuple(texts[:at:-1]), tuple(texts[:at][::-1]))
    # Recursion and generated code make stacks without end. Their lines, then their kinds, remain.
    if site not in _sites and len(_sites) >= MAX_SITES:
        site = Site(line, kind, code)
    if site not in _sites and len(_sites) >= 2 * MAX_SITES:
        site = Site("other lines", kind)
    return _shared(site)


def _shared(site: Site) -> Site:
    return _sites.setdefault(site, site)


def _whose(file: str, module: object) -> tuple[int, str]:
    """The rank, and the name to show: a library's files go by their names inside it."""
    if file.startswith("<"):
        if file.startswith("<frozen "):
            return _PYTHON, file
        return (_USER, _cell(file)) if module == "__main__" else (_PLUMBING, file)
    if isinstance(module, str) and module.partition(".")[0] in ("pyopencl", "pytools"):
        return _PLUMBING, file[max(file.rfind(module.partition(".")[0] + os.sep), 0) :]
    return _whose_file(file)


@functools.lru_cache(4096)
def _whose_file(file: str) -> tuple[int, str]:
    if file.startswith(_PACKAGE):
        return _OURS, file
    if installed := _INSTALLED.match(file):
        return _LIBRARY, file[installed.end() :]
    for rank, folder in _folders():
        if file.startswith(folder):
            return rank, file[len(folder) :]
    if name := _installed_name(file):
        return _LIBRARY, name
    return _USER, _cell(file)


def _installed_name(file: str) -> str:
    """For a library in a folder of any name, as `pip install --target` makes.

    An editable install lists no sources, so the user's project stays theirs.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with contextlib.suppress(OSError):  # the current folder was removed
        own = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
        file = os.path.abspath(file)
        for entry in sys.path:
            folder = os.path.join(os.path.abspath(str(entry)), "")
            if file.startswith(folder) and os.path.realpath(folder) != own:
                name = file[len(folder) :]
                if name.replace(os.sep, "/") in _installed_sources(folder):
                    return name
    return ""


@functools.cache
def _installed_sources(folder: str) -> set[str]:
    """`importlib.metadata` would be slower, and count a project's own egg-info."""
    sources: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with (
            contextlib.suppress(OSError, ValueError, csv.Error),
            open(record, encoding="utf-8") as file,
        ):
            sources.update(row[0] for row in csv.reader(file) if row and row[0].endswith(".py"))
    return sources


@functools.cache
def _folders() -> list[tuple[int, str]]:
    folders = (_PYTHON, os.path.dirname(os.__file__)), (_PYTHON, sysconfig.get_path("scripts"))
    return [(rank, os.path.join(folder, "")) for rank, folder in folders]


def _cell(file: str) -> str:
    """IPython files each cell under a hash. Its tracebacks say "Cell In[3]"."""
    with contextlib.suppress(KeyError, AttributeError):
        if label := sys.modules["IPython"].get_ipython().compile.format_code_name(file):
            return " ".join(label)
    return file
