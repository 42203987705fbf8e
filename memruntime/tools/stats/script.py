"""Running a program for `memruntime stats --run`.

It gets a process of its own, so that its output, exit, crash or change of folder leaves the report
alone. That process saves snapshots in a folder, for this one to read.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from memruntime.allocators import snapshot
from memruntime.allocators.traces import Trace, read_trace
from memruntime.errors import FileError
from memruntime.tools.scripts import check_script
from memruntime.tools.stats import child

Record = tuple[snapshot.Snapshot, Trace | None]

_ENDINGS = (signal.SIGTERM, *filter(None, [getattr(signal, "SIGHUP", None)]))


def run_script(
    program: str, arguments: Sequence[str], is_module: bool, silence_stdout: bool, traces: bool
) -> tuple[int, list[Record] | None]:
    """The exit status as a shell gives it, and the records: None if the process was cut short.

    With `traces`, a snapshot that no longer lists every allocation comes with a trace that does.
    """
    if not is_module:
        check_script(program)
    with _passing_on_signals() as pass_to, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            child.command_line("watch", (folder, traces), program, arguments, is_module),
            env={**os.environ, "MEMRUNTIME_RECORD": "1"},
            stdout=sys.__stderr__ if silence_stdout else None,
        )
        pass_to(process)
        while process.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the script gets it too, and then ends
                process.wait()
        status = process.returncode if process.returncode >= 0 else 128 - process.returncode
        if Path(folder, child.UNSAVED).exists():
            raise FileError(
                f"{Path(folder).parent}: cannot write the record of the run; "
                "set TMPDIR to a folder with room"
            )
        if not Path(folder, child.FINISHED).exists():
            return status, None
        return status, [_record(path) for path in sorted(Path(folder).glob("*.json"))]


@contextlib.contextmanager
def _passing_on_signals() -> Iterator[Callable[[subprocess.Popen[bytes]], None]]:
    """A request to end goes to the program, so that this process outlives it and cleans up."""
    early: list[int] = []
    send: Callable[[int], None] = early.append

    def pass_to(process: subprocess.Popen[bytes]) -> None:
        nonlocal send
        send = process.send_signal
        for number in early:
            send(number)

    with contextlib.ExitStack() as restore:
        for number in _ENDINGS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` must still hold
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: send(number))
        yield pass_to


def _record(path: Path) -> Record:
    trace = path.with_suffix(".csv")
    return snapshot.load(path), read_trace(trace) if trace.exists() else None
