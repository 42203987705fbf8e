"""Allocation traces in MiniMalloc's CSV format: `id,lower,upper,size[,alignment][,offset]`."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from memruntime.errors import ArgumentError, FileError

MAX_ROWS = 10_000_000
MAX_FILE_BYTES = 512 << 20
MAX_VALUE = 1 << 62

_REQUIRED_COLUMNS = ("id", "lower", "upper", "size")
_NUMBER_COLUMNS = ("lower", "upper", "size", "alignment", "offset")
_UNSUPPORTED_COLUMNS = ("gaps", "hint")
_MINIMUM = {"size": 0, "alignment": 1, "offset": 0}
_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 100
_PROGRESS_ROWS = 1 << 14

# Not 1.000, which is a thousand in much of the world, nor 1.05E+06, which has lost digits.
_ZERO_DECIMALS = re.compile(r"([+-]?\d{1,19})[.,]00?")
# A leading apostrophe keeps a spreadsheet from running a cell. Reading takes it off again.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_TOTAL = re.compile(r"(grand )?totals?:?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Trace:
    """Block `ids[i]` of `size[i]` bytes is live over the half-open `[lower[i], upper[i])`."""

    ids: Sequence[str]
    lower: NDArray[np.int64]
    upper: NDArray[np.int64]
    size: NDArray[np.int64]
    alignment: NDArray[np.int64] | None = None
    offset: NDArray[np.int64] | None = None

    @classmethod
    def empty(cls) -> Trace:
        none = np.zeros(0, np.int64)
        return cls([], none, none, none)

    def __len__(self) -> int:
        return len(self.ids)


def read_trace(
    path: str | os.PathLike[str], progress: Callable[[int, int], object] | None = None
) -> Trace:
    """Read a trace, calling `progress(bytes_read, file_bytes)` now and then.

    Any fault is a FileError of one line. Rows are numbered as an editor numbers lines.
    """
    try:
        return _parse(_read_within_limits(path), progress or (lambda done, total: None))
    except OSError as error:
        raise FileError(f"{os.fspath(path)}: cannot read: {error.strerror}") from error
    except _Fault as fault:
        row = f", row {fault.row}" if fault.row else ""
        raise FileError(f"{os.fspath(path)}{row}: {fault.cause}") from None


def write_trace(
    path: str | os.PathLike[str], trace: Trace, offsets: ArrayLike | None = None
) -> None:
    """Write a trace. `offsets`, if given, take the place of its own."""
    columns = {name: getattr(trace, name) for name in _NUMBER_COLUMNS}
    if offsets is not None:
        columns["offset"] = np.asarray(offsets)
    columns = {name: values for name, values in columns.items() if values is not None}
    for name, values in columns.items():
        if values.shape != (len(trace),):
            raise ArgumentError(f"{name} has shape {values.shape}, for {len(trace)} blocks")
    ids = (f"'{text}" if _FORMULA.match(text) else text for text in trace.ids)
    # csv may leave a carriage return unquoted when lines end in a line feed.
    quoting: Final = csv.QUOTE_ALL if "\r" in "".join(trace.ids) else csv.QUOTE_MINIMAL
    try:
        with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n", quoting=quoting)
            writer.writerow(["id", *columns])
            writer.writerows(zip(ids, *(v.tolist() for v in columns.values()), strict=True))
    except OSError as error:
        raise FileError(f"{os.fspath(path)}: cannot write: {error.strerror}") from error


@dataclass
class _Fault(Exception):
    cause: str
    row: int | None = None


def _read_within_limits(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        # A pipe has no size to ask for, so the read is capped as well.
        too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    if too_large or len(data) > MAX_FILE_BYTES:
        raise _Fault(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_ROWS + 1:
        raise _Fault(f"the file is over the limit of {MAX_ROWS:,} rows")
    return data


def _parse(data: bytes, progress: Callable[[int, int], object]) -> Trace:
    source = io.BytesIO(data)
    lines = io.TextIOWrapper(source, encoding="utf-8-sig", newline="")
    try:
        header_row, separator, names = _find_header(lines)
        rows = _read_rows(lines, separator, header_row)
        trace = _read_blocks(rows, names, lambda: progress(source.tell(), len(data)))
    except UnicodeDecodeError as error:
        position = source.tell() - len(error.object) + error.start
        row = data.count(b"\n", 0, position) + 1
        raise _Fault("the text is not UTF-8; save the file as CSV in UTF-8", row) from None
    # A whole header alone is the trace of a run that allocated nothing.
    if not len(trace) and not data.endswith((b"\n", b"\r")):
        raise _Fault("the file is cut short: no blocks follow the header", header_row)
    progress(len(data), len(data))
    return trace


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Consume lines up to the header, and return its row, separator and column names."""
    closest: tuple[int, list[str]] | None = None
    for row, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_ROWS), 1):
        if not line.strip():
            continue
        for separator in _SEPARATORS:
            names = _column_names(line, separator)
            missing = [name for name in _REQUIRED_COLUMNS if name not in names]
            if not missing:
                _check_columns(names, row)
                return row, separator, names
            if closest is None or len(missing) < len(closest[1]):
                closest = row, missing
    if closest is None:
        raise _Fault("the file is empty", 1)
    row, missing = closest
    raise _Fault(f"expected the header id,lower,upper,size; missing: {', '.join(missing)}", row)


