"""The noises: how each makes a sample, and what its votes prove. A new one is a class and a row of `NOISES`.

Distances are in units of σ, and in the noise's own norm. Samples are made with the methods of the tensors
that are handed in, so nothing here imports torch.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from certens.errors import InputError
from certens.maths.arrays import Floats
from certens.maths.normal import cdf, quantile, zeroth_order
from certens.maths.threats import Subspace, ThreatBall

if TYPE_CHECKING:
    from torch import Generator, Tensor

LEVELS = 255  # the steps between black and white in an 8-bit input
WIDTH = 2 * math.sqrt(3)  # of a uniform distribution with deviation 1
_FINEST = 256  # steps of the number format within one σ, at least
_ROUNDING = 1e-14


@dataclass(frozen=True)
class Noise(ABC):
    """`sigma` is the standard deviation, or the largest one. `constants` has a number for each coordinate."""

    sigma: float
    constants: tuple[float, ...] = ()

    name: ClassVar[str]
    norm: ClassVar[str]  # the one that its radius is in
    orders: ClassVar[tuple[int, ...]] = (0,)
    draws: ClassVar[str]  # what `apply` takes: "normal" or "uniform" numbers, or "passes"
    is_additive: ClassVar[bool] = True  # and so a sample has a gradient in the input
    is_linear: ClassVar[bool] = False  # whether `kept` is: a mixture then gains nothing from its members
    is_exact: ClassVar[bool] = False  # every pass is counted, so each vote must be the model's own

    def for_inputs(self, shape: tuple[int, ...], deviations: Floats | None = None) -> "Noise":
        """This noise with its constants. `deviations` has the inputs' shape."""
        if deviations is not None:
            raise InputError(f"Only Gaussian noise takes a deviation for each coordinate, not {self.name}.")
        return self

    @abstractmethod
    def apply(self, clean: "Tensor", draws: "Tensor", constants: "Tensor | None") -> "Tensor":
        """A sample for each row of `draws`. `clean` is as many inputs, or one."""

    def sample(self, clean: "Tensor", generator: "Generator | None" = None) -> "Tensor":
        """A fresh sample of each input of a batch."""
        draws = clean.new_empty(clean.shape)
        if self.draws == "normal":
            draws.normal_(generator=generator)
        else:
            draws.uniform_(generator=generator)
        return self.apply(clean, draws, self.constants_like(clean))

    def constants_like(self, batch: "Tensor") -> "Tensor | None":
        return batch.new_tensor(self.constants).view(batch.shape[1:]) if self.constants else None

    def objection(self, x: Floats) -> str | None:
        """Why this input cannot take this noise, as the rest of a sentence that starts with the input."""
        size, least = float(np.abs(x).max()), min(self.constants, default=self.sigma)
        if least >= (needed := _FINEST * float(np.finfo(x.dtype).eps) * size):
            return None
        remedy = "Give the inputs as float64, or centre them" if x.itemsize == 4 else "Centre the inputs"
        return (
            f"reaches {size:.3g}, where {x.dtype} would round away noise of sigma={least:g}.\n"
            f"{remedy}, or use a sigma of at least {1.01 * needed:.3g}."
        )

    @property
    def caps_needed(self) -> int:
        """How many of an input's caps the radius may use. A cap is the most that a coordinate can move."""
        return 0

    def seen_from_the_draws(self, space: Subspace) -> Subspace:
        """The subspace of the draws along which a perturbation in `space` shifts them."""
        return space

    @abstractmethod
    def scale(self, ball: ThreatBall, space: Subspace) -> float:
        """The radius of a ball of this threat that lies within the distance 1."""

    @abstractmethod
    def distance(self, miss_probability: Floats, rival: Floats, caps: Floats | None) -> Floats:
        """What upper bounds on the miss probability and on the strongest rival's certify, rounded down.

        The last axis of `caps` has the largest first.
        """

    @abstractmethod
    def probit_needed(self, distance: float) -> float:
        """The inverse: Φ⁻¹ of the top class's probability that certifies `distance` with no other help."""

    @abstractmethod
    def kept(self, miss_probability: Floats, distance: Floats) -> Floats:
        """The least probability that a class has at this distance."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Gaussian(Noise):
    """Cohen et al. 2019. Its constants, if any, are the deviations, and a distance is then `‖δ/σᵢ‖₂`."""

    name = "gaussian"
    norm = "l2"
    orders = (0, 1, 2)
    draws = "normal"

    def for_inputs(self, shape: tuple[int, ...], deviations: Floats | None = None) -> "Gaussian":
        if deviations is None:
            return self
        least, most = float(deviations.min()), float(deviations.max())
        return Gaussian(most, tuple(deviations.ravel().tolist()) if least < most else ())

    def apply(self, clean: "Tensor", draws: "Tensor", constants: "Tensor | None") -> "Tensor":
        return clean.add(draws, alpha=self.sigma) if constants is None else clean.addcmul(draws, constants)

    def seen_from_the_draws(self, space: Subspace) -> Subspace:
        if not self.constants:
            return space
        shrink = self.sigma / np.array(self.constants)
        if space.basis is None:
            own = space.project(shrink)
            return replace(space, weights=own / np.sqrt(np.mean(own**2)))
        rows = space.basis * shrink
        basis = rows / np.linalg.norm(rows) if space.ray else np.linalg.qr(rows.T)[0].T
        return replace(space, basis=basis)

    def scale(self, ball: ThreatBall, space: Subspace) -> float:
        if not self.constants:
            return ball.scale
        shrink = self.sigma / np.array(self.constants)
        if space.basis is not None:
            return 1 / float(np.linalg.norm(space.basis * shrink, 2))
        own = space.project(shrink)
        return 1 / float(np.linalg.norm(own) if ball.norm == "linf" else own.max())

    def distance(self, miss_probability: Floats, rival: Floats, caps: Floats | None) -> Floats:
        two_sided = (-quantile(miss_probability) - quantile(rival)) / 2 - _ROUNDING
        return np.maximum(zeroth_order(miss_probability), two_sided)

    def probit_needed(self, distance: float) -> float:
        return distance

    def kept(self, miss_probability: Floats, distance: Floats) -> Floats:
        return cdf(-quantile(miss_probability) - distance)

    def __str__(self) -> str:
        return f"{self.name}, σ from {min(self.constants):g}" if self.constants else self.name


@dataclass(frozen=True)
class Uniform(Noise):
    """Yang et al. 2020. A shift changes a sample with probability at most its ℓ1 norm over the width, and
    half of the gap must change for the answer to. The split noises have that property too."""

    name = "uniform"
    norm = "l1"
    draws = "uniform"
    is_linear = True

    def apply(self, clean: "Tensor", draws: "Tensor", constants: "Tensor | None") -> "Tensor":
        return clean.add(draws - 0.5, alpha=WIDTH * self.sigma)

    def scale(self, ball: ThreatBall, space: Subspace) -> float:
        if space.basis is not None and space.ray:
            return 1 / float(np.abs(space.basis).sum())
        if space.basis is not None:
            return np.count_nonzero(space.basis.any(0)) ** -0.5
        return ball.dimension ** -{"l0": 0, "l1": 0, "l2": 0.5, "linf": 1}[ball.norm]

    def distance(self, miss_probability: Floats, rival: Floats, caps: Floats | None) -> Floats:
        return WIDTH * np.maximum((1 - miss_probability - rival) / 2 - _ROUNDING, 0)

    def probit_needed(self, distance: float) -> float:
        return float(quantile(min(0.5 + distance / WIDTH, 1)))

    def kept(self, miss_probability: Floats, distance: Floats) -> Floats:
        return np.maximum(1 - miss_probability - distance / WIDTH, 0)


@dataclass(frozen=True)
class Split(Uniform):
    """Levine and Feizi 2021: cut [0, 1] at a random place and every width from there. The sample is the
    middle of the piece that holds the coordinate."""

    name = "split"
    is_additive = False

    def apply(self, clean: "Tensor", draws: "Tensor", constants: "Tensor | None") -> "Tensor":
        width = WIDTH * self.sigma
        return _middles(clean.clamp(0, 1), draws * width, width, 1)

    def objection(self, x: Floats) -> str | None:
        if np.abs(x - x.clip(0, 1)).mean() > 0.01:  # an adversarial example strays far less
            return (
                f"runs from {x.min():.3g} to {x.max():.3g}, and {self.name} noise would clamp it.\n"
                "Give inputs in [0, 1], or use uniform noise."
            )
        return super().objection(np.ones(1, x.dtype))

    @property
    def caps_needed(self) -> int:
        # A cap is at least ½, and the chance that a sample stays as it is need not fall under ½.
        return math.ceil(2 * math.log(2) * WIDTH * self.sigma) + 1

    def distance(self, miss_probability: Floats, rival: Floats, caps: Floats | None) -> Floats:
        """Coordinates change independently, and the worst shift fills the largest caps first (Voráček and
        Hein 2023). If all of them are full and the answer still holds, the distance is their sum."""
        assert caps is not None
        needed = 1 - super().distance(miss_probability, rival, caps) / WIDTH
        steps = np.minimum(caps / (WIDTH * self.sigma), 1)
        stays = np.cumprod(1 - steps, -1)
        before = np.concatenate([np.ones_like(stays[..., :1]), stays[..., :-1]], -1)
        used = np.clip(1 - needed[..., None] / np.maximum(before, 0.25), 0, steps)
        return WIDTH * used.sum(-1) * (1 - 100 * _ROUNDING)


@dataclass(frozen=True)
class SplitExact(Uniform):
    """Split noise on 8-bit inputs, in which all coordinates step through their cuts together. Counting every
    pass leaves no chance of error (`maths.exact`). Its constants are the coordinates' offsets."""

    name = "split-exact"
    draws = "passes"
    is_exact = True
    is_additive = False

    @property
    def passes(self) -> int:
        return math.floor(LEVELS * WIDTH * self.sigma)

    def for_inputs(self, shape: tuple[int, ...], deviations: Floats | None = None) -> Noise:
        super().for_inputs(shape, deviations)
        if not 2 <= self.passes <= 2**20:  # float32 holds every half level up to there
            raise InputError(f"split-exact needs a sigma from 0.0023 to 1,000, not {self.sigma:g}.")
        # NumPy promises that `RandomState` gives the same numbers in every release.
        offsets = np.random.RandomState(0).randint(self.passes, size=math.prod(shape), dtype=np.int64)
        return replace(self, constants=tuple(offsets.astype(float).tolist()))

    def apply(self, clean: "Tensor", draws: "Tensor", constants: "Tensor | None") -> "Tensor":
        assert constants is not None, "for_inputs comes first"
        cuts = (draws + constants).remainder_(self.passes).add_(0.5)
        return _middles((clean * LEVELS).round_().clamp_(0, LEVELS), cuts, self.passes, LEVELS)

    def sample(self, clean: "Tensor", generator: "Generator | None" = None) -> "Tensor":
        passes = clean.new_empty(len(clean), *[1] * (clean.ndim - 1))
        return self.apply(clean, passes.random_(self.passes, generator=generator), self.constants_like(clean))

    def objection(self, x: Floats) -> str | None:
        levels = x.astype(np.float64) * LEVELS
        if np.abs(levels - levels.round().clip(0, LEVELS)).max() < 1e-3:
            return None
        return (
            "has values that are none of 0, 1/255, ..., 1, and split-exact is for 8-bit inputs only.\n"
            "Give uint8 inputs, rounded after any resizing, or use the noise split."
        )

    @property
    def caps_needed(self) -> int:
        return self.passes // LEVELS + 1


NOISES: dict[str, type[Noise]] = {kind.name: kind for kind in (Gaussian, Uniform, Split, SplitExact)}


def named(name: str, sigma: float) -> Noise:
    if name not in NOISES:
        raise InputError(f"Unknown noise {name!r}. Use one of {', '.join(NOISES)}.")
    return NOISES[name](float(sigma))


def largest_caps(x: ArrayLike, count: int) -> Floats:
    """How far the coordinates of a flat input can move within [0, 1], largest first, and then zeros."""
    clamped = np.asarray(x, np.float64).clip(0, 1)
    caps = np.concatenate([np.maximum(clamped, 1 - clamped), np.zeros(count)])
    return -np.sort(np.partition(-caps, count)[:count])


def _middles(values: "Tensor", cuts: "Tensor", width: Any, end: int) -> "Tensor":
    """The middle of each value's piece of [0, end], as a share of `end`."""
    lower = (values - cuts).div_(width).floor_().mul_(width).add_(cuts)
    return (lower + width).clamp_(0, end).add_(lower.clamp(0, end)).div_(2 * end)
