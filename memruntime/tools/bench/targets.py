"""The speeds that rows are held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

OURS, PYOPENCL, BEST, LIMIT = "ours", "pyopencl", "best peer", "limit"
CPU, DISCRETE_GPU, OTHER_DEVICE = "CPU", "discrete GPU", "other device"
MOST_WASTE = 1.12
_FLAT = 1.5  # the most that a cost may grow and still be called flat


@dataclass(frozen=True)
class Figures:
    """One way's measurements, for one call."""

    seconds: float
    first_seconds: float
    samples: int
    gb_per_second: float | None
    peak_bytes: int | None


Ways = Mapping[str, Figures]


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[Figures, Figures], bool]  # given ours and those of `against`
    against: str = OURS
    on: str | None = None  # the kind of device; None is any

    def is_met(self, ways: Ways) -> bool | None:
        """None if the way to beat did not run."""
        return self.holds(ways[OURS], ways[self.against]) if self.against in ways else None


def near(times: float, microseconds: float, text: str = "") -> Target:
    def holds(ours: Figures, plain: Figures) -> bool:
        return ours.seconds <= max(times * plain.seconds, plain.seconds + microseconds * 1e-6)

    return Target(text or f"within {times:g}x or {microseconds:g} us of pyopencl", holds, PYOPENCL)


def faster(times: float, on: str | None = None, against: str = PYOPENCL) -> Target:
    text = f"{times:g}x" if against == PYOPENCL else f"{times:g}x {against}"
    return Target(text, lambda ours, other: ours.seconds * times <= other.seconds, against, on)


def within(times: float, against: str = LIMIT, on: str | None = None) -> Target:
    text = f"within {times:.3g}x of {against}"
    return Target(text, lambda ours, other: ours.seconds <= other.seconds * times, against, on)


def share_of_limit(percent: int) -> Target:
    return replace(within(100 / percent, on=DISCRETE_GPU), text=f"{percent}% of limit")


def at_most(milliseconds: float) -> Target:
    text = f"{milliseconds:g} ms" if milliseconds >= 1 else f"{milliseconds * 1e3:g} us"
    return Target(text, lambda ours, _: ours.seconds * 1e3 <= milliseconds)


GENERAL = near(1.1, 3, "par")
FLAT = within(_FLAT)  # of the same job with next to nothing live
HALF_THE_MEMORY = Target(
    "half the memory",
    lambda ours, plain: 0 < 2 * (ours.peak_bytes or 0) <= (plain.peak_bytes or 0),
    PYOPENCL,
)
