"""The row for what `import memruntime` adds to importing pyopencl."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import memruntime
from memruntime.tools.bench.loads import Load
from memruntime.tools.bench.rows import Contest, Row, Way
from memruntime.tools.bench.targets import at_most
from memruntime.tools.bench.workbench import Workbench

_MUST_NOT_LOAD = ("click", "rich", "matplotlib")
_SCRIPT = """
import sys, time, pyopencl
home, sys.pycache_prefix, *modules = sys.argv[1:]
sys.dont_write_bytecode = False
sys.path.insert(0, home)
started = time.perf_counter()
import memruntime
print([time.perf_counter() - started, *(int(name in sys.modules) for name in modules)])
"""


def import_time(bench: Workbench, load: Load) -> Contest:
    # Bytecode gets a folder of its own: a checkout may have none, where an install always has.
    bytecode = bench.row_end.enter_context(tempfile.TemporaryDirectory())
    home = str(Path(memruntime.__file__).parents[1])
    command = [sys.executable, "-c", _SCRIPT, home, bytecode, *_MUST_NOT_LOAD]

    def run() -> Any:
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    ours = Way(run, lambda printed: printed[1:], own_clock=lambda printed: printed[0])
    return Contest(np.zeros(len(_MUST_NOT_LOAD), int), ours, None, batch=1)


ROWS = [Row("import/after-pyopencl", import_time, Load("", (0,)), (at_most(30),))]
