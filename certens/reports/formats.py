"""Sheets of figures as Markdown, LaTeX or CSV. Whatever a name holds, it stays text."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from certens.reports.measures import Measure, floor_text


@dataclass(frozen=True)
class Row:
    labels: dict[str, str]
    measures: list[Measure]


@dataclass(frozen=True)
class Sheet:
    """One table. All its rows have the same labels and statistics."""

    title: str
    rows: list[Row]
    caption: str = ""


def markdown(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    parts = []
    for sheet in sheets:
        cells, labels = _grid(sheet, _markdown_text, "{} ±{}")
        header, *body = aligned(cells, labels)
        rule = [
            "-" * len(cell) if j < labels else "-" * (len(cell) - 1) + ":" for j, cell in enumerate(header)
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        parts += [f"## {_markdown_text(sheet.title)}", table, _markdown_text(sheet.caption)]
    parts += ["## Notes", "\n".join(f"- {_markdown_text(note)}" for note in notes)] if notes else []
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    lines = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for sheet in sheets:
        cells, labels = _grid(sheet, _latex_text, r"{}{{\scriptsize$\,\pm${}}}")
        header, *body = (" & ".join(row) + r" \\" for row in aligned(cells, labels))
        lines += [
            r"\begin{table}[tbp]",
            r"\centering",
            rf"\caption{{{_latex_text(f'{sheet.title}. {sheet.caption}'.strip())}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(cells[0]) - labels)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{adjustbox}",
            "\\end{table}\n",
        ]
    return "\n".join([*lines, *(f"{_latex_text(note)}\n" for note in notes)])


def tidy_csv(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    """One table with a row for each figure, and shares from 0 to 1. It has no place for the notes."""
    labels = ("source", "σ", "inputs", "classifier", "threat", "order")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = ("statistic", "radius", "value", "low", "high", "bound", "best")
    writer.writerow([*(label.replace("σ", "sigma") for label in labels), *figures])
    for row in (row for sheet in sheets for row in sheet.rows):
        for each in row.measures:
            numbers = [each.value, *(each.interval or ())]
            shown = [floor_text(x, each.decimals + 2) if each.decimals else f"{x:.6g}" for x in numbers]
            writer.writerow(
                [
                    *(_csv_text(row.labels.get(label, "")) for label in labels),
                    each.statistic,
                    "" if each.radius is None else _radius_text(each.radius),
                    *[*shown, "", ""][:3],
                    {"": "", "≥": "lower", "≤": "upper"}[each.bound],
                    _csv_text(each.best),
                ]
            )
    return text.getvalue()


FORMATS = {"markdown": (markdown, "md"), "latex": (latex, "tex"), "csv": (tidy_csv, "csv")}


def aligned(rows: Sequence[Sequence[str]], labels: int) -> list[list[str]]:
    """The cells padded to their column's width: the first `labels` to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[(c.ljust if j < labels else c.rjust)(widths[j]) for j, c in enumerate(row)] for row in rows]


def _grid(sheet: Sheet, text: Callable[[str], str], plus_minus: str) -> tuple[list[list[str]], int]:
    """The header and the rows, and the number of label columns. One that is blank throughout is left out."""
    first = sheet.rows[0]
    labels = [label for label in first.labels if any(row.labels[label] for row in sheet.rows)]
    heads = [m.statistic if m.radius is None else f"r = {_radius_text(m.radius)}" for m in first.measures]
    cells = [[text(head) for head in (*labels, *heads)]]
    for row in sheet.rows:
        cells.append(
            [text(row.labels[k]) for k in labels] + [_cell(m, text, plus_minus) for m in row.measures]
        )
        if any(measure.best for measure in row.measures):
            cells.append(
                ["reached by"] + [""] * (len(labels) - 1) + [text(each.best) for each in row.measures]
            )
    return cells, len(labels)


def _cell(measure: Measure, text: Callable[[str], str], plus_minus: str) -> str:
    value, decimals = measure.value, measure.decimals
    shown = text(measure.bound) + (floor_text(value, decimals) if decimals else f"{100 * value:.1f}")
    if measure.interval is None:
        return shown
    width = max(value - measure.interval[0], measure.interval[1] - value) * (1 if decimals else 100)
    digits = decimals or 1
    return plus_minus.format(shown, f"{math.ceil(width * 10**digits) / 10**digits:.{digits}f}")


def _radius_text(radius: float) -> str:
    return np.format_float_positional(radius, trim="-")


def _markdown_text(text: str) -> str:
    # An underscore inside a word marks nothing up, and file names are full of them.
    return re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*`"}  # after \\, LaTeX would read [ and * as options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "σ": r"$\sigma$",
        "α": r"$\alpha$",
        "±": r"$\pm$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)
NORM_SYMBOLS = {"l1": r"$\ell_1$", "l2": r"$\ell_2$", "linf": r"$\ell_\infty$"}


def _latex_text(text: str) -> str:
    escaped = re.sub(r"-(?=-)", "-{}", text.translate(_LATEX))
    return re.sub(r"(?<!\S)(l1|l2|linf)(?![^\s:])", lambda found: NORM_SYMBOLS[found[1]], escaped)


def _csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and one set to semicolons splits at them."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)
