"""Why ensembling helped or did not: the study in Appendix B of Petrov et al. 2023, from stored runs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from certens.maths.regimes import AGREEMENTS, TIE
from certens.reports.formats import Row, Sheet
from certens.reports.labels import Labels
from certens.reports.measures import Measure, share_of
from certens.reports.sources import Columns, Source
from certens.reports.view import View
from certens.reports.votes import gaps_of
from certens.runs.tables import DECIMALS

# What people read for each outcome. Programs get the stored label.
WORDS = {
    "improvement": "improvement",
    "improvement but wrong": "larger gap, not right",
    "inconclusive": "between the members",
    "reduction": "reduction",
}
_WORDS_BY_SETS = WORDS | {
    "improvement but wrong": "larger set, not right",
    "incomparable": "incomparable",
    "undecided": "undecided",
}
_GAPS = {"gap": "gap", "best_member_gap": "best member's gap", "worst_member_gap": "worst member's gap"}
_REGIMES = (
    "The ensemble's gap between its top two classes is above every member's, between them, or below "
    "(reduction). Above is an improvement only where the prediction is right. It is confirmed where the "
    "intervals for the noisy samples prove it."
)
_BY_SETS = (
    "The members have different noises, so the mixture's Lipschitz certificate is compared with theirs as a "
    "set. It holds their union and more, lies between their intersection and their union, is a proper part "
    "of the intersection (reduction), or is none of these (incomparable). The first is an improvement only "
    "where the prediction is right. It is confirmed where the intervals for the noisy samples prove it."
)
_AGREEMENT = (
    "Gaps are averages over the inputs, with the best and the worst member chosen at each. The members "
    "share their top two classes, only their top class, or neither, on these shares (%) of the inputs."
)
_FIXED = (
    "The average gaps of the ensemble and of one member that is the same at every input, and the shares (%) "
    "of the inputs at which the ensemble's is larger, larger with a right prediction, and smaller."
)


def regimes_of(source: Source, ensemble: str) -> Columns:
    """One ensemble's rows of regimes.csv."""
    own = source.regimes["ensemble"] == ensemble
    return {name: column[own] for name, column in source.regimes.items()}


def outcomes(source: Source, ensemble: str) -> dict[str, NDArray[np.bool_]]:
    """Which inputs have each outcome. A larger gap for a wrong class, or an abstention, helps no one."""
    regime, correct = regimes_of(source, ensemble)["regime"], source.rows[ensemble]["correct"]
    return {
        "improvement": (regime == "improvement") & correct,
        "improvement but wrong": (regime == "improvement") & ~correct,
        "inconclusive": regime == "inconclusive",
        "reduction": regime == "reduction",
        "incomparable": regime == "incomparable",
        "undecided": regime == "undecided",
    }


def why(source: Source, ensemble: str) -> str:
    """How often the ensemble beat every member at once, and how often theory left it no room to."""
    if not source.regimes:
        return ""
    own, found = regimes_of(source, ensemble), outcomes(source, ensemble)
    unanimous = (own["best_member_gap"].round(DECIMALS) == 1).mean()
    same_two = (own["agreement"] == "same_top_two").mean()
    if not source.has_one_noise:
        return (
            f"By sets, it is right and certifies more than all members together on "
            f"{found['improvement'].mean():.0%} of the inputs, is between them on "
            f"{found['inconclusive'].mean():.0%}, and incomparable on {found['incomparable'].mean():.0%}. "
            f"On {same_two:.0%} the members share their top two classes, where Theorem 4 of Petrov et al. "
            "keeps a mixture's set within their union."
        )
    no_room = f"The best member was unanimous on {unanimous:.0%}, which leaves no room. " if unanimous else ""
    return (
        f"It is right with a gap above every member's on {found['improvement'].mean():.0%} of the inputs, "
        f"and between the members on {found['inconclusive'].mean():.0%}. "
        f"{no_room}On {same_two:.0%} the "
        "members share their top two classes, where Theorem 4 of Petrov et al. rules out a mixture's gain."
    )


def regime_sheets(labels: Labels, view: View) -> list[Sheet]:
    """Regime shares, then gaps and agreement, for the ensembles that are shown."""
    regimes: dict[bool, list[Row]] = {True: [], False: []}  # by whether the members have one noise
    gaps = []
    for source, ensemble in _studied(labels, view):
        own, found = regimes_of(source, ensemble), outcomes(source, ensemble)
        words = WORDS if source.has_one_noise else _WORDS_BY_SETS
        shares = [replace(share_of(key, found[key], view.level), heading=words[key]) for key in words]
        for key in ("improvement", "reduction"):
            shares.append(share_of(f"confirmed {key}", found[key] & own["confirmed"]))
        regimes[source.has_one_noise].append(labels.row(source, shares, classifier=ensemble))
        # As regimes.csv has them, so that a report is the same from that file as from the records.
        means = [Measure(name, float(own[k].round(DECIMALS).mean()), decimals=4) for k, name in _GAPS.items()]
        agreed = [share_of(case.replace("_", " "), own["agreement"] == case) for case in AGREEMENTS]
        gaps.append(labels.row(source, means + agreed, classifier=ensemble))
    sheets = [
        Sheet("Regimes (%)", regimes[True], _REGIMES),
        Sheet("Regimes by sets (%)", regimes[False], _BY_SETS),
        Sheet("Gaps and agreement", gaps, _AGREEMENT),
    ]
    return [sheet for sheet in sheets if sheet.rows]


def fixed_member_sheets(labels: Labels, view: View) -> list[Sheet]:
    """Each ensemble against one member at a time, which is the choice that a user has."""
    rows = []
    for source, ensemble in _studied(labels, view):
        if not source.run or not source.has_one_noise:
            continue
        gaps = gaps_of(source)
        gap, correct = gaps[ensemble], source.rows[ensemble]["correct"]
        for member in source.members:
            fixed = gaps[member]
            measures = [
                Measure("ensemble's gap", float(gap.mean()), decimals=4),
                Measure("member's gap", float(fixed.mean()), decimals=4),
                share_of("larger", gap > fixed + TIE, view.level),
                share_of("larger and right", (gap > fixed + TIE) & correct, view.level),
                share_of("smaller", gap < fixed - TIE, view.level),
            ]
            rows.append(labels.row(source, measures, classifier=ensemble, against=member))
    return [Sheet("Gaps against one fixed member", rows, _FIXED)] if rows else []


def _studied(labels: Labels, view: View) -> list[tuple[Source, str]]:
    return [
        (source, name)
        for source in labels.sources
        for name in view.classifiers_of(source)
        if source.regimes and name in source.ensembles
    ]
