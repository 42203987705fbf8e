"""Runs a script in a new process, where drivers, caches and the platform can be other than here."""

import os
import subprocess
import sys
from pathlib import Path

import memruntime as mr

PRELUDE = """
import ctypes, json, os, sys
import numpy as np, pyopencl as cl
"""


def run_script(source, *arguments, **environment):
    """Its output. Fails if it does."""
    search = [str(Path(mr.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", PRELUDE + source, *map(str, arguments)],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            **{name: str(value) for name, value in environment.items()},
        },
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout
