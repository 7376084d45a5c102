"""The short tables that end `certens certify` and `certens solve`."""

from collections.abc import Sequence
from dataclasses import replace

from certens.maths.normal import Floats
from certens.maths.regimes import REGIMES
from certens.reports.formats import aligned
from certens.reports.measures import average_radius, certified_accuracy, floor_text, radius_decimals
from certens.reports.sources import from_run, split
from certens.runs.specification import RunSpecification
from certens.runs.tables import Tables


def summary(spec: RunSpecification, tables: Tables) -> str:
    """Certified accuracy and average radius by classifier and threat, and the regime counts."""
    run = from_run("", spec, tables)
    radii = spec.settings.radii or [spec.method.sigma * k for k in range(4)]
    rows = [["classifier", "threat", "average radius", *(f"r={radius:g}" for radius in radii)]]
    for name in run.rows:
        curves = [curve for curve in run.curves if curve.classifier == name]
        if curves[0].zeroth is not None:
            curves.insert(
                0, replace(curves[0], threat="zeroth", radius=run.rows[name]["radius_zeroth"], scale=1)
            )
        for curve in curves:
            average = "≥ " * run.is_lower_bound + _radius(average_radius(curve).value, curve.scale)
            shares = zip(radii, certified_accuracy(curve, [r * curve.scale for r in radii]), strict=True)
            rows.append(
                [name, curve.threat, average, *("≥ " * run.falls_short(r) + f"{s:.1%}" for r, s in shares)]
            )
    parts = [f"Certified accuracy on {len(run):,} input{'s' * (len(run) != 1)}", _columns(rows)]
    if cubes := [ball for ball in spec.method.balls if ball.wanted and ball.norm == "linf"]:
        parts.append(
            "\n".join(f"The {b.name} rows are at r/√{b.dimension} = {b.scale:.4g} r." for b in cubes)
        )
    if run.stops_early:
        parts.append("≥ marks a lower bound: inputs stopped early.")
    if run.regimes:
        counts = [
            [name, *(str((own["regime"] == regime).sum()) for regime in REGIMES)]
            for name, own in split(run.regimes, "ensemble").items()
        ]
        parts.append(_columns([["ensemble", *REGIMES], *counts]))
    return "\n\n".join(parts)


def forecast(spec: RunSpecification, sizes: Sequence[int], averages: Floats) -> str:
    """`solving.what_if` as a table in which every figure is marked as a guess."""
    shown = [(0, "zeroth", 1.0)] + [
        (i, b.name, b.scale) for i, b in enumerate(spec.method.balls, 1) if b.wanted
    ]
    rows = [["classifier", "threat", *(f"if n={n:,}" for n in sizes)]]
    for k, name in enumerate(spec.panel.names):
        rows += [
            [name, threat, *(f"~{_radius(r, scale)}" for r in averages[:, k, i])]
            for i, threat, scale in shown
        ]
    return (
        "FORECAST, NOT CERTIFICATES: the average radius if a new sample had the same shares as this one.\n"
        f"It is hopeful about inputs that have not missed yet.\n\n{_columns(rows)}"
    )


def _radius(radius: float, scale: float) -> str:
    return floor_text(radius, radius_decimals(scale))


def _columns(rows: list[list[str]]) -> str:
    return "\n".join("  ".join(row).rstrip() for row in aligned(rows, len(rows[0])))
