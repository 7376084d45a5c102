"""What a model computes, known by its scores on a few fixed inputs, within rounding."""

from dataclasses import dataclass

import numpy as np

from certens.maths.arrays import Floats

_LEADERS = 8
_ROUNDING = 1e-3  # of a difference between scores: far above float32's, whatever the order of its sums
_LARGEST = 1e30  # stands for infinity, which JSON lacks


@dataclass(frozen=True)
class Margins:
    """For each row of the probe, the leading classes and how far each is behind the first.

    Only differences decide a vote. So no common offset counts, and no masked class widens the tolerance.
    """

    classes: tuple[tuple[int, ...], ...]
    behind: tuple[tuple[float, ...], ...]
    tolerance: float

    @staticmethod
    def of(scores: Floats, epsilon: float) -> "Margins":
        """From (rows, classes) scores that were computed in a number format with this epsilon."""
        scores = np.nan_to_num(scores, nan=-_LARGEST).clip(-_LARGEST, _LARGEST)
        classes = np.argsort(-scores, axis=1, kind="stable")[:, :_LEADERS]
        top = scores.max(1, keepdims=True)
        behind = top - np.take_along_axis(scores, classes, 1)
        # How much the rows differ in the contest between the first row's two leaders.
        contest = scores[:, classes[0, 0]] - scores[:, classes[0, 1]]
        movement = np.median(np.abs(contest - np.median(contest)))
        tolerance = _ROUNDING * movement + 4 * epsilon * np.abs(top).max()
        return Margins(
            tuple(map(tuple, classes.tolist())), tuple(map(tuple, behind.tolist())), float(tolerance)
        )

    def agree(self, other: "Margins") -> bool:
        if len(self.classes) != len(other.classes):
            return False
        for ours, theirs in zip(self._rows(), other._rows(), strict=True):
            for label in ours.keys() | theirs.keys():
                # Rounding can swap the last of the leaders for a class that is just as far behind.
                here = ours.get(label, max(ours.values()))
                there = theirs.get(label, max(theirs.values()))
                if abs(here - there) > self.tolerance + _ROUNDING * here:
                    return False
        return True

    def _rows(self) -> list[dict[int, float]]:
        return [dict(zip(*row, strict=True)) for row in zip(self.classes, self.behind, strict=True)]


def noisy_rows(images: list[Floats], rows: int, sigma: float) -> Floats:
    """The probe. NumPy promises that `RandomState` gives the same numbers in every release."""
    clean = np.stack([images[row % len(images)] for row in range(rows)])
    return (clean + sigma * np.random.RandomState(0).standard_normal(clean.shape)).astype(clean.dtype)
