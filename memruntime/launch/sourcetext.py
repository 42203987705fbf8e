"""What can be known for certain from OpenCL source text.

Where the text is not plain, each answer errs to its harmless side: a launch is not split, a texture is
not refused, and a type is left to the compiler.
"""

import functools
import re
from bisect import bisect_right
from collections import Counter, defaultdict

from memruntime.device.compiler import Built
from memruntime.launch.outline import BRANCHES, Function, Line, Outline, is_balanced, split_lines
from memruntime.launch.probes import Prober

# Not anchored, so that mangled names and a driver's own spellings match too.
_GROUP_WORD = re.compile(
    r"get_(?:local|group|num_groups|enqueued|sub_group)|barrier|_group_|_local_(?:id|size)|"
    r"_num_groups|^(?:__)?local$"
)
_GRID_WORD = re.compile(r"(?:get|^)_global_(?:size|offset|linear_id)|^__(?:builtin|spirv)_")
_ESCAPES = frozenset(("asm", "__asm", "__asm__", "alias", "__alias__", "weakref", "\0"))
_IMAGE_CALL = re.compile(r"(?:read|write)_image(f|h|i|ui)")
_ASSIGNMENT = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=|\+\+|--")
_GROUPS, _GRID, _CASTS, _LOCALS = 1, 2, 4, 8


class SourceText:
    def __init__(self, source: str, options: str, built: Built, prober: Prober) -> None:
        self._prober, includes = prober, built.includes
        self._text = includes.texts[0]
        self._lines, certain = split_lines(self._text)
        definitions = (f"#define {each.replace('=', ' ', 1)}" for each in includes.definitions)
        outside = [split_lines(text) for text in (*includes.texts[1:], *definitions)]
        others = [line for lines, _ in outside for line in lines]
        every = self._lines + others
        self._words = Counter(token for line in every for token in line.tokens)
        macros = [line.tokens[2:] for line in every if line.directive == "define"]
        self._macros = {token for macro in macros for token in macro[:1]}
        self._in_macros = {token for macro in macros for token in macro}
        self._complete = includes.all_found
        # Whether the compiler sees these very tokens, in these very brackets.
        self._plain = (
            certain
            and includes.all_found
            and all(certain for _, certain in outside)
            and all(map(is_balanced, macros))
            and all(Outline(lines).regular for lines, _ in outside)
            and "??/" not in source  # a continuation only if trigraphs are on
            and not re.search(r"(?i)c\+\+", options)
            and _ESCAPES.isdisjoint(self._words)
        )
        self._outline = Outline(self._lines)
        self._plain &= self._outline.regular
        self._hides_names = not self._plain or "##" in self._words or bool(includes.files)
        self._shared = [line.tokens for line in self._lines if line.directive is not None]
        self._shared += [line.tokens for line in others]
        self._discards_const = "discards qualifiers" in built.log
        self._branches = [line for line in self._lines if line.directive in BRANCHES]
        self._uses = _Uses(self._outline, self._macros, self._in_macros)

    def uses_groups(self, kernel: str) -> bool:
        """Whether the work-group size seems to matter. If it is left out, any size is correct."""
        return bool(self._features(kernel) & _GROUPS)

    def uses_grid(self, kernel: str) -> bool:
        """Whether the kernel could tell that its range was launched in two parts."""
        return self._hides_names or bool(self._features(kernel) & (_GROUPS | _GRID))

    def may_declare_locals(self, kernel: str) -> bool:
        return not self._complete or bool(self._features(kernel) & _LOCALS)

    def may_mention(self, word: str) -> bool:
        return word.isidentifier() and (word in self._words or not self._complete)

    @functools.cached_property
    def may_declare_unions(self) -> bool:
        """Outside of functions, where a parameter's type could have one."""
        code, functions = self._outline.code, self._outline.functions
        spans = (each for name in functions if name != "__attribute__" for each in functions[name])
        inside = sum(code[body:end].count("union") for _, body, end in spans)
        return not self._complete or self._words["union"] > (inside if self._plain else 0)

    def typedef(self, name: str) -> str:
        """What a name is certain to stand for, or ""."""
        return self._typedefs.get(name, "")

    def may_drop_const(self, kernel: str, name: str) -> bool:
        """Whether a pointer to const is handed on, in a kernel that makes pointers to non-const."""
        casts = self._discards_const or self._features(kernel) & _CASTS
        outline, places = self._outline, self._uses.places(kernel, name)
        if places is None:
            return bool(casts)
        return any(
            (casts or _follows_named_cast(outline, place) or _given_to_unconst(outline, place))
            and (outline.at(place + 1) != "[" or _address_taken(outline, place))
            for place in places
        )

    def unfitting_image_calls(self, kernel: str, name: str, fitting: str) -> set[str]:
        """The suffixes of the calls on an image, if it is certain that none of them is `fitting`."""
        if not self._plain:
            return set()
        calls, understood = self._uses.image_calls(kernel, name)
        if self._branches and calls - {fitting}:
            live = self._live_uses
            calls, understood = live.image_calls(kernel, name) if live else (calls, False)
        return calls if understood and fitting not in calls else set()

    @functools.cached_property
    def _live_uses(self) -> _Uses | None:
        """Without the branches of #if that the compiler says it skips."""
        marks = [f"memruntime_branch_{index}" for index in range(len(self._branches))]
        edges = [0, *(line.end for line in self._branches)]
        marked = "".join(
            f"{self._text[start:stop]}\n#define {mark}"
            for start, stop, mark in zip(edges, edges[1:], marks, strict=False)
        )
        answer = self._prober.defined(marked + self._text[edges[-1] :], marks)
        if answer is None:
            return None
        taken, live = iter(answer), True
        kept: list[Line] = []
        around = []
        for line in self._lines:
            directive = line.directive
            if directive in BRANCHES:
                around += [live] * directive.startswith("if")
                live = bool(next(taken))
            elif directive == "endif":
                live = around.pop()
            elif live:
                kept.append(line)
        return _Uses(Outline(kept), self._macros, self._in_macros)

    @functools.cached_property
    def _typedefs(self) -> dict[str, str]:
        if self._branches or not self._plain:
            return {}
        code, found, start = self._outline.code, {}, 0
        for position, token in enumerate(code):
            if token in (";", "{", "}"):
                words, outermost = code[start:position], self._outline.parent[position] < 0
                simple = all(map(str.isidentifier, words)) and self._macros.isdisjoint(words)
                if token == ";" and words[:1] == ["typedef"] and outermost and simple:
                    found[words[-1]] = " ".join(words[1:-1])
                start = position + 1
        return found

    def _features(self, kernel: str) -> int:
        own = self._features_by_kernel
        return own[""] | own.get(kernel, 0)

    @functools.cached_property
    def _features_by_kernel(self) -> dict[str, int]:
        """Of each kernel that nothing else names, and under "" of all other text."""
        outline = self._outline
        owners = [""] * len(outline.code)
        for name, functions in outline.functions.items() if self._plain else ():
            for start, _, end in functions if self._words[name] == len(functions) else ():
                if outline.at(start - 1) == "void" and outline.at(start - 2).endswith("kernel"):
                    owners[start:end] = [name] * (end - start)
        found = dict.fromkeys(["", *owners], 0)
        # A macro counts where it is used, unless its name could be pasted together.
        traceable = self._plain and "##" not in self._words
        defines = [each for each in self._shared if traceable and each[:2] == ["#", "define"]]
        of_macro = _features_by_macro(defines)
        for owner, word in set(zip(owners, outline.code, strict=True)):
            found[owner] |= _features_of(word) | of_macro.get(word, 0)
        for position in _unconst_casts(outline):
            found[owners[position]] |= _CASTS
        others = [each for each in self._shared if not (traceable and each[:2] == ["#", "define"])]
        shared = Outline([Line(["", *tokens], 0) for tokens in others])
        for word in set(shared.code):
            found[""] |= _features_of(word) | of_macro.get(word, 0)
        found[""] |= _CASTS * bool(_unconst_casts(shared))
        return found


