"""The figures of a report, sized for a paper's full width."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from certens.reports.formats import NORM_SYMBOLS
from certens.reports.labels import Labels
from certens.reports.measures import certified_accuracy
from certens.reports.sources import Curve, Source, split

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "-.", ":")
_GREY = "#999999"
_REGIMES = {"inconclusive": _GREY, "improvement": _COLOURS[0], "reduction": _COLOURS[1]}
_EMPTY_CORNER: Any = {
    "best": {"x": 0.04, "y": 1.0, "ha": "left", "va": "top"},
    "worst": {"x": 1.0, "y": 0.02, "ha": "right", "va": "bottom"},
}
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


def plot_files(sources: Sequence[Source]) -> dict[str, bytes]:
    """Every figure that these sources have the data for, as PNG and PDF, by the name of its file."""
    files = {}
    with matplotlib.style.context(["default", _STYLE]):
        for name, figure in _figures(sources):
            for suffix in ("png", "pdf"):
                content = io.BytesIO()
                figure.savefig(content, format=suffix, dpi=250, bbox_inches="tight")
                files[f"{name}.{suffix}"] = content.getvalue()
    return files


def _figures(sources: Sequence[Source]) -> Iterator[tuple[str, Figure]]:
    names, labels = {}, {s: Labels(sources).row(s, []).labels for s in sources}
    for source, own in labels.items():
        details = [source.main] * (len(source.rows) > 1) + [f"σ = {own['σ']}"] * bool(
            own["σ"] and "σ" not in source.name
        )
        details += [f"inputs {own['inputs']}"] * (not own["inputs"].isdigit())
        details += ["stopped early"] * bool(source.stops_early)
        names[source] = source.name + f": {', '.join(details)}" * bool(details)
    yield "accuracy", _accuracy(names)
    if runs := {
        s: name for s, name in names.items() if {"top_probability", "predict"} <= set(s.rows[s.main])
    }:
        yield "probability", _probability(runs)
    ensembles = [source for source in sources if len(source.rows) > 1]
    for source in ensembles:
        suffix = f"-{sources.index(source) + 1}" * (len(ensembles) > 1)
        title = f"{source.name}: {labels[source]['inputs']} inputs" + ", stopped early" * bool(
            source.stops_early
        )
        yield f"classifiers{suffix}", _classifiers(source, title)
        if source.regimes:
            yield f"regimes{suffix}", _regimes(source, title)


def _accuracy(names: Mapping[Source, str]) -> Figure:
    """A panel for each threat, and a colour for each source's main classifier."""
    threats = list(dict.fromkeys(curve.threat for source in names for curve in source.curves))
    figure, panels = _panels(len(threats))
    legend, compared = [], False
    for j, (source, name) in enumerate(names.items()):
        style = _line_style(j)
        for curve in (curve for curve in source.curves if curve.classifier == source.main):
            axes = panels[threats.index(curve.threat)]
            line = _draw(axes, source, curve, **style)
            if curve.zeroth is not None:
                compared, zeroth = True, replace(curve, radius=curve.zeroth)
                _draw(axes, source, zeroth, color=style["color"], linestyle=(0, (3, 1.5)), linewidth=0.9)
                radii = _corners(curve, zeroth)
                low, high = (100 * certified_accuracy(each, radii) for each in (zeroth, curve))
                axes.fill_between(radii, low, high, step="pre", color=style["color"], alpha=0.15, linewidth=0)
        legend.append((line, name + f", order {source.order}" * bool(source.order)))
    if compared:
        dashed = Line2D([], [], color="#444444", linestyle=(0, (3, 1.5)), linewidth=0.9)
        legend.append((dashed, "order 0, from the same samples"))
    _finish_curves(panels, threats)
    _legend(figure, legend + _target_key(list(names)))
    return figure


def _classifiers(source: Source, title: str) -> Figure:
    """The ensembles of one run against its members."""
    threat = source.curves[0].threat
    figure, (axes,) = _panels(1)
    curves, legend = [curve for curve in source.curves if curve.threat == threat], []
    members = [curve for curve in curves if curve.classifier.startswith("member")]
    lines = [_draw(axes, source, curve, color=_GREY, linewidth=0.7) for curve in members]
    for j, curve in enumerate(curve for curve in curves if curve not in members):
        legend.append((_draw(axes, source, curve, **_line_style(j)), curve.classifier))
    _finish_curves([axes], [threat])
    axes.set_title(title)
    _legend(figure, legend + [(line, "members") for line in lines[:1]] + _target_key([source]))
    return figure


