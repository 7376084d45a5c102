"""What the solvers hand over, to be stored and checked without them."""

from dataclasses import dataclass

from certens.maths.arrays import Floats, Integers

ABSTAIN = -1


@dataclass(frozen=True)
class March:
    """The witness of a second-order distance: one row (ρ, μ₀, μ₁, μ₂, μ₃) for each step."""

    distance: float
    steps: Floats


Marches = dict[tuple[int, int, int], March]  # by input, classifier and ball


@dataclass(frozen=True)
class Certificates:
    """Radii in the units of the input, and the witnesses that prove them, in units of σ."""

    prediction: Integers  # (inputs, classifiers)
    zeroth: Floats  # (inputs, classifiers): in the noise's own norm, with the whole of α, for comparison only
    radius: Floats  # (inputs, classifiers, balls)
    # (inputs, classifiers, balls, 6): the first-order distance, then either the slab's two edges or the
    # dual's μ₀, μ₁ and μ₂. What is not used is NaN.
    witnesses: Floats
    marches: Marches
