"""What larger samples might certify, as a table. `radii` is what `solving.what_if` gives."""

from collections.abc import Sequence

from certens.maths.arrays import Floats
from certens.reports import scales
from certens.reports.formats import aligned
from certens.reports.measures import floor_text, radius_decimals
from certens.runs.specification import RunSpecification


def forecast(spec: RunSpecification, sizes: Sequence[int], radii: Floats) -> str:
    """The average radii, each marked as a guess."""
    averages = radii.mean(1)
    method, zeroth = spec.method, "zeroth"
    if any(noise.norm != "l2" for noise in method.noises):
        zeroth += f" ({method.noises[0].norm})"
    rows = [["classifier", "threat", *(f"if n={n:,}" for n in sizes)]]
    for k, name in enumerate(spec.voters.names):
        own = scales.scales(method, k)
        shown = [(i + 1, ball.name, own[i]) for i, ball in enumerate(method.balls) if ball.wanted]
        if len(method.noises_of(k)) == 1:  # a mixture of different noises has no other certificate
            shown.insert(0, (0, zeroth, own[method.own_ball]))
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
