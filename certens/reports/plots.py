"""The figures of a report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import special

from certens.maths.arrays import Floats
from certens.reports import gap_plots
from certens.reports.drawing import (
    COLOURS,
    DASHED,
    GREY,
    add_legend,
    as_files,
    corners,
    draw_curve,
    finish_curves,
    line_style,
    make_panels,
    target_key,
)
from certens.reports.labels import Labels
from certens.reports.measures import certified_accuracy
from certens.reports.sources import ALL_PASSES, EXACT, Source, contests, groups
from certens.reports.view import View


def plot_files(sources: Sequence[Source], view: View) -> dict[str, bytes]:
    """Every figure that these sources have the data for, as PNG and PDF, by the name of its file."""
    return as_files(_figures(sources, view))


def envelope_files(sources: Sequence[Source]) -> dict[str, bytes]:
    """That figure alone, or nothing if no two of the sources compete."""
    return as_files(_envelope(_names([_as_chosen(source, View()) for source in sources])))


def classifier_files(source: Source) -> dict[str, bytes]:
    """The figure of one run's members beside its ensembles."""
    return as_files([("classifiers", _classifiers(source, f"{len(source)} inputs"))])


def _figures(sources: Sequence[Source], view: View) -> Iterator[tuple[str, Figure]]:
    sources = [_as_chosen(source, view) for source in sources if view.curves_of(source)]
    names, labels = _names(sources), Labels(sources)
    yield "accuracy", _accuracy(names)
    yield from _envelope(names)
    if known := {source: name for source, name in names.items() if _top_probability(source) is not None}:
        yield "probability", _probability(known)
    ensembles = [source for source in sources if len(source.rows) > 1]
    for source in ensembles:
        suffix = f"-{sources.index(source) + 1}" if len(ensembles) > 1 else ""
        title = f"{source.name}: {labels.inputs(source)} inputs"
        if source.stops_early:
            title += ", stopped early"
        yield f"classifiers{suffix}", _classifiers(source, title)
        if source.regimes and source.has_one_noise:
            yield f"regimes{suffix}", gap_plots.regimes(source, title)
            yield f"gaps{suffix}", gap_plots.against_members(source, title, view)
            yield f"example{suffix}", gap_plots.example(source, view)


def _as_chosen(source: Source, view: View) -> Source:
    """With the chosen threats only, and the first chosen classifier as its main one."""
    threats = view.threats_of(source)
    curves = [curve for curve in source.curves if curve.threat in threats]
    return replace(
        source, curves=curves, main=view.classifiers_of(source)[0] if view.classifiers else source.main
    )


def _names(sources: Sequence[Source]) -> dict[Source, str]:
    """For legends: as in the short table, a name says whatever sets its source apart."""
    labels, names = Labels(sources, short=True), {}
    rows = [labels.row(source, []) for source in sources]
    differing = [key for key in rows[0].settings if len({row.settings[key] for row in rows} - {""}) > 1]
    for source, row in zip(sources, rows, strict=True):
        name, details = row.labels["source"] if source.sweep else source.name, []
        if len(source.rows) > 1:
            details.append(source.main)
        if source.sigma and "σ" not in name:
            details.append(f"σ = {source.sigma_text()}")
        if noise := row.settings.get("noise"):
            details.append(noise)
        details += [
            f"{key} = {row.settings[key]}"
            for key in differing
            if row.settings[key] not in ("", EXACT, ALL_PASSES) and key not in ("order", "noise")
        ]
        if not labels.inputs(source).isdigit():
            details.append(f"inputs {labels.inputs(source)}")
        if source.stops_early and any(c.is_lower_bound for c in source.curves if c.classifier == source.main):
            details.append("stopped early")
        names[source] = ": ".join(filter(None, [name, ", ".join(details)]))
    return names


def _envelope(names: Mapping[Source, str]) -> Iterator[tuple[str, Figure]]:
    """The best over σ at each radius: of each sweep, and of other sources with the same α and data.

    A lone run under another noise is drawn beside them.
    """
    sweeps: list[list[Source]] = []
    for contest in contests(list(names)):
        for family in groups(contest, lambda first, second: first.sweep == second.sweep):
            smoothings = {(s.sigma_text() or s, s.noise_text() or "gaussian") for s in family}
            if len(smoothings) > 1 and family not in sweeps:
                sweeps.append(family)
    if not sweeps:
        return
    noises = {source.noise_text() or "gaussian" for family in sweeps for source in family}
    sweeps += [[source] for source in names if (source.noise_text() or "gaussian") not in noises]
    threats = _threats([source for family in sweeps for source in family])
    figure, panels = make_panels(len(threats))
    legend = {}
    for k, family in enumerate(sweeps):
        # With several sweeps a colour stands for a sweep, and its runs need no names.
        colour = "black" if len(sweeps) == 1 else line_style(k)["color"]
        title = "envelope" if len(sweeps) == 1 else family[0].sweep or ", ".join(s.name for s in family)
        for axes, threat in zip(panels, threats, strict=True):
            curves = {source: c for source in family if (c := source.curve(source.main, threat))}
            for source, curve in curves.items():
                if len(sweeps) == 1:
                    legend[names[source]] = draw_curve(axes, curve, **line_style(family.index(source)))
                else:
                    draw_curve(axes, curve, color=colour, linewidth=0.6)
            if curves:
                radii = corners(*curves.values())
                best = 100 * np.max([certified_accuracy(curve, radii) for curve in curves.values()], 0)
                (line,) = axes.step(radii, best, where="pre", color=colour, linewidth=4, alpha=0.3, zorder=1)
                legend[f"{title}: the best at each radius" if len(family) > 1 else names[family[0]]] = line
    finish_curves(panels, threats)
    add_legend(figure, [(line, name) for name, line in legend.items()] + target_key(figure))
    yield "envelope", figure


