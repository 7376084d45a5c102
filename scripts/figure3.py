"""Figure 3 of Mohapatra et al. 2020: lopsided safe regions, which grow to a linear classifier's halfspace.

python scripts/figure3.py [figure3.png]
"""

import sys

import numpy as np
from scipy import stats

from certens import geometry
from certens.reports.sets import plot_certificates

SIGMA = MARGIN = 1.0
NORMAL = np.array([0.6, 0.8])


def figure():
    probability, steepest = stats.norm.cdf(MARGIN / SIGMA), stats.norm.pdf(MARGIN / SIGMA) / SIGMA
    linear = geometry.linear_sets([NORMAL, 0 * NORMAL])
    regions = {"the linear classifier": geometry.certificate([MARGIN, 0], class_sets=linear)}
    for share in (0.999, 0.95, 0.6):
        gradient = share * steepest * NORMAL
        regions[f"{100 * share:g}% of its gradient"] = geometry.safe_region(probability, gradient, SIGMA)
    regions["order 0"] = geometry.lipschitz_certificate([MARGIN, 0], [1, 0], dimension=2)
    return plot_certificates(regions, extent=4.5)


if __name__ == "__main__":
    figure().savefig(sys.argv[1] if len(sys.argv) > 1 else "figure3.png", dpi=80)