class _Uses:
    """Where functions use their parameters."""

    def __init__(self, outline: Outline, macros: set[str], in_macros: set[str]) -> None:
        self._outline, self._macros, self._in_macros = outline, macros, in_macros
        self._calls: dict[tuple[str, str], tuple[set[str], bool]] = {}

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for position, token in enumerate(self._outline.code):
            found[token].append(position)
        return dict(found)

    @functools.cached_property
    def _by_macro(self) -> list[bool]:
        """For each token, whether a macro has it as an argument or could shift it in its list."""
        outline = self._outline
        found: list[bool] = []
        shifted = set()
        for token, parent in zip(outline.code, outline.parent, strict=True):
            in_list = outline.at(parent) == "("
            is_argument = in_list and outline.at(parent - 1) in self._macros
            found.append(is_argument or (parent >= 0 and found[parent]) or parent in shifted)
            if in_list and token in self._macros and "," in self._in_macros:
                shifted.add(parent)
        return found

    def places(self, function: str, name: str) -> list[int] | None:
        """Each mention of a parameter in a function's body; None if there could be others."""
        definitions = self._outline.functions.get(function)
        if not definitions or function in self._macros or name in self._in_macros:
            return None
        positions = self._positions.get(name, [])
        return [
            place
            for _, body, end in definitions
            for place in positions[bisect_right(positions, body) : bisect_right(positions, end)]
        ]

    def image_calls(self, kernel: str, name: str) -> tuple[set[str], bool]:
        """The suffixes of the calls on an image, in helpers too, and whether that is all its uses."""
        if (kernel, name) not in self._calls:
            self._calls[kernel, name] = self._follow(kernel, name)
        return self._calls[kernel, name]

    def _follow(self, kernel: str, name: str) -> tuple[set[str], bool]:
        outline, found, understood = self._outline, set(), True
        pending, seen = [(kernel, name)], set()
        for function, name in pending:  # it grows
            places, definitions = self.places(function, name), outline.functions.get(function, [])
            understood &= places is not None and len(definitions) == 1
            understood &= not any(map(self._hides_code, definitions))
            for place in places or ():
                callee, ordinal = outline.at(outline.parent[place] - 1), outline.ordinal[place]
                alone = outline.at(place - 1) in ("(", ",") and outline.at(place + 1) in (",", ")")
                understood &= alone and not self._by_macro[place]
                if callee in outline.functions:
                    if (callee, ordinal) not in seen:
                        seen.add((callee, ordinal))
                        names = [
                            self._parameter(each, ordinal) for each in outline.functions[callee]
                        ]
                        understood &= all(names)
                        pending += [(callee, each) for each in names if each]
                elif call := _IMAGE_CALL.fullmatch(callee):
                    found.add(call[1].replace("h", "f"))
                else:
                    understood &= callee.startswith("get_image_")
        return found, understood

    def _hides_code(self, function: Function) -> bool:
        """Whether an #include or a pasted name could be another use."""
        start, _, end = function
        includes, tokens = self._outline.includes, self._outline.code[start:end]
        pastes = "##" in self._in_macros and not self._macros.isdisjoint(tokens)
        return pastes or bisect_right(includes, start) != bisect_right(includes, end)

    def _parameter(self, function: Function, ordinal: int) -> str:
        outline, opening = self._outline, function.name + 1
        for place in range(opening + 1, function.body - 1):
            here = outline.parent[place] == opening and outline.ordinal[place] == ordinal
            if here and outline.at(place + 1) in (",", ")"):
                return "" if self._by_macro[place] else outline.at(place)
        return ""


