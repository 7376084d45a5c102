"""What a certification gives back."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certens.certification.job import Outcome
from certens.maths.bounds import Bounds, Method, bounds
from certens.maths.normal import Floats
from certens.maths.panel import Panel, diagnoses, radius_comparisons
from certens.maths.regimes import Diagnosis, Labels
from certens.maths.tally import Summary


@dataclass(frozen=True)
class Certified:
    """One smoothed classifier at each input, as tensors on the CPU.

    At each input, the prediction and all the radii and bounds hold together with probability 1 − α.
    """

    prediction: Tensor  # −1 abstains
    radius: dict[str, Tensor]  # by threat, in the units of the input; 0 where it abstains
    radius_zeroth: Tensor  # for comparison: the ℓ2 radius that the counts give with the whole of α
    samples: Tensor  # the pilot is not counted
    counts: Tensor  # (inputs, classes)
    probability: Tensor  # y⁰: the estimated probability of the class that the pilot chose
    probability_lower: Tensor
    gradient: Tensor | None  # y¹: the estimated gradient of that probability, shaped like the inputs
    gradient_norm: dict[str, Tensor]  # "l1", "l2" and "linf": (inputs, 2) lower and upper bounds


@dataclass(frozen=True)
class Result(Certified):
    """Its own fields are those of the `logits` ensemble, or of the only model."""

    classifiers: dict[str, Certified]
    members: list[Certified]  # empty unless all of them were certified, as are the next three
    regime: dict[str, Labels]  # by ensemble: "improvement", "inconclusive" or "reduction" at each input
    diagnosis: dict[str, Diagnosis]
    radius_comparison: dict[str, dict[str, Labels]]  # by ensemble and threat: "larger", "between", "smaller"
    ensembles: dict[str, Certified]
    index: Tensor
    seed: int
    precision: str
    form: str  # in which the members ran; several are joined by commas
    refusals: list[str]  # why any other that was tried did not


def assemble(
    outcomes: Iterable[Outcome],
    method: Method,
    panel: Panel,
    seed: int,
    precision: str,
    refusals: Sequence[str] = (),
) -> Result:
    """The outcomes as one result, sorted by index."""
    parts = list(outcomes)
    summary = Summary.join([part.summary for part in parts])
    order = np.argsort(summary.index)
    summary = summary[order]
    prediction, zeroth, radius = (
        np.concatenate([getattr(part.certificates, name) for part in parts])[order]
        for name in ("prediction", "zeroth", "radius")
    )
    kept = [part.gradient for part in parts if part.gradient is not None]
    gradient = np.concatenate(kept)[order] if kept else None
    known, samples = bounds(summary, method), summary.samples
    probability, norms = 1 - summary.misses / samples[:, None], _gradient_norms(known, method)

    tensor = torch.from_numpy
    each = {
        name: Certified(
            prediction=tensor(prediction[:, k].copy()),
            radius={b.name: tensor(radius[:, k, i].copy()) for i, b in enumerate(method.balls) if b.wanted},
            radius_zeroth=tensor(zeroth[:, k].copy()),
            samples=tensor(samples),
            counts=tensor(summary.counts[:, k]),
            probability=tensor(probability[:, k]),
            probability_lower=tensor(1 - known.miss_probability[:, k]),
            gradient=None if gradient is None else tensor(gradient[:, k]),
            gradient_norm={norm: tensor(interval[:, k]) for norm, interval in norms.items()},
        )
        for k, name in enumerate(panel.names)
    }
    diagnosis = diagnoses(summary, method, panel)
    return Result(
        **vars(each[panel.main]),
        classifiers=each,
        members=[each[name] for name in panel.members] if panel.has_every_member else [],
        regime={name: found.regime for name, found in diagnosis.items()},
        diagnosis=diagnosis,
        radius_comparison=radius_comparisons(radius, method, panel),
        ensembles={name: each[name] for name in panel.ensembles},
        index=tensor(summary.index),
        seed=seed,
        precision=precision,
        form=", ".join(dict.fromkeys(form for part in parts for form in part.forms if form != "unused")),
        refusals=list(refusals),
    )


def _gradient_norms(known: Bounds, method: Method) -> dict[str, Floats]:
    """The bounds on `m` that the radii rest on, as bounds on the gradient `m / σ`."""
    root = math.sqrt(method.balls[0].dimension)
    l2, linf, scaled_l1 = (known.along[..., i] for i in range(3))  # a ball's bound is on its dual norm
    l2 = np.minimum(l2, np.minimum(scaled_l1, linf) * root)
    intervals = {
        "l2": (known.norm, l2),
        "l1": (known.norm, scaled_l1 * root),
        "linf": (known.norm / root, linf),
    }
    return {norm: np.stack(interval, -1) / method.sigma for norm, interval in intervals.items()}
