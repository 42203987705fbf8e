"""Allocation traces in MiniMalloc's CSV format: `id,lower,upper,size[,alignment][,offset]`."""

import codecs
import csv
import io
import itertools
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from memruntime.allocators.inputs import read_bytes
from memruntime.allocators.numerals import Numerals
from memruntime.errors import ArgumentError, FileError
from memruntime.files import write_whole

MAX_ROWS = 10_000_000
MAX_FILE_BYTES = 512 << 20
MAX_VALUE = 1 << 62

_REQUIRED_COLUMNS = ("id", "lower", "upper", "size")
_NUMBER_COLUMNS = ("lower", "upper", "size", "alignment", "offset")
_UNSUPPORTED_COLUMNS = ("gaps", "hint")
# MiniMalloc's older names. A block is still live at its `end`, and no longer at its `upper`.
_OLDER_NAMES = {
    "buffer": "id",
    "buffer_id": "id",
    "begin": "lower",
    "start": "lower",
    "end": "upper",
}
_MINIMUM = {"size": 0, "alignment": 1, "offset": 0}
_SEPARATORS = ",;\t| "
_HEADER_SEARCH_ROWS = 100
_PROGRESS_ROWS = 1 << 14

# A leading apostrophe keeps a spreadsheet from running a cell. Reading takes it off again.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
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


@dataclass(frozen=True)
class _Header:
    row: int
    separator: str
    cells: list[str]  # as they were written
    names: list[str]  # as this module knows them

    def written(self, name: str) -> str:
        return self.cells[self.names.index(name)].strip().lower()


