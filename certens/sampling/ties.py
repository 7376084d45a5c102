"""Votes that depend on neither the form nor the batch: the reference decides any that rounding could turn."""

import torch
from torch import Tensor

from certens.engine import randomness
from certens.engine.audit import SLACK
from certens.engine.faults import Caught, Fault
from certens.engine.runner import DRAWS, Runner
from certens.maths.voters import Voters

_ROUNDING = 64  # steps of the scores' number format


def settle_near_ties(
    scores: Tensor, members: list[int], noisy: Tensor, runner: Runner, voters: Voters
) -> None:
    """Put the reference's scores into (members, rows, classes) `scores`, wherever any vote is in doubt."""
    slack = torch.stack([_slack(own, runner, j) for j, own in enumerate(scores)])
    low, high = scores - slack, scores + slack
    doubtful = _overlap(low[members], high[members]).any(0)
    weights = scores.new_tensor(voters.weights).view(-1, 1, 1)
    if {"logits", "consensus"} & set(voters.names):
        doubtful |= _overlap((weights * low).sum(0), (weights * high).sum(0))
    if "softmax" in voters.names:
        least, most = (low - high.logsumexp(-1, True)).exp(), (high - low.logsumexp(-1, True)).exp()
        doubtful |= _overlap((weights * least).sum(0), (weights * most).sum(0))
    rows = (doubtful & scores.isfinite().all(-1).all(0)).nonzero()[:, 0]
    if not len(rows):
        return
    for j in members:
        alone = runner.checkers[j].member.reference.alone
        before = randomness.state(alone.device)
        scores[j, rows] = alone(noisy[rows]).to(scores)
        if randomness.state(alone.device) != before:
            raise Caught(Fault(j, runner.forms[j], DRAWS))


def _slack(scores: Tensor, runner: Runner, member: int) -> Tensor:
    """How far each score may be from the reference's, in a form that passes its audits."""
    checker = runner.checkers[member]
    scale, best = checker.member.reference.scale, scores.amax(-1, keepdim=True)
    rounding = _ROUNDING * scale.rounding * (best.abs() + scores.abs())
    return SLACK * checker.tolerance * (best - scores + scale.spread) + rounding


def _overlap(low: Tensor, high: Tensor) -> Tensor:
    """Whether more than one class could be the best."""
    return (high >= low.amax(-1, keepdim=True)).sum(-1) != 1
