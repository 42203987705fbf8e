"""What an OpenCL C type name stands for. Where the text does not plainly say, the compiler is asked."""

import re
import struct
from typing import NamedTuple

from memruntime.launch.probes import Prober
from memruntime.launch.sourcetext import SourceText
from memruntime.launch.structs import Struct
from memruntime.layout.dtypes import DType

_CODES = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "half": "e",
    "float": "f",
    "double": "d",
}
_WIDTHS = "", "2", "3", "4", "8", "16"
_NUMBER = re.compile(rf"({'|'.join(_CODES)})({'|'.join(_WIDTHS)})")
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|signed|(?:__)?(?:global|constant|local))\b")
_OPAQUE = re.compile(r"\b(?:image[123]d\w*|sampler|queue)_t\b")
_IMAGES = "image2d_t", "image3d_t", "image2d_array_t"


class CLType(NamedTuple):
    """A number type has a `struct` code and a vector width. Of others, the size may be known."""

    size: int | None = None
    code: str = ""
    width: int = 1
    opaque: str = ""  # the built-in name of an image or a sampler


def builtin_type(name: str) -> CLType | None:
    if opaque := _OPAQUE.search(name):
        return CLType(opaque=opaque[0])
    plain = _QUALIFIERS.sub("", name).replace("*", "").replace("unsigned", "u")
    plain = re.sub(r"(?<=short)int|(?<=long)int", "", "".join(plain.split()))
    match = _NUMBER.fullmatch("uint" if plain == "u" else plain)
    if match is None:
        return None
    code, width = _CODES[match[1]], int(match[2] or 1)
    return CLType(struct.calcsize(f"={code}") * (4 if width == 3 else width), code, width)


class TypeFinder:
    """The types of one program."""

    def __init__(self, text: SourceText, prober: Prober) -> None:
        self.device = prober.device
        self._text = text
        self._prober = prober
        self._found: dict[str, CLType] = {"void": CLType()}
        self._structs: dict[str, Struct] = {}

    def find(self, name: str, is_image: bool = False) -> CLType:
        name = _bare(name)
        if name not in self._found:
            plain = builtin_type(name) or builtin_type(self._text.typedef(name))
            self._found[name] = plain or (self._ask_image if is_image else self._ask_value)(name)
        return self._found[name]

    def fit(self, name: str, dtype: DType) -> tuple[DType, bool]:
        """See `Struct.fit`. The type's size must be known."""
        if name not in self._structs:
            size = self.find(name).size or 0
            self._structs[name] = Struct(_bare(name), size, self._text, self._prober)
        return self._structs[name].fit(dtype)

    def _ask_image(self, name: str) -> CLType:
        known = [f"{access}_only {image}" for access in ("read", "write") for image in _IMAGES]
        answer = self._prober.numbers([_index_among(name, known)], name)
        if answer is not None and answer[0] >= 0:
            return CLType(opaque=known[answer[0]].split()[1])
        # A read_write image, which needs OpenCL C 2.0 even to be named, or a kind with no scope.
        answer = self._prober.numbers(
            [_index_among(name, [f"read_write {image}" for image in _IMAGES])], name
        )
        return CLType(opaque=_IMAGES[answer[0]] if answer and answer[0] >= 0 else "image")

    def _ask_value(self, name: str) -> CLType:
        device = self.device
        missing = {"double": not device.double_fp_config, "half": "fp16" not in device.extensions}
        known = [
            base + width
            for base in _CODES
            for width in _WIDTHS
            if not missing.get(base) or base + width == "half"
        ] + ["sampler_t"] * bool(device.image_support)
        answer = self._prober.numbers([f"sizeof({name})", _index_among(name, known)], name)
        if answer is None:  # an incomplete type, or a compiler that is not Clang
            return CLType()
        size, index = answer
        return (index >= 0 and builtin_type(known[index])) or CLType(size)


def _bare(name: str) -> str:
    return " ".join(_QUALIFIERS.sub("", name).replace("*", "").split())


def _index_among(name: str, types: list[str]) -> str:
    tests = (f"__builtin_types_compatible_p({name}, {each})" for each in types)
    return "".join(f"{test} ? {index} : " for index, test in enumerate(tests)) + "-1"
