"""Figures B.1 to B.4 of Petrov et al. 2023, from a run: an ensemble's gap against its members'."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import NDArray

from certens.maths.arrays import Floats
from certens.maths.regimes import TIE, gaps
from certens.reports.drawing import COLOURS, GREY, add_legend, line_style
from certens.reports.ensembles import WORDS, outcomes, regimes_of
from certens.reports.sources import Source
from certens.reports.view import View
from certens.reports.votes import gaps_of, shares_at

_CLASSES_SHOWN = 5
_IMPOSSIBLE = "#e3e3e3"
_OUTCOMES = {
    "inconclusive": GREY,
    "improvement": COLOURS[0],
    "improvement but wrong": COLOURS[3],
    "reduction": COLOURS[1],
}
_EMPTY_CORNER: Any = {
    "best": {"x": 0.04, "y": 1.0, "ha": "left", "va": "top"},
    "worst": {"x": 1.0, "y": 0.02, "ha": "right", "va": "bottom"},
}


def regimes(source: Source, title: str) -> Figure:
    """Every ensemble's gap against its best and its worst member's."""
    figure = Figure(figsize=(0.5 + 1.7 * len(source.ensembles), 4.1), layout="constrained")
    grid = figure.subplots(2, len(source.ensembles), squeeze=False, sharey=True)
    if source.stops_early or (source.coverage and not source.coverage.is_complete):
        figure.suptitle(title, fontsize=8)
    for column, name in zip(grid.T, source.ensembles, strict=True):
        own, found = regimes_of(source, name), outcomes(source, name)
        column[0].set_title(name)
        for axes, member, side in zip(column, ("best", "worst"), ("improvement", "reduction"), strict=True):
            _scatter(
                axes, own[f"{member}_member_gap"], own["gap"], {_OUTCOMES[k]: found[k] for k in _OUTCOMES}
            )
            axes.text(s=f"{side}\n{found[side].mean():.1%}", color=_OUTCOMES[side], **_EMPTY_CORNER[member])
            axes.set_xlabel(f"{member} member's gap")
    for axes in grid[:, 0]:
        axes.set_ylabel("ensemble's gap")
    add_legend(figure, [(_dot(colour), WORDS[key]) for key, colour in _OUTCOMES.items()])
    return figure


def against_members(source: Source, title: str, view: View) -> Figure:
    """Figures B.1 and B.2: one ensemble against its best member, its worst, and one that is fixed."""
    assert source.run
    ensemble = _ensemble(source, view)
    fixed = source.renamed.get(view.baseline, view.baseline)
    fixed = fixed if fixed in source.members else source.members[0]
    own = regimes_of(source, ensemble)
    gap, agreed = own["gap"], own["agreement"] != "neither"
    best, worst, single = own["best_member_gap"], own["worst_member_gap"], gaps_of(source)[fixed]
    rivals = {
        "best member's gap": (best, f"larger on {(own['regime'] == 'improvement').mean():.1%}"),
        "worst member's gap": (worst, f"smaller on {(own['regime'] == 'reduction').mean():.1%}"),
        f"{fixed}'s gap": (single, f"larger on {(gaps_of(source)[ensemble] > single + TIE).mean():.1%}"),
    }
    figure = Figure(figsize=(7.2, 2.9), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    figure.suptitle(f"{title}, σ = {source.sigma_text()}", fontsize=8)
    for axes, (name, (rival, outcome)) in zip(panels, rivals.items(), strict=True):
        _scatter(axes, rival, gap, {COLOURS[4]: agreed, COLOURS[0]: ~agreed})
        axes.set_xlabel(f"{name} (mean {rival.mean():.3f})")
        axes.set_title(f"{ensemble}: {outcome}", fontsize=8)
    panels[0].set_ylabel(f"{ensemble}'s gap (mean {gap.mean():.3f})")
    legend: list[tuple[Any, str]] = [
        (_dot(COLOURS[4]), "the members share their top class"),
        (_dot(COLOURS[0]), "they do not"),
    ]
    if ensemble == "mixture":  # Proposition 3 does not bind the ensembles that are smoothed afterwards
        ceiling_at_0 = (1 - 1 / (source.run.spec.classes - 1)) / 2
        panels[0].fill_between([0, 1], [ceiling_at_0, 1], 1, color=_IMPOSSIBLE, linewidth=0, zorder=0)
        legend.append((Patch(color=_IMPOSSIBLE), "impossible (Proposition 3)"))
    add_legend(figure, legend)
    return figure


def example(source: Source, view: View) -> Figure:
    """Figures B.3 and B.4: the votes at the deepest reduction or, if there is none, the smallest gap."""
    ensemble = _ensemble(source, view)
    own = regimes_of(source, ensemble)
    loss = own["worst_member_gap"] - own["gap"]
    row = int(loss.argmax() if (own["regime"] == "reduction").any() else own["gap"].argmin())
    index, label = int(own["idx"][row]), int(source.rows[ensemble]["label"][row])
    shares, names = shares_at(source, index), [*source.members, ensemble]
    classes = np.argsort(-shares[ensemble], kind="stable")[:_CLASSES_SHOWN]

    figure = Figure(figsize=(5.4, 2.6), layout="constrained")
    axes, width, legend = figure.add_subplot(), 0.8 / len(names), []
    for j, name in enumerate(names):
        colour = "black" if name == ensemble else line_style(j % (len(COLOURS) - 1))["color"]
        places = np.arange(len(classes)) - 0.4 + (j + 0.5) * width
        bars = axes.bar(places, shares[name][classes], width, color=colour)
        legend.append((bars, f"{name}: gap {gaps(shares[name]):.3f}"))
    axes.set_xticks(
        range(len(classes)), [f"{each} (label)" if each == label else str(each) for each in classes]
    )
    axes.set(xlabel="class", ylabel="share of the noisy samples")
    found = outcomes(source, ensemble)
    outcome = next(word for key, word in WORDS.items() if found[key][row])
    axes.set_title(f"{source.name}: idx {index}, label {label}, {outcome}", fontsize=8)
    axes.grid(axis="y")
    add_legend(figure, legend)
    return figure


def _ensemble(source: Source, view: View) -> str:
    """The first that was chosen, or else the paper's."""
    return next(
        name for name in (*view.classifiers, "mixture", *source.ensembles) if name in source.ensembles
    )


def _scatter(axes: Axes, member: Floats, ensemble: Floats, colours: dict[str, NDArray[np.bool_]]) -> None:
    size = float(np.clip(150 / math.sqrt(len(member)), 1.5, 12))
    for colour, own in colours.items():
        axes.scatter(
            member[own], ensemble[own], s=size, color=colour, alpha=0.7, lw=0, rasterized=len(member) > 2000
        )
    axes.plot([0, 1], [0, 1], color="black", linewidth=0.5)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal", xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))


def _dot(colour: str) -> Line2D:
    return Line2D([], [], color=colour, marker="o", ms=4, ls="")
