"""The figures of a report, each with its interval for the sampling of test inputs."""

import math
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from certens.maths import binomial
from certens.maths.arrays import Floats, Integers
from certens.reports.sources import Curve

ACCURACY, AVERAGE_RADIUS = "certified accuracy", "average radius"


@dataclass(frozen=True)
class Measure:
    """A share from 0 to 1 or, if it has `decimals`, a mean that is printed rounded down to as many."""

    statistic: str
    value: float
    interval: tuple[float, float] | None = None
    radius: float | None = None
    decimals: int | None = None
    bound: str = ""  # "≥" or "≤" if the run stopped before it knew more; "≈" for a difference of such figures
    best: str = ""  # the source that gave it, if it is the best of several
    heading: str = ""  # for people, if it is not the statistic
    is_bold: bool = False
    is_difference: bool = False

    def value_text(self) -> str:
        """A share in per cent."""
        text = floor_text(self.value, self.decimals) if self.decimals else f"{100 * self.value:.1f}"
        return f"+{text}" if self.is_difference and self.value > 0 else text.replace("-", "−")

    def width_text(self) -> str:
        """The longer side of the interval, rounded up."""
        low, high = self.interval or (self.value, self.value)
        width = max(self.value - low, high - self.value) * (1 if self.decimals else 100)
        digits = self.decimals or 1
        return f"{math.ceil(width * 10**digits) / 10**digits:.{digits}f}"


def certified(curve: Curve, radii: ArrayLike) -> Integers:
    """For each radius, the inputs that are correct and have at least that radius. Abstentions are not."""
    reached = np.sort(curve.radius[curve.correct])
    return len(reached) - np.searchsorted(reached, np.asarray(radii))


def certified_accuracy(curve: Curve, radii: ArrayLike) -> Floats:
    """`certified` as a share of all the inputs."""
    return certified(curve, radii) / len(curve.radius)


def average_radius(curve: Curve, confidence: float = 0) -> Measure:
    """The sum of the correct inputs' radii over the number of all inputs, with Student's interval."""
    mean, interval = mean_of(curve.credit, confidence)
    if interval:
        interval = max(interval[0], 0.0), interval[1]
    return Measure(AVERAGE_RADIUS, mean, interval, decimals=radius_decimals(curve.scale), heading="ACR")


def mean_of(values: Floats, confidence: float) -> tuple[float, tuple[float, float] | None]:
    """The mean, and Student's two-sided interval for it."""
    mean, count = float(values.mean()), len(values)
    if not confidence or count < 2:
        return mean, None
    width = float(special.stdtrit(count - 1, (1 + confidence) / 2) * values.std(ddof=1) / count**0.5)
    return mean, (mean - width, mean + width)


def share(statistic: str, count: int, total: int, confidence: float = 0) -> Measure:
    """`count` of `total` inputs, with the two-sided interval of Clopper and Pearson."""
    if not confidence:
        return Measure(statistic, count / total)
    low, high = (
        end(count, total, (1 - confidence) / 2) for end in (binomial.lower_bound, binomial.upper_bound)
    )
    return Measure(statistic, count / total, (float(low), float(high)))


def share_of(statistic: str, marks: NDArray[np.bool_], confidence: float = 0) -> Measure:
    return share(statistic, int(marks.sum()), len(marks), confidence)


def radius_decimals(scale: float) -> int:
    return 4 + max(round(-math.log10(scale)), 0)


def floor_text(value: float, decimals: int) -> str:
    """The number rounded down, in decimal arithmetic: 0.57 stays 0.57."""
    return f"{Decimal(repr(float(value))).quantize(Decimal(10) ** -decimals, ROUND_FLOOR):f}"
