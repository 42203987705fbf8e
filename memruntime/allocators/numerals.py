"""Whole numbers as spreadsheets save them: `1,048,576`, `1.048.576`, `1 048 576` or `4096.00`."""

import re
from decimal import Decimal

# Groups are threes, or twos before the last three as in India.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<group>[,.'\u2019 \u00a0\u202f\u2009])"
    r"(?:(?:\d{3}(?P=group)){0,5}|(?:\d{2}(?P=group)){1,7})\d{3})"
    r"(?:(?!(?P=group))(?P<decimal>[.,])0+)?"
)
_PLAIN = re.compile(r"(?P<whole>[+-]?\d{1,19})(?P<decimal>[.,])0+")
_EXPONENT = re.compile(r"[+-]?\d(\.\d{1,30})?e[+-]?\d\d?", re.IGNORECASE)
# Where commas mark decimals, spreadsheets put semicolons between cells.
_GROUP_MARK_BY_SEPARATOR = {",": ",", ";": "."}


class Numerals:
    """Reads the numbers of one file. Only all of them tell whether `1.024` is a thousand or one."""

    def __init__(self, separator: str) -> None:
        self._group_marks = {_GROUP_MARK_BY_SEPARATOR.get(separator)}
        self._decimal_marks: set[str] = set()
        self._first_in_doubt: dict[str, tuple[int, str, str]] = {}

    def read(self, text: str, row: int, column: str) -> int | None:
        """None unless it is a whole number. Ask `ambiguous` before believing any."""
        if _EXPONENT.fullmatch(text):
            # numpy.savetxt spells every digit, but 1.05E+06 has lost some.
            number = Decimal(text)
            exact = int(number.as_tuple().exponent) <= 0 and number == int(number)
            return int(number) if exact else None
        match = _GROUPED.fullmatch(text) or _PLAIN.fullmatch(text)
        if not match:
            return None
        if match["decimal"]:
            self._decimal_marks.add(match["decimal"])
        if match.re is _PLAIN:
            return int(match["whole"])
        mark = match["group"]
        if mark in ",." and text.count(mark) == 1 and not match["decimal"]:
            self._first_in_doubt.setdefault(mark, (row, column, text))
        else:
            self._group_marks.add(mark)
        return int(match["whole"].replace(mark, ""))

    def ambiguous(self) -> tuple[int, str, str] | None:
        """The row, column and text of the first number whose mark may be a decimal one."""
        for mark, place in self._first_in_doubt.items():
            if mark in self._decimal_marks or mark not in self._group_marks:
                return place
        return None
