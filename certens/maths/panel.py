"""The classifiers of one certification, and the members that each needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from certens.errors import InputError

ENSEMBLES = ("logits", "softmax", "majority", "mixture")


@dataclass(frozen=True)
class Panel:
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
    ) -> "Panel":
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
        return Panel(tuple(name for name in known if name in (chosen or known)), tuple(weights), consensus)

    @property
    def members(self) -> tuple[str, ...]:
        return member_names(len(self.weights))

    @property
    def ensembles(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in self.members)

    @property
    def voters(self) -> tuple[str, ...]:
        """The classifiers, and then every member again if the mixture needs their votes."""
        return self.names + self.members if "mixture" in self.names else self.names

    @property
    def has_every_member(self) -> bool:
        return self.names[: len(self.weights)] == self.members

    @property
    def main(self) -> str:
        """The classifier that stands for the whole: `logits` if it votes, or the first ensemble or member."""
        return (*self.ensembles, *self.names)[0]

    @property
    def always_run(self) -> list[int]:
        """The members that every sample needs."""
        if set(self.names) & set(ENSEMBLES):
            return list(range(len(self.weights)))
        first = (self.consensus or 0) * ("consensus" in self.names)
        return [j for j, name in enumerate(self.members) if j < first or name in self.names]

    @property
    def run_on_dissent(self) -> list[int]:
        """The members that only the samples without a consensus need."""
        rest = [j for j in range(len(self.weights)) if j not in self.always_run]
        return rest if "consensus" in self.names else []

    def needed_by(self, names: Iterable[str]) -> frozenset[int]:
        """The members that must run for these classifiers."""
        names = set(names)
        is_ensemble = not names.issubset(self.members)
        return frozenset(j for j, name in enumerate(self.members) if is_ensemble or name in names)


def member_names(count: int) -> tuple[str, ...]:
    return tuple(f"member{j}" for j in range(count))
