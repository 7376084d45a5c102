"""How the ensembles of one certification compare with their members."""

from dataclasses import replace
from functools import partial

import numpy as np

from certens.maths.arrays import Floats, Labels
from certens.maths.method import Method
from certens.maths.regimes import Diagnosis, Judge, by_gaps, compare, diagnose
from certens.maths.set_regimes import by_sets, shapes_of
from certens.maths.tally import Summary


def diagnoses(summary: Summary, method: Method) -> dict[str, Diagnosis]:
    """The regime of each ensemble. Its intervals spend an α of their own, as large as a certificate's."""
    voters = method.voters
    if not (voters.has_every_member and voters.ensembles):
        return {}
    members = summary.counts[:, : len(voters.members)]
    ensembles = {name: summary.counts[:, voters.names.index(name)] for name in voters.ensembles}
    if method.is_exact:  # nothing is estimated
        found = diagnose(members, ensembles, voters.weights, np.full(len(members), method.alpha))
        return {name: replace(own, confirmed=np.ones(len(members), bool)) for name, own in found.items()}
    judge: Judge = by_gaps
    if len(method.noises) > 1:
        judge = partial(by_sets, shapes_of(method.noises, voters.weights, method.balls[0].dimension))
    alpha = method.alpha * method.schedule.share(summary.samples)
    return diagnose(members, ensembles, voters.weights, alpha, judge)


def radius_comparisons(radius: Floats, method: Method) -> dict[str, dict[str, Labels]]:
    """Each ensemble's radius against its members', whichever classes they predict."""
    voters, names = method.voters, ("larger", "between", "smaller")
    members = radius[:, : len(voters.members)]
    ties = 1e-4 * method.noise_units.max(0)  # closer than this, the solver's own tolerance would decide
    return {
        name: {
            ball.name: compare(radius[:, voters.names.index(name), i], members[..., i], names, ties[i])
            for i, ball in enumerate(method.balls)
            if ball.wanted
        }
        for name in (voters.ensembles if voters.has_every_member else ())
    }
