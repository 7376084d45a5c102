"""What a report shows of its sources: which classifiers, against which threats, at which radii."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from certens.errors import InputError
from certens.reports.measures import floor_text, radius_decimals
from certens.reports.sources import Curve, Source

Entry = tuple[Source, Curve]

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

    def threats_of(self, source: Source) -> list[str]:
        """Under a noise for ℓ1 the other norms get very little, so they are shown on request."""
        curves = source.curves
        if source.has_l1_noise and not self.is_full:
            curves = [c for c in curves if c.norm in ("l1", "l0") or c.threat in source.targets] or curves
        return list(dict.fromkeys(self.threats or (curve.threat for curve in curves)))

    def curves_of(self, source: Source) -> list[Curve]:
        threats = self.threats_of(source)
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

    curves: list[Entry]
    radii: Sequence[float]  # in the curves' own norm
    unrounded: Sequence[float]  # the radius that each stands for
    against: str = ""  # for the title

    @property
    def is_count(self) -> bool:
        return self.curves[0][1].norm == "l0"


def scales_of(sources: Sequence[Source], view: View) -> list[Scale]:
    """ℓ1 and ℓ2 first. Then a table for each smaller scale, such as ℓ∞'s, and one for the counts of ℓ0."""
    entries = [(source, curve) for source in sources for curve in view.curves_of(source)]
    if any(source.has_l1_noise for source in sources) and not view.threats:
        entries.sort(key=lambda entry: entry[1].norm != "l1")
    large = {curve.threat for _, curve in entries if curve.norm in ("l1", "l2") and curve.scale > 0.999}
    plain = [entry for entry in entries if entry[1].threat in large]
    counts = [entry for entry in entries if entry[1].norm == "l0"]
    small: dict[tuple[str, int | None], list[Entry]] = defaultdict(list)
    for source, curve in entries:
        if curve.threat not in large and curve.norm != "l0":
            small[curve.norm, curve.dimension].append((source, curve))
    scaled = [entry for (_, dimension), curves in small.items() if dimension for entry in curves]

    targets = _at_targets(plain)
    radii = view.radii or targets.unrounded or _round_steps(plain + scaled)
    scales = []
    if plain:
        scales.append(targets if targets.radii and not view.radii else Scale(plain, radii, radii))
    for (norm, dimension), curves in small.items():
        given = view.linf_radii if norm == "linf" else ()
        if view.radii and not plain and (norm == "l2" or not scaled):  # no other norm can be meant
            given = given or view.radii
        scales.append(_small_scale(curves, given, radii if dimension else (), has_radii=bool(view.radii)))
    if counts:
        asked = view.radii if len(counts) == len(entries) else ()
        whole = sorted({float(math.ceil(r)) for r in asked or _round_steps(counts, least_step=1)})
        scales.append(Scale(counts, whole, whole, _against(counts)))
    return scales


def _small_scale(
    curves: list[Entry], given: Sequence[float], plain: Sequence[float], *, has_radii: bool
) -> Scale:
    """At the radii that were given for it, at its targets, at the `plain` ones scaled, or at round steps."""
    against, scale = _against(curves), max(curve.scale for _, curve in curves)
    if given:
        return Scale(curves, given, given, against)
    if not has_radii and (targets := _at_targets(curves)).radii:
        return replace(targets, against=against)
    if plain:
        unrounded = [radius * scale for radius in plain]
        return Scale(curves, [_shortened(radius, scale) for radius in unrounded], unrounded, against)
    steps = _round_steps(curves)
    return Scale(curves, steps, steps, against)


def _at_targets(curves: list[Entry]) -> Scale:
    """A target that was given keeps its digits. One that follows from another's is rounded down."""
    found: dict[float, float] = {}
    for source, curve in curves:
        for target in curve.targets:
            is_given = any(target in own for own in source.targets.values())
            found.setdefault(target if is_given else _shortened(target * (1 + 1e-8), curve.scale), target)
    return Scale(curves, sorted(found), [found[radius] for radius in sorted(found)])


def _shortened(radius: float, scale: float) -> float:
    return float(floor_text(radius, radius_decimals(scale) - 1))


def _against(curves: Sequence[Entry]) -> str:
    return f" against {' and '.join(dict.fromkeys(curve.threat for _, curve in curves))}"


def _round_steps(curves: Sequence[Entry], least_step: float = 0) -> list[float]:
    """From 0 over the range of the radii. They suit the median source, where σ differs."""
    reach: dict[Source, float] = defaultdict(float)
    for source, curve in curves:
        reach[source] = max(reach[source], curve.credit.max() / min(curve.scale, 1))
    largest = max(reach.values(), default=0)
    if not largest:
        return [0.0]
    least = max((float(np.median(list(reach.values()))) or largest) / _STEPS, least_step)
    power = math.floor(math.log10(least))
    step = next(step for step in (float(f"{m}e{power}") for m in (1, 2.5, 5, 10)) if step >= least)
    return [float(f"{k * step:.6g}") for k in range(_STEPS + 1) if k * step <= largest]


def _check_known(kind: str, asked: Iterable[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            choices = ", ".join(dict.fromkeys(known)) or "none that has a name"
            raise InputError(f"No source has the {kind} {name!r}. They have {choices}.")
