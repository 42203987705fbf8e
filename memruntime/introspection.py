"""Looking at the caller's functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name what only a type checker imports, which `inspect` would evaluate."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