def _features_of(word: str) -> int:
    return (
        _GROUPS * bool(_GROUP_WORD.search(word))
        | _GRID * bool(_GRID_WORD.search(word))
        | _CASTS * (word == "union")
        | _LOCALS * (word in ("local", "__local"))
    )


def _features_by_macro(defines: list[list[str]]) -> dict[str, int]:
    """Each has those of the macros that it names, too."""
    found: dict[str, int] = defaultdict(int)
    users = defaultdict(set)
    for name, *body in (tokens[2:] for tokens in defines if tokens[2:]):
        found[name] |= _CASTS * bool(_unconst_casts(Outline([Line(["", *body], 0)])))
        for word in set(body):
            found[name] |= _features_of(word)
            users[word].add(name)
    changed = list(found)
    for name in changed:  # it grows
        for user in users[name]:
            if found[name] & ~found[user]:
                found[user] |= found[name]
                changed.append(user)
    return dict(found)


def _unconst_casts(outline: Outline) -> list[int]:
    """Where there is a cast to a pointer to non-const, unless it is only indexed to be read."""
    found = []
    for position, token in enumerate(outline.code):
        if token != ")" or outline.at(position - 1) != "*":
            continue
        start = outline.partner.get(position, position)
        words = outline.code[max(start, position - 8) : position]
        if not {"const", "constant", "__constant", "local", "__local"}.isdisjoint(words):
            continue
        after = outline.partner.get(start - 1, -2) + 1  # in ((T *)p)[i], the [
        if outline.at(start - 1) == "(" and outline.at(after) == "[":
            after = outline.partner.get(after, after) + 1
            while outline.at(after) == ".":
                after += 2
            written = _ASSIGNMENT.fullmatch(outline.at(after)) or outline.at(after) == "["
            if not written and outline.at(start - 2) not in ("&", "++", "--"):
                continue
        found.append(position)
    return found


def _follows_named_cast(outline: Outline, place: int) -> bool:
    """As in `(pointer_type)p` or `(size_t)p`."""
    return (
        outline.at(place - 1) == ")"
        and outline.at(place - 3) == "("
        and outline.at(place - 4) not in ("if", "while")
        and outline.at(place + 1) != "["
    )


def _given_to_unconst(outline: Outline, place: int) -> bool:
    """As an argument or an initial value. Not every compiler warns of that."""
    opening = outline.parent[place]
    declarations = [
        [
            outline.code[at]
            for at in range(name + 2, body)
            if (outline.parent[at], outline.ordinal[at]) == (name + 1, outline.ordinal[place])
        ]
        for name, body, _ in outline.functions.get(outline.at(opening - 1), ())
        if outline.at(opening) == "("
    ]
    equals = place - 1 - (outline.at(place - 1) == "&")
    if outline.at(equals) == "=":
        words = " ".join(outline.code[max(0, equals - 8) : equals])
        declarations.append(re.split(r"[;{}()\]]", words)[-1].split())
    return any(
        "*" in words[1:] and "const" not in words[: words.index("*")] for words in declarations
    )


def _address_taken(outline: Outline, place: int) -> bool:
    return "&" in (outline.at(place - 1), outline.at(place - 1) == "(" and outline.at(place - 2))
