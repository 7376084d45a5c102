"""All the inputs of one certification as arrays, whether they come from memory or from a stored run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from certens.certification.job import ByIndex, Outcome, labels_of
from certens.maths.method import Method
from certens.maths.normal import Integers
from certens.maths.proofs import Certificates
from certens.maths.tally import Summary


@dataclass(frozen=True, repr=False)
class Solved:
    """Sorted by index. The certificates are without their witnesses."""

    summary: Summary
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
    def of(parts: Sequence[Outcome], labels: ByIndex | None, method: Method, precision: str) -> "Solved":
        summary = Summary.join([part.summary for part in parts])
        order = np.argsort(summary.index)
        summary = summary[order]
        prediction, zeroth, radius = (
            np.concatenate([getattr(part.certificates, name) for part in parts])[order]
            for name in ("prediction", "zeroth", "radius")
        )
        kept = [part.gradient for part in parts if part.gradient is not None]
        return Solved(
            summary,
            Certificates(prediction, zeroth, radius, np.empty((*radius.shape, 0)), {}),
            np.concatenate(kept)[order] if kept else None,
            None if labels is None else labels_of(summary, labels),
            list(dict.fromkeys(form for part in parts for form in part.forms if form != "unused")),
            method,
            precision,
        )
