"""OpenCL source cut into tokens, directives and functions, in one pass and with no preprocessing."""

import re
from typing import NamedTuple

_PIECE = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?(?:\*/|\Z))|"""
    r"""(?P<literal>"(?:\\[^\n]|[^"\\\n])*"|'(?:\\[^\n]|[^'\\\n])*')|(?P<stray>["'][^\n]*)|"""
    r"""[\w$]+|%:%:|<%|%>|<:|:>|%:|\#\#|&&|\+\+|--|<<=|>>=|[-+*/%&|^<>=!]=|\n|\S""",
    re.DOTALL,
)
_DIGRAPHS = {"<%": "{", "%>": "}", "<:": "[", ":>": "]", "%:": "#", "%:%:": "##"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
BRANCHES = frozenset(("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else"))


class Line(NamedTuple):
    tokens: list[str]
    end: int  # in the text

    @property
    def directive(self) -> str | None:
        return "".join(self.tokens[1:2]) if self.tokens[0] == "#" else None


class Function(NamedTuple):
    """Positions among the tokens of the code."""

    name: int
    body: int
    end: int


def split_lines(text: str) -> tuple[list[Line], bool]:
    """The lines that have tokens, and whether a compiler is sure to see the same comments."""
    lines, certain = [], True
    tokens: list[str] = []
    for match in _PIECE.finditer(text + "\n"):
        piece = match[0]
        if piece == "\n":
            if tokens:
                lines.append(Line(tokens, match.start()))
                tokens = []
        elif match.lastgroup is None:
            tokens.append(_DIGRAPHS.get(piece, piece))
        elif match.lastgroup == "comment":  # which it is not, in the message of a #warning
            in_message = tokens[:2] in (["#", "warning"], ["#", "error"], ["#", "pragma"])
            certain &= not (in_message and "\n" in piece)
        else:
            certain &= match.lastgroup == "literal" or "/*" not in piece
            tokens.append('""')
    return lines, certain


def is_balanced(tokens: list[str]) -> bool:
    return Outline([Line(["", *tokens], 0)]).regular


class Outline:
    """`regular` is False unless brackets pair up alike whichever branches of #if are taken."""

    def __init__(self, lines: list[Line]) -> None:
        self.code: list[str] = []
        self.parent: list[int] = []  # for each token, the bracket that it is in, or -1
        self.ordinal: list[int] = []  # and the commas before it there
        self.partner: dict[int, int] = {}
        self.includes: list[int] = []  # the positions that they come before
        self.functions: dict[str, list[Function]] = {}
        self.regular = True
        self._open = [[-1, 0]]
        conditions = []
        for line in lines:
            directive = line.directive
            if directive is None:
                for token in line.tokens:
                    self._add(token)
                continue
            if directive.startswith(("include", "import")):
                self.includes.append(len(self.code))
            elif directive in BRANCHES and directive.startswith("if"):
                conditions.append(self._open[-1][0])
            elif directive in BRANCHES or directive == "endif":
                self.regular &= conditions[-1:] == [self._open[-1][0]]
                if directive == "endif":
                    del conditions[-1:]
        self.regular &= len(self._open) == 1

    def at(self, position: int) -> str:
        return self.code[position] if 0 <= position < len(self.code) else ""

    def _add(self, token: str) -> None:
        position, (opening, commas) = len(self.code), self._open[-1]
        self.code.append(token)
        self.parent.append(opening)
        self.ordinal.append(commas)
        if token == ",":
            self._open[-1][1] += 1
        elif token in _CLOSERS:
            self._open.append([position, 0])
        elif token in (")", "]", "}"):
            if _CLOSERS.get(self.at(opening)) != token:
                self.regular = False
                return
            self._open.pop()
            self.partner[opening], self.partner[position] = position, opening
            if token == "}" and len(self._open) == 1 and self.at(opening - 1) == ")":
                name = self.partner.get(opening - 1, 0) - 1
                function = Function(name, opening, position)
                self.functions.setdefault(self.at(name), []).append(function)
