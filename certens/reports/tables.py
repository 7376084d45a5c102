"""A report's tables and notes, in their order."""

from collections.abc import Sequence
from dataclasses import replace

from certens.errors import InputError
from certens.reports import accuracy, ensembles, paired
from certens.reports.formats import FORMATS
from certens.reports.labels import Labels
from certens.reports.sources import Source
from certens.reports.view import View, scales_of


def report(sources: Sequence[Source], view: View, format: str = "markdown") -> str:
    """CSV is for programs, so it is never the short table."""
    if format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Use one of {', '.join(FORMATS)}.")
    if format == "csv":
        view = replace(view, is_full=True)
    view.check(sources)
    labels, scales = Labels(sources, short=not view.is_full), scales_of(sources, view)
    sheets = (accuracy.full_sheets if view.is_full else accuracy.short_sheets)(labels, scales, view)
    if view.baseline:
        sheets += paired.baseline_sheets(labels, scales, view)
    if not (view.baseline and any(view.baseline in (*s.members, *s.renamed) for s in sources)):
        sheets += paired.member_sheets(labels, scales, view)
    if view.is_full:
        sheets += ensembles.regime_sheets(labels, view)
    if view.member_gaps:
        sheets += ensembles.fixed_member_sheets(labels, view)
    if view.by_class:
        sheets += accuracy.class_sheets(labels, scales, view)
    render, _ = FORMATS[format]
    return render(sheets, notes(sources, view))


def accuracy_table(sources: Sequence[Source], view: View) -> str:
    """The short table alone, with no comparison and no notes."""
    render, _ = FORMATS["markdown"]
    return render(accuracy.short_sheets(Labels(sources, short=True), scales_of(sources, view), view), [])


def notes(sources: Sequence[Source], view: View) -> list[str]:
    """Whatever keeps the figures from being compared at face value."""
    left_out = [f"{each.name} has none of these threats." for each in sources if not view.curves_of(each)]
    return Labels(sources).notes() + left_out
