"""S-Lipschitz certificates, and when ensembling helps (Petrov et al. 2023)."""

from certens.geometry.balls import Ball, CrossPolytope, Ellipsoid
from certens.geometry.certificates import (
    Certificate,
    certificate,
    lipschitz_certificate,
    lipschitz_constant,
    worst_classifier,
)
from certens.geometry.classifiers import (
    gaussian_smoothing_set,
    head_differences,
    linear_sets,
    uniform_smoothing_set,
)
from certens.geometry.ensembles import ensemble_certificate, regime_by_sets
from certens.geometry.games import best_weights
from certens.geometry.mixture import choose_weights, mixture_radii
from certens.geometry.polar import Radius
from certens.geometry.propositions import (
    always_inconclusive,
    gap_ceiling,
    gap_gain_bound,
    promises_improvement,
    radius_gain_bound,
    rules_out_reduction,
    zero_gap_weights,
)
from certens.geometry.regions import SafeRegion, estimated_region, safe_region
from certens.geometry.sets import ConvexSet, Polytope, hull, minkowski_sum
from certens.maths.regimes import agreement, regimes

__all__ = [
    "Ball",
    "Certificate",
    "ConvexSet",
    "CrossPolytope",
    "Ellipsoid",
    "Polytope",
    "Radius",
    "SafeRegion",
    "agreement",
    "always_inconclusive",
    "best_weights",
    "certificate",
    "choose_weights",
    "ensemble_certificate",
    "estimated_region",
    "gap_ceiling",
    "gap_gain_bound",
    "gaussian_smoothing_set",
    "head_differences",
    "hull",
    "linear_sets",
    "lipschitz_certificate",
    "lipschitz_constant",
    "minkowski_sum",
    "mixture_radii",
    "promises_improvement",
    "radius_gain_bound",
    "regime_by_sets",
    "regimes",
    "rules_out_reduction",
    "safe_region",
    "uniform_smoothing_set",
    "worst_classifier",
    "zero_gap_weights",
]
