"""The classifiers of one certification: its members, and the ensembles of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from certens.errors import InputError
from certens.maths.arrays import Floats, as_floats

ENSEMBLES = ("logits", "softmax", "majority", "mixture")
_SIMPLEX_TOLERANCE = 1e-5  # room for weights that were made in float32


@dataclass(frozen=True)
class Voters:
    """The classifiers that vote, by name, and how the ensembles among them combine the members."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    consensus: int | None = None

    @staticmethod
    def of(
        weights: Sequence[float],
        consensus: int | None,
        chosen: Sequence[str] | None,
        *,
        one_noise: bool = True,
    ) -> "Voters":
        if not one_noise:
            if consensus or set(chosen or ()) & {*ENSEMBLES, "consensus"} - {"mixture"}:
                raise InputError(
                    "Members with different noises never see the same sample, so their scores cannot be "
                    "combined.\nCertify the members and their mixture, or give them one noise."
                )
            chosen = (*member_names(len(weights)), "mixture") if chosen is None else chosen
        if consensus is not None and not 1 <= consensus < len(weights):
            raise InputError(
                f"consensus={consensus} must be at least 1, and under the number of members, {len(weights)}."
            )
        known = member_names(len(weights))
        if len(weights) > 1:
            known += ENSEMBLES
        if consensus:
            known += ("consensus",)
        if chosen is not None and (not chosen or not set(chosen) <= set(known)):
            raise InputError(f"Cannot certify {list(chosen)}. The classifiers here are {', '.join(known)}.")
        return Voters(tuple(name for name in known if name in (chosen or known)), tuple(weights), consensus)

    @property
    def members(self) -> tuple[str, ...]:
        return member_names(len(self.weights))

    @property
    def ensembles(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in self.members)

    @property
    def has_every_member(self) -> bool:
        return self.names[: len(self.weights)] == self.members

    @property
    def main(self) -> str:
        """The classifier that stands for the whole: `logits` if it votes, or the first ensemble or member."""
        return (*self.ensembles, *self.names)[0]


def member_names(count: int) -> tuple[str, ...]:
    return tuple(f"member{j}" for j in range(count))


def simplex_weights(weights: ArrayLike | None, members: int) -> Floats:
    """Checked weights, one for each member; uniform when none are given."""
    if weights is None:
        return np.full(members, 1 / members)
    given = as_floats(weights)
    if given.shape != (members,):
        raise InputError(f"Give one weight for each member: that is {members}, not {given.size}.")
    if not (np.all(given >= 0) and abs(given.sum() - 1) <= _SIMPLEX_TOLERANCE):
        raise InputError(f"The weights must be non-negative and add up to 1, but are {given.tolist()}.")
    return given / given.sum()
