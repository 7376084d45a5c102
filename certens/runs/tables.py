"""`certificates.csv` and `regimes.csv`: a run's records, for people and their scripts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.certification.result import diagnoses, radius_comparisons
from certens.maths.normal import Floats
from certens.maths.threats import column_name
from certens.runs.manifest import Manifest
from certens.runs.records import Records
from certens.runs.store import TABLES, Run
from certens.storage import whole_file

Table = dict[str, NDArray[Any]]  # by column, sorted by idx

DECIMALS = 8


@dataclass(frozen=True)
class Tables:
    """`regimes` has no columns for a single model, and neither has any before an input has finished."""

    certificates: Table
    regimes: Table


def tabulate(run: Run) -> Tables:
    """The tables of a run, as far as it got, from its records."""
    manifest = run.manifest
    parts = [(_certificates(part, manifest), _regimes(part, manifest)) for part in run.records(proofs=False)]
    return Tables(*(_sorted([part[i] for part in parts]) for i in range(2)))


def write(run: Run) -> Tables:
    """Write both files, each whole or not at all. Any number of processes may do so at once."""
    while True:
        tables = tabulate(run)
        if not tables.certificates:
            return tables
        blank = {name: np.empty(0) for name in _REGIME_COLUMNS}
        for name, table in zip(TABLES, (tables.certificates, tables.regimes or blank), strict=True):
            with whole_file(run.folder / name) as file:
                file.writelines(line.encode() for line in lines(table))
        # A shard that ended meanwhile may have written longer tables, which ours have just replaced.
        shown = set(tables.certificates["idx"].tolist())
        longer = [request for request in run.requests() if not shown.issuperset(request)]
        if not (longer and any(map(run.done().issuperset, longer))):
            return tables


def exist(run: Run) -> bool:
    return any((run.folder / name).exists() for name in TABLES)


def are_whole(run: Run, inputs: int) -> bool:
    """Whether both files have the rows of this many inputs."""
    panel = run.manifest.panel
    each = len(panel.names), len(panel.ensembles) * panel.has_every_member
    paths = [run.folder / name for name in TABLES]
    return all(
        path.exists() and path.read_bytes().count(b"\n") > inputs * count
        for path, count in zip(paths, each, strict=True)
    )


def discard(run: Run) -> None:
    """Before records are added, so that no kill leaves tables that lack them."""
    for name in TABLES:
        (run.folder / name).unlink(missing_ok=True)


def lines(table: Table) -> Iterator[str]:
    """The header and the rows, as CSV. No cell needs quoting: all are numbers or names of ours."""
    yield ",".join(table) + "\n"
    forms = {"f": f"%.{DECIMALS}f", "b": "%d"}
    form = ",".join(forms.get(column.dtype.kind, "%s") for column in table.values()) + "\n"
    for start in range(0, len(table["idx"]), 10_000):
        cells = (column[start : start + 10_000].tolist() for column in table.values())
        yield from map(form.__mod__, zip(*cells, strict=True))


def round_down(radius: Floats, decimals: int = DECIMALS) -> Floats:
    return np.floor(radius * 10**decimals) / 10**decimals


_REGIME_COLUMNS = (
    "idx",
    "ensemble",
    "regime",
    "confirmed",
    "agreement",
    "gap",
    "best_member_gap",
    "worst_member_gap",
)


def _certificates(records: Records, manifest: Manifest) -> Table:
    summary, found = records.summary, records.certificates
    columns = {
        "idx": summary.index[:, None],
        "label": records.label[:, None],
        "classifier": np.array(manifest.panel.names),
        "predict": found.prediction,
        "correct": found.prediction == records.label[:, None],
        "samples": summary.samples[:, None],
        "radius_zeroth": round_down(found.zeroth),
        **{
            f"radius_{column_name(ball.name)}": round_down(found.radius[..., i])
            for i, ball in enumerate(manifest.method.balls)
        },
        "top_probability": 1 - summary.misses / summary.samples[:, None],
    }
    return {name: np.broadcast_to(values, found.prediction.shape).ravel() for name, values in columns.items()}


def _regimes(records: Records, manifest: Manifest) -> Table:
    compared = radius_comparisons(records.certificates.radius, manifest.method, manifest.panel)
    parts = [
        {
            "idx": records.summary.index,
            "ensemble": np.full(len(records.label), name),
            **{column: getattr(found, column) for column in _REGIME_COLUMNS[2:]},
            **{f"compared_{column_name(threat)}": labels for threat, labels in compared[name].items()},
        }
        for name, found in diagnoses(records.summary, manifest.method, manifest.panel).items()
    ]
    return _sorted(parts)


def _sorted(parts: list[Table]) -> Table:
    if not parts or not parts[0]:
        return {}
    order = np.argsort(np.concatenate([part["idx"] for part in parts]), kind="stable")
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
