"""What larger samples might certify, as a table. `radii` is what `solving.what_if` gives."""

from collections.abc import Sequence

from certens.maths.normal import Floats
from certens.reports.formats import aligned
from certens.reports.measures import floor_text, radius_decimals
from certens.runs.specification import RunSpecification


def forecast(spec: RunSpecification, sizes: Sequence[int], radii: Floats) -> str:
    """The average radii, each marked as a guess."""
    averages = radii.mean(1)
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
