"""The short tables that end `certens certify` and `certens solve`."""

from collections.abc import Sequence

import numpy as np

from certens.maths.normal import Floats
from certens.maths.regimes import REGIMES
from certens.maths.threats import column_name
from certens.runs.manifest import Manifest
from certens.runs.tables import Tables, round_down


def summary(manifest: Manifest, tables: Tables) -> str:
    """Certified accuracy and average radius by classifier and threat, and the regime counts."""
    method, table = manifest.method, tables.certificates
    targets = manifest.settings["radii"] or [method.sigma * k for k in range(4)]
    threats = [("zeroth", 1.0)] * bool(method.order) + [(b.name, b.scale) for b in method.balls if b.wanted]
    rows = [["classifier", "threat", "average radius", *(f"r={radius:g}" for radius in targets)]]
    for name in manifest.panel.names:
        own = table["classifier"] == name
        for threat, scale in threats:
            radius, correct = table[f"radius_{column_name(threat)}"][own], table["correct"][own]
            average = "≥ " * manifest.stops_early + _radius((radius * correct).mean(), scale)
            rows.append(
                [name, threat, average, *(f"{(correct & (radius >= r * scale)).mean():.1%}" for r in targets)]
            )
    text = f"Certified accuracy on {own.sum()} inputs\n\n{_columns(rows)}"
    if tables.regimes:
        rows = [["ensemble", *REGIMES]]
        for name in manifest.panel.ensembles:
            own = tables.regimes["ensemble"] == name
            rows.append([name, *(str((tables.regimes["regime"][own] == regime).sum()) for regime in REGIMES)])
        text += f"\n\n{_columns(rows)}"
    return text


def forecast(manifest: Manifest, sizes: Sequence[int], averages: Floats) -> str:
    """`solving.what_if` as a table in which every figure is marked as a guess."""
    shown = [(0, "zeroth", 1.0)] + [
        (i, b.name, b.scale) for i, b in enumerate(manifest.method.balls, 1) if b.wanted
    ]
    rows = [["classifier", "threat", *(f"if n={n:,}" for n in sizes)]]
    for k, name in enumerate(manifest.panel.names):
        rows += [
            [name, threat, *(f"~{_radius(r, scale)}" for r in averages[:, k, i])]
            for i, threat, scale in shown
        ]
    return (
        "FORECAST, NOT CERTIFICATES: the average radius if a new sample had the same shares as this one.\n"
        f"It is hopeful about inputs that have not missed yet.\n\n{_columns(rows)}"
    )


def _radius(radius: Floats, scale: float) -> str:
    decimals = 4 + round(-np.log10(scale))
    return f"{round_down(radius, decimals):.{decimals}f}"


def _columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
