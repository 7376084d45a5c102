"""Which members must run for some classifiers."""

from collections.abc import Iterable

from certens.maths.voters import ENSEMBLES, Voters


def always_run(voters: Voters) -> list[int]:
    """The members that every sample needs."""
    if set(voters.names) & set(ENSEMBLES):
        return list(range(len(voters.weights)))
    first = voters.consensus if voters.consensus and "consensus" in voters.names else 0
    return [j for j, name in enumerate(voters.members) if j < first or name in voters.names]


def run_on_dissent(voters: Voters) -> list[int]:
    """The members that only the samples without a consensus need."""
    if "consensus" not in voters.names:
        return []
    return sorted(set(range(len(voters.weights))).difference(always_run(voters)))


def needed_by(names: Iterable[str], voters: Voters) -> frozenset[int]:
    """The members that must run for these of the classifiers."""
    names = set(names)
    is_ensemble = not names.issubset(voters.members)
    return frozenset(j for j, name in enumerate(voters.members) if is_ensemble or name in names)
