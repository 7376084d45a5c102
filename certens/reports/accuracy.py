"""The tables of certified accuracy: the short one, the full one with the best of its rows, and by class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from certens.errors import InputError
from certens.reports.formats import Row, Sheet
from certens.reports.labels import Labels
from certens.reports.measures import ACCURACY, Measure, average_radius, certified, share, share_of
from certens.reports.sources import Curve, Source, contests, groups, same_inputs
from certens.reports.view import Scale, View

_SHARES = "Shares of all the inputs, abstentions included. ACR is the average certified radius."
_BEST = (
    "At each radius, the highest of the given runs and logs that have the same α: the best over σ, if they "
    "differ only in σ. It is chosen on the test inputs, and is no single classifier's."
)


def short_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """A row for each threat, source and chosen classifier, with the best of each column in bold."""
    contest, sheets = contests(labels.sources), []
    for scale in scales:
        threats = list(dict.fromkeys(curve.threat for _, curve in scale.curves))
        entries = sorted(scale.curves, key=lambda entry: threats.index(entry[1].threat))
        table = [_measures(source, curve, scale, view.confidence or 0) for source, curve in entries]
        table = _best_in_bold(table, [(contest[source], curve.threat) for source, curve in entries])
        rows = [
            labels.row(source, measures, classifier=curve.classifier, threat=curve.threat)
            for (source, curve), measures in zip(entries, table, strict=True)
        ]
        caption = _caption(view.confidence or 0)
        if any(measure.is_bold for measures in table for measure in measures):
            rivals = " among rows with the same α and data" if len(set(contest.values())) > 1 else ""
            caption += f" Bold is the best for a threat{rivals}."
        sheets.append(Sheet(f"Certified accuracy{scale.against}{labels.on_inputs} (%)", rows, caption))
    return sheets


def full_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """Every row with its intervals and abstentions, beside order 0 from the same samples."""
    sheets = []
    for scale in scales:
        entries = [
            (source, curve, order, [*_measures(source, curve, scale, view.level), _abstained(source, curve)])
            for source, curve, order in _beside_zeroth(scale.curves)
        ]
        rows = [
            labels.row(source, measures, classifier=curve.classifier, threat=curve.threat, order=order)
            for source, curve, order, measures in entries
        ]
        sheets.append(Sheet(f"Certified accuracy{scale.against} (%)", rows, _caption(view.level)))
        if best := _best(entries):
            sheets.append(Sheet(f"Best certified accuracy{scale.against} (%)", best, _BEST))
    return sheets


def class_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """The rows of the accuracy table, for the inputs of each label."""
    sheets = []
    for scale in scales:
        rows = [
            labels.row(
                source,
                _measures(source, part, scale, view.confidence or 0),
                classifier=curve.classifier,
                threat=curve.threat,
                **{"class": str(label), "inputs": str(len(part.radius))},
            )
            for source, curve in scale.curves
            for label, part in _by_class(source, curve).items()
        ]
        caption = _caption(view.confidence or 0).replace("all the inputs", "the class's inputs")
        sheets.append(Sheet(f"Certified accuracy{scale.against} by class (%)", rows, caption))
    return sheets


def _by_class(source: Source, curve: Curve) -> dict[int, Curve]:
    label = source.rows[curve.classifier].get("label")
    if label is None:
        raise InputError(f"{source.name} has no column label, so it has no table by class.")
    order = np.argsort(label, kind="stable")
    classes, starts = np.unique(label[order], return_index=True)
    return {
        int(each): replace(curve, radius=curve.radius[own], correct=curve.correct[own], zeroth=None)
        for each, own in zip(classes, np.split(order, starts[1:]), strict=True)
    }


def _caption(confidence: float) -> str:
    if not confidence:
        return _SHARES
    return (
        f"{_SHARES} ± covers the {100 * confidence:g}% confidence interval for the sampling of test inputs."
    )


def _beside_zeroth(curves: Sequence[tuple[Source, Curve]]) -> list[tuple[Source, Curve, str]]:
    """Each curve and its order, with one of zeroth order ahead of each classifier's."""
    found, shown = [], set()
    for source, curve in curves:
        if curve.zeroth is not None and (source, curve.classifier) not in shown:
            shown.add((source, curve.classifier))
            threat = curve.threat if curve.threat.startswith("linf") else "l2"
            found.append((source, replace(curve, threat=threat, radius=curve.zeroth), "0"))
        two_sided = ", two-sided" * (source.order == 0 and curve.zeroth is not None)
        found.append((source, curve, "" if source.order is None else f"{source.order}{two_sided}"))
    return found


def _measures(source: Source, curve: Curve, scale: Scale, confidence: float) -> list[Measure]:
    """The accuracy at each radius, and then the average radius."""
    counts, total = certified(curve, scale.radii).tolist(), len(curve.radius)
    measures = [
        replace(share(ACCURACY, count, total, confidence), radius=radius, bound="≥" * source.falls_short(l2))
        for count, radius, l2 in zip(counts, scale.radii, scale.l2_radii, strict=True)
    ]
    return [*measures, replace(average_radius(curve, confidence), bound="≥" * source.is_lower_bound)]


def _abstained(source: Source, curve: Curve) -> Measure:
    abstains = source.rows[curve.classifier].get("predict", np.where(curve.radius > 0, 0, -1)) < 0
    return replace(share_of("abstained", abstains), bound="≤" * source.is_lower_bound)


def _best_in_bold(table: list[list[Measure]], contest: Sequence[object]) -> list[list[Measure]]:
    """Rows with the same `contest` compete. Where they all draw, none wins."""
    marked = []
    for measures, own in zip(table, contest, strict=True):
        rivals = [row for row, other in zip(table, contest, strict=True) if other == own]
        columns = ([each.value for each in column] for column in zip(*rivals, strict=True))
        marked.append(
            [
                replace(measure, is_bold=min(values) < measure.value == max(values))
                for measure, values in zip(measures, columns, strict=True)
            ]
        )
    return marked


def _best(entries: list[tuple[Source, Curve, str, list[Measure]]]) -> list[Row]:
    """For each data set, α and threat, over the sources' main classifiers, and over the others by name."""
    contest = contests(list(dict.fromkeys(entry[0] for entry in entries)))
    rivals: dict[tuple[int, str, str], dict[Source, tuple[str, list[Measure]]]] = defaultdict(dict)
    for source, curve, order, measures in entries:
        if curve.zeroth is None or order != "0":  # the row of zeroth order is for comparison only
            role = "" if curve.classifier == source.main else curve.classifier
            rivals[contest[source], role, curve.threat][source] = curve.classifier, measures
    rows = []
    for (*_, threat), group in rivals.items():
        if len(group) < 2:
            continue
        measures = []
        for column in zip(*(own for _, own in group.values()), strict=True):
            if column[0].statistic == ACCURACY:
                source, top = max(zip(group, column, strict=True), key=lambda pair: pair[1].value)
                bound = max(each.bound for each in column)
                # The interval of the winner is no interval for a maximum.
                measures.append(replace(top, interval=None, bound=bound, best=source.name * (top.value > 0)))
        labels = {
            "source": f"best of {len(group)}",
            "inputs": str(len(next(iter(group))))
            if len(groups(list(group), same_inputs)) == 1
            else "different",
            "classifier": " or ".join(dict.fromkeys(name for name, _ in group.values() if name)),
        }
        alpha = next(iter(group)).alpha
        rows.append(Row(labels | {"threat": threat}, measures, {"α": f"{alpha:g}" if alpha else ""}))
    return rows