def _probability(names: Mapping[Source, str]) -> Figure:
    """Histograms over the log-odds, where the radius grows evenly, with unanimous votes set apart."""
    figure, panels = _panels(len(names), most=2)
    for axes, (source, name) in zip(panels, names.items(), strict=True):
        rows = source.rows[source.main]
        top, abstains = rows["top_probability"], rows["predict"] < 0
        near = top.clip(0.101, 1 - 1e-8)
        odds = np.log10(near / (1 - near))
        last = max(math.ceil(odds[top < 1].max(initial=0) - 1e-3), 1)
        odds = np.where(top < 1, odds.clip(max=last - 1e-3), last + 5 / 6)
        parts = [odds[own] for own in (rows["correct"], ~rows["correct"] & ~abstains, abstains)]
        *_, bars = axes.hist(
            parts,
            [k / 3 for k in range(-3, 3 * last + 4)],
            weights=[np.full(len(part), 100 / len(top)) for part in parts],
            stacked=True,
            color=[_COLOURS[0], _COLOURS[1], _GREY],
            rwidth=0.9,
        )
        ticks = [".1", ".5", *(f".{'9' * k}" * (k < 6) for k in range(1, last + 1)), "1"]
        axes.set_xticks([*range(-1, last + 1), last + 5 / 6], ticks, fontsize=7)
        axes.set(xlabel="top class's share of the noisy samples", ylabel="inputs (%)")
        axes.set_title(name, fontsize=8)
        axes.grid(axis="y")
    _legend(figure, list(zip(bars, ("correct", "wrong", "abstains"), strict=True)))  # type: ignore[arg-type]
    return figure


def _regimes(source: Source, title: str) -> Figure:
    """Each ensemble's gap against its best and its worst member's, as in Petrov et al. 2023, Figure B.1."""
    ensembles = split(source.regimes, "ensemble")
    figure = Figure(figsize=(0.5 + 1.7 * len(ensembles), 4.1), layout="constrained")
    grid = figure.subplots(2, len(ensembles), squeeze=False, sharey=True)
    if source.stops_early or (source.coverage and not source.coverage.is_complete):
        figure.suptitle(title, fontsize=8)
    size = float(np.clip(150 / math.sqrt(len(source)), 1.5, 12))
    for column, (name, own) in zip(grid.T, ensembles.items(), strict=True):
        column[0].set_title(name)
        for axes, member, side in zip(column, ("best", "worst"), ("improvement", "reduction"), strict=True):
            for regime, colour in _REGIMES.items():
                points = (own[key][own["regime"] == regime] for key in (f"{member}_member_gap", "gap"))
                axes.scatter(
                    *points, s=size, color=colour, alpha=0.7, linewidths=0, rasterized=len(source) > 2000
                )
            axes.plot([0, 1], [0, 1], color="black", linewidth=0.5)
            text = f"{side}\n{(own['regime'] == side).mean():.1%}"
            axes.text(s=text, color=_REGIMES[side], **_EMPTY_CORNER[member])
            axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal", xlabel=f"{member} member's gap")
            axes.set(xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    for axes in grid[:, 0]:
        axes.set_ylabel("ensemble's gap")
    _legend(figure, [(Line2D([], [], color=c, marker="o", ms=4, ls=""), key) for key, c in _REGIMES.items()])
    return figure


def _panels(count: int, most: int = 3) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, most)
    rows = math.ceil(count / columns)
    size = (4.2, 3.1) if count == 1 else (7.2, 0.4 + (2.4 if columns == 2 else 2.05) * rows)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, j + 1) for j in range(count)]


def _line_style(j: int) -> dict[str, Any]:
    return {"color": _COLOURS[j % len(_COLOURS)], "linestyle": _DASHES[j // len(_COLOURS) % len(_DASHES)]}


def _corners(*curves: Curve) -> Any:
    """The radii at which the curves step down, thinned to what a printer can show."""
    radii = np.unique(np.concatenate([[0.0], *(curve.radius[curve.correct] for curve in curves)]))
    _, kept = np.unique((radii * 1500 / (radii[-1] or 1)).astype(int), return_index=True)
    return np.unique([*radii[kept], radii[-1], np.nextafter(radii[-1], np.inf)])


def _draw(axes: Axes, source: Source, curve: Curve, **style: Any) -> Line2D:
    radii = _corners(curve)
    alpha = 0.45 if source.stops_early and source.targets else 1
    (line,) = axes.step(radii, 100 * certified_accuracy(curve, radii), where="pre", alpha=alpha, **style)
    if source.stops_early and source.targets:
        targets = np.multiply(source.targets, curve.scale)
        axes.plot(targets, 100 * certified_accuracy(curve, targets), "o", ms=3.5, color=style["color"])
    return line


def _target_key(sources: Sequence[Source]) -> list[tuple[Any, str]]:
    dot = Line2D([], [], color="#444444", marker="o", ms=3.5, ls="")
    shown = any(source.stops_early and source.targets for source in sources)
    return [(dot, "target; a lower bound elsewhere")] * shown


def _finish_curves(panels: Sequence[Axes], threats: Sequence[str]) -> None:
    top = min(max(10 * math.ceil(max(axes.dataLim.ymax for axes in panels) / 10 + 0.1), 10), 102)
    for axes, threat in zip(panels, threats, strict=True):
        norm, _, place = threat.partition(":")
        where = f", {place} only".replace("$", r"\$") * bool(place)
        axes.set_xlabel(f"{NORM_SYMBOLS[norm]} radius{where}", parse_math=True)
        axes.set_ylim(0, top)
        axes.set_xlim(0, 1.04 * axes.dataLim.xmax if axes.dataLim.xmax > 1e-300 else 1)
        axes.locator_params(nbins=5, steps=[1, 2, 2.5, 5, 10])
        axes.grid()
        if (place_in_grid := axes.get_subplotspec()) and place_in_grid.is_first_col():
            axes.set_ylabel("certified accuracy (%)")


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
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
