"""Runs and logs in one form: for each classifier and threat, a radius at each input."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.errors import InputError
from certens.maths.normal import Floats, Integers
from certens.maths.threats import column_name
from certens.reports.logs import read_log
from certens.runs.coverage import Coverage
from certens.runs.specification import RunSpecification
from certens.runs.store import TABLES, Run
from certens.runs.tables import Tables, read

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Curve:
    """One classifier against one threat. Its radii may be compared with `scale` times an ℓ2 radius."""

    classifier: str
    threat: str
    radius: Floats
    correct: NDArray[np.bool_]
    scale: float = 1.0
    zeroth: Floats | None = None  # what zeroth order gives against this threat, if it differs


@dataclass(frozen=True, eq=False)
class Source:
    """A run or a log. None stands for what it does not record."""

    name: str
    rows: dict[str, Columns]  # by classifier; a log's only one is called ""
    curves: list[Curve]
    main: str = ""  # the classifier that stands for the whole
    sigma: float | None = None
    order: int | None = None
    stops_early: bool | None = False
    targets: Sequence[float] = ()
    coverage: Coverage | None = None
    data: str | None = None  # the data set's hash
    regimes: Columns = field(default_factory=dict)
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.rows[self.main]["correct"])

    @property
    def index(self) -> Integers:
        return self.rows[self.main].get("idx", np.arange(len(self)))

    @property
    def is_lower_bound(self) -> bool:
        """Whether the radii may be less than the whole sample would give."""
        return self.stops_early is not False

    def falls_short(self, radius: float) -> bool:
        """Whether the accuracy at this ℓ2 radius is only a lower bound, as inputs stopped undecided."""
        return self.is_lower_bound and not np.isclose(radius, self.targets, rtol=1e-9, atol=0).any()


def read_sources(paths: Sequence[str], names: Sequence[str] = ()) -> list[Source]:
    """Each run folder, `certificates.csv` or log, called by `names` or else by the end of its path."""
    if names and len(names) != len(paths):
        raise InputError(f"There are {len(paths)} runs and logs, and {len(names)} names. Give one for each.")
    printable = ("".join(c if c.isprintable() else "?" for c in name) for name in names or _names(paths))
    return [_read(Path(path).expanduser(), name) for path, name in zip(paths, printable, strict=True)]


def from_run(name: str, spec: RunSpecification, tables: Tables) -> Source:
    """A run's tables, with only the threats that it asked for."""
    method, rows = spec.method, split(tables.certificates, "classifier")
    threats = [(b.name, f"radius_{column_name(b.name)}", b.scale) for b in method.balls if b.wanted]
    return Source(
        name,
        rows,
        _curves(rows, threats, beyond_zeroth=bool(method.order or method.two_sided)),
        spec.panel.main,
        method.sigma,
        method.order,
        spec.stops_early,
        spec.decided_radii,
        data=spec.settings.data,
        regimes=tables.regimes,
    )


def split(table: Columns, by: str) -> dict[str, Columns]:
    """The rows of a table for each value of one column, in the order of their first appearance."""
    masks = {name: table[by] == name for name in dict.fromkeys(table[by].tolist() if table else ())}
    return {name: {key: column[own] for key, column in table.items()} for name, own in masks.items()}


def same_data(first: Source, second: Source) -> bool:
    """False if they give the same index different labels, and so come from different data sets."""
    labels = [source.rows[source.main].get("label") for source in (first, second)]
    if labels[0] is None or labels[1] is None:
        return True
    _, here, there = np.intersect1d(first.index, second.index, return_indices=True)
    return np.array_equal(labels[0][here], labels[1][there])


def same_inputs(first: Source, second: Source) -> bool:
    """As far as they record: the same indices, labels and data set's hash."""
    same_hash = len({first.data, second.data} - {None}) < 2
    return (
        same_hash and np.array_equal(np.sort(first.index), np.sort(second.index)) and same_data(first, second)
    )


def _read(path: Path, name: str) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run's folder, a certificates.csv or a log.")
    if path.is_dir():
        return _read_run(path, name)
    if path.name == TABLES[0] and path.with_name("run.json").exists():
        return _read_run(path.parent, name)
    log = read_log(path)
    columns = log.columns
    if "radius" in columns:
        source = Source(name, {"": columns}, [Curve("", log.threat, columns["radius"], columns["correct"])])
    else:
        source = _lone_table(name, columns)
    notes = [*source.notes, *log.notes]
    if repeats := len(source) - len(np.unique(source.index)):
        notes.append(f"{repeats:,} rows repeat an idx. Every row counts, so its intervals are too narrow.")
    return replace(source, notes=notes)


def _read_run(folder: Path, name: str) -> Source:
    run = Run.with_records(folder)
    source = from_run(name, run.spec, read(run))
    coverage = Coverage(set(source.index.tolist()), run.requests())
    notes = [str(coverage), f"Its α is {run.spec.settings.alpha:g}."]
    notes += [f"An audit withdrew member{each.member} as {each.form}." for each in run.withdrawals()]
    return replace(source, coverage=coverage, notes=notes)


def _lone_table(name: str, columns: Columns) -> Source:
    """A `certificates.csv` without its run: every column of radii as it stands, and no settings."""
    rows = split(columns, "classifier")
    found = (re.fullmatch(r"radius_(l1|l2|linf)(?:_(.+))?", column) for column in columns)
    threats = [(":".join(filter(None, each.groups())), each[0], 1.0) for each in found if each]
    ensembles = [classifier for classifier in rows if not classifier.startswith("member")]
    caveat = (
        "A table alone does not say which inputs were asked for, or whether they stopped early, so its "
        "figures are marked as bounds. Its run's folder does say."
    )
    curves = _curves(rows, threats, beyond_zeroth="radius_zeroth" in columns)
    # Zeroth order's ℓ∞ radius needs the dimension, which the table lacks.
    curves = [replace(curve, zeroth=None) if curve.threat.startswith("linf") else curve for curve in curves]
    return Source(name, rows, curves, (*ensembles, *rows)[0], stops_early=None, notes=[caveat])


def _curves(
    rows: dict[str, Columns], threats: list[tuple[str, str, float]], beyond_zeroth: bool
) -> list[Curve]:
    return [
        Curve(name, threat, own[column], own["correct"], scale, own["radius_zeroth"] * scale)
        if beyond_zeroth
        else Curve(name, threat, own[column], own["correct"], scale)
        for name, own in rows.items()
        for threat, column, scale in threats
    ]


def _names(paths: Sequence[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart. `sigma_0.25` has no suffix to drop."""
    whole = [os.path.abspath(path) for path in paths]
    short = [re.sub(r"(?<=[^/])(/certificates)?\.(csv|tsv|txt|log)$", "", path) for path in whole]
    parts = [Path(path).parts for path in (short if len(set(short)) == len(set(whole)) else whole)]
    for length in range(1, max(map(len, parts)) + 1):
        ends = Counter(each[-length:] for each in set(parts))
        if max(ends.values()) == 1:
            break
    return [str(Path(*each[-length:])) for each in parts]