class TraceFile:
    """A trace with the rest of its file, so that writing a plan for it loses nothing.

    Any fault is a FileError of one line. Rows are numbered as an editor numbers lines.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        progress: Callable[[int, int], object] | None = None,
        *,
        read_offsets: bool = False,
    ) -> None:
        self._path = path
        try:
            self._data = _read_within_limits(path)
            self._header, self.trace = _parse(
                self._data, progress or (lambda done, total: None), read_offsets
            )
        except _Fault as fault:
            row = f", row {fault.row}" if fault.row else ""
            raise FileError(f"{os.fspath(path)}{row}: {fault.cause}") from None

    def write_plan(self, path: str | os.PathLike[str], offsets: NDArray[np.int64]) -> None:
        """In the file itself only the offsets change. Another gets the plain format."""
        if os.path.realpath(path) == os.path.realpath(self._path):
            write_whole(path, self._with_offsets(offsets))
        else:
            write_trace(path, self.trace, offsets, self._other_columns())

    def _reread(self) -> tuple[list[str], Iterator[list[str]]]:
        """The lines up to the header's, and the blocks' rows, each as long as the header."""
        lines, width = _lines(io.BytesIO(self._data)), len(self._header.names)
        head = list(itertools.islice(lines, self._header.row))
        return head, (
            (cells + [""] * width)[:width] for _, cells in _read_rows(lines, self._header)
        )

    def _other_columns(self) -> list[list[str]]:
        header = self._header
        others = [i for i, name in enumerate(header.names) if name not in ("id", *_NUMBER_COLUMNS)]
        columns = {index: [header.cells[index]] for index in others}
        for cells in self._reread()[1] if others else ():
            for index, column in columns.items():
                column.append(cells[index])
        return [column for column in columns.values() if any(column)]

    def _with_offsets(self, offsets: NDArray[np.int64]) -> bytes:
        header = self._header
        (*titles, header_line), rows = self._reread()
        at = [*header.names, "offset"].index("offset")
        cells = header.cells if "offset" in header.names else [*header.cells, "offset"]
        filled = (
            [*row[:at], str(offset), *row[at + 1 :]]
            for row, offset in zip(rows, offsets.tolist(), strict=True)
        )
        ending = header_line[len(header_line.rstrip("\r\n")) :]
        text = _csv_text(itertools.chain([cells], filled), header.separator, ending)
        encoding = "utf-8-sig" if self._data.startswith(codecs.BOM_UTF8) else "utf-8"
        return "".join([*titles, text]).encode(encoding)


def read_trace(
    path: str | os.PathLike[str], progress: Callable[[int, int], object] | None = None
) -> Trace:
    """Read a trace, calling `progress(bytes_read, file_bytes)` now and then."""
    return TraceFile(path, progress, read_offsets=True).trace


def write_trace(
    path: str | os.PathLike[str],
    trace: Trace,
    offsets: ArrayLike | None = None,
    others: Sequence[Sequence[str]] = (),
) -> None:
    """Write a trace, whole or not at all.

    `offsets`, if given, take the place of its own. `others` are columns of text, each with its
    name first.
    """
    numbers = {name: getattr(trace, name) for name in _NUMBER_COLUMNS}
    if offsets is not None:
        numbers["offset"] = np.asarray(offsets)
    columns: list[Iterable[str]] = [map(_as_text, ["id", *trace.ids])]
    for name, values in numbers.items():
        if values is None:
            continue
        if values.shape != (len(trace),):
            raise ArgumentError(f"{name} has shape {values.shape}, for {len(trace)} blocks")
        columns.append(map(str, [name, *values.tolist()]))
    columns += [map(_as_text_or_number, column) for column in others]
    text = _csv_text(zip(*columns, strict=True), ",", "\n")
    write_whole(path, text.encode("utf-8", "backslashreplace"))


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _as_text_or_number(cell: str) -> str:
    """For a cell that was read with its apostrophe, if it had one."""
    return cell if cell[:1] == "'" or _SIGNED_NUMBER.fullmatch(cell) else _as_text(cell)


def _csv_text(rows: Iterable[Sequence[str]], separator: str, ending: str) -> str:
    text = io.StringIO(newline="")
    plain = csv.writer(text, delimiter=separator, lineterminator=ending)
    quoted = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_ALL)
    for row in rows:
        # csv may leave bare a line break of the other kind, and an empty cell between spaces.
        joined = "".join(row)
        fragile = "\r" in joined or "\n" in joined or (separator == " " and "" in row)
        (quoted if fragile else plain).writerow(row)
    return text.getvalue()


@dataclass
class _Fault(Exception):
    cause: str
    row: int | None = None


def _read_within_limits(path: str | os.PathLike[str]) -> bytes:
    data = read_bytes(path, MAX_FILE_BYTES)
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_ROWS + 1:
        raise _Fault(f"the file is over the limit of {MAX_ROWS:,} rows")
    return data


def _lines(source: io.BytesIO) -> Iterator[str]:
    return io.TextIOWrapper(source, encoding="utf-8-sig", newline="")


def _parse(
    data: bytes, progress: Callable[[int, int], object], read_offsets: bool
) -> tuple[_Header, Trace]:
    source = io.BytesIO(data)
    lines = _lines(source)
    try:
        header = _find_header(lines)
        wanted = [
            n for n in _NUMBER_COLUMNS if n in header.names and (read_offsets or n != "offset")
        ]
        rows = _read_rows(lines, header)
        trace = _read_blocks(rows, header, wanted, lambda: progress(source.tell(), len(data)))
    except UnicodeDecodeError as error:
        position = source.tell() - len(error.object) + error.start
        row = data.count(b"\n", 0, position) + 1
        raise _Fault("the text is not UTF-8; save the file as CSV in UTF-8", row) from None
    # A whole header alone is the trace of a run that allocated nothing.
    if not len(trace) and not data.endswith((b"\n", b"\r")):
        raise _Fault("the file is cut short: no blocks follow the header", header.row)
    progress(len(data), len(data))
    return header, trace


def _find_header(lines: Iterator[str]) -> _Header:
    """Consume the lines up to the header's."""
    closest: tuple[int, list[str]] | None = None
    for row, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_ROWS), 1):
        if not line.strip():
            continue
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            names = _column_names(cells)
            missing = [name for name in _REQUIRED_COLUMNS if name not in names]
            if not missing:
                _check_columns(names, row)
                return _Header(row, separator, cells, names)
            if closest is None or len(missing) < len(closest[1]):
                closest = row, missing
    if closest is None:
        raise _Fault("the file is empty", 1)
    row, missing = closest
    raise _Fault(f"expected the header id,lower,upper,size; missing: {', '.join(missing)}", row)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _column_names(cells: list[str]) -> list[str]:
    """Beside today's name for it, an older one is just another column."""
    names = [cell.strip().lower() for cell in cells]
    renamed = {old: new for old, new in _OLDER_NAMES.items() if new not in names}
    return [renamed.get(name, name) for name in names]


