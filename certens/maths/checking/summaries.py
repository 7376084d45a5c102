"""Whether sampling could have given a stored summary."""

import numpy as np
from numpy.typing import NDArray

from certens.maths.exact import whole_weights
from certens.maths.method import Method
from certens.maths.tally import Summary


def contradictions(summary: Summary, method: Method) -> NDArray[np.bool_]:
    """(inputs, classifiers)"""
    voters, classes, votes = method.voters, summary.counts.shape[-1], summary.samples.astype(float)
    wrong = (summary.counts < 0).any(-1) | (summary.top < 0) | (summary.top >= classes)
    if method.is_exact and "mixture" in voters.names:
        k, weights = voters.names.index("mixture"), whole_weights(voters.weights)
        votes[:, k] /= weights.sum()
        if voters.has_every_member:
            wrong[:, k] |= (summary.counts[:, k] != weights @ summary.counts[:, : len(weights)]).any(-1)
    if method.mixture is not None:
        wrong[:, method.mixture] |= _members_contradict(summary, method)
    if summary.caps is not None:
        # A coordinate can always move by ½, and only the padding is 0.
        real = np.arange(summary.caps.shape[-1]) < [[ball.dimension] for ball in method.balls]
        wrong[(real & ~((summary.caps >= 0.5) & (summary.caps <= 1))).any((1, 2))] = True
    return wrong | ~np.isin(votes, method.schedule.looks)


def _members_contradict(summary: Summary, method: Method) -> NDArray[np.bool_]:
    """A member's own samples and the mixture's are the same, as far as the shorter goes."""
    assert summary.member_misses is not None
    samples, top = summary.samples[:, method.mixture], summary.top[:, method.mixture]
    wrong = ((summary.member_misses < 0) | (summary.member_misses > samples[:, None])).any(-1)
    for j, name in enumerate(method.voters.members):
        if name in method.voters.names:
            counts = summary.counts[:, method.voters.names.index(name)]
            misses = np.where(np.arange(counts.shape[-1]) == top[:, None], 0, counts).sum(-1)
            more_samples, more_misses = samples - counts.sum(-1), summary.member_misses[:, j] - misses
            wrong |= (more_misses < np.minimum(more_samples, 0)) | (more_misses > np.maximum(more_samples, 0))
    return np.asarray(wrong)
