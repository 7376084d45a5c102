"""Sheets of figures as Markdown, LaTeX or CSV. Whatever a name holds, it stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from certens.reports.measures import Measure, floor_text
from certens.reports.sources import ALL_PASSES, EXACT

_AS_NUMBERS = {"?": "", EXACT: "0", ALL_PASSES: ""}


@dataclass(frozen=True)
class Row:
    """A setting gets a column only if the rows differ in it. Otherwise the caption gives it."""

    labels: dict[str, str]
    measures: list[Measure]
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sheet:
    """One table. All its rows have the same labels and statistics."""

    title: str
    rows: list[Row]
    caption: str = ""
    findings: Sequence[str] = ()  # sentences that follow the table


@dataclass(frozen=True)
class _Markup:
    text: Callable[[str], str]
    plus_minus: str
    bold: str


def markdown(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    parts = []
    captions = [_caption(sheet) for sheet in sheets]
    for sheet, caption, following in zip(sheets, captions, [*captions[1:], ""], strict=True):
        cells, labels = _grid(sheet, _Markup(_markdown_text, "{} ±{}", "**{}**"))
        header, *body = aligned(cells, labels)
        rule = ["-" * len(cell) for cell in header[:labels]]
        rule += [":".rjust(len(cell), "-") for cell in header[labels:]]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        parts += [f"## {_markdown_text(sheet.title)}", table]
        if caption != following:  # tables in a row share a caption that is the same
            parts.append(_markdown_text(caption))
        parts.append(_bullets(sheet.findings))
    parts += ["## Notes", _bullets(notes)] if notes else []
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    markup = _Markup(_latex_text, r"{}{{\scriptsize$\,\pm${}}}", r"\textbf{{{}}}")
    for sheet, key in zip(sheets, _latex_keys(sheets), strict=True):
        cells, labels = _grid(sheet, markup)
        title = sheet.title if sheet.title.endswith("?") else f"{sheet.title}."
        header, *body = (" & ".join(row) + r" \\" for row in aligned(cells, labels))
        lines += [
            r"\begin{table}[tbp]",
            r"\centering",
            rf"\caption{{{_latex_text(f'{title} {_caption(sheet)}'.strip())}}}",
            rf"\label{{tab:{key}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(cells[0]) - labels)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            "\\end{table}\n",
            *(f"{_latex_text(finding)}\n" for finding in sheet.findings),
        ]
    return "\n".join([*lines, *(f"{_latex_text(note)}\n" for note in notes)])


def tidy_csv(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    """One table with a row for each figure, and shares from 0 to 1. It has no place for the notes."""
    labels = ("source", "σ", "inputs", "classifier", "threat", "order")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = ("statistic", "radius", "value", "low", "high", "bound", "best")
    more = ("against", "class", "α", "n", "precision", "noise")
    writer.writerow([{"σ": "sigma", "α": "alpha"}.get(name, name) for name in (*labels, *figures, *more)])
    for row in (row for sheet in sheets for row in sheet.rows):
        cells = row.settings | row.labels
        for name in ("α", "n"):
            cells[name] = _AS_NUMBERS.get(cells.get(name, ""), cells.get(name, "").replace(",", ""))
        for each in row.measures:
            numbers = [each.value, *(each.interval or ())]
            shown = [floor_text(x, each.decimals + 2) if each.decimals else f"{x:.6g}" for x in numbers]
            value, low, high = shown if each.interval else (shown[0], "", "")
            writer.writerow(
                [
                    *(_csv_text(cells.get(label, "")) for label in labels),
                    each.statistic,
                    "" if each.radius is None else _radius_text(each.radius),
                    *(value, low, high),
                    {"": "", "≥": "lower", "≤": "upper", "≈": "unknown"}[each.bound],
                    _csv_text(each.best),
                    *(_csv_text(cells.get(label, "")) for label in more),
                ]
            )
    return text.getvalue()


FORMATS = {"markdown": (markdown, "md"), "latex": (latex, "tex"), "csv": (tidy_csv, "csv")}


def aligned(rows: Sequence[Sequence[str]], labels: int) -> list[list[str]]:
    """The cells padded to their column's width: the first `labels` to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[(c.ljust if j < labels else c.rjust)(widths[j]) for j, c in enumerate(row)] for row in rows]


def _settings(sheet: Sheet) -> dict[str, list[str]]:
    """The values that each setting takes in the rows that record it."""
    values: dict[str, dict[str, None]] = {}
    for row in sheet.rows:
        for name, value in row.settings.items():
            if value and name not in row.labels:
                values.setdefault(name, {})[value] = None
    return {name: list(found) for name, found in values.items()}


def _caption(sheet: Sheet) -> str:
    shared = {name: found[0] for name, found in _settings(sheet).items() if len(found) == 1}
    if not shared:
        return sheet.caption
    is_partial = not all(row.settings.get(name) for row in sheet.rows for name in shared)
    listed = ", ".join(f"{name} = {value}" for name, value in shared.items())
    return f"{sheet.caption} {'Where recorded,' if is_partial else 'Here'} {listed}.".strip()


def _grid(sheet: Sheet, markup: _Markup) -> tuple[list[list[str]], int]:
    """The header and the rows, and the number of label columns. One that is blank throughout is left out."""
    first, text = sheet.rows[0], markup.text
    labels = [label for label in first.labels if any(row.labels[label] for row in sheet.rows)]
    labels += [name for name, values in _settings(sheet).items() if len(values) > 1]
    cells = [[text(head) for head in (*labels, *map(_heading, first.measures))]]
    for row in sheet.rows:
        own = row.settings | row.labels
        cells.append([text(own.get(k, "")) for k in labels] + [_cell(m, markup) for m in row.measures])
        if any(measure.best for measure in row.measures):
            cells.append(
                ["reached by"] + [""] * (len(labels) - 1) + [text(each.best) for each in row.measures]
            )
    return cells, len(labels)


def _heading(measure: Measure) -> str:
    if measure.heading or measure.radius is None:
        return measure.heading or measure.statistic
    return f"r = {_radius_text(measure.radius)}"


def _cell(measure: Measure, markup: _Markup) -> str:
    shown = markup.text(measure.bound + measure.value_text())
    if measure.is_bold:
        shown = markup.bold.format(shown)
    return shown if measure.interval is None else markup.plus_minus.format(shown, measure.width_text())


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_markdown_text(line)}" for line in lines)


def _latex_keys(sheets: Sequence[Sheet]) -> list[str]:
    """For `\\label`: each title's words, and a number if they have come before. It stays as a run grows."""
    titles = (re.sub(r" on [\d,]+ inputs?", "", sheet.title).lower() for sheet in sheets)
    words = ["-".join(re.findall(r"[a-z0-9]+", title)) for title in titles]
    return [f"{key}-{words[: j + 1].count(key)}" if key in words[:j] else key for j, key in enumerate(words)]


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
        "≈": r"$\approx$",
        "−": "$-$",
    }
)
NORM_SYMBOLS = {"l0": r"$\ell_0$", "l1": r"$\ell_1$", "l2": r"$\ell_2$", "linf": r"$\ell_\infty$"}


def _latex_text(text: str) -> str:
    escaped = re.sub(r"-(?=-)", "-{}", text.translate(_LATEX))
    return re.sub(r"(?<!\S)(l0|l1|l2|linf)(?![^\s:,;)]|,\S)", lambda found: NORM_SYMBOLS[found[1]], escaped)


def _csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and one set to semicolons splits at them."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)
