"""Did it help? Differences on the same inputs, whose intervals are far narrower than those of each side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats, Integers
from certens.reports.ensembles import why
from certens.reports.formats import Row, Sheet
from certens.reports.labels import Labels, listed
from certens.reports.measures import ACCURACY, AVERAGE_RADIUS, Measure, mean_of, radius_decimals
from certens.reports.sources import Curve, Source, same_data
from certens.reports.view import Scale, View

_AHEAD, _BEHIND, _UNCLEAR = "ahead of", "behind", "not clearly apart from"


@dataclass(frozen=True)
class Pair:
    """One curve and the one that it is measured against, on the inputs that they share."""

    source: Source
    curve: Curve
    other: Source
    against: Curve

    @property
    def name(self) -> str:
        """Of the side that is subtracted."""
        return self.against.classifier if self.other is self.source else self.other.name

    @cached_property
    def rows(self) -> tuple[Integers, Integers]:
        """Where each side has the shared inputs."""
        sides = (self.source, self.curve), (self.other, self.against)
        first, second = (_index(source, curve) for source, curve in sides)
        _, here, there = np.intersect1d(first, second, assume_unique=True, return_indices=True)
        if not len(here) or not same_data(self.source, self.other):
            cause = "they give the same idx different labels" if len(here) else "they share no idx"
            raise InputError(
                f"{self.source.name} cannot be paired with {self.other.name}: {cause}.\n"
                "Compare runs and logs of the same inputs."
            )
        return here, there

    def differences(self, scale: Scale, confidence: float) -> list[Measure]:
        """In the accuracy at each radius, and then in the average radius."""
        curves, measures = (self.curve, self.against), []
        for radius, meant in zip(scale.radii, scale.unrounded, strict=True):
            first, second = (each.correct & (each.radius >= radius) for each in curves)
            found = self._difference(ACCURACY, first.astype(float), second.astype(float), confidence)
            bound = "≈" if any(each.falls_short(meant) for each in curves) else ""
            measures.append(replace(found, radius=radius, bound=bound))
        found = self._difference(AVERAGE_RADIUS, self.curve.credit, self.against.credit, confidence)
        bound = "≈" if any(each.is_lower_bound for each in curves) else ""
        decimals = radius_decimals(max(each.scale for each in curves))
        return [*measures, replace(found, bound=bound, decimals=decimals, heading="ACR")]

    def _difference(self, statistic: str, first: Floats, second: Floats, confidence: float) -> Measure:
        here, there = self.rows
        mean, interval = mean_of(first[here] - second[there], confidence)
        return Measure(f"difference in {statistic}", mean, interval, is_difference=True)


def member_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """Each ensemble that is shown against each of its members: for the first threat, unless in full."""
    sheets: list[Sheet] = []
    for scale in scales:
        contests = [
            [Pair(source, curve, source, rival) for rival in rivals]
            for source, curve in scale.curves
            if curve.classifier in source.ensembles and (view.is_full or _is_first(source, curve, view))
            if (rivals := [c for name in source.members if (c := source.curve(name, curve.threat))])
        ]
        if not contests:
            continue
        findings = [
            f"{_verdict(labels, pairs, scale, view)} {why(first.source, first.curve.classifier)}".strip()
            for pairs in contests
            if _is_first((first := pairs[0]).source, first.curve, view)
        ]
        if not view.is_full and len({tuple(pair.name for pair in pairs) for pairs in contests}) == 1:
            rows = _member_columns(labels, contests, scale, view)
            caption = (
                f"The ensemble's {_called(rows[0].measures[0])} less each member's. {_intervals(view, rows)}"
            )
        else:
            rows = [_row(labels, pair, scale, view) for pairs in contests for pair in pairs]
            caption = f"The ensemble's accuracy (%) and ACR less each member's. {_intervals(view, rows)}"
        sheets.append(Sheet(f"Did ensembling help{scale.against}?", rows, caption.strip(), findings))
    return sheets


def baseline_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """Every row of the accuracy table against the baseline, on the threats that it has."""
    sheets = []
    for scale in scales:
        found = (_with_baseline(source, curve, labels.sources, view) for source, curve in scale.curves)
        if pairs := [pair for pair in found if pair]:
            rows = [_row(labels, pair, scale, view) for pair in pairs]
            firsts: dict[tuple[Source, str], Pair] = {}
            for pair in sorted(pairs, key=lambda pair: not (pair.curve.targets or pair.against.targets)):
                firsts.setdefault((pair.source, pair.curve.classifier), pair)
            findings = [_verdict(labels, [pair], scale, view) for pair in firsts.values()]
            caption = f"Accuracy (%) and ACR less the baseline's, on shared inputs. {_intervals(view, rows)}"
            sheets.append(Sheet(f"Gain over the baseline{scale.against}", rows, caption.strip(), findings))
    if not sheets:
        raise InputError(
            f"Nothing can be compared with {view.baseline}. Name another source with one of its threats, "
            "and with one of its σ if it is a sweep."
        )
    return sheets


def _with_baseline(source: Source, curve: Curve, sources: Sequence[Source], view: View) -> Pair | None:
    """The baseline is a source, the run of a sweep that has the same σ, or a classifier of the same run."""
    if named := [other for other in sources if view.baseline in (other.name, other.sweep)]:
        is_sweep = named[0].sweep == view.baseline
        other = next((each for each in named if not is_sweep or each.sigma == source.sigma), None)
        if not other or source in named:
            return None
        has_namesake = curve.classifier != source.main and curve.classifier in other.rows
        against = other.curve(curve.classifier if has_namesake else other.main, curve.threat)
        return Pair(source, curve, other, against) if against else None
    if not any(view.baseline in (*each.rows, *each.renamed) for each in sources):
        known = dict.fromkeys(
            name for each in sources for name in (each.sweep, each.name, *each.rows) if name
        )
        raise InputError(f"The baseline {view.baseline!r} is no file, and none of {', '.join(known)}.")
    against = source.curve(source.renamed.get(view.baseline, view.baseline), curve.threat)
    return Pair(source, curve, source, against) if against and against is not curve else None


def _index(source: Source, curve: Curve) -> Integers:
    index = source.rows[curve.classifier].get("idx")
    if index is None or (not source.run and len(np.unique(index)) < len(index)):
        cause = "has no column idx" if index is None else "repeats an idx"
        raise InputError(f"{source.name} {cause}, so its rows cannot be paired. Give each input one row.")
    return index


def _is_first(source: Source, curve: Curve, view: View) -> bool:
    """Whether a verdict is for this threat: the first one, or the first that has targets."""
    return curve.threat == min(view.curves_of(source), key=lambda each: not each.targets).threat


def _row(labels: Labels, pair: Pair, scale: Scale, view: View) -> Row:
    more = {"classifier": pair.curve.classifier, "threat": pair.curve.threat, "against": pair.name}
    if pair.other is not pair.source:
        more["inputs"] = str(len(pair.rows[0]))
        if pair.other.ensembles:
            more["against"] += f", {pair.against.classifier}"
    return labels.row(pair.source, pair.differences(scale, view.level), **more)


def _member_columns(
    labels: Labels, contests: Sequence[Sequence[Pair]], scale: Scale, view: View
) -> list[Row]:
    """One figure for each member: the last that is exact throughout, which is the ACR for a fixed n."""
    found = {pair: pair.differences(scale, view.level) for pairs in contests for pair in pairs}
    columns = zip(*found.values(), strict=True)
    last = max((j for j, column in enumerate(columns) if not any(each.bound for each in column)), default=-1)
    rows = []
    for pairs in contests:
        measures = [replace(found[pair][last], heading=f"less {pair.name}") for pair in pairs]
        source, curve = pairs[0].source, pairs[0].curve
        rows.append(labels.row(source, measures, classifier=curve.classifier, threat=curve.threat))
    return rows


def _called(measure: Measure) -> str:
    return "ACR" if measure.radius is None else f"accuracy (%) at {measure.radius:g}"


def _intervals(view: View, rows: Sequence[Row]) -> str:
    text = f"± is the {100 * view.level:g}% interval of Student's paired test." if view.level else ""
    if any(measure.bound for row in rows for measure in row.measures):
        text += " ≈ marks a difference of lower bounds, which bounds nothing."
    return text.strip()


def _verdict(labels: Labels, pairs: Sequence[Pair], scale: Scale, view: View) -> str:
    """By the average radius or, if that is only a bound, by the accuracy at the largest decided radius."""
    source, curve, other = pairs[0].source, pairs[0].curve, pairs[0].other
    subject = f"{labels.place(source)}{curve.classifier}" if curve.classifier else source.name
    if source.alpha and other.alpha and source.alpha != other.alpha:
        return (
            f"{subject} has α = {source.alpha:g} and {other.name} {other.alpha:g}, so neither is the better."
        )
    found: dict[str, list[str]] = {_AHEAD: [], _BEHIND: [], _UNCLEAR: []}
    for pair in pairs:
        exact = [each for each in pair.differences(scale, view.level or View().level) if not each.bound]
        if not exact:
            return f"{subject} gets no verdict, as these figures are only lower bounds."
        low, high = exact[-1].interval or (0, 0)
        found[_AHEAD if low > 0 else _BEHIND if high < 0 else _UNCLEAR].append(pair.name)
    outcome = ", and ".join(f"{verdict} {listed(names)}" for verdict, names in found.items() if names)
    return f"{subject} is {outcome} in {curve.threat} {_called(exact[-1])}."
