"""The classifiers of one certification, and how its ensembles compare with their members."""

from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.maths.bounds import Method
from certens.maths.normal import Floats
from certens.maths.regimes import Diagnosis, Labels, compare, diagnose
from certens.maths.tally import Summary

ENSEMBLES = ("logits", "softmax", "majority", "mixture")


@dataclass(frozen=True)
class Panel:
    """The classifiers that vote, by name, and how the ensembles among them combine the members."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    consensus: int | None = None

    @staticmethod
    def of(weights: Sequence[float], consensus: int | None, chosen: Sequence[str] | None) -> "Panel":
        if consensus is not None and not 1 <= consensus < len(weights):
            raise InputError(
                f"consensus={consensus} must be at least 1, and under the number of members, {len(weights)}."
            )
        known = member_names(len(weights)) + ENSEMBLES * (len(weights) > 1) + ("consensus",) * bool(consensus)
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


def member_names(count: int) -> tuple[str, ...]:
    return tuple(f"member{j}" for j in range(count))


def diagnoses(summary: Summary, method: Method, panel: Panel) -> dict[str, Diagnosis]:
    """The regime of each ensemble. Its intervals spend an α of their own, as large as a certificate's."""
    if not (panel.has_every_member and panel.ensembles):
        return {}
    ensembles = {name: summary.counts[:, panel.names.index(name)] for name in panel.ensembles}
    alpha = method.alpha * method.schedule.share(summary.samples)
    return diagnose(summary.counts[:, : len(panel.members)], ensembles, panel.weights, alpha)


def radius_comparisons(radius: Floats, method: Method, panel: Panel) -> dict[str, dict[str, Labels]]:
    """Each ensemble's radius against its members', whichever classes they predict."""
    members, names = radius[:, : len(panel.members)], ("larger", "between", "smaller")
    tie = 1e-4 * method.sigma  # closer than this, the solver's own tolerance would decide
    return {
        name: {
            ball.name: compare(
                radius[:, panel.names.index(name), i], members[..., i], names, tie * ball.scale
            )
            for i, ball in enumerate(method.balls)
            if ball.wanted
        }
        for name in (panel.ensembles if panel.has_every_member else ())
    }
