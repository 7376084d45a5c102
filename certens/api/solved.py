"""All the inputs of one certification as arrays, whether they come from memory or from a stored run.

Few classes get votes, so the counts are held as a sparse matrix, and unpacked a few inputs at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from certens.certification.job import ByIndex, Outcome, labels_of
from certens.maths.arrays import Integers
from certens.maths.method import Method
from certens.maths.proofs import Certificates
from certens.maths.tally import Summary, joined

_COUNTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Packed:
    """An outcome without its witnesses. `votes` has its counts, with a row for each input."""

    outcome: Outcome
    votes: sparse.csr_array

    @staticmethod
    def of(outcome: Outcome) -> "Packed":
        counts, found = outcome.summary.counts, outcome.certificates
        summary = replace(outcome.summary, counts=np.empty((*counts.shape[:2], 0), np.int64))
        bare = replace(found, witnesses=np.empty((*found.radius.shape, 0)), marches={})
        votes = sparse.csr_array(counts.reshape(len(counts), -1))
        return Packed(replace(outcome, summary=summary, certificates=bare), votes)


@dataclass(frozen=True, repr=False)
class Solved:
    """Sorted by index. The certificates are without their witnesses."""

    _summary: Summary  # without its counts
    votes: sparse.csr_array  # (inputs, classifiers × classes)
    certificates: Certificates
    gradient: NDArray[np.float32] | None
    labels: Integers | None
    forms: Sequence[str]
    method: Method
    precision: str
    decided_radii: Mapping[str, Sequence[float]] = field(default_factory=dict)
    member_names: Sequence[str] = ()
    shortfall: str = ""  # a sentence, if these are not the inputs that were asked for

    @staticmethod
    def of(packed: Sequence[Packed], labels: ByIndex | None, method: Method, precision: str) -> "Solved":
        parts = [each.outcome for each in packed]
        summary = joined([part.summary for part in parts])
        order = np.argsort(summary.index)
        summary = summary[order]
        prediction, zeroth, radius = (
            np.concatenate([getattr(part.certificates, name) for part in parts])[order]
            for name in ("prediction", "zeroth", "radius")
        )
        kept = [part.gradient for part in parts if part.gradient is not None]
        return Solved(
            summary,
            sparse.vstack([each.votes for each in packed], format="csr")[order],
            Certificates(prediction, zeroth, radius, np.empty((*radius.shape, 0)), {}),
            np.concatenate(kept)[order] if kept else None,
            None if labels is None else labels_of(summary, labels),
            list(dict.fromkeys(form for part in parts for form in part.forms if form != "unused")),
            method,
            precision,
        )

    @property
    def index(self) -> Integers:
        return self._summary.index

    @property
    def summary(self) -> Summary:
        return self._unpacked(np.arange(len(self.index)))

    def parts(self) -> Iterator[tuple[Integers, Summary]]:
        """Some rows at a time, and their summary."""
        count, size = len(self.index), max(_COUNTS_AT_ONCE // self.votes.shape[1], 1)
        for start in range(0, count, size):
            rows = np.arange(start, min(start + size, count))
            yield rows, self._unpacked(rows)

    def counts(self, classifier: int) -> Integers:
        """(inputs, classes)"""
        classes = self.votes.shape[1] // len(self.method.voters.names)
        return np.asarray(self.votes[:, classifier * classes : (classifier + 1) * classes].toarray())

    def _unpacked(self, rows: Integers) -> Summary:
        counts = self.votes[rows].toarray().reshape(len(rows), len(self.method.voters.names), -1)
        return replace(self._summary[rows], counts=counts)
