"""One line of JSON for each input: its tally, its certificates and their witnesses, and a checksum."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from certens.maths.certificates import Certificates
from certens.maths.normal import Floats, Integers
from certens.maths.second_order import March
from certens.maths.tally import Summary

_INDEX = re.compile(rb'\{"idx": *(\d+),')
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


def is_intact(line: bytes) -> bool:
    """False for a line that was torn by a crash, or changed since."""
    body = line.rpartition(b',"crc":')[0]
    return line[len(body) :].rstrip() == _seal(body).rstrip() and index_of(line) is not None


def decode(lines: Sequence[bytes], classes: int) -> Records:
    parsed = [json.loads(line) for line in lines]

    def column(name: str, dtype: type = np.float64) -> Any:
        return None if parsed[0][name] is None else np.array([record[name] for record in parsed], dtype)

    radius = column("radius")
    counts, witnesses = np.zeros((*radius.shape[:2], classes), np.int64), np.full((*radius.shape, 6), np.nan)
    marches = {}
    for i, record in enumerate(parsed):
        for k, (voted, votes) in enumerate(record["counts"]):
            counts[i, k, voted] = votes
        for k, rows in enumerate(record["witnesses"]):
            for ball, row in enumerate(rows):
                if row:
                    witnesses[i, k, ball, _WITNESS_COLUMNS[len(row)]] = row
        for k, ball, distance, steps in record["marches"]:
            marches[i, k, ball] = March(distance, np.array(steps))
    pilot = column("top", np.int64), column("pilot_rate")
    return Records(
        Summary(column("idx", np.int64), *pilot, counts, column("gradient"), column("curvature")),
        Certificates(column("predict", np.int64), column("radius_zeroth"), radius, witnesses, marches),
        column("label", np.int64),
        column("seconds"),
    )


def _seal(body: bytes) -> bytes:
    return b',"crc":%d}\n' % zlib.crc32(body)
