"""One line of JSON for each input: its tally, its certificates and their witnesses, and a checksum."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from certens.maths.normal import Floats, Integers
from certens.maths.proofs import Certificates, March
from certens.maths.tally import ESTIMATORS, STATISTICS, Summary
from certens.runs.manifest import Manifest

_INDEX = re.compile(rb'\{"idx":(\d+),')
_SECONDS = re.compile(rb'"seconds":([^,]+),')
_WITNESS_COLUMNS = {0: [], 3: [0, 1, 2], 4: [0, 3, 4, 5]}  # none, a slab, or the dual's multipliers


@dataclass(frozen=True)
class Records:
    summary: Summary
    certificates: Certificates
    label: Integers
    seconds: Floats  # each input's share of its process's time


def encode(records: Records) -> bytes:
    summary, found = records.summary, records.certificates
    marches: list[list[Any]] = [[] for _ in summary.index]
    for (i, k, ball), march in found.marches.items():
        marches[i].append([k, ball, march.distance, march.steps.tolist()])
    lines = []
    for i, index in enumerate(summary.index.tolist()):
        record = {
            "idx": index,
            "label": int(records.label[i]),
            "seconds": round(float(records.seconds[i]), 6),
            "top": summary.top[i].tolist(),
            "pilot_rate": summary.pilot_rate[i].tolist(),
            "counts": [[np.flatnonzero(row).tolist(), row[row > 0].tolist()] for row in summary.counts[i]],
            "predict": found.prediction[i].tolist(),
            "radius_zeroth": found.zeroth[i].tolist(),
            "radius": found.radius[i].tolist(),
            "gradient": None if summary.gradient is None else summary.gradient[i].tolist(),
            "curvature": None if summary.curvature is None else summary.curvature[i].tolist(),
            "witnesses": [
                [[x for x in row if x == x] for row in rows] for rows in found.witnesses[i].tolist()
            ],
            "marches": marches[i],
        }
        lines.append(sealed(record))
    return b"".join(lines)


def sealed(record: dict[str, Any]) -> bytes:
    """The record's line, ending in the CRC-32 of all that stands before the checksum's key."""
    body = json.dumps(record, separators=(",", ":"), allow_nan=False).encode()[:-1]
    return body + _seal(body)


def index_of(line: bytes) -> int | None:
    found = _INDEX.match(line)
    return int(found[1]) if found else None


def seconds_of(line: bytes) -> float:
    found = _SECONDS.search(line)
    return float(found[1]) if found else 0.0


def is_intact(line: bytes) -> bool:
    """False for a line that was torn by a crash, or changed since."""
    end = line.rfind(b',"crc":')
    return end > 0 and line[end:].rstrip() == _seal(line[:end]).rstrip()


def decode(lines: Sequence[bytes], manifest: Manifest, *, proofs: bool = True) -> Records:
    """Without `proofs`, which no table needs, the gradient's statistics and the witnesses are left unread."""
    parsed, votes = [], []
    for line in lines:
        # Most of a record is its counts, and NumPy reads them six times as fast as `json` does.
        start, stop = line.index(b'"counts":[[['), line.index(b']]],"predict":')
        votes.append(line[start + len(b'"counts":[[[') : stop])
        rest = line[stop + 4 :] if proofs else line[stop + 4 : line.index(b',"gradient":', stop)] + b"}"
        parsed.append(json.loads(line[:start] + rest))

    def column(name: str, *shape: int, dtype: type = np.float64) -> Any:
        return np.array([record[name] for record in parsed], dtype).reshape(len(parsed), *shape)

    method, voters, balls = manifest.method, len(manifest.panel.names), len(manifest.balls)
    counts = np.zeros((len(parsed), voters, manifest.classes), np.int64)
    for rows, text in zip(counts, votes, strict=True):
        for row, pair in zip(rows, text.split(b"]],[["), strict=True):
            numbers = np.fromstring(pair.replace(b"],[", b",", 1), np.int64, sep=",")
            row[numbers[: len(numbers) // 2]] = numbers[len(numbers) // 2 :]
    witnesses, marches = np.full((len(parsed), voters, balls, 6), np.nan), {}
    for i, record in enumerate(parsed if proofs else ()):
        for k, rows in enumerate(record["witnesses"]):
            for ball, row in enumerate(rows):
                if row:
                    witnesses[i, k, ball, _WITNESS_COLUMNS[len(row)]] = row
        for k, ball, distance, steps in record["marches"]:
            place = i, range(voters).index(k), range(balls).index(ball)
            marches[place] = March(float(distance), np.array(steps, np.float64).reshape(len(steps), 5))
    summary = Summary(
        column("idx", dtype=np.int64),
        column("top", voters, dtype=np.int64),
        column("pilot_rate", voters),
        counts,
        column("gradient", voters, len(ESTIMATORS), balls, len(STATISTICS))
        if proofs and method.order
        else None,
        column("curvature", voters, balls, 2) if proofs and method.curved else None,
    )
    radii = column("radius_zeroth", voters), column("radius", voters, balls)
    found = Certificates(column("predict", voters, dtype=np.int64), *radii, witnesses, marches)
    return Records(summary, found, column("label", dtype=np.int64), column("seconds"))


def _seal(body: bytes) -> bytes:
    return b',"crc":%d}\n' % zlib.crc32(body)
