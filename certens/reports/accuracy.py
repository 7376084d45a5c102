"""The tables of certified accuracy: runs and logs side by side, and the best of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from certens.reports.formats import Row, Sheet
from certens.reports.measures import (
    ACCURACY,
    Measure,
    average_radius,
    certified,
    floor_text,
    radius_decimals,
    share,
    share_of,
)
from certens.reports.sources import Curve, Source, same_data, same_inputs

_STEPS = 6
_BEST = (
    "At each radius, the highest of the given runs and logs: the best over σ, if they differ only in σ. "
    "It is chosen on the test inputs, and is no single classifier's."
)


def default_radii(sources: Sequence[Source]) -> list[float]:
    """The targets of the runs that stopped early, or else round steps over the range of the radii."""
    if targets := {radius for source in sources if source.stops_early for radius in source.targets}:
        return sorted(targets)
    largest = [max((c.radius * c.correct).max() / c.scale for c in source.curves) for source in sources]
    if not max(largest):
        return [0.0]
    least = (float(np.median(largest)) or max(largest)) / _STEPS
    power = math.floor(math.log10(least))
    step = next(step for step in (float(f"{m}e{power}") for m in (1, 2.5, 5, 10)) if step >= least)
    return [float(f"{k * step:.6g}") for k in range(_STEPS + 1) if k * step <= max(largest)]


def source_labels(sources: Sequence[Source]) -> dict[Source, dict[str, str]]:
    """What starts each row. If the sources cover different inputs, a letter tells each set of them."""
    sets, labels = _groups(sources, same_inputs), {}
    for source in sources:
        place = next(j for j, group in enumerate(sets) if source in group)
        letter = f" ({chr(ord('A') + place % 26) * (1 + place // 26)})" * (len(sets) > 1)
        sigma = "" if source.sigma is None else f"{source.sigma:g}"
        labels[source] = {"source": source.name, "σ": sigma, "inputs": _inputs(source) + letter}
    return labels


def notes(sources: Sequence[Source]) -> list[str]:
    """Whatever keeps the figures from being compared at face value."""
    found = []
    if len(_groups(sources, same_inputs)) > 1:
        found.append("These cover different inputs. Only rows with the same letter cover the same ones.")
    for source in sources:
        own = list(source.notes)
        if source.stops_early:
            targets = ", ".join(f"{radius:g}" for radius in source.targets)
            own.append(
                "It stopped early, so the figures marked ≥ are lower bounds: the average radius, and the "
                f"accuracy at {f'any radius but {targets}' if targets else 'every radius'}."
            )
        found += [f"About {source.name}: {' '.join(own)}"] if own else []
    return found


def accuracy_sheets(
    sources: Sequence[Source], radii: Sequence[float], linf_radii: Sequence[float], confidence: float
) -> list[Sheet]:
    """ℓ∞ has tables of its own: at `linf_radii`, or else at `radii` over the root of the dimension."""
    labels, sheets = source_labels(sources), []
    by_scale: dict[float | None, list[tuple[Source, Curve]]] = defaultdict(list)
    for source in sources:
        for curve in source.curves:
            by_scale[curve.scale if curve.threat.startswith("linf") else None].append((source, curve))
    for scale, curves in sorted(by_scale.items(), key=lambda item: item[0] is not None):
        if scale and linf_radii:
            asked = [(radius, radius / scale) for radius in linf_radii]
        else:
            decimals = radius_decimals(scale or 1) - 1
            asked = [(float(floor_text(r * scale, decimals)) if scale else r, r) for r in radii]
        entries = [
            (source, curve, order, _measures(source, curve, asked, confidence))
            for source, curve, order in _beside_zeroth(curves)
        ]
        rows = [
            Row(labels[source] | {"classifier": c.classifier, "threat": c.threat, "order": order}, measures)
            for source, c, order, measures in entries
        ]
        against = " against linf" * bool(scale)
        caption = _caption(confidence, scaled=scale not in (None, 1) and not linf_radii)
        sheets.append(Sheet(f"Certified accuracy{against} (%)", rows, caption))
        if best := _best(entries):
            sheets.append(Sheet(f"Best certified accuracy{against} (%)", best, _BEST))
    return sheets


def _inputs(source: Source) -> str:
    coverage = source.coverage
    if not coverage or coverage.is_complete:
        return str(len(source))
    return (
        f"{len(source)}, incomplete"
        if coverage.unrequested
        else f"{len(source)} of {len(coverage.requested)}"
    )


def _caption(confidence: float, scaled: bool) -> str:
    caption = "Shares of all the inputs, abstentions included."
    if confidence:
        caption += f" ± covers the {100 * confidence:g}% confidence interval for the sampling of test inputs."
    return caption + " The radii are those for l2, scaled to the dimension." * scaled


def _beside_zeroth(curves: list[tuple[Source, Curve]]) -> list[tuple[Source, Curve, str]]:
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


def _measures(
    source: Source, curve: Curve, asked: list[tuple[float, float]], confidence: float
) -> list[Measure]:
    """`asked` pairs each radius in the curve's own norm with the ℓ2 radius that it stands for."""
    counts, total = certified(curve, [radius for radius, _ in asked]).tolist(), len(curve.radius)
    measures = [
        replace(share(ACCURACY, count, total, confidence), radius=radius, bound="≥" * source.falls_short(l2))
        for count, (radius, l2) in zip(counts, asked, strict=True)
    ]
    measures.append(replace(average_radius(curve, confidence), bound="≥" * source.is_lower_bound))
    abstains = source.rows[curve.classifier].get("predict", np.where(curve.radius > 0, 0, -1)) < 0
    return [*measures, replace(share_of("abstained", abstains), bound="≤" * source.is_lower_bound)]


def _best(entries: list[tuple[Source, Curve, str, list[Measure]]]) -> list[Row]:
    """For each data set and threat, over the sources' main classifiers, and over the others by name."""
    families = _groups(list(dict.fromkeys(entry[0] for entry in entries)), same_data)
    rivals: dict[tuple[int, str, str], dict[Source, tuple[str, list[Measure]]]] = defaultdict(dict)
    for source, curve, order, measures in entries:
        if curve.zeroth is None or order != "0":  # the row of zeroth order is for comparison only
            family = next(j for j, group in enumerate(families) if source in group)
            role = "" if curve.classifier == source.main else curve.classifier
            rivals[family, role, curve.threat][source] = curve.classifier, measures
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
            if len(_groups(list(group), same_inputs)) == 1
            else "different",
            "classifier": " or ".join(dict.fromkeys(name for name, _ in group.values() if name)),
        }
        rows.append(Row(labels | {"threat": threat}, measures))
    return rows


def _groups(sources: Sequence[Source], alike: Callable[[Source, Source], bool]) -> list[list[Source]]:
    groups: list[list[Source]] = []
    for source in sources:
        if home := next((group for group in groups if all(alike(source, other) for other in group)), None):
            home.append(source)
        else:
            groups.append([source])
    return groups
