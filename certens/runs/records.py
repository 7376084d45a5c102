"""What a run's record holds after its head: the input's tally, its certificates and their witnesses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from certens.maths.arrays import Integers
from certens.maths.proofs import Certificates, March
from certens.maths.tally import ESTIMATORS, STATISTICS, Summary
from certens.runs.lines import Head
from certens.runs.specification import RunSpecification

_WITNESS_COLUMNS = {0: [], 3: [0, 1, 2], 4: [0, 3, 4, 5]}  # none, a slab, or the dual's multipliers


@dataclass(frozen=True)
class Records:
    heads: Sequence[Head]
    summary: Summary
    certificates: Certificates

    @property
    def label(self) -> Integers:
        return np.array([head.label for head in self.heads], np.int64)


class _Tabled(msgspec.Struct):
    """The fields that the tables need. Each has an entry for each classifier."""

    top: list[int]
    pilot_rate: list[float]
    counts: list[tuple[list[int], list[int]]]
    predict: list[int]
    radius_zeroth: list[float]
    radius: list[list[float]]


class _Proved(_Tabled):
    gradient: list[list[list[list[float]]]] | None
    curvature: list[list[list[float]]] | None
    witnesses: list[list[list[float]]]
    marches: list[tuple[int, int, float, list[list[float]]]]
    member_misses: list[int] | None = None
    caps: list[list[float]] | None = None


def encode(summary: Summary, found: Certificates) -> list[dict[str, Any]]:
    """The fields of each input."""
    marches: list[list[Any]] = [[] for _ in summary.index]
    for (i, k, ball), march in found.marches.items():
        marches[i].append([k, ball, march.distance, march.steps.tolist()])
    optional = {"member_misses": summary.member_misses, "caps": summary.caps}
    return [
        {
            "top": summary.top[i].tolist(),
            "pilot_rate": summary.pilot_rate[i].tolist(),
            "counts": [[np.flatnonzero(row).tolist(), row[row > 0].tolist()] for row in summary.counts[i]],
            "predict": found.prediction[i].tolist(),
            "radius_zeroth": found.zeroth[i].tolist(),
            "radius": found.radius[i].tolist(),
            "gradient": None if summary.gradient is None else summary.gradient[i].tolist(),
            "curvature": None if summary.curvature is None else summary.curvature[i].tolist(),
            "witnesses": [_without_nans(rows) for rows in found.witnesses[i].tolist()],
            "marches": marches[i],
            **{name: values[i].tolist() for name, values in optional.items() if values is not None},
        }
        for i in range(len(summary.index))
    ]


def _without_nans(rows: list[list[float]]) -> list[list[float]]:
    return [[x for x in row if x == x] for row in rows]  # only a NaN differs from itself


def decode(lines: Sequence[tuple[Head, bytes]], spec: RunSpecification, *, proofs: bool = True) -> Records:
    """Without `proofs`, which no table needs, the gradient's statistics and the witnesses are left unread."""
    heads = [head for head, _ in lines]
    parsed: list[Any] = [msgspec.json.decode(line, type=_Proved if proofs else _Tabled) for _, line in lines]

    def column(name: str, *shape: int, dtype: type = np.float64) -> Any:
        return np.array([getattr(record, name) for record in parsed], dtype).reshape(len(parsed), *shape)

    method = spec.method
    classifiers, balls = len(spec.voters.names), len(spec.balls)
    witnesses = np.full((len(parsed), classifiers, balls, 6), np.nan)
    marches = {}
    gradient = curvature = member_misses = caps = None
    if proofs:
        for i, record in enumerate(parsed):
            for k, rows in enumerate(record.witnesses):
                for ball, row in enumerate(rows):
                    if row:
                        witnesses[i, k, ball, _WITNESS_COLUMNS[len(row)]] = row
            for k, ball, distance, steps in record.marches:
                if not (0 <= k < classifiers and 0 <= ball < balls):
                    raise ValueError("a march is of no classifier or ball of the run")
                marches[i, k, ball] = March(distance, np.array(steps, np.float64).reshape(len(steps), 5))
        if method.order:
            gradient = column("gradient", classifiers, len(ESTIMATORS), balls, len(STATISTICS))
        if method.curved:
            curvature = column("curvature", classifiers, balls, 2)
        if method.mixture is not None:
            member_misses = column("member_misses", len(spec.voters.members), dtype=np.int64)
        if method.caps_needed:
            caps = column("caps", balls, method.caps_needed)
    summary = Summary(
        np.array([head.idx for head in heads], np.int64),
        column("top", classifiers, dtype=np.int64),
        column("pilot_rate", classifiers),
        _counts(parsed, classifiers, spec.classes),
        gradient,
        curvature,
        member_misses,
        caps,
    )
    radii = column("radius_zeroth", classifiers), column("radius", classifiers, balls)
    found = Certificates(column("predict", classifiers, dtype=np.int64), *radii, witnesses, marches)
    return Records(heads, summary, found)


def _counts(parsed: list[_Tabled], classifiers: int, classes: int) -> Integers:
    """(inputs, classifiers, classes), from the classes that got votes and their votes."""
    voted, votes = zip(*(pair for record in parsed for pair in record.counts), strict=True)
    lengths = list(map(len, voted))
    if lengths != list(map(len, votes)) or any(len(record.counts) != classifiers for record in parsed):
        raise ValueError("the counts have the wrong shape")
    counts = np.zeros((len(voted), classes), np.int64)
    rows = np.repeat(np.arange(len(voted)), lengths)
    columns = np.fromiter(chain.from_iterable(voted), np.int64, len(rows))
    counts[rows, columns] = np.fromiter(chain.from_iterable(votes), np.int64, len(rows))
    return counts.reshape(len(parsed), classifiers, classes)