def _threats(sources: Sequence[Source]) -> list[str]:
    """One for each panel. A noise for ℓ1 puts that norm first."""
    ordered = sorted(sources, key=lambda source: not source.has_l1_noise)
    return list(dict.fromkeys(curve.threat for source in ordered for curve in source.curves))


def _top_probability(source: Source) -> Floats | None:
    """A log has only the lower bound Φ(radius / σ) that its radius rests on, and none where it abstains."""
    rows = source.rows[source.main]
    if "top_probability" in rows:
        return rows["top_probability"]
    if "radius" in rows and source.sigma and source.curves[0].threat == "l2":
        return special.ndtr(rows["radius"].clip(0) / source.sigma)
    return None


def _accuracy(names: Mapping[Source, str]) -> Figure:
    """A panel for each threat, and a colour for each source's main classifier."""
    threats = _threats(list(names))
    figure, panels = make_panels(len(threats))
    legend, compared = [], False
    for j, (source, name) in enumerate(names.items()):
        style = line_style(j)
        for curve in (curve for curve in source.curves if curve.classifier == source.main):
            axes = panels[threats.index(curve.threat)]
            line = draw_curve(axes, curve, **style)
            if curve.zeroth is not None:
                compared, zeroth = True, curve.at_order_zero()
                draw_curve(axes, zeroth, color=style["color"], **DASHED)
                radii = corners(curve, zeroth)
                low, high = (100 * certified_accuracy(each, radii) for each in (zeroth, curve))
                axes.fill_between(radii, low, high, step="pre", color=style["color"], alpha=0.15, linewidth=0)
        legend.append((line, f"{name}, order {source.order}" if source.order else name))
    if compared:
        dashed = Line2D([], [], color="#444444", **DASHED)
        legend.append((dashed, "order 0, from the same samples"))
    finish_curves(panels, threats)
    add_legend(figure, legend + target_key(figure))
    return figure


def _classifiers(source: Source, title: str) -> Figure:
    """The ensembles of one run against its members."""
    threat = source.curves[0].threat
    figure, (axes,) = make_panels(1)
    curves, legend = [curve for curve in source.curves if curve.threat == threat], []
    members = [curve for curve in curves if curve.classifier in source.members]
    lines = [draw_curve(axes, curve, color=GREY, linewidth=0.7) for curve in members]
    for j, curve in enumerate(curve for curve in curves if curve not in members):
        legend.append((draw_curve(axes, curve, **line_style(j)), curve.classifier))
    finish_curves([axes], [threat])
    axes.set_title(title)
    add_legend(figure, legend + [(line, "members") for line in lines[:1]] + target_key(figure))
    return figure


def _probability(names: Mapping[Source, str]) -> Figure:
    """Histograms over the log-odds, where the radius grows evenly, with unanimous votes set apart."""
    figure, panels = make_panels(len(names), most=2)
    for axes, (source, name) in zip(panels, names.items(), strict=True):
        rows = source.rows[source.main]
        top = _top_probability(source)
        assert top is not None
        abstains = rows["predict"] < 0 if "predict" in rows else top <= 0.5
        is_counted = "top_probability" in rows
        near = top.clip(0.101, 1 - 1e-8) if is_counted else np.where(abstains, 0.4, top.clip(0.5, 1 - 1e-8))
        odds = np.log10(near / (1 - near))
        last = max(math.ceil(odds[top < 1].max(initial=0) - 1e-3), 1)
        odds = np.where(top < 1, odds.clip(max=last - 1e-3), last + 5 / 6)
        parts = [odds[own] for own in (rows["correct"], ~rows["correct"] & ~abstains, abstains)]
        *_, bars = axes.hist(
            parts,
            [k / 3 for k in range(-3, 3 * last + 4)],
            weights=[np.full(len(part), 100 / len(top)) for part in parts],
            stacked=True,
            color=[COLOURS[0], COLOURS[1], GREY],
            rwidth=0.9,
        )
        ticks = [".1", ".5", *(f".{'9' * k}" if k < 6 else "" for k in range(1, last + 1)), "1"]
        axes.set_xticks([*range(-1, last + 1), last + 5 / 6], ticks, fontsize=7)
        label = (
            "top class's share of the noisy samples"
            if is_counted
            else "lower bound on the top class's probability"
        )
        axes.set(xlabel=label, ylabel="inputs (%)")
        axes.set_title(name, fontsize=8)
        axes.grid(axis="y")
    add_legend(figure, list(zip(bars, ("correct", "wrong", "abstains"), strict=True)))  # type: ignore[arg-type]
    return figure
