"""What a run's records hold and its tables lack. They are slow to read, so the short table does without."""

from collections.abc import Container, Iterator
from functools import lru_cache

import numpy as np

from certens.maths.arrays import Floats, Integers
from certens.maths.regimes import gaps
from certens.reports.sources import Source


@lru_cache(1)
def gaps_of(source: Source) -> dict[str, Floats]:
    """Each classifier's gap at the inputs of the source's rows."""
    found = np.zeros((len(source), len(source.rows)))
    for index, shares in _shares(source):
        found[np.searchsorted(source.index, index)] = gaps(shares)
    return dict(zip(source.rows, found.T, strict=True))


def shares_at(source: Source, index: int) -> dict[str, Floats]:
    """Each classifier's share of the votes for each class, at one input."""
    others = set(source.index.tolist()) - {index}
    shares = next(
        shares[indices == index][0] for indices, shares in _shares(source, others) if index in indices
    )
    return dict(zip(source.rows, shares, strict=True))


def _shares(source: Source, skip: Container[int] = ()) -> Iterator[tuple[Integers, Floats]]:
    """Inputs and their (inputs, classifiers, classes) shares. The mixture's are its members' mean."""
    assert source.run
    voters = source.run.spec.voters
    for part in source.run.records(skip, proofs=False):
        summary = part.summary[np.flatnonzero(np.isin(part.summary.index, source.index))]  # a run may grow
        shares = summary.counts / summary.samples[..., None]
        if "mixture" in voters.names:
            shares[:, voters.names.index("mixture")] = (
                np.asarray(voters.weights) @ shares[:, : len(voters.members)]
            )
        yield summary.index, shares
