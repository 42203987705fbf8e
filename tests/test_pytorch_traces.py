"""The JSON trace of PyTorch's profiler, in the shape that PyTorch 2.13 writes it."""

import gzip
import json
import pickle
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from memruntime.allocators import inputs
from memruntime.allocators.traces import read_trace
from memruntime.tools.cli import main


def memory(time, address, change, total=0, device=(1, 0), thread=1):
    facts = {"Total Allocated": total, "Bytes": change, "Addr": address}
    facts |= {"Device Type": device[0], "Device Id": device[1]}
    return {"ph": "i", "name": "[memory]", "pid": 9, "tid": thread, "ts": time, "args": facts}


def span(time, length, category, name):
    return {"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 1, "ts": time, "dur": length}


EVENTS = [
    {"ph": "M", "name": "process_name", "ts": 0, "pid": 9, "tid": 0, "args": {"name": "python"}},
    span(0, 50, "python_function", "train.py(4): step"),
    span(1, 9, "python_function", "torch/nn/modules/linear.py(130): forward"),
    span(2, 5, "cpu_op", "aten::linear"),
    span(2, 3, "cpu_op", "aten::addmm"),
    span(60, 5, "cpu_op", "aten::relu"),
    memory(61.5, 64, 3000, thread=2),  # not in the order of time, and not in relu's thread
    memory(3.25, 64, 1000, total=8500),
    memory(4, 128, 40, device=(0, -1)),
    memory(20, 512, -500),
    memory(21, 64, -1000),
    memory(62, 256, 2000),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": EVENTS}))


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", ["in.json", "in.pt.trace.json.gz", "bare.json"])
def test_each_device_is_replayed(name):
    Path("in.pt.trace.json.gz").write_bytes(gzip.compress(Path("in.json").read_bytes()))
    Path("bare.json").write_text(json.dumps(EVENTS), encoding="utf-8-sig")
    cuda, cpu = json.loads(run(f"stats --json --compare {name}").stdout)["reports"]
    assert (cuda["source"], cpu["source"]) == (f"{name} (cuda:0)", f"{name} (cpu)")
    assert [each["stats"]["peak_requested_bytes"] for each in (cuda, cpu)] == [5000, 40]
    assert {line["site"]: line["bytes"] for line in cuda["peak_live"]["lines"]} == {
        "": 3000,
        "aten::relu": 2000,
    }
    (line,) = cpu["peak_live"]["lines"]
    assert line["site"] == "train.py:4 in step"
    assert line["stacks"][0]["below"][1:] == ["aten::linear"]
    assert "another 6.8 KiB" in cuda["notes"][0]


def test_what_is_never_freed_is_still_live():
    cuda, cpu = json.loads(run("stats --json in.json").stdout)["reports"]
    assert [each["end"]["requested_bytes"] for each in (cuda, cpu)] == [5000, 40]
    assert [(line["site"], line["bytes"]) for line in cpu["end"]["lines"]] == [
        ("train.py:4 in step", 40)
    ]


def test_the_timeline_keeps_the_profilers_times():
    run("stats in.json --timeline out.json")
    events = json.loads(Path("out.json").read_text())["traceEvents"]
    live = [(e["ts"] + 3.25, e["args"]["bytes"]) for e in events if e["name"] == "live"]
    assert live == [
        (3.25, 500),
        (3.25, 1500),
        (20, 1000),
        (21, 0),
        (61.5, 3000),
        (62, 5000),
        (4, 40),
    ]
    kept = [e["args"]["bytes"] for e in events if e["ph"] == "b" and e["args"]["still live"]]
    assert kept == [3000, 2000, 40]


def test_the_highest_peak_is_planned():
    result = run("plan in.json --json -o out.csv")
    assert json.loads(result.stdout)["height"] == 5000 and "cuda:0" in result.stderr
    plan = read_trace("out.csv")
    assert plan.ids == ["aten::linear #0", "1", "2", "aten::relu #3"]
    assert (plan.lower.tolist(), plan.upper.tolist()) == ([1, 0, 4, 5], [3, 2, 6, 6])
    assert "this is an input" in run("plan in.json -o in.json").stderr


class Trap:
    def __reduce__(self):
        return open, ("loaded", "w")


@pytest.mark.parametrize("command", ["stats", "plan"])
@pytest.mark.parametrize("name", ["old.pickle", "named.json", "named.csv", "saved"])
def test_a_pickle_is_never_loaded(command, name):
    Path(name).write_bytes(pickle.dumps(Trap(), 0 if name == "old.pickle" else None))
    with zipfile.ZipFile("saved", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Trap()))
    result = run(f"{command} {name}")
    assert result.exit_code == 1 and "export_chrome_trace" in result.stderr
    assert "pickle" in result.stderr.partition(name)[2] and not Path("loaded").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"traceEvents": EVENTS[:3]}).encode(), "profile_memory=True"),
        (json.dumps([memory(1, None, 8)]).encode(), "no usable 'Addr'"),
        (json.dumps([memory(1, 8, 1 << 70)]).encode(), "no usable 'Bytes'"),
        (json.dumps([memory("soon", 8, 8)]).encode(), "has the time 'soon'"),
        (json.dumps([memory(float("nan"), 8, 8)]).encode(), "has the time nan"),
        (json.dumps(EVENTS).encode()[:-9], "cut short"),
        (gzip.compress(json.dumps(EVENTS).encode())[:-9], "gzip is cut short"),
        (b'[{\n    "name": "a "b" c",\n    "ts": 1}]', "row 2: a name holds a quotation mark"),
        (gzip.compress(bytes(3 << 20)), "over the limit of 2 MiB"),
    ],
    ids=range(9),
)
def test_a_fault_is_one_line(monkeypatch, content, message):
    monkeypatch.setattr(inputs, "MAX_JSON_BYTES", 2 << 20)
    Path("in.json").write_bytes(content)
    result = run("stats in.json")
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1
