"""The short tables that end `certens certify` and `certens solve`."""

from collections.abc import Sequence

from certens.maths.normal import Floats
from certens.reports.formats import aligned
from certens.reports.measures import floor_text, radius_decimals
from certens.reports.short import About, short_table
from certens.runs.specification import RunSpecification
from certens.runs.tables import Tables


def summary(spec: RunSpecification, tables: Tables) -> str:
    about = About(spec.method, spec.panel, str(spec.settings.precision), spec.decided_radii)
    return short_table(tables, about)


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
