"""Figure 5 of Mohapatra et al. 2020: what certified accuracy might become as n grows."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from certens.maths.arrays import Floats
from certens.reports import scales
from certens.reports.drawing import DASHED, add_legend, as_files, corners, finish_curves, make_panels
from certens.reports.measures import certified_accuracy
from certens.reports.sources import Curve
from certens.runs.specification import RunSpecification


def forecast_files(spec: RunSpecification, sizes: Sequence[int], radii: Floats) -> dict[str, bytes]:
    """The main classifier's curves, from what `solving.what_if` gives, as PNG and PDF."""
    return as_files(_figures(spec, sizes, radii))


def _figures(spec: RunSpecification, sizes: Sequence[int], radii: Floats) -> Iterator[tuple[str, Figure]]:
    method, main = spec.method, spec.voters.main
    balls = {place: ball for place, ball in enumerate(method.balls, 1) if ball.wanted}
    classifier = spec.voters.names.index(main)
    factors = scales.from_zeroth(method, classifier)
    figure, panels = make_panels(len(balls))
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(sizes)))
    legend = []
    for n, own, colour in zip(sizes, radii[:, :, classifier], colours, strict=True):
        for axes, (place, ball) in zip(panels, balls.items(), strict=True):
            lines: list[tuple[Floats, dict[str, Any]]] = [(own[:, place], {})]
            if factors is not None:
                lines.append((own[:, 0] * factors[place - 1], DASHED))
            for radius, style in lines:
                curve = Curve(main, ball.name, radius, radius > 0)
                steps = corners(curve)
                axes.step(steps, 100 * certified_accuracy(curve, steps), where="pre", color=colour, **style)
        legend.append((Line2D([], [], color=colour), f"if n = {n:,}"))
    if factors is not None:
        legend.append((Line2D([], [], color="#444444", **DASHED), "order 0"))
    finish_curves(panels, [ball.name for ball in balls.values()])
    figure.suptitle(
        f"Forecast, not certificates: {main} at order {method.order}, from n = {method.n:,}", fontsize=8
    )
    add_legend(figure, legend)
    yield "forecast", figure
