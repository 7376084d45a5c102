"""The tables of certified accuracy: the short one, the full one with the best of its rows, and by class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from certens.errors import InputError
from certens.reports.formats import Row, Sheet
from certens.reports.labels import Labels
from certens.reports.measures import ACCURACY, Measure, average_radius, certified, share, share_of
from certens.reports.sources import EXACT, Curve, Source, contests, groups, same_inputs
from certens.reports.view import Entry, Scale, View

_SHARES = "Shares of all the inputs, abstentions included. ACR is the average certified radius."
_COUNTS = "The radius in l0 is a count: how many of an input's values may be replaced outright."
_BEST = (
    "At each radius, the highest of the given runs and logs that have the same α, or are exact: the best "
    "over σ, if they differ only in σ. It is chosen on the test inputs, and is no single classifier's."
)


def short_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """A row for each threat, source and chosen classifier, with the best of each column in bold."""
    rivals, sheets = contests(labels.sources), []
    for scale in scales:
        threats = list(dict.fromkeys(curve.threat for _, curve in scale.curves))
        entries = sorted(scale.curves, key=lambda entry: threats.index(entry[1].threat))
        table = [_measures(curve, scale, view.confidence or 0) for source, curve in entries]
        table = _best_in_bold(table, _rival_rows(entries, rivals))
        rows = [
            labels.row(source, measures, classifier=curve.classifier, threat=curve.threat)
            for (source, curve), measures in zip(entries, table, strict=True)
        ]
        caption = _caption(scale, view.confidence or 0)
        if any(measure.is_bold for measures in table for measure in measures):
            among = " among rows with the same α and data" if len(rivals) > 1 else ""
            caption += f" Bold is the best for a threat{among}."
            if among and any(source.alpha == 0 for source, _ in entries):
                caption += " An exact row competes at every α."
        sheets.append(Sheet(f"Certified accuracy{scale.against}{labels.on_inputs} (%)", rows, caption))
    return sheets


def full_sheets(labels: Labels, scales: Sequence[Scale], view: View) -> list[Sheet]:
    """Every row with its intervals and abstentions, beside order 0 from the same samples."""
    sheets = []
    for scale in scales:
        entries = [
            (source, curve, order, [*_measures(curve, scale, view.level), _abstained(source, curve)])
            for source, curve, order in _beside_zeroth(scale.curves)
        ]
        rows = [
            labels.row(source, measures, classifier=curve.classifier, threat=curve.threat, order=order)
            for source, curve, order, measures in entries
        ]
        sheets.append(Sheet(f"Certified accuracy{scale.against} (%)", rows, _caption(scale, view.level)))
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
                _measures(part, scale, view.confidence or 0),
                classifier=curve.classifier,
                threat=curve.threat,
                **{"class": str(label), "inputs": str(len(part.radius))},
            )
            for source, curve in scale.curves
            for label, part in _by_class(source, curve).items()
        ]
        caption = _caption(scale, view.confidence or 0).replace("all the inputs", "the class's inputs")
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


def _caption(scale: Scale, confidence: float) -> str:
    sentences = [_SHARES]
    if scale.is_count:
        sentences.append(_COUNTS)
    if confidence:
        sentences.append(
            f"± covers the {100 * confidence:g}% confidence interval for the sampling of test inputs."
        )
    return " ".join(sentences)


def _beside_zeroth(curves: Sequence[Entry]) -> list[tuple[Source, Curve, str]]:
    """Each curve and its order. One of zeroth order goes ahead of those that it is the same for."""
    found, shown = [], set()
    for source, curve in curves:
        order = "" if source.order is None else str(source.order)
        if curve.zeroth is not None:
            if source.order == 0:
                order += ", two-sided"
            if (key := (source, curve.classifier, round(curve.scale, 7))) not in shown:
                shown.add(key)
                threat = curve.threat
                if curve.scale == 1 and curve.norm != "linf":
                    threat = source.noises[curve.classifier][0].norm if source.noises else "l2"
                found.append((source, replace(curve.at_order_zero(), threat=threat), "0"))
        found.append((source, curve, order))
    return found


def _measures(curve: Curve, scale: Scale, confidence: float) -> list[Measure]:
    """The accuracy at each radius, and then the average radius."""
    counts, total = certified(curve, scale.radii).tolist(), len(curve.radius)
    measures = []
    for count, radius, meant in zip(counts, scale.radii, scale.unrounded, strict=True):
        bound = "≥" if curve.falls_short(meant) else ""
        measures.append(replace(share(ACCURACY, count, total, confidence), radius=radius, bound=bound))
    bound = "≥" if curve.is_lower_bound else ""
    return [*measures, replace(average_radius(curve, confidence), bound=bound)]


def _abstained(source: Source, curve: Curve) -> Measure:
    abstains = source.rows[curve.classifier].get("predict", np.where(curve.radius > 0, 0, -1)) < 0
    return replace(share_of("abstained", abstains), bound="≤" if curve.is_lower_bound else "")


def _rival_rows(entries: Sequence[Entry], rivals: Sequence[Sequence[Source]]) -> list[list[int]]:
    """The places of the rows that compete: for each threat, those of each group of `rivals`."""
    return [
        [j for j, (source, curve) in enumerate(entries) if source in group and curve.threat == threat]
        for group in rivals
        for threat in {curve.threat for _, curve in entries}
    ]


def _best_in_bold(table: list[list[Measure]], rival_rows: Sequence[Sequence[int]]) -> list[list[Measure]]:
    """Where all rivals draw, none wins."""
    values = np.array([[measure.value for measure in measures] for measures in table])
    wins = np.zeros(values.shape, bool)
    for rows in filter(None, rival_rows):
        own = values[rows]
        wins[rows] |= (own == own.max(0)) & (own > own.min(0))
    return [
        [replace(measure, is_bold=bool(won)) for measure, won in zip(measures, marks, strict=True)]
        for measures, marks in zip(table, wins, strict=True)
    ]


def _best(entries: list[tuple[Source, Curve, str, list[Measure]]]) -> list[Row]:
    """For each data set, α and threat, over the sources' main classifiers, and over the others by name."""
    rivals: dict[tuple[int, str, str], dict[Source, tuple[str, list[Measure]]]] = defaultdict(dict)
    for number, contest in enumerate(contests(list(dict.fromkeys(entry[0] for entry in entries)))):
        for source, curve, order, measures in entries:
            # The row of zeroth order is for comparison only.
            if source in contest and (curve.zeroth is None or order != "0"):
                role = "" if curve.classifier == source.main else curve.classifier
                rivals[number, role, curve.threat][source] = curve.classifier, measures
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
                winner = source.name if top.value > 0 else ""
                measures.append(replace(top, interval=None, bound=bound, best=winner))
        labels = {
            "source": f"best of {len(group)}",
            "inputs": str(len(next(iter(group))))
            if len(groups(list(group), same_inputs)) == 1
            else "different",
            "classifier": " or ".join(dict.fromkeys(name for name, _ in group.values() if name)),
        }
        alpha = next((source.alpha_text() for source in group if source.alpha != 0), EXACT)
        rows.append(Row(labels | {"threat": threat}, measures, {"α": alpha}))
    return rows
