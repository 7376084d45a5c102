"""Whether ensembling helped: the study in Appendix B of Petrov et al. 2023, from stored runs."""

from collections.abc import Sequence

from certens.maths.regimes import AGREEMENTS, REGIMES
from certens.reports.accuracy import source_labels
from certens.reports.formats import Row, Sheet
from certens.reports.measures import Measure, share_of
from certens.reports.sources import Source, split
from certens.runs.tables import DECIMALS

_GAPS = {"gap": "gap", "best_member_gap": "best member's gap", "worst_member_gap": "worst member's gap"}
_REGIMES = (
    "The ensemble's gap between its top two classes is above every member's (improvement), below "
    "(reduction) or between. It is confirmed where the intervals for the noisy samples prove it."
)
_AGREEMENT = (
    "Gaps are averages over the inputs, with the best and the worst member chosen at each. The members "
    "share their top two classes, only their top class, or neither, on these shares (%) of the inputs."
)


def ensemble_sheets(sources: Sequence[Source], confidence: float) -> list[Sheet]:
    """Regime shares, then gaps and agreement, for every ensemble of the runs that have them."""
    regimes, gaps = [], []
    for source, start in source_labels(sources).items():
        for ensemble, own in split(source.regimes, "ensemble").items():
            labels, regime = start | {"classifier": ensemble}, own["regime"]
            shares = [share_of(name, regime == name, confidence) for name in REGIMES]
            sure = [
                share_of(f"confirmed {name}", (regime == name) & own["confirmed"]) for name in REGIMES[::2]
            ]
            regimes.append(Row(labels, shares + sure))
            # As regimes.csv has them, so that a report is the same from that file as from the records.
            means = [
                Measure(name, float(own[column].round(DECIMALS).mean()), decimals=4)
                for column, name in _GAPS.items()
            ]
            agreed = [share_of(case.replace("_", " "), own["agreement"] == case) for case in AGREEMENTS]
            gaps.append(Row(labels, means + agreed))
    return [Sheet("Regimes (%)", regimes, _REGIMES), Sheet("Gaps and agreement", gaps, _AGREEMENT)]
