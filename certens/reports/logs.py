"""Reading a certification log or a `certificates.csv` by column name, also after a spreadsheet saved it."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.errors import InputError
from certens.maths.arrays import Floats

_LARGEST_FILE = 2**28  # bytes; twice what 50,000 inputs of 20 classifiers take
_MOST_CLASSIFIERS = 1000
_DELIMITERS = "\t,;| "
_HEADER_WITHIN = 100  # lines
_WHOLE = ("idx", "label", "predict", "samples")
_GROUPED = re.compile(r"\d{1,3}([,.'’\s]\d{3})+")
_WRAPPED = re.compile(r"(?:tensor\()?\[?\s*(-?[\d.]+)\s*\]?(?:, device='[\w:]+')?\)?")  # as Python prints [3]
_RADII = {"radius": "l2", "l2_radius": "l2", "l1_radius": "l1", "linf_radius": "linf"}
_NOT_A_TRUTH = "and not 0 or 1, nor a running total of the rows that are right"
_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Log:
    """The columns that a report uses, by their lower-case names, and what its reader should be told."""

    columns: dict[str, NDArray[Any]]
    notes: list[str]
    threat: str = "l2"  # of the column `radius`


def read_log(path: Path) -> Log:
    """Every row of the file, or an `InputError` that names the first line that cannot be trusted."""
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is over {_LARGEST_FILE >> 20} MiB, which no log is. Name a log or a run.")
    # A spreadsheet's "Unicode text" is UTF-16. What is not UTF-8 can only be in cells that we do not read.
    lines = content.decode(json.detect_encoding(content), "replace").splitlines(keepends=True)
    try:
        cells, numbers, notes = _cells(lines)
        columns = {name: _column(name, column, numbers) for name, column in cells.items()}
        threat = next((norm for name, norm in _RADII.items() if name in columns), "l2")
        columns = {"radius" if name in _RADII else name: column for name, column in columns.items()}
        if (correct := _from_running_total(columns, numbers)) is not None:
            notes.append("Its column correct is a running total.")
        else:
            correct = columns["correct"]
            _refuse(~np.isin(correct, (0, 1)), numbers, "correct", cells["correct"], _NOT_A_TRUTH)
        columns["correct"] = correct == 1
        _check(columns, numbers)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return Log(columns, notes, threat)


def _names(row: Sequence[str]) -> list[str]:
    return [cell.strip(" \t\xa0\ufeff#'\"").lower() for cell in row]


def _is_header(names: Sequence[str]) -> bool:
    return "correct" in names and any(name in names for name in (*_RADII, "radius_l2"))


def _find_header(lines: list[str]) -> tuple[int, str]:
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            if _is_header(_names(line.strip().split(delimiter))):
                return start, delimiter
    raise InputError(
        "there is no header with the columns radius and correct.\n"
        "Give a run's folder, or a log as text; from a spreadsheet, save it as CSV."
    )


def _places(names: list[str], line: int) -> dict[str, int]:
    radii = [name for name in names if name.startswith("radius_")]
    ours = "classifier" in names and "radius_l2" in names
    used = ["idx", "label", "predict", "correct"]
    theirs = [name for name in _RADII if name in names]
    used += ["classifier", "samples", "top_probability", *radii] if ours else theirs[:1]
    if not ours and not theirs:
        raise InputError(f"line {line} has neither a radius nor a classifier column. Restore the original.")
    for name in used:
        if names.count(name) > 1:
            raise InputError(f"line {line} names the column {name} twice. Rename the one to leave out.")
    return {name: names.index(name) for name in used if name in names}


def _cells(lines: list[str]) -> tuple[dict[str, list[str]], list[int], list[str]]:
    """The text of each column, the line of each row, and notes."""
    start, delimiter = _find_header(lines)
    body = [line.strip() for line in lines[start:]] if delimiter == " " else lines[start:]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: dict[str, list[str]] = {}
    places: dict[str, int] = {}
    numbers, notes, width = [], [], 0
    for row in reader:
        line, text = start + reader.line_num, "".join(row).strip()
        if "correct" in text.lower() and _is_header(names := _names(row)):  # appended runs repeat it
            places, width = _places(names, line), len(names)
            cells = cells or {name: [] for name in places}
            if set(places) != set(cells):
                raise InputError(f"line {line} starts a log with other columns. Give it a file of its own.")
        elif not text or text.startswith("#"):
            continue
        elif len(row) < width and line == len(lines) and not lines[-1].endswith(("\n", "\r")):
            notes.append(f"Its last line, {line}, is cut short and left out, so it seems unfinished.")
        elif not places or len(row) <= max(places.values()) or "".join(row[width:]).strip():
            raise InputError(f"line {line} has {len(row)} cells and the header {width}. Mend or delete it.")
        else:
            numbers.append(line)
            for name, place in places.items():
                cells[name].append(row[place].strip())
    if not numbers:
        raise InputError("there is a header and no row yet.")
    return cells, numbers, notes


def _column(name: str, cells: list[str], lines: list[int]) -> NDArray[Any]:
    if name == "classifier":
        return np.array(cells, object)
    plain = [cell.replace("−", "-") for cell in cells]
    plain = [
        found[1] if cell[-1:] in "])" and (found := _WRAPPED.fullmatch(cell)) else cell for cell in plain
    ]
    if name == "correct":
        plain = [_TRUTH.get(cell.strip("[]").lower(), cell) for cell in plain]
    if name in (*_WHOLE, "correct"):
        # 2.000 is two thousand, unless the column is written with decimals throughout.
        if name == "samples" or any(cell.isdigit() for cell in plain):
            plain = [re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell for cell in plain]
    elif any("." in cell for cell in plain):
        commas = np.array(["," in cell for cell in plain])
        _refuse(commas, lines, name, cells, "though other rows have decimal points")
    values = np.array([_number(cell) for cell in plain])
    _refuse(~(abs(values) < 1e15), lines, name, cells, "which is not a number that a log can hold")
    if name == "correct":
        return values
    if name in _WHOLE:
        _refuse(values != values.round(), lines, name, cells, "which is not a whole number")
        return values.astype(np.int64)
    _refuse(_lost_points(values), lines, name, cells, "which seems to have lost its decimal point")
    return values


def _from_running_total(columns: dict[str, NDArray[Any]], lines: list[int]) -> NDArray[Any] | None:
    """Each row's own 0 or 1, if `correct` counts the right rows so far. An appended run counts anew."""
    total = columns["correct"]
    restarts = np.diff(lines, prepend=lines[0]) > 1  # after a header
    if "idx" in columns:
        restarts |= np.diff(columns["idx"], prepend=0) < 0
    steps = np.diff(total, prepend=0)
    if "label" in columns and "predict" in columns:
        right = columns["label"] == columns["predict"]
        counts = (steps == right) | (restarts & (total == right))
        return right if counts.all() and (total != right).any() else None
    steps = np.where(restarts & (steps < 0), total, steps)
    return steps if total.max() > 1 and np.isin(steps, (0, 1)).all() else None


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan


def _lost_points(values: Floats) -> NDArray[np.bool_]:
    """Where the comma is the decimal mark, a spreadsheet reads 0.378 as 378, and leaves 0.37 alone."""
    whole = values == values.round()
    truly_large = (~whole & (values > 10)).any()
    return whole & (values >= 100) & (not truly_large)


def _check(columns: dict[str, NDArray[Any]], lines: list[int]) -> None:
    if len(set(columns.get("classifier", ()))) > _MOST_CLASSIFIERS:
        raise InputError(f"it names over {_MOST_CLASSIFIERS:,} classifiers. Report on fewer at a time.")
    correct = columns["correct"]
    for name, column in columns.items():
        if name.startswith("radius"):
            _refuse(correct & (column < 0), lines, name, column, "though the row is correct")
    if (predict := columns.get("predict")) is not None:
        _refuse(correct & (predict < 0), lines, "predict", predict, "though the row is correct")


def _refuse(faults: NDArray[np.bool_], lines: list[int], name: str, cells: Any, reason: str) -> None:
    if faults.any():
        row = int(faults.argmax())
        raise InputError(
            f"line {lines[row]} has {name} = {str(cells[row])[:40]!r}, {reason}.\n"
            "Mend or delete that line, or give the log as its program wrote it."
        )
