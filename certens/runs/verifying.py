"""Checking a stored run: its records against their own tallies and witnesses, and its tables against them."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from certens.maths.bounds import Method, miss_bound
from certens.maths.certificates import ABSTAIN
from certens.maths.normal import quantile
from certens.maths.witness import proven_radii
from certens.runs import records, tables
from certens.runs.manifest import Manifest
from certens.runs.records import Records
from certens.runs.store import TABLES, MalformedRecord, Run

_ROUNDING = 1e-12  # relative: between two machines' libraries, and far below what the tables print


@dataclass(frozen=True)
class Verdict:
    inputs: int
    radii: int
    faults: list[str]  # each names its row


def verify(run: Run) -> Verdict:
    done, faults, radii = run.done(), [], 0
    for line in run.lines():
        index = records.index_of(line)
        # A line that a crash cut short has no end, and its input is merely missing.
        if index is not None and index not in done and line.endswith(b"}\n"):
            faults.append(f"idx {index}: its record was changed after it was written (the checksum differs)")
    try:
        sound = True
        for part in run.records():
            radii += part.certificates.radius.size
            miscounted = list(_count_faults(part, run.manifest))
            faults += miscounted or _radius_faults(part, run.manifest)
            sound &= not miscounted
    except MalformedRecord as error:
        sound, faults = False, [*faults, str(error)]
    if sound:
        found, complete = tables.tabulate(run), bool(done) and run.requested() <= done
        for name, table in zip(TABLES, (found.certificates, found.regimes), strict=True):
            faults += _table_faults(run, name, table, complete)
    return Verdict(len(done), radii, faults)


def _count_faults(part: Records, manifest: Manifest) -> Iterator[str]:
    counts, totals = part.summary.counts, part.summary.counts.sum(-1)
    wrong = (
        (counts < 0).any(-1) | ~np.isin(totals, manifest.method.schedule.looks) | (totals != totals[:, :1])
    )
    wrong |= (part.summary.top < 0) | (part.summary.top >= manifest.classes)
    for i, k in np.argwhere(wrong):
        yield f"idx {part.summary.index[i]}, {manifest.panel.names[k]}: its counts are no sample of this run"


def _radius_faults(part: Records, manifest: Manifest) -> list[str]:
    summary, found, method = part.summary, part.certificates, manifest.method
    proven = proven_radii(summary, method, found.witnesses, found.marches)
    answered = found.prediction != ABSTAIN
    checks = {
        f"the {ball.name} radius is not proved by the tally and its witness": ~(
            found.radius[..., i] <= proven[..., i] * answered * (1 + _ROUNDING)
        )
        for i, ball in enumerate(method.balls)
    }
    checks["the tally does not support the prediction"] = answered & (
        (found.prediction != summary.top) | (proven[..., 0] <= 0)
    )
    checks["radius_zeroth is not that of the counts"] = ~np.isclose(
        found.zeroth, _zeroth(part, method), 1e-9, 1e-12
    )
    return [
        f"idx {summary.index[i]}, {manifest.panel.names[k]}: {fault}"
        for fault, failed in checks.items()
        for i, k in np.argwhere(failed)
    ]


def _zeroth(part: Records, method: Method) -> np.ndarray:
    return method.sigma * np.maximum(-quantile(miss_bound(part.summary, method.schedule, method.alpha)), 0)


def _table_faults(run: Run, name: str, table: tables.Table, complete: bool) -> list[str]:
    """Every row must be the records' own. An unfinished run's table may lag behind them."""
    if not (run.folder / name).exists():
        return [f"{name} is missing; certens status {run.folder} writes it"] if complete else []
    who = "classifier" if name == TABLES[0] else "ensemble"
    header, *rows = csv.reader(tables.lines(table)) if table else [["idx", who]]
    expected = {(row[0], row[header.index(who)]): row for row in rows}
    faults = []
    with (run.folder / name).open(newline="", encoding="utf-8-sig", errors="replace") as file:
        for given in csv.DictReader(file, restval=""):
            key = given.get("idx", ""), given.get(who, "")
            place, row = f"{name}, idx {key[0]}, {key[1]}", expected.pop(key, None)
            if row is None:
                faults.append(f"{place}: no record stands behind this row, or it stands twice")
                continue
            faults += [
                f"{place}: {column} is {given.get(column)}, but the record has {cell}"
                for column, cell in zip(header, row, strict=True)
                if not _same(given.get(column, ""), cell)
            ]
    return faults + [f"{name}, idx {idx}, {which}: the row is missing" for idx, which in expected if complete]


def _same(given: str, cell: str) -> bool:
    try:
        return given == cell or float(given) == float(cell)
    except ValueError:
        return False