def _column_names(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip().lower() for cell in cells]


def _check_columns(names: list[str], row: int) -> None:
    for name in _UNSUPPORTED_COLUMNS:
        if name in names:
            raise _Fault(f"MiniMalloc's column {name!r} is not supported; remove it", row)
    for name in ("id", *_NUMBER_COLUMNS):
        if names.count(name) > 1:
            raise _Fault(f"the column {name!r} appears more than once", row)


def _read_rows(
    lines: Iterator[str], separator: str, header_row: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each row that is not blank."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row = header_row + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield row, cells
            row = header_row + reader.line_num + 1
    except csv.Error as error:
        raise _Fault(f"malformed CSV: {error}", row) from None


def _read_blocks(
    rows: Iterator[tuple[int, list[str]]], names: list[str], report: Callable[[], object]
) -> Trace:
    ids: list[str] = []
    columns = {name: array("q") for name in _NUMBER_COLUMNS if name in names}
    fields = [
        (name, names.index(name), _MINIMUM.get(name, -MAX_VALUE), values.append)
        for name, values in columns.items()
    ]
    id_index = names.index("id")
    needed_cells = 1 + max(names.index(name) for name in ("id", *columns))
    lower, upper = columns["lower"], columns["upper"]
    for row, cells in rows:
        if len(cells) < needed_cells:
            raise _Fault(f"the row is cut short: {len(cells)} of {len(names)} cells", row)
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            raise _Fault(f"the row has {len(cells)} cells, but the header {len(names)}", row)
        for name, index, minimum, append in fields:
            try:
                value = int(cells[index])
            except ValueError:
                value = _spreadsheet_integer(name, cells[index], row)
            if not minimum <= value <= MAX_VALUE:
                raise _Fault(_range_cause(name, value), row)
            append(value)
        if upper[-1] <= lower[-1]:
            raise _Fault(f"upper ({upper[-1]}) must be greater than lower ({lower[-1]})", row)
        text = cells[id_index].strip()
        ids.append(text[1:] if text[:1] == "'" and _FORMULA.match(text) else text)
        if not len(ids) % _PROGRESS_ROWS:
            report()
    if len(ids) > 1 and _TOTAL.match(ids[-1]) and 2 * columns["size"][-1] == sum(columns["size"]):
        raise _Fault("the row is a total of the others, not a block; remove it", row)
    return Trace(ids, **{name: np.array(values, np.int64) for name, values in columns.items()})


def _spreadsheet_integer(name: str, cell: str, row: int) -> int:
    cell = cell.strip()
    if match := _ZERO_DECIMALS.fullmatch(cell):
        return int(match[1])
    if not cell:
        raise _Fault(f"{name} is empty", row)
    raise _Fault(f"{name} is {cell[:40]!r}; write a whole number in plain digits", row)


def _range_cause(name: str, value: int) -> str:
    if abs(value) > MAX_VALUE:
        return f"{name} is beyond the limit of 2**{MAX_VALUE.bit_length() - 1}"
    return f"{name} is {'negative' if value < 0 else 'zero'} ({value})"
