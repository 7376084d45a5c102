"""Whether two sets of scores lead to the same votes, but for samples that are all but tied."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The largest `ScoreScale.error` that rounding explains in each number format, on the probe.
TOLERANCE = {
    torch.float64: 1e-6,
    torch.float32: 1e-3,
    torch.float16: 0.05,
    torch.bfloat16: 0.25,
    torch.int8: 1e-3,  # against itself on one sample, as it is a classifier of its own
}


@dataclass(frozen=True)
class ScoreScale:
    """What a model's scores are measured against."""

    spread: float  # how far the noise moves the lead of the best class over the second
    rounding: float  # relative: of the number format in which the model returns its scores

    @staticmethod
    def of(scores: Tensor, same_input: Tensor) -> "ScoreScale":
        """`same_input[i]` says that the rows i and i + 1 differ only in their noise."""
        first, second = scores[:-1][same_input].double(), scores[1:][same_input].double()
        change = (second - first).gather(1, first.topk(2).indices).diff().abs()
        return ScoreScale(float(change.median()), torch.finfo(scores.dtype).eps)

    def widened_by(self, pair: Tensor) -> "ScoreScale":
        """For two samples of an input at which the noise moves the scores more than on the probe.

        A softmax hardly moves where it is saturated. The two may have been chosen to differ, hence the half.
        """
        if len(pair) < 2 or not pair.isfinite().all():
            return self
        own = ScoreScale.of(pair, torch.tensor([True], device=pair.device))
        return ScoreScale(max(self.spread, own.spread / 2), self.rounding)

    def error(self, found: Tensor, expected: Tensor) -> float:
        """The largest change in the best class's lead over another, as a share of that lead plus the spread.

        A vote can differ only where the lead is under about `error * spread`. An offset to all scores
        cancels, and a class that is masked out widens no tolerance but its own.
        """
        if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
            return math.inf
        found, expected = found.double(), expected.to(found.device, torch.float64)
        best, top = expected.max(1, keepdim=True)
        lead = best - expected
        change = (found.gather(1, top) - found - lead).abs()
        excess = change - 2 * self.rounding * (best.abs() + expected.abs())
        return float(torch.where(excess > 0, excess / (lead + self.spread), 0).max())


def describe(error: float) -> str:
    if error == math.inf:
        return "its scores are not finite, or not the model's at all"
    return f"its scores stray from the model's by {error:.2g} of a lead"
