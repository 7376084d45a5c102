"""Two-dimensional certificates and their sets of gradients, as in the figures of Petrov et al. 2023."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from certens.errors import InputError
from certens.geometry import Certificate, ConvexSet
from certens.geometry.checks import number
from certens.maths.normal import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ANGLES = np.linspace(0, 2 * np.pi, 2880, endpoint=False)
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


def plot_certificates(
    certificates: Mapping[str, Certificate],
    sets: Mapping[str, ConvexSet] | None = None,
    *,
    extent: float | None = None,
) -> "Figure":
    """A figure of named certificates over ±`extent`, beside one of named `sets` if there are any."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4 if sets else 4.4, 4.8), layout="constrained")
    panels = figure.subplots(1, 2 if sets else 1, squeeze=False)[0]
    if sets:
        draw_sets(panels[0], sets)
    draw_certificates(panels[-1], certificates, extent=extent)
    return figure


def draw_sets(axes: "Axes", sets: Mapping[str, ConvexSet]) -> None:
    """Draw named sets of gradients on matplotlib axes."""
    _check(sets, ConvexSet)
    outlines = {name: each.extreme(_DIRECTIONS) for name, each in sets.items()}
    _draw(axes, outlines, 1.15 * max(np.abs(points).max() for points in outlines.values()), "Gradients")


def draw_certificates(
    axes: "Axes", certificates: Mapping[str, Certificate], *, extent: float | None = None
) -> None:
    """Draw named certificates on matplotlib axes. One without end runs off the edge."""
    _check(certificates, Certificate)
    reaches = {name: each.reach(_DIRECTIONS) for name, each in certificates.items()}
    if extent is None:
        extent = 1.15 * max(_worth_showing(reach) for reach in reaches.values()) or 1.0
    far = 100 * number(extent, "the extent", positive=True)
    outlines = {name: np.minimum(reach, far)[:, None] * _DIRECTIONS for name, reach in reaches.items()}
    _draw(axes, outlines, extent, "Certified perturbations")


def _worth_showing(reach: Floats) -> float:
    if not np.isfinite(reach).any():
        return 0.0
    return float(
        reach.max() if reach.max() <= 100 * reach.min() else 3 * np.quantile(reach[reach < np.inf], 0.25)
    )


def _draw(axes: "Axes", outlines: Mapping[str, Floats], extent: float, title: str) -> None:
    from matplotlib.colors import to_rgba

    handles: list[Any] = []
    for index, points in enumerate(outlines.values()):
        colour = f"C{index}"
        if np.ptp(points, axis=0).any():
            handles += axes.fill(*points.T, facecolor=to_rgba(colour, 0.15), edgecolor=colour, linewidth=1.6)
        else:
            handles += axes.plot(*points[0], "o", color=colour)
    axes.plot(0, 0, "+", color="black")
    limits = (-extent, extent) if extent else (-1, 1)
    axes.set(xlim=limits, ylim=limits, aspect="equal", title=title)
    below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.07)}
    legend = axes.legend(handles, ["name"] * len(handles), ncols=2, frameon=False, **below)
    # Names are set afterwards, as matplotlib reads `$` as mathematics and a leading `_` as "hide this".
    for text, name in zip(legend.get_texts(), outlines, strict=True):
        text.set(text=str(name), parse_math=False)


def _check(named: Any, kind: type) -> None:
    if not (isinstance(named, Mapping) and named and all(isinstance(each, kind) for each in named.values())):
        raise InputError(f"Give a dict from names to one or more of {kind.__name__}.")
    for name, each in named.items():
        if each.dimension != 2:
            raise InputError(f"Only two dimensions can be drawn, and {name!r} has {each.dimension}.")
