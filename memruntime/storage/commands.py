"""What every operation lowers to: an action, over views that each have an intent."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memruntime.device.kernels import Bound

# Intents. A kernel's write may be partial, and so is an UPDATE; a copy's is a REPLACE.
READ, UPDATE, REPLACE = 0, 1, 2
WRITES = UPDATE | REPLACE
# To be added to an intent. With neither, the action gets whichever device memory is current.
AS_IMAGE = 4  # a kernel is to see this very texture as an image
ANY_LARGER = 16  # or as the corner of a larger one
OR_HOST = 8  # spilled bytes may stay where they are

UPLOADS, DOWNLOADS, COPIES = 1, 2, 3

# Gets the block that holds each view's bytes, the views, and the command's detail.
Run = Callable[[list[Any], Sequence[Any], Any], Any]


class Action:
    """`run` does the work. `moves` says how the first view's bytes count in the traffic.

    An action that is one launch also has `bind`, with the same parameters, which sets a kernel's
    arguments and enqueues nothing. It gives None where the launch needs more than that. One that
    `joins` makes its first view the bytes of the others, which are all dense, end to end.
    """

    __slots__ = ("bind", "joins", "moves", "name", "run")

    def __init__(
        self,
        name: str,
        run: Run,
        moves: int = 0,
        bind: Callable[[list[Any], Sequence[Any], Any], Bound | None] | None = None,
        joins: bool = False,
    ) -> None:
        self.name = name
        self.run = run
        self.moves = moves
        self.bind = bind
        self.joins = joins


class Late:
    """In a recorded command's detail: a `value` that is known only when it is replayed."""

    __slots__ = ("value",)

    value: Any


def holds_late(value: Any) -> bool:
    return any(map(holds_late, value)) if type(value) in (tuple, list) else isinstance(value, Late)


def resolved(value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple(map(resolved, value))
    return value.value if isinstance(value, Late) else value


class Command(NamedTuple):
    """The arguments of one `Runtime.submit`, as a recording keeps them."""

    action: Action
    views: Sequence[Any]
    intents: Sequence[int]
    detail: Any = None

    def __str__(self) -> str:
        operands = (
            f"{('read', 'update', 'replace')[intent & WRITES]} {view.layout.dtype}"
            f"{list(view.layout.shape)} at {view.layout.start}:{view.layout.stop}"
            for view, intent in zip(self.views, self.intents, strict=True)
        )
        return f"{self.action.name}({', '.join(operands)})"
