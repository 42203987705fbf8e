"""What can plainly be read from OpenCL source text. Where it is not plain, the answer is "unknown"."""

from __future__ import annotations

import re
from collections import Counter

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_BRACKET = re.compile(r"[(){}]")
_HEADER = re.compile(r"(\w+)\s*\(((?:[^(){};]|\([^(){};]*\))*)\)\s*\{")
_KERNEL_START = re.compile(r"kernel\s+void\s+$")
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
        self._options = options
        self.has_conditions = re.search(r"#\s*if", self._text) is not None
        self._mentions = Counter(re.findall(r"\w+", f"{self._text} {options}"))
        self._kernel_spans: dict[str, list[tuple[int, int]]] = {}
        self._functions: dict[str, list[tuple[list[str], str]]] = {}
        position = 0
        while match := _HEADER.search(self._text, position):
            position = _closing(self._text, match.end() - 1)
            names = [re.findall(r"\w+", part)[-1:] for part in _split_arguments(match[2])]
            body = self._text[match.end() : position]
            if _KERNEL_START.search(self._text, max(0, match.start() - 40), match.start()):
                self._kernel_spans.setdefault(match[1], []).append((match.start(), position))
            self._functions.setdefault(match[1], []).append((["".join(n) for n in names], body))

    def uses_groups(self, kernel: str) -> bool:
        """Whether the work-group size could change what the kernel computes."""
        return _GROUP_WORDS.search(self._reach(kernel)) is not None

    def uses_grid(self, kernel: str) -> bool:
        """Whether the kernel could tell that its range was launched in two parts."""
        return self.uses_groups(kernel) or _GRID_WORDS.search(self._reach(kernel)) is not None

    def _reach(self, kernel: str) -> str:
        """All text that could be part of the kernel: all but the other kernels that nothing names."""
        unused = sorted(
            span
            for name, spans in self._kernel_spans.items()
            if name != kernel and self._mentions[name] == len(spans)
            for span in spans
            if "#" not in self._text[slice(*span)]
        )
        edges = [0, *(edge for span in unused for edge in span), len(self._text)]
        kept = (self._text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        return " ".join((*kept, self._options))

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
