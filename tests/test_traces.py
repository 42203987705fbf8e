import csv

import numpy as np
import pytest

from memruntime.allocators import traces
from memruntime.allocators.traces import Trace, read_trace, write_trace
from memruntime.errors import ArgumentError, FileError

HEADER = "id,lower,upper,size\n"
CLEAN = HEADER + "007,0,3,4096\nb,-2,5,0\n"


def saved(tmp_path, content):
    path = tmp_path / "trace.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def numbered(count):
    times = np.arange(count)
    return Trace([str(time) for time in times], times, times + 2, times * 8)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,,,\n", ",\n")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", " , ")),
        "Run of Monday, second try\n\n" + CLEAN,
        CLEAN.replace("4096", "4096.0"),
        *(CLEAN.replace("4096", f'"4{mark}096"') for mark in ", \u00a0\u202f'\u2019"),
        CLEAN.replace(",", ";").replace("4096", "4.096"),
        CLEAN.replace(",", "\t").replace("4096", "4,096.00"),
        CLEAN.replace("4096", "4096.000"),
        CLEAN.replace("4096", f"{4096:.18e}"),
        "id,begin,end,size\n007,0,2,4096\nb,-2,4,0\n",
        "buffer_id,start,upper,size\n007,0,3,4096\nb,-2,5,0\n",
        "id,lower,upper,size,end,buffer\n007,0,3,4096,x,y\nb,-2,5,0,x,y\n",
        'Size,"ID",Note,UPPER,lower\n"4096",007,"x, y",3,0\n0,b,,5,-2\n',
    ],
)
def test_reads_a_file_however_it_was_saved(tmp_path, content):
    trace = read_trace(saved(tmp_path, content))
    assert trace.ids == ["007", "b"]
    columns = np.array([trace.lower, trace.upper, trace.size])
    assert columns.dtype == np.int64
    assert columns.tolist() == [[0, -2], [3, 5], [4096, 0]]
    assert trace.alignment is None and trace.offset is None


@pytest.mark.parametrize(
    ("content", "row", "cause"),
    [
        ("", 1, "empty"),
        (HEADER.strip(), 1, "no blocks"),
        ("a,0,1,8\n", 1, "expected the header"),
        ("title\nid,lower,size\n", 2, "missing: upper"),
        ("id,lower,upper,size,size\n", 1, "'size' appears more than once"),
        ("id,lower,upper,size,gaps\n", 1, "'gaps' is not supported"),
        ("id,lower,upper,size,hint\n", 1, "'hint' is not supported"),
        (CLEAN + "\nc,1,", 5, "cut short"),
        (CLEAN + '"c,1,2,3\nd,1,2,3\n', 4, "malformed CSV"),
        (HEADER + "a,0,1,4,096\n", 2, "5 cells"),
        (HEADER + "a,0,,8\n", 2, "upper is empty"),
        (HEADER + "a,0,1,-8\n", 2, "size is negative"),
        (HEADER + "a,3,3,8\n", 2, "upper (3) must be greater than lower (3)"),
        (HEADER + "a,0,1,1.000\n", 2, "size is '1.000'"),
        (CLEAN.replace(",", "\t").replace("4096", "4,096"), 2, "'4,096', which is ambiguous"),
        ("id;lower;upper;size\na;0.0;1;8.000\n", 2, "'8.000', which is ambiguous"),
        (HEADER + "a,2.000,10,8\n", 2, "'2.000', which is ambiguous"),
        (HEADER + 'a,0,1,"1,024.50"\n', 2, "a whole number"),
        (HEADER + 'a,0,1,"10,24"\n', 2, "a whole number"),
        ("id,begin,end,size\na,3,3,8\nb,3,2,8\n", 3, "end (2) must be at least begin (3)"),
        (HEADER + "a,0,1,1.05E+06\n", 2, "plain digits"),
        (HEADER + 'a,0,1,"8\n9"\n', 2, "plain digits"),
        (HEADER + f"a,0,1,{10**30}\n", 2, "beyond the limit"),
        ("id,lower,upper,size,alignment\na,0,1,8,0\n", 2, "alignment is zero"),
        (CLEAN + "Total,-2,8,4096\n", 4, "a total"),
        (CLEAN.encode("utf-16"), 1, "not UTF-8"),
        pytest.param(
            (HEADER + "a,0,1,8\n" * 5000 + "é,0,1,8\n").encode("latin-1"), 5002, "UTF-8", id="latin"
        ),
    ],
)
def test_a_fault_is_one_line_with_file_row_and_cause(tmp_path, content, row, cause):
    path = saved(tmp_path, content)
    with pytest.raises(FileError) as raised:
        read_trace(path)
    message = str(raised.value)
    assert message.startswith(f"{path}, row {row}: ")
    assert cause in message and "\n" not in message


@pytest.mark.parametrize("large", ["1,048,576", "10,48,576", "1.048.576"])
def test_a_later_number_settles_what_a_mark_means(tmp_path, large):
    content = f"id|lower|upper|size\na|0|1|1{large[-4]}000\nb|0|1|{large}\n"
    assert read_trace(saved(tmp_path, content)).size.tolist() == [1000, 1 << 20]


def test_unusable_paths(tmp_path):
    for path in (tmp_path / "missing.csv", tmp_path):
        with pytest.raises(FileError, match="cannot read"):
            read_trace(path)
    with pytest.raises(FileError, match="cannot write"):
        write_trace(tmp_path, numbered(1))


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_FILE_BYTES", len(CLEAN))])
def test_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(traces, limit, value)
    assert len(read_trace(saved(tmp_path, CLEAN))) == 2
    with pytest.raises(FileError, match="over the limit"):
        read_trace(saved(tmp_path, CLEAN + "c,0,1,8\n"))


def test_ids_survive_a_round_trip_and_are_never_formulas(tmp_path):
    ids = ["=1+1", "+a", "-a", "@a", "'=a", "'a", 'a,"b"', "a\nb", "a\r=b", "größe", ""]
    ones = np.ones(len(ids), np.int64)
    path = tmp_path / "out.csv"
    write_trace(path, Trace(ids, ones, ones * 2, ones * 8, alignment=ones * 4), ones * 16)
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "lower", "upper", "size", "alignment", "offset"]
    assert not any(row[0].startswith(tuple("=+-@")) for row in rows)
    trace = read_trace(path)
    assert trace.ids == ids
    assert set(trace.alignment) == {4} and set(trace.offset) == {16}


def test_offsets_must_match_the_blocks(tmp_path):
    with pytest.raises(ArgumentError, match="for 3 blocks"):
        write_trace(tmp_path / "out.csv", numbered(3), [0, 8])


def test_progress_rises_to_the_size_of_the_file(tmp_path):
    path = tmp_path / "long.csv"
    write_trace(path, numbered(40_000))
    calls = []
    assert len(read_trace(path, lambda *call: calls.append(call))) == 40_000
    assert len(calls) > 2 and calls == sorted(calls)
    assert calls[-1] == (path.stat().st_size,) * 2
