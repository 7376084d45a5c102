"""What the figures share: their style, panels, curves and legends, sized for a paper's full width."""

import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from certens.reports.formats import NORM_SYMBOLS
from certens.reports.measures import certified_accuracy
from certens.reports.sources import Curve

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "-.", ":")
GREY = "#999999"
DASHED: Any = {"linestyle": (0, (3, 1.5)), "linewidth": 0.9}
_FAINT = 0.45
_AT_TARGETS = "target; faint curves are lower bounds elsewhere"
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "figure.constrained_layout.hspace": 0.08,
    "figure.constrained_layout.wspace": 0.04,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a `$` in a file's name is a dollar
}


def as_files(figures: Iterable[tuple[str, Figure]]) -> dict[str, bytes]:
    """Each figure as PNG and PDF, by its file's name. Give a generator, which then draws in our style."""
    files = {}
    with matplotlib.style.context(["default", _STYLE]):
        for name, figure in figures:
            for suffix in ("png", "pdf"):
                content = io.BytesIO()
                figure.savefig(content, format=suffix, dpi=250, bbox_inches="tight")
                files[f"{name}.{suffix}"] = content.getvalue()
    return files


def make_panels(count: int, most: int = 3) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, most)
    rows = math.ceil(count / columns)
    size = (4.2, 3.1) if count == 1 else (7.2, 0.4 + (2.4 if columns == 2 else 2.05) * rows)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, j + 1) for j in range(count)]


def line_style(j: int) -> dict[str, Any]:
    return {"color": COLOURS[j % len(COLOURS)], "linestyle": _DASHES[j // len(COLOURS) % len(_DASHES)]}


def corners(*curves: Curve) -> Any:
    """The radii at which the curves step down, thinned to what a printer can show."""
    radii = np.unique(np.concatenate([[0.0], *(curve.radius[curve.correct] for curve in curves)]))
    _, kept = np.unique((radii * 1500 / (radii[-1] or 1)).astype(int), return_index=True)
    return np.unique([*radii[kept], radii[-1], np.nextafter(radii[-1], np.inf)])


def draw_curve(axes: Axes, curve: Curve, **style: Any) -> Line2D:
    radii = corners(curve)
    accuracy = 100 * certified_accuracy(curve, radii)
    (line,) = axes.step(radii, accuracy, where="pre", alpha=_FAINT if curve.is_lower_bound else 1, **style)
    if curve.is_lower_bound and (targets := curve.targets):
        axes.plot(targets, 100 * certified_accuracy(curve, targets), "o", ms=3.5, color=style["color"])
    return line


def target_key(figure: Figure) -> list[tuple[Any, str]]:
    """The legend's entry for the faint curves of a figure, if it has any."""
    lines = [line for axes in figure.axes for line in axes.lines]
    if any(line.get_marker() == "o" for line in lines):
        return [(Line2D([], [], color="#444444", marker="o", ms=3.5, ls=""), _AT_TARGETS)]
    if any(line.get_alpha() == _FAINT for line in lines):
        return [(Line2D([], [], color="#444444", alpha=_FAINT), "faint: a lower bound")]
    return []


def finish_curves(panels: Sequence[Axes], threats: Sequence[str]) -> None:
    top = min(max(10 * math.ceil(max(axes.dataLim.ymax for axes in panels) / 10 + 0.1), 10), 102)
    for axes, threat in zip(panels, threats, strict=True):
        norm, _, place = threat.partition(":")
        where = f", {place} only".replace("$", r"\$") if place else ""
        what = "radius (values replaced)" if norm == "l0" else "radius"
        axes.set_xlabel(f"{NORM_SYMBOLS[norm]} {what}{where}", parse_math=True)
        axes.set_ylim(0, top)
        axes.set_xlim(0, 1.04 * axes.dataLim.xmax if axes.dataLim.xmax > 1e-300 else 1)
        axes.locator_params(nbins=5, steps=[1, 2, 2.5, 5, 10])
        if norm == "l0":
            axes.locator_params("x", integer=True)
        axes.grid()
        if (place_in_grid := axes.get_subplotspec()) and place_in_grid.is_first_col():
            axes.set_ylabel("certified accuracy (%)")


def add_legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    """Under the panels, in as many columns as fit. The saved figure grows to hold it."""
    longest = max(len(name) for _, name in entries)
    columns = max(int(figure.get_figwidth() / (0.5 + 0.06 * longest)), 1)
    columns = math.ceil(len(entries) / math.ceil(len(entries) / columns))  # rows of even length
    handles = [handle for handle, _ in entries]
    legend = figure.legend(
        handles, ["name"] * len(entries), loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns
    )
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(name)  # afterwards, as matplotlib hides a label that starts with `_`
