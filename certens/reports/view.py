"""What a report shows of its sources: which classifiers, against which threats, at which radii."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from certens.errors import InputError
from certens.reports.measures import floor_text, radius_decimals
from certens.reports.sources import Curve, Source

_STEPS = 6
_USUAL_CONFIDENCE = 0.95


@dataclass(frozen=True)
class View:
    radii: Sequence[float] = ()
    linf_radii: Sequence[float] = ()
    classifiers: Sequence[str] = ()
    threats: Sequence[str] = ()
    is_full: bool = False  # every classifier, order 0, the abstentions and the regimes
    member_gaps: bool = False  # the table of Petrov et al. that needs the records
    by_class: bool = False
    baseline: str = ""
    confidence: float | None = None  # None leaves the intervals out of the short table only

    def __post_init__(self) -> None:
        for radius in (*self.radii, *self.linf_radii):
            if not 0 <= radius < 1e15:
                raise InputError(f"A radius must be finite and at least 0, not {radius}.")

    @property
    def level(self) -> float:
        return _USUAL_CONFIDENCE if self.confidence is None else self.confidence

    def classifiers_of(self, source: Source) -> list[str]:
        """A source that has none of the chosen ones, as a log has not, keeps its main one."""
        asked = dict.fromkeys(source.renamed.get(name, name) for name in self.classifiers)
        chosen = [name for name in asked if name in source.rows]
        return chosen or (list(source.rows) if self.is_full and not asked else [source.main])

    def curves_of(self, source: Source) -> list[Curve]:
        threats = dict.fromkeys(self.threats or (curve.threat for curve in source.curves))
        found = (source.curve(name, threat) for name in self.classifiers_of(source) for threat in threats)
        return [curve for curve in found if curve]

    def check(self, sources: Sequence[Source]) -> None:
        """Refuse a name that no source has."""
        shown = [name for source in sources for name in source.rows if name]
        stored = [old for source in sources for old, new in source.renamed.items() if new in source.rows]
        _check_known("classifier", [name for name in self.classifiers if name not in stored], shown)
        _check_known("threat", self.threats, [curve.threat for source in sources for curve in source.curves])


@dataclass(frozen=True)
class Scale:
    """The curves that can share a table's columns."""

    curves: list[tuple[Source, Curve]]
    radii: Sequence[float]  # in the curves' own norm
    l2_radii: Sequence[float]  # the ℓ2 radius that each stands for
    against: str = ""  # for the title


def scales_of(sources: Sequence[Source], view: View) -> list[Scale]:
    """ℓ1 and ℓ2 first. ℓ∞ has tables of its own, at the radii for ℓ2 over the root of the dimension."""
    plain: list[tuple[Source, Curve]] = []
    cubes: dict[float, list[tuple[Source, Curve]]] = defaultdict(list)
    for source in sources:
        for curve in view.curves_of(source):
            (cubes[curve.scale] if curve.threat.startswith("linf") else plain).append((source, curve))
    scaled = [entry for scale, curves in cubes.items() if scale != 1 for entry in curves]
    radii = view.radii or _targets(sources) or _round_steps(plain + scaled)
    scales = [Scale(plain, radii, radii)] if plain else []
    for scale, curves in cubes.items():
        against = f" against {' and '.join(dict.fromkeys(curve.threat for _, curve in curves))}"
        if view.linf_radii:
            scales.append(Scale(curves, view.linf_radii, [r / scale for r in view.linf_radii], against))
        elif scale != 1:
            own = [float(floor_text(radius * scale, radius_decimals(scale) - 1)) for radius in radii]
            scales.append(Scale(curves, own, radii, against))
        else:  # the dimension is unknown, so radii that were meant for another norm are of no use
            own = list(view.radii) if view.radii and not plain + scaled else _round_steps(curves)
            scales.append(Scale(curves, own, own, against))
    return scales


def _targets(sources: Sequence[Source]) -> list[float]:
    return sorted({radius for source in sources if source.stops_early for radius in source.targets})


def _round_steps(curves: Sequence[tuple[Source, Curve]]) -> list[float]:
    """From 0 over the range of the radii. They suit the median source, where σ differs."""
    reach: dict[Source, float] = defaultdict(float)
    for source, curve in curves:
        reach[source] = max(reach[source], curve.credit.max() / curve.scale)
    largest = max(reach.values(), default=0)
    if not largest:
        return [0.0]
    least = (float(np.median(list(reach.values()))) or largest) / _STEPS
    power = math.floor(math.log10(least))
    step = next(step for step in (float(f"{m}e{power}") for m in (1, 2.5, 5, 10)) if step >= least)
    return [float(f"{k * step:.6g}") for k in range(_STEPS + 1) if k * step <= largest]


def _check_known(kind: str, asked: Iterable[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            choices = ", ".join(dict.fromkeys(known)) or "none that has a name"
            raise InputError(f"No source has the {kind} {name!r}. They have {choices}.")
