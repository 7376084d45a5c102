"""What a certification gives back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certens.api.solved import Solved
from certens.errors import InputError, counted
from certens.maths.arrays import Floats, Integers, Labels
from certens.maths.bounds import Bounds, bounds
from certens.maths.comparison import diagnoses, radius_comparisons
from certens.maths.method import Method
from certens.maths.noises import Noise
from certens.maths.proofs import ABSTAIN
from certens.maths.regimes import Diagnosis, MemberVotes
from certens.maths.tally import extrapolate, joined
from certens.maths.threats import Threat

_NO_LABELS = "This result has no labels. Certify (inputs, labels), or a labelled data set."


@dataclass(frozen=True, repr=False)
class Certified:
    """One smoothed classifier at each input, as tensors on the CPU.

    At each input, the prediction and all the radii and bounds hold together with probability 1 − α.
    """

    name: str
    prediction: Tensor  # −1 abstains
    radius: dict[str, Tensor]  # by threat, in the units of the input; 0 where it abstains
    radius_zeroth: Tensor  # for comparison: from the top class's votes and all of α, in the noise's norm
    samples: Tensor  # this classifier's; the pilot is not counted
    probability: Tensor  # y⁰: the estimated probability of the class that the pilot chose
    probability_lower: Tensor
    gradient: Tensor | None  # y¹: the estimated gradient of that probability, shaped like the inputs
    gradient_norm: dict[str, Tensor]  # "l1", "l2" and "linf": (inputs, 2) lower and upper bounds, if Gaussian
    labels: Tensor | None
    noise: str
    noises: tuple[Noise, ...]  # its own, or each member's for a mixture of different ones
    sigma: float  # the largest deviation
    alpha: float  # 0 under split-exact
    _own_threat: str
    _implied: dict[str, Tensor]  # the radii of the full norms that were not asked for
    _counts: Callable[[], Integers]

    @cached_property
    def counts(self) -> Tensor:
        """(inputs, classes): the votes."""
        return torch.from_numpy(self._counts())

    @property
    def correct(self) -> Tensor | None:
        """Whether each prediction is the label. An abstention is not."""
        return None if self.labels is None else self.prediction == self.labels

    def radii_of(self, threat: str | Threat | None = None) -> Tensor:
        """`radius[threat]`, or else in the noise's own norm.

        A full norm that was not asked for has the radii that the others imply.
        """
        threat = threat or self._own_threat
        name, known = threat.full_name if isinstance(threat, Threat) else threat, self.radius | self._implied
        if name not in known:
            raise InputError(f"This result has no threat {name!r}. It has {', '.join(known)}.")
        return known[name]

    def accuracy(self, radius: float = 0.0, threat: str | Threat | None = None) -> float:
        """The certified accuracy: the share of all inputs that are correct, with at least this radius.

        If the inputs stopped early, it is a lower bound at any radius but their targets.
        """
        if not 0 <= radius < math.inf:
            raise InputError(f"A radius must be finite and at least 0, not {radius}.")
        return float((self._marks() & (self.radii_of(threat) >= radius)).double().mean())

    def average_radius(self, threat: str | Threat | None = None) -> float:
        """The average certified radius (ACR), in which an input that is not correct counts as 0.

        If the inputs stopped early, it is a lower bound.
        """
        return float((self.radii_of(threat) * self._marks()).mean())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._facts())})"

    def _facts(self) -> list[str]:
        count, abstained = len(self.prediction), int((self.prediction == ABSTAIN).sum())
        facts = [
            f"{self.name} on {counted(count, 'input')}",
            f"σ={self.sigma:g}" if self.noise == "gaussian" else f"{self.noise} noise of σ={self.sigma:g}",
            f"α={self.alpha:g}",
        ]
        if self.correct is not None:
            facts.append(f"{int(self.correct.sum()):,} correct")
        return [*facts, f"{abstained:,} abstained", f"threats {' '.join(self.radius)}"]

    def _marks(self) -> Tensor:
        if self.correct is None:
            raise InputError(_NO_LABELS)
        return self.correct


@dataclass(frozen=True, repr=False)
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
    folder: Path | None  # of the stored run
    solved: Solved = field(compare=False)

    def table(
        self,
        *,
        radii: Sequence[float] = (),
        classifiers: Sequence[str] = (),
        threats: Sequence[str] = (),
        all: bool = False,
        format: str = "markdown",
    ) -> str:
        """What `certens report` prints with the flags of these names. `format` is markdown, latex or csv."""
        from certens.api import tables  # late, as reports and runs have dependencies of their own

        if self.labels is None:
            raise InputError(_NO_LABELS)
        classifiers, threats = ([each] if isinstance(each, str) else each for each in (classifiers, threats))
        return tables.short(self.solved, radii, classifiers, threats, all, format)

    def to_frame(self) -> Any:
        """`certificates.csv` as a pandas DataFrame: a row for each input and classifier."""
        from certens.api import tables

        return tables.frame(self.solved)

    def member_votes(self) -> MemberVotes:
        """What the functions of `certens.geometry` read. Inputs that stopped early are scaled up to `n`."""
        voters, method = self.solved.method.voters, self.solved.method
        if not voters.has_every_member:
            raise InputError("This result lacks the votes of some members. Certify without classifiers=.")
        own = slice(len(voters.members))
        counts = self.solved.summary.counts[:, own]
        whole = extrapolate(self.solved.summary, method.n, None).counts[:, own]
        shares = counts / counts.sum(-1, keepdims=True)
        noise = method.sigma, method.alpha, len(method.noises) == 1, method.require_round_gaussian
        return MemberVotes(shares, whole, voters.weights, self.solved.labels, *noise)

    def _facts(self) -> list[str]:
        facts = super()._facts()
        if others := len(self.classifiers) - 1:
            facts.append(counted(others, "more classifier"))
        if self.solved.shortfall:
            facts.append("incomplete")
        return facts if self.folder is None else [*facts, f"in {self.folder}"]

    def _repr_markdown_(self) -> str | None:
        """For notebooks, which fall back on the repr."""
        return None if self.labels is None else self.table()


def assemble(solved: Solved, seed: int, refusals: Sequence[str] = (), folder: Path | None = None) -> Result:
    found, method, voters = solved.certificates, solved.method, solved.method.voters
    samples, probability, known, diagnosis = _from_the_counts(solved)
    noises = [method.noises_of(k) for k in range(len(voters.names))]
    lower = probability if known is None else _probability_lower(known, method)
    tensor = torch.from_numpy

    def radii(k: int, *, wanted: bool) -> dict[str, Tensor]:
        balls = enumerate(method.balls)
        return {ball.name: tensor(found.radius[:, k, i].copy()) for i, ball in balls if ball.wanted == wanted}

    each = {
        name: Certified(
            name=name,
            prediction=tensor(found.prediction[:, k].copy()),
            radius=radii(k, wanted=True),
            radius_zeroth=tensor(found.zeroth[:, k].copy()),
            samples=tensor(samples[:, k].copy()),
            probability=tensor(probability[:, k]),
            probability_lower=tensor(lower[:, k]),
            gradient=None if solved.gradient is None else tensor(solved.gradient[:, k]),
            gradient_norm=_gradient_norms(known, method, k, noises[k][0])
            if known and len(noises[k]) == 1
            else {},
            labels=None if solved.labels is None else tensor(solved.labels),
            noise=" and ".join(dict.fromkeys(noise.name for noise in noises[k])),
            noises=noises[k],
            sigma=max(noise.sigma for noise in noises[k]),
            alpha=0.0 if method.is_exact else method.alpha,
            _own_threat=method.noises[0].norm,
            _implied=radii(k, wanted=False),
            _counts=partial(solved.counts, k),
        )
        for k, name in enumerate(voters.names)
    }
    return Result(
        **vars(each[voters.main]),
        classifiers=each,
        members=[each[name] for name in voters.members] if voters.has_every_member else [],
        regime={name: own.regime for name, own in diagnosis.items()},
        diagnosis=diagnosis,
        radius_comparison=radius_comparisons(found.radius, method),
        ensembles={name: each[name] for name in voters.ensembles},
        index=tensor(solved.index),
        seed=seed,
        precision=solved.precision,
        form=", ".join(solved.forms),
        refusals=list(refusals),
        folder=folder,
        solved=solved,
    )


def _from_the_counts(solved: Solved) -> tuple[Integers, Floats, Bounds | None, dict[str, Diagnosis]]:
    """The samples, the share of the pilot's class, the bounds unless votes are exact, and the diagnoses."""
    samples, misses, known, found = [], [], [], []
    for _, summary in solved.parts():
        samples.append(summary.samples)
        misses.append(summary.misses)
        found.append(diagnoses(summary, solved.method))
        if not solved.method.is_exact:
            known.append(bounds(summary, solved.method))
    total = np.concatenate(samples)
    diagnosis = {name: joined([part[name] for part in found]) for name in found[0]}
    return total, 1 - np.concatenate(misses) / total, joined(known) if known else None, diagnosis


def _probability_lower(known: Bounds, method: Method) -> Floats:
    lower = 1 - known.miss_probability
    if known.members is not None:
        from_members = (1 - known.members) @ method.voters.weights
        lower[:, method.mixture] = np.maximum(lower[:, method.mixture], from_members)
    return lower


def _gradient_norms(known: Bounds, method: Method, k: int, noise: Noise) -> dict[str, Tensor]:
    """The bounds on `m` that the radii of classifier `k` rest on, as bounds on the gradient `m / σ`."""
    if 1 not in noise.orders:
        return {}
    root, least = math.sqrt(method.balls[0].dimension), known.norm[:, k] / noise.sigma
    l2, linf, l1 = (known.along[:, k, :3] / method.units[k, :3]).T  # a ball's bound is on its dual norm
    l2 = np.minimum(l2, np.minimum(l1, linf * root))
    intervals = {"l2": (least, l2), "l1": (least, l1), "linf": (least / root, linf)}
    return {norm: torch.from_numpy(np.stack(interval, -1)) for norm, interval in intervals.items()}
