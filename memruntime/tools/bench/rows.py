"""What a row is: one job, and each library's way of doing it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from memruntime.layout.dtypes import Array
from memruntime.tools.bench.loads import Load
from memruntime.tools.bench.targets import Target


@dataclass(frozen=True)
class Way:
    run: Callable[[], Any]
    # From what `run` returned to any library's array to check; None where nothing is computed.
    read: Callable[[Any], Any] | None = lambda returned: returned
    reset: Callable[[], object] = lambda: None  # before each batch, off the clock
    own_clock: Callable[[Any], float] | None = None  # seconds, from what `run` returned
    peak_bytes: Callable[[], int] | None = None

    @classmethod
    def into(cls, destination: Any, run: Callable[[], Any], **options: Any) -> Way:
        return cls(run, lambda _: destination, **options)


def ways_into(destination: Any, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Way]:
    return {name: Way.into(destination, job) for name, job in jobs.items()}


@dataclass(frozen=True)
class Contest:
    expected: Array | Callable[[], Array]  # a callable, where it changes from call to call
    ours: Way
    pyopencl: Mapping[str, Way] | Way | None  # each ordinary way by name. The fastest counts
    limit: Way | None = None
    peer: Callable[[Any], Way] | None = None  # from a `Peer`
    moved_bytes: int = 0  # by one call; 0 where a rate means nothing
    batch: int | None = None  # calls between two waits; by default as many as steady the clock
    tolerance: float = 0.0
    own: Mapping[str, Way] = field(default_factory=dict)  # other ways with this library: no peers
    patience: float = 1.0  # times the usual time, where most of it passes off the clock


@dataclass(frozen=True)
class Waste:
    """Each allocator's peak reserved bytes over the peak live bytes."""

    ratios: dict[str, float]
    pyopencl: str  # which setting of its pool this was
    failed_peers: dict[str, str]


Builder = Callable[[Any, Load], Contest | Waste]  # from the `Workbench`


@dataclass(frozen=True)
class Row:
    name: str  # any size is in its last part
    build: Builder
    load: Load
    targets: tuple[Target, ...] = ()
    shrunk: bool = False


def family(prefix: str, build: Builder, loads: dict[Load, tuple[Target, ...]]) -> list[Row]:
    """One row for each load, named after it."""
    return [Row(f"{prefix}/{load.name}", build, load, targets) for load, targets in loads.items()]
