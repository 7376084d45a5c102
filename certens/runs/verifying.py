"""Checking a stored run: its records against their own tallies and witnesses, and its tables against them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from certens.maths.checking.radii import proven_radii, zeroth_radii
from certens.maths.checking.summaries import contradictions
from certens.maths.proofs import ABSTAIN
from certens.runs import tables
from certens.runs.coverage import Coverage
from certens.runs.lines import is_intact
from certens.runs.records import Records
from certens.runs.specification import RunSpecification
from certens.runs.store import TABLES, BadRecord, Run

_ROUNDING = 1e-12  # relative: between two machines' libraries, and far below what the tables print


@dataclass(frozen=True)
class Verdict:
    inputs: int
    radii: int
    faults: list[str]  # each names its row
    coverage: Coverage | None = None  # unless the records cannot be told from another run's


def verify(run: Run) -> Verdict:
    # The run may be growing, and its tables follow its records. So what they must hold is settled before
    # they are read, and what they may hold afterwards.
    try:
        done = run.done()
    except BadRecord as error:
        return Verdict(0, 0, [str(error)])
    coverage = Coverage(done, run.requests())
    complete = coverage.is_complete
    written = {name: (run.folder / name).read_bytes() for name in TABLES if (run.folder / name).exists()}
    faults = list(_checksum_faults(run, done))
    parts = []
    inputs = 0
    can_tabulate = True
    try:
        for part in run.records():
            inputs += len(part.label)
            if miscounted := list(_count_faults(part, run.spec)):
                faults += miscounted
                can_tabulate = False
            else:
                faults += _radius_faults(part, run.spec)
                parts.append(tables.of_records(part, run.spec.method))
    except BadRecord as error:
        faults.append(str(error))
        can_tabulate = False
    if can_tabulate:
        for name, expected in zip(TABLES, tables.as_csv(tables.join(parts)), strict=True):
            if name in written:
                faults += _table_faults(name, written[name], expected, complete)
            elif complete:
                faults.append(f"{name} is missing; certens status {run.folder} writes it")
    if coverage.unrequested:
        faults.append("requests/ does not ask for every record, so others may have been left out")
    return Verdict(inputs, inputs * len(run.spec.voters.names) * len(run.spec.balls), faults, coverage)


def _checksum_faults(run: Run, done: set[int]) -> Iterator[str]:
    for line in run.lines():
        # A line that a crash cut short has no end, and its input is merely missing.
        ends = re.fullmatch(rb'\{"idx":(\d+),.*\}\s+', line)
        if ends and int(ends[1]) not in done and not is_intact(line):
            yield f"idx {int(ends[1])}: its record was changed after it was written (the checksum differs)"


def _count_faults(part: Records, spec: RunSpecification) -> Iterator[str]:
    wrong = contradictions(part.summary, spec.method)
    for i, k in np.argwhere(wrong):
        yield f"idx {part.summary.index[i]}, {spec.voters.names[k]}: its counts are no sample of this run"


def _radius_faults(part: Records, spec: RunSpecification) -> list[str]:
    summary, found, method = part.summary, part.certificates, spec.method
    proven = proven_radii(summary, method, found)
    answered = found.prediction != ABSTAIN
    allowed = proven * answered[..., None] * (1 + _ROUNDING)  # none for an abstention, and a NaN stays one
    checks = {}
    for i, ball in enumerate(method.balls):
        is_proved = found.radius[..., i] <= allowed[..., i]
        checks[f"the {ball.name} radius is not proved by the tally and its witness"] = ~is_proved
    own = proven[..., method.own_ball]
    must_abstain = own < 0 if method.is_exact else own <= 0
    is_other_class = found.prediction != summary.top
    checks["the tally does not support the prediction"] = answered & (is_other_class | must_abstain)
    checks["radius_zeroth is not that of the counts"] = ~np.isclose(
        found.zeroth, zeroth_radii(summary, method, found), rtol=1e-9, atol=1e-12
    )
    return [
        f"idx {summary.index[i]}, {spec.voters.names[k]}: {fault}"
        for fault, failed in checks.items()
        for i, k in np.argwhere(failed)
    ]


def _table_faults(name: str, written: bytes, expected: bytes, complete: bool) -> list[str]:
    """Every row must be the records' own. An unfinished run's table may lag behind them."""
    if written == expected:
        return []
    try:
        found = _rows(written)
    except csv.Error as error:
        return [f"{name} is no table: {error}"]
    who = "classifier" if name == TABLES[0] else "ensemble"
    faults = []
    unseen = {(row["idx"], row[who]): row for row in _rows(expected)}
    for given in found:
        key = given.get("idx", ""), given.get(who, "")
        place = f"{name}, idx {key[0]}, {key[1]}"
        row = unseen.pop(key, None)
        if row is None:
            faults.append(f"{place}: no record stands behind this row, or it stands twice")
            continue
        faults += [
            f"{place}: {column} is {given.get(column)}, but the record has {cell}"
            for column, cell in row.items()
            if not _same(given.get(column, ""), cell)
        ]
    if complete:
        faults += [f"{name}, idx {idx}, {which}: the row is missing" for idx, which in unseen]
    return faults


def _rows(table: bytes) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(table.decode("utf-8-sig", "replace"), newline=""), restval=""))


def _same(given: str, cell: str) -> bool:
    try:
        return given == cell or float(given) == float(cell)
    except ValueError:
        return False
