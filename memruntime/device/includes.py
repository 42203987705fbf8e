"""Every file that a build could read. Drivers do not say, so all that might be meant are taken."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

_TRIGRAPHS = dict(zip("=/'()!<>-", "#\\^[]|{}~", strict=True))
_CONTINUATION = re.compile(r"\\[ \t\f\v]*(?:\r\n|\n\r|\n|\r)")
# A directive whose name or file hides behind a comment or a macro matches with no file.
_INCLUDE = re.compile(
    r"(?:(?:#|%:)[^\S\n]*(?:(?:include(?:_next)?|import|embed)\b|(?=/\*))|__has_include\w*[ \t]*\(?)"
    r"""[ \t]*(?:"([^"\n]+)"|<([^<>\n]+)>)?"""
)
_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_PLAIN_OPTION = re.compile(r"-(?:[DUI].+|w|g|O\d|W[\w=-]+|cl-[\w.=-]+)", re.DOTALL)
_SEARCH_VARIABLES = "CPATH", "C_INCLUDE_PATH"
_OPTION_VARIABLES = (
    "POCL_EXTRA_BUILD_FLAGS",
    "OCLGRIND_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
)
_SYSTEM_FOLDERS = "/usr/local/include", "/usr/include"


class Includes(NamedTuple):
    files: dict[str, bytes | None]  # None where a file would be found if it appeared
    texts: list[str]  # of the source, and then of each header
    targets: list[dict[str, set[int]]]  # for each text and name in it, the texts that may be meant
    definitions: list[str]  # of -D options
    environment: list[str]
    traceable: bool  # False if the build could depend on anything else
    all_found: bool

    def unchanged(self) -> bool:
        """Whether the same build would give the same program now. Times of files prove nothing."""
        return self.traceable and (
            not self.files
            or (
                self.environment == _environment()
                and all(_read(path) == content for path, content in self.files.items())
            )
        )

    def restore(self, source: str, folder: Path) -> str | None:
        """Write the headers as they were, and give a source that uses those. None if ambiguous."""
        if any(len(meant) > 1 for targets in self.targets for meant in targets.values()):
            return None

        def redirect(text: str, targets: dict[str, set[int]]) -> str:
            def replace(match: re.Match[str]) -> str:
                index = min(targets.get(match[1] or match[2], ()), default=None)
                head = match[0][: max(match.start(1), match.start(2)) - 1 - match.start()]
                return match[0] if index is None else f'{head}"{folder.as_posix()}/{index}.h"'

            return _INCLUDE.sub(replace, text)

        for index, text in enumerate(self.texts[1:], 1):
            (folder / f"{index}.h").write_text(redirect(text, self.targets[index]), "utf-8")
        return redirect(logical_lines(source), self.targets[0])


def logical_lines(source: str) -> str:
    """The text after C's first two phases: trigraphs, line ends and continuations."""
    source = re.sub(r"\?\?([=/'()!<>-])", lambda match: _TRIGRAPHS[match[1]], source)
    return re.sub(r"\r\n?", "\n", _CONTINUATION.sub("", source.removeprefix("\ufeff")))


def find_includes(source: str, options: str) -> Includes:
    words, traceable = _split(" ".join([options, *map(_variable, _OPTION_VARIABLES)]))
    folders = ["", *(word[2:] for word in words if word.startswith("-I"))]
    folders += [path for name in _SEARCH_VARIABLES for path in _variable(name).split(os.pathsep)]
    definitions = [word[2:] for word in words if word.startswith("-D")]
    files: dict[str, bytes | None] = {}
    traceable &= not _CLOCK.search(options)
    pending, all_found = [("", logical_lines(source))], True
    targets: list[dict[str, set[int]]] = []
    indexes: dict[tuple[str, bytes], int] = {}
    for folder, text in pending:  # it grows
        targets.append({})
        traceable &= not _CLOCK.search(text)
        for name in dict.fromkeys(match[1] or match[2] for match in _INCLUDE.finditer(text)):
            if name is None:
                traceable = False
                continue
            paths = [os.path.join(each, name) for each in dict.fromkeys((folder, *folders))]
            for path in (*paths, *(os.path.join(each, name) for each in _SYSTEM_FOLDERS)):
                if path not in files:
                    files[path] = _read(path)
            found = [(path, content) for path in paths if (content := files[path]) is not None]
            all_found &= bool(found)
            for path, content in found:
                parent = os.path.dirname(path)
                identity = os.path.realpath(parent), content
                if identity not in indexes:
                    indexes[identity] = len(pending)
                    pending.append((parent, logical_lines(content.decode(errors="replace"))))
                targets[-1].setdefault(name, set()).add(indexes[identity])
    texts, all_found = [text for _, text in pending], traceable and all_found
    return Includes(files, texts, targets, definitions, _environment(), traceable, all_found)


def _split(options: str) -> tuple[list[str], bool]:
    """The options, each joined to its value, and whether all are known to read no other file."""
    lexer = shlex.shlex(options, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape, lexer.quotes = True, "", "", '"'
    try:
        words = [word + next(lexer, "") if word in ("-D", "-U", "-I") else word for word in lexer]
    except ValueError:
        return [], False
    return words, all(
        _PLAIN_OPTION.fullmatch(word) and not (word.startswith("-I") and "'" in word)
        for word in words
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "")


def _environment() -> list[str]:
    return [_variable(name) for name in (*_SEARCH_VARIABLES, *_OPTION_VARIABLES)]


def _read(path: str) -> bytes | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None
