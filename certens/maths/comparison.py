"""How the ensembles of one certification compare with their members."""

from dataclasses import replace

import numpy as np

from certens.maths.method import Method
from certens.maths.normal import Floats
from certens.maths.regimes import Diagnosis, Labels, compare, diagnose
from certens.maths.tally import Summary


def diagnoses(summary: Summary, method: Method) -> dict[str, Diagnosis]:
    """The regime of each ensemble. Its intervals spend an α of their own, as large as a certificate's."""
    panel = method.panel
    if not (panel.has_every_member and panel.ensembles):
        return {}
    members = summary.counts[:, : len(panel.members)]
    ensembles = {name: summary.counts[:, panel.names.index(name)] for name in panel.ensembles}
    if method.is_exact:  # nothing is estimated
        found = diagnose(members, ensembles, panel.weights, np.full(len(members), method.alpha))
        return {name: replace(own, confirmed=np.ones(len(members), bool)) for name, own in found.items()}
    return diagnose(members, ensembles, panel.weights, method.alpha * method.schedule.share(summary.samples))


def radius_comparisons(radius: Floats, method: Method) -> dict[str, dict[str, Labels]]:
    """Each ensemble's radius against its members', whichever classes they predict."""
    panel, names = method.panel, ("larger", "between", "smaller")
    members = radius[:, : len(panel.members)]
    ties = 1e-4 * method.noise_units.max(0)  # closer than this, the solver's own tolerance would decide
    return {
        name: {
            ball.name: compare(radius[:, panel.names.index(name), i], members[..., i], names, ties[i])
            for i, ball in enumerate(method.balls)
            if ball.wanted
        }
        for name in (panel.ensembles if panel.has_every_member else ())
    }
