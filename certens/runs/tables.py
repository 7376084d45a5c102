"""`certificates.csv` and `regimes.csv`: a run's records, for people and their scripts."""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import certens
from certens.maths.arrays import Floats
from certens.maths.comparison import diagnoses, radius_comparisons
from certens.maths.method import Method
from certens.maths.threats import column_name
from certens.runs.records import Records
from certens.runs.store import SEAL, TABLES, Run
from certens.storage import whole_file

Table = dict[str, NDArray[Any]]  # by column, sorted by idx

DECIMALS = 8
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
_TYPES = {  # by the first word of a column's name; the others hold floats
    **dict.fromkeys(("idx", "label", "predict", "samples"), "int64"),
    **dict.fromkeys(("correct", "confirmed"), "bool"),
    **dict.fromkeys(("classifier", "ensemble", "regime", "agreement", "compared"), "object"),
}


@dataclass(frozen=True)
class Tables:
    """`regimes` has no columns for a single model, and neither has any before an input has finished."""

    certificates: Table
    regimes: Table


def of_records(records: Records, method: Method) -> Tables:
    return Tables(_certificates(records, method), _regimes(records, method))


def join(parts: list[Tables]) -> Tables:
    return Tables(_sorted([part.certificates for part in parts]), _sorted([part.regimes for part in parts]))


def tabulate(run: Run) -> Tables:
    """The tables of a run, as far as it got, from its records."""
    return join([of_records(part, run.spec.method) for part in run.records(proofs=False)])


def read(run: Run) -> Tables:
    """What `tabulate` gives, to eight decimals. While their seal holds, the files give it far sooner."""
    return _read_if_sealed(run) or tabulate(run)


def write(run: Run) -> Tables:
    """Bring both files up to date, each whole or not at all. Any number of processes may do so at once."""
    if tables := _read_if_sealed(run):
        return tables
    while True:
        withdrawals = run.withdrawals()
        size = run.size()
        source = _records_digest(run)
        tables = tabulate(run)
        if not tables.certificates:
            return tables
        texts = as_csv(tables)
        for name, text in zip(TABLES, texts, strict=True):
            with whole_file(run.folder / name) as file:
                file.write(text)
        if run.size() == size:  # no record came meanwhile, so these are the tables of `source`
            with whole_file(run.folder / SEAL) as file:
                file.write(_seal(source, texts))
        if not run.overtaken(set(tables.certificates["idx"].tolist()), withdrawals):
            return tables


def are_whole(run: Run, inputs: int) -> bool:
    """Whether both files have the rows of just this many inputs."""
    voters = run.spec.voters
    ensembles = len(voters.ensembles) if voters.has_every_member else 0
    rows_an_input = len(voters.names), ensembles
    paths = [run.folder / name for name in TABLES]
    return all(
        path.exists() and len(path.read_bytes().splitlines()) == 1 + inputs * count
        for path, count in zip(paths, rows_an_input, strict=True)
    )


def as_csv(tables: Tables) -> list[bytes]:
    """The content of the two files. No cell needs quoting: all are numbers or names of ours."""
    regimes = tables.regimes or {name: np.empty(0) for name in _REGIME_COLUMNS}
    return [b"".join(map(str.encode, _lines(table))) for table in (tables.certificates, regimes)]


def round_down(radius: Floats, decimals: int = DECIMALS) -> Floats:
    return np.floor(radius * 10**decimals) / 10**decimals


def _read_if_sealed(run: Run) -> Tables | None:
    """The tables in the files, if this release wrote those very bytes from these very records."""
    try:
        seal, *texts = ((run.folder / name).read_bytes() for name in (SEAL, *TABLES))
    except FileNotFoundError:
        return None
    return Tables(*map(_parsed, texts)) if seal == _seal(_records_digest(run), texts) else None


def _records_digest(run: Run) -> str:
    """A SHA-256 of all that the tables are made from."""
    digest = hashlib.sha256(f"{run.manifest.digest} {run.withdrawals()}".encode())
    for path in run.files():
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _seal(source: str, texts: list[bytes]) -> bytes:
    digests = (hashlib.sha256(text).hexdigest() for text in texts)
    return " ".join([certens.__version__, source, *digests]).encode() + b"\n"


def _parsed(text: bytes) -> Table:
    header, _, body = text.partition(b"\n")
    if not body:
        return {}
    types = {name: _TYPES.get(name.partition("_")[0], "float64") for name in header.decode().split(",")}
    rows = np.loadtxt(io.BytesIO(body), list(types.items()), delimiter=",", ndmin=1)
    return {name: rows[name].astype(str if kind == "object" else kind) for name, kind in types.items()}


def _lines(table: Table) -> Iterator[str]:
    yield ",".join(table) + "\n"
    formats = {"f": f"%.{DECIMALS}f", "b": "%d"}
    template = ",".join(formats.get(column.dtype.kind, "%s") for column in table.values()) + "\n"
    for start in range(0, len(table.get("idx", ())), 10_000):
        cells = (column[start : start + 10_000].tolist() for column in table.values())
        yield "".join([template % row for row in zip(*cells, strict=True)])


def _certificates(records: Records, method: Method) -> Table:
    summary, found = records.summary, records.certificates
    columns = {
        "idx": summary.index[:, None],
        "label": records.label[:, None],
        "classifier": np.array(method.voters.names),
        "predict": found.prediction,
        "correct": found.prediction == records.label[:, None],
        "samples": summary.samples,
        "radius_zeroth": round_down(found.zeroth),
        **{
            f"radius_{column_name(ball.name)}": round_down(found.radius[..., i])
            for i, ball in enumerate(method.balls)
        },
        "top_probability": 1 - summary.misses / summary.samples,
    }
    return {name: np.broadcast_to(values, found.prediction.shape).ravel() for name, values in columns.items()}


def _regimes(records: Records, method: Method) -> Table:
    compared = radius_comparisons(records.certificates.radius, method)
    parts = [
        {
            "idx": records.summary.index,
            "ensemble": np.full(len(records.label), name),
            **{column: getattr(found, column) for column in _REGIME_COLUMNS[2:]},
            **{f"compared_{column_name(threat)}": labels for threat, labels in compared[name].items()},
        }
        for name, found in diagnoses(records.summary, method).items()
    ]
    return _sorted(parts)


def _sorted(parts: list[Table]) -> Table:
    if not parts or not parts[0]:
        return {}
    order = np.argsort(np.concatenate([part["idx"] for part in parts]), kind="stable")
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
