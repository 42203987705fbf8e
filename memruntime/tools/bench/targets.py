"""The speeds that rows are held to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

OURS, PYOPENCL, LIMIT = "ours", "pyopencl", "limit"
CPU, DISCRETE_GPU, OTHER_DEVICE = "CPU", "discrete GPU", "other device"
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


GENERAL = Target(
    "par",
    lambda ours, plain: ours.seconds <= max(1.1 * plain.seconds, plain.seconds + 3e-6),
    PYOPENCL,
)


def faster(times: float, on: str | None = None, against: str = PYOPENCL) -> Target:
    text = f"{times:g}x" if against == PYOPENCL else f"{times:g}x {against}"
    return Target(text, lambda ours, other: ours.seconds * times <= other.seconds, against, on)


def within(times: float, against: str = LIMIT, on: str | None = None) -> Target:
    text = f"within {times:.3g}x of {against}"
    return Target(text, lambda ours, other: ours.seconds <= other.seconds * times, against, on)


def gpu_rate(gb_per_second: float) -> Target:
    return Target(
        f"{gb_per_second:,g} GB/s",
        lambda ours, _: (ours.gb_per_second or 0) >= gb_per_second,
        on=DISCRETE_GPU,
    )


def at_most(milliseconds: float) -> Target:
    return Target(f"{milliseconds:g} ms", lambda ours, _: ours.seconds * 1e3 <= milliseconds)


FLAT = within(_FLAT)  # of the same job with next to nothing live
HALF_THE_MEMORY = Target(
    "half the memory",
    lambda ours, plain: 0 < 2 * (ours.peak_bytes or 0) <= (plain.peak_bytes or 0),
    PYOPENCL,
)
