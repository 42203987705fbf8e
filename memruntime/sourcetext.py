"""What can plainly be read from OpenCL source text. Where it is not plain, the answer is "unknown"."""

from __future__ import annotations

import re

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_BRACKET = re.compile(r"[(){}]")
_HEADER = re.compile(r"(\w+)\s*\(((?:[^(){};]|\([^(){};]*\))*)\)\s*\{")
_CALL = re.compile(r"(\w+)\s*\(")
_IMAGE_CALL = re.compile(r"(?:read|write)_image(f|h|i|ui)")
_TYPEDEF = re.compile(r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;")
_GROUP_WORDS = re.compile(
    r"\b(?:get_(?:local|group|num_groups|enqueued|sub_group)\w*|\w*barrier|\w*_group_\w+|"
    r"(?:__)?local)\b"
)
_GRID_WORDS = re.compile(r"\bget_(?:global_(?:size|offset|linear_id))\b|#\s*include|##")


class SourceText:
    def __init__(self, source: str, options: str) -> None:
        self._text = _COMMENT_OR_STRING.sub(" ", source)
        self._everything = f"{self._text} {options}"
        self._functions: dict[str, list[tuple[list[str], str]]] = {}
        position = 0
        while match := _HEADER.search(self._text, position):
            position = _closing(self._text, match.end() - 1)
            names = [re.findall(r"\w+", part)[-1:] for part in _split_arguments(match[2])]
            body = self._text[match.end() : position]
            self._functions.setdefault(match[1], []).append((["".join(n) for n in names], body))

    @property
    def uses_groups(self) -> bool:
        """Whether the work-group size could change what a kernel computes."""
        return _GROUP_WORDS.search(self._everything) is not None

    @property
    def uses_grid(self) -> bool:
        """Whether a kernel could tell that its range was launched in two parts."""
        return self.uses_groups or _GRID_WORDS.search(self._everything) is not None

    def typedefs(self, name: str) -> set[str]:
        return {
            " ".join(match[1].split())
            for match in _TYPEDEF.finditer(self._text)
            if match[2] == name
        }

    def image_calls(self, function: str, index: int) -> set[str]:
        """The suffixes of the image calls on a parameter, also in the functions that it is passed to."""
        found: set[str] = set()
        pending, seen = [(function, index)], set()
        while pending:
            function, index = visit = pending.pop()
            if visit in seen:
                continue
            seen.add(visit)
            for names, body in self._functions.get(function, ()):
                for call in _CALL.finditer(body) if index < len(names) else ():
                    image_call = _IMAGE_CALL.fullmatch(call[1])
                    if not image_call and call[1] not in self._functions:
                        continue
                    inside = body[call.end() : _closing(body, call.end() - 1)]
                    for position, argument in enumerate(_split_arguments(inside)):
                        if argument.strip() != names[index]:
                            continue
                        if image_call:
                            found.add(image_call[1].replace("h", "f"))
                        else:
                            pending.append((call[1], position))
        return found


def _closing(text: str, opening: int) -> int:
    depth = 0
    for match in _BRACKET.finditer(text, opening):
        depth += 1 if match[0] in "({" else -1
        if not depth:
            return match.start()
    return len(text)


def _split_arguments(text: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            parts.append(text[start:position])
            start = position + 1
    return [*parts, text[start:]]