def _check_columns(names: list[str], row: int) -> None:
    for name in _UNSUPPORTED_COLUMNS:
        if name in names:
            raise _Fault(f"MiniMalloc's column {name!r} is not supported; remove it", row)
    for name in ("id", *_NUMBER_COLUMNS):
        if names.count(name) > 1:
            raise _Fault(f"the column {name!r} appears more than once", row)


def _read_rows(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each row that is not blank."""
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    row = header.row + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield row, cells
            row = header.row + reader.line_num + 1
    except csv.Error as error:
        raise _Fault(f"malformed CSV: {error}", row) from None


def _read_blocks(
    rows: Iterator[tuple[int, list[str]]],
    header: _Header,
    wanted: list[str],
    report: Callable[[], object],
) -> Trace:
    names, numerals = header.names, Numerals(header.separator)
    inclusive = header.written("upper") == "end"
    ids: list[str] = []
    columns = {name: array("q") for name in wanted}
    fields = [
        (header.written(name), names.index(name), _MINIMUM.get(name, -MAX_VALUE), values.append)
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
                value = _spreadsheet_integer(numerals, name, cells[index], row)
            if not minimum <= value <= MAX_VALUE:
                raise _Fault(_range_cause(name, value), row)
            append(value)
        upper[-1] += inclusive
        if upper[-1] <= lower[-1]:
            _refuse_ambiguity(numerals)  # the likelier cause
            order = "at least" if inclusive else "greater than"
            raise _Fault(
                f"{header.written('upper')} ({upper[-1] - inclusive}) must be {order} "
                f"{header.written('lower')} ({lower[-1]})",
                row,
            )
        text = cells[id_index].strip()
        ids.append(text[1:] if text[:1] == "'" and _FORMULA.match(text) else text)
        if not len(ids) % _PROGRESS_ROWS:
            report()
    _refuse_ambiguity(numerals)
    if len(ids) > 1 and _TOTAL.match(ids[-1]) and 2 * columns["size"][-1] == sum(columns["size"]):
        raise _Fault("the row is a total of the others, not a block; remove it", row)
    return Trace(ids, **{name: np.array(values, np.int64) for name, values in columns.items()})


def _refuse_ambiguity(numerals: Numerals) -> None:
    if place := numerals.ambiguous():
        row, name, text = place
        raise _Fault(
            f"{name} is {text!r}, which is ambiguous: the mark may set off thousands or decimals; "
            "save the numbers in plain digits",
            row,
        )


def _spreadsheet_integer(numerals: Numerals, name: str, cell: str, row: int) -> int:
    cell = cell.strip()
    if (value := numerals.read(cell, row, name)) is not None:
        return value
    if not cell:
        raise _Fault(f"{name} is empty", row)
    raise _Fault(f"{name} is {cell[:40]!r}; write a whole number in plain digits", row)


def _range_cause(name: str, value: int) -> str:
    if abs(value) > MAX_VALUE:
        return f"{name} is beyond the limit of 2**{MAX_VALUE.bit_length() - 1}"
    return f"{name} is {'negative' if value < 0 else 'zero'} ({value})"
