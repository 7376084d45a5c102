"""A result as the tables of a run, and as its report."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from certens.api.solved import Solved
from certens.console import note
from certens.errors import InputError
from certens.reports.short import About, short_table
from certens.runs.lines import Head
from certens.runs.records import Records
from certens.runs.tables import Tables, join, of_records


def short(
    solved: Solved,
    radii: Sequence[float],
    classifiers: Sequence[str],
    threats: Sequence[str],
    is_full: bool,
    format: str,
) -> str:
    chosen: dict[str, Any] = {
        "radii": list(map(float, radii)),
        "classifiers": classifiers,
        "threats": threats,
    }
    text = short_table(_tables(solved), _about(solved), **chosen, all=is_full, format=format)
    if solved.shortfall and format == "markdown":
        return f"{text.rstrip()}\n\n{solved.shortfall}"
    if solved.shortfall:
        note(solved.shortfall)
    return text


def frame(solved: Solved) -> Any:
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise InputError("to_frame needs pandas. Install it with: pip install 'certens[pandas]'") from None
    found = pandas.DataFrame(_tables(solved).certificates)
    return found.drop(columns=["label", "correct"]) if solved.labels is None else found


def _about(solved: Solved) -> About:
    return About(solved.method, solved.precision, solved.decided_radii, solved.member_names)


def _tables(solved: Solved) -> Tables:
    labels = np.zeros_like(solved.index) if solved.labels is None else solved.labels
    found, parts = solved.certificates, []
    for rows, summary in solved.parts():
        pairs = zip(summary.index.tolist(), labels[rows].tolist(), strict=True)
        heads = [Head(idx, label, seconds=0.0) for idx, label in pairs]
        own = replace(
            found, prediction=found.prediction[rows], zeroth=found.zeroth[rows], radius=found.radius[rows]
        )
        parts.append(of_records(Records(heads, summary, own), solved.method))
    return join(parts)
