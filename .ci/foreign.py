"""usage: python .ci/foreign.py PYTEST_ARGUMENTS...

Runs somebody else's tests under plain Python and under `memruntime run`, the second time also with
small transfers on a GPU's paths. Fails unless every test has the same outcome each time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

RUN = ["-m", "memruntime", "run"]
WAYS = {"plain": ([], ""), "run": (RUN, ""), "run, gpu paths": (RUN, "gpu,eager")}
outcomes, printed = {}, {}


def pytest_configure():
    import scipy.datasets

    y, x = np.mgrid[:512, :512]
    picture = (127 + 120 * np.sin(x / 17) * np.cos(y / 29)).astype(np.uint8)
    scipy.datasets.ascent = picture.copy  # which is a download


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.fixture(autouse=True)
def patient(request, monkeypatch):
    """One test gives a thread 50 ms to wake up, which a busy machine can miss."""
    if request.node.name.startswith("test_user_event"):
        monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(40 * seconds))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_collectreport(report):
    if not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["FOREIGN_OUTCOMES"]).write_text(json.dumps(outcomes))


def outcomes_of(way, arguments):
    prefix, paths = WAYS[way]
    options = ["-q", "-p", "foreign", "-p", "no:cacheprovider"]
    search = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "outcomes")
        settings = {"PYTHONPATH": search, "MEMRUNTIME_PATHS": paths, "FOREIGN_OUTCOMES": str(saved)}
        done = subprocess.run(
            [sys.executable, *prefix, "-m", "pytest", *options, *arguments],
            env={**os.environ, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode not in (0, 1) or not saved.exists():
            sys.exit(f"{way}: ended with {done.returncode}\n{done.stdout[-4000:]}")
        found, printed[way] = json.loads(saved.read_text()), done.stdout
    print(f"{way}: {dict(Counter(found.values()))}", flush=True)
    return found


def main(arguments):
    plain, *others = (outcomes_of(way, arguments) for way in WAYS)
    if "passed" not in plain.values():
        sys.exit("no test passed, so nothing was compared")
    differing = {test for other in others for test, _ in plain.items() ^ other.items()}
    for test in sorted(differing):
        print(test, *(found.get(test) for found in (plain, *others)))
    for way in WAYS if differing else ():
        print(f"--- {way}\n{printed[way][-3000:]}")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(sys.argv[1:])
