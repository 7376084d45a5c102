"""Certificates, sets of gradients and safe regions, drawn in a plane."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from certens.errors import InputError
from certens.geometry import Certificate, ConvexSet, SafeRegion
from certens.geometry.checks import finite, number
from certens.maths.arrays import Floats, Integers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ANGLES = np.linspace(0, 2 * np.pi, 2880, endpoint=False)
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_REGION_STRIDE = 8  # a safe region is smooth, and each of its directions is a problem to solve
_NUMBERS_AT_ONCE = 2**22

Region = Certificate | SafeRegion


def plot_certificates(
    certificates: Mapping[str, Region],
    sets: Mapping[str, ConvexSet] | None = None,
    *,
    extent: float | None = None,
    plane: Sequence[Any] | None = None,
) -> "Figure":
    """A figure of named certificates over ±`extent`, beside one of named `sets` if there are any.

    In more than two dimensions, give two vectors as the `plane`. It cuts the certificates through the input,
    and the sets are projected onto it.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4 if sets else 4.4, 4.8), layout="constrained")
    panels = figure.subplots(1, 2 if sets else 1, squeeze=False)[0]
    if sets:
        draw_sets(panels[0], sets, plane=plane)
    draw_certificates(panels[-1], certificates, extent=extent, plane=plane)
    return figure


def draw_sets(axes: "Axes", sets: Mapping[str, ConvexSet], *, plane: Sequence[Any] | None = None) -> None:
    """Draw named sets of gradients on matplotlib axes."""
    basis = _checked_plane(sets, (ConvexSet,), plane)
    outlines = {
        name: np.concatenate([each.extreme(part @ basis) @ basis.T for part in _parts(_DIRECTIONS, basis)])
        for name, each in sets.items()
    }
    _draw(axes, outlines, 1.15 * max(np.abs(points).max() for points in outlines.values()), "Gradients")


def draw_certificates(
    axes: "Axes",
    certificates: Mapping[str, Region],
    *,
    extent: float | None = None,
    plane: Sequence[Any] | None = None,
) -> None:
    """Draw named certificates on matplotlib axes. One without end runs off the edge."""
    basis = _checked_plane(certificates, (Certificate, SafeRegion), plane)
    reaches = {name: _reach(each, basis) for name, each in certificates.items()}
    if extent is None:
        extent = 1.15 * max(_worth_showing(reach) for reach in reaches.values()) or 1.0
    far = 100 * number(extent, "the extent", positive=True)
    outlines = {name: _outline(np.minimum(reach, far)) for name, reach in reaches.items()}
    guesses = [
        name for name, each in certificates.items() if isinstance(each, SafeRegion) and each.is_estimate
    ]
    _draw(axes, outlines, extent, "Certified perturbations", guesses)


def plot_answers(
    answers: Integers,
    steps: Floats,
    radius: float,
    region: SafeRegion | None,
    plane: Floats,
    titles: tuple[str, str],
) -> "Figure":
    """A classifier's answers at each pair of `steps` in a plane, under a certified ball and a safe region."""
    from matplotlib.colors import ListedColormap, to_rgba
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(7.6, 4.8), layout="compressed")
    axes = figure.subplots()
    classes, places = np.unique(answers, return_inverse=True)
    colours = [
        to_rgba("white") if c < 0 else to_rgba(f"C{(classes[:k] >= 0).sum()}", 0.35)
        for k, c in enumerate(classes)
    ]
    shading = ListedColormap(colours)
    axes.pcolormesh(
        steps, steps, places.reshape(answers.shape), cmap=shading, vmin=-0.5, vmax=len(classes) - 0.5
    )
    handles: list[Any] = [
        Patch(facecolor=colour, edgecolor="0.6", label="no clear answer" if c < 0 else f"predicts class {c}")
        for c, colour in zip(classes, colours, strict=True)
    ]
    if radius:
        handles += axes.fill(*(radius * _DIRECTIONS).T, fill=False, color="black", label="certified ℓ2 ball")
    if region:
        label = "safe region, about the\nestimated gradient"
        handles += axes.fill(*_outline(_reach(region, plane)).T, fill=False, linestyle="--", label=label)
    handles += axes.plot(0, 0, "+", color="black", label="the input")
    limits = steps[0], steps[-1]
    axes.set(xlim=limits, ylim=limits, aspect="equal", xlabel=titles[0], ylabel=titles[1])
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return figure


def orthonormal_plane(directions: Sequence[Any]) -> Floats:
    """(2, dimension): the first direction, and the part of the second that is across it, as unit vectors."""
    rows = finite(directions, "the plane")
    if rows.ndim < 2 or len(rows) != 2 or rows[0].size < 2:
        raise InputError("A plane is two directions of one shape, with two coordinates or more.")
    basis, triangle = np.linalg.qr(rows.reshape(2, -1).T)
    if (np.abs(triangle.diagonal()) <= 1e-9 * np.linalg.norm(triangle, axis=0)).any():
        raise InputError("The two directions of a plane must be neither zero nor parallel.")
    return (basis * np.sign(triangle.diagonal())).T


def _reach(region: Region, basis: Floats) -> Floats:
    directions = _DIRECTIONS[::_REGION_STRIDE] if isinstance(region, SafeRegion) else _DIRECTIONS
    return np.concatenate([region.reach(part @ basis) for part in _parts(directions, basis)])


def _outline(reach: Floats) -> Floats:
    return reach[:, None] * _DIRECTIONS[:: len(_DIRECTIONS) // len(reach)]


def _parts(directions: Floats, basis: Floats) -> list[Floats]:
    return np.array_split(
        directions, min(len(directions) * basis.shape[1] // _NUMBERS_AT_ONCE + 1, len(directions))
    )


def _worth_showing(reach: Floats) -> float:
    if not np.isfinite(reach).any():
        return 0.0
    return float(
        reach.max() if reach.max() <= 100 * reach.min() else 3 * np.quantile(reach[reach < np.inf], 0.25)
    )


def _draw(
    axes: "Axes", outlines: Mapping[str, Floats], extent: float, title: str, guesses: Collection[str] = ()
) -> None:
    from matplotlib.colors import to_rgba

    handles: list[Any] = []
    for index, (name, points) in enumerate(outlines.items()):
        colour = f"C{index}"
        if name in guesses:
            handles += axes.fill(*points.T, fill=False, edgecolor=colour, linewidth=1.6, linestyle="--")
        elif np.ptp(points, axis=0).any():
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
        text.set(text=f"{name} (estimate)" if name in guesses else str(name), parse_math=False)


def _checked_plane(named: Any, kinds: tuple[type, ...], plane: Sequence[Any] | None) -> Floats:
    if not (isinstance(named, Mapping) and named and all(isinstance(each, kinds) for each in named.values())):
        raise InputError(
            f"Give a dict from names to one or more of {' or '.join(k.__name__ for k in kinds)}."
        )
    basis = np.eye(2) if plane is None else orthonormal_plane(plane)
    for name, each in named.items():
        if plane is None and each.dimension != 2:
            raise InputError(
                f"Only two dimensions can be drawn, and {name!r} has {each.dimension}. Give a plane."
            )
        if each.dimension != basis.shape[1]:
            raise InputError(
                f"The plane has {basis.shape[1]} coordinates, and {name!r} has {each.dimension}."
            )
    return basis
