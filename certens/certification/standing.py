"""How a monitor's call stands against its best so far, on the same inputs."""

import math
from dataclasses import dataclass

import numpy as np

from certens.maths.arrays import Floats

_ROUNDING = 1e-12  # thirds that add up to the same are a tie


def mean_of(values: Floats) -> float:
    """It does not depend on their order."""
    return math.fsum(values) / len(values)


def standard_error(values: Floats) -> float:
    """Of their mean, as an estimate for the population that the inputs were drawn from. 0 for one value."""
    count = len(values)
    return math.sqrt(math.fsum((values - mean_of(values)) ** 2) / (count * max(count - 1, 1)))


@dataclass
class Standing:
    calls: int = 0
    best_call: int = 0
    best_scores: list[float] | None = None  # of each input

    def enter(self, scores: Floats) -> dict[str, float]:
        """Count a call with these scores. It becomes the best if their mean is higher than any before."""
        self.calls += 1
        gains = scores - (scores if self.best_scores is None else np.array(self.best_scores))
        if self.best_scores is None or mean_of(gains) > _ROUNDING:
            self.best_call, self.best_scores = self.calls, scores.tolist()
        return {
            "score": mean_of(scores),
            "score_standard_error": standard_error(scores),
            "gain": mean_of(gains),
            "gain_standard_error": standard_error(gains),
            "best_call": self.best_call,
        }
