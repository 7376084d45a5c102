"""What a monitor watches: its threats and radii, their names in a log, and the samples that they need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from certens import targets
from certens.errors import InputError
from certens.maths import spending
from certens.maths.arrays import Floats
from certens.maths.method import Method
from certens.maths.noises import Noise
from certens.maths.threats import Threat, column_name, resolve
from certens.settings import MOST_SAMPLES

_USUAL_SAMPLES = 1000  # for each input, at most
_WITH_HELP = 10_000  # samples, by when the gradient pays even where misses are rare
_SLACK = 3  # times the fewest samples: an input may miss now and then, and still certify the largest radius
# In units of σ. The noises for ℓ1 certify little beyond √3.
_USUAL_RADII = {"l2": (0, 1, 2), "l1": (0, 0.5, 1)}


@dataclass(frozen=True)
class Figure:
    """The certified accuracy at a radius or, with None, the average radius."""

    threat: str
    radius: float | None
    stem: str  # what its keys start with

    @property
    def key(self) -> str:
        return self.stem + ("average_radius_lower_bound" if self.radius is None else f"accuracy_{self._at}")

    @property
    def error_key(self) -> str:
        return self.stem + (
            "average_radius_standard_error" if self.radius is None else f"standard_error_{self._at}"
        )

    def values(self, correct: NDArray[np.bool_], radii: Floats) -> Floats:
        """Each input's. The figure is their mean."""
        return np.where(correct, radii if self.radius is None else radii >= self.radius, 0.0)

    @property
    def _at(self) -> str:
        assert self.radius is not None
        return f"at_{np.format_float_positional(self.radius, trim='-')}"


@dataclass(frozen=True)
class Watch:
    own: str  # the noise's own norm
    threats: dict[str, str | Threat]  # by name
    radii: targets.ByThreat

    @staticmethod
    def of(
        threats: Any, radii: Any, tolerance: Any, noises: Sequence[Noise], shape: tuple[int, ...]
    ) -> "Watch":
        """The threats that any of the three names, or else the noise's own norm."""
        own = noises[0].norm
        given = [threats] if isinstance(threats, str | Threat) else list(threats or ())
        given += targets.threat_objects(radii, tolerance)
        named = {each.full_name if isinstance(each, Threat) else each: each for each in given}
        chosen = {name: sorted(set(values)) for name, values in targets.by_threat(radii, own).items()}
        for name in chosen | targets.by_threat(tolerance, own):
            named.setdefault(name, name)
        named = named or {own: own}
        if radii is None:
            return Watch(own, named, _usual_radii(list(named.values()), noises, shape))
        if not chosen or not all(0 <= radius < math.inf for values in chosen.values() for radius in values):
            raise InputError(f"Give one or more radii, each finite and 0 or more, not {radii}.")
        return Watch(own, named, chosen)

    @property
    def figures(self) -> list[Figure]:
        return [
            Figure(name, radius, "" if name == self.own else f"{column_name(name)}_")
            for name in self.threats
            for radius in (*self.radii.get(name, ()), None)
        ]

    def samples(self, method: Method, pilot: int) -> tuple[int, int]:
        """For one input, with its pilot: the fewest that could certify every radius, and the usual number."""
        if method.is_exact:
            return method.n, method.n
        alpha = method.alpha * spending.unanimous_share(method)
        least, usual = pilot + _fewest_samples(0, alpha), _USUAL_SAMPLES
        for place, ball in enumerate(method.balls):
            if ball.name not in self.radii:
                continue
            radius, units = self.radii[ball.name][-1], method.noise_units[:, place]
            noise, distance = method.noises[int(units.argmax())], radius / float(units.max())
            alone = pilot + _fewest_samples(noise.probit_needed(distance), alpha)
            # The gradient and the caps reach further than the votes alone, so that no budget is hopeless.
            if place in method.directed or (noise.caps_needed and distance < _furthest(noise)):
                usual = int(max(usual, min(_SLACK * alone, _WITH_HELP)))
            elif alone > MOST_SAMPLES:
                raise InputError(
                    f"The {ball.name} radius {radius:g} is more than any sample can certify under "
                    f"{noise.name} noise of sigma={noise.sigma:g}. Use smaller radii."
                )
            else:
                least, usual = max(least, alone), int(max(usual, _SLACK * alone))
        return int(least), usual


def _usual_radii(
    threats: list[str | Threat], noises: Sequence[Noise], shape: tuple[int, ...]
) -> targets.ByThreat:
    found: targets.ByThreat = {}
    for ball, space in resolve(threats, shape).items():
        unit = min(noise.sigma * noise.scale(ball, space) for noise in noises)
        if unit not in (noise.sigma for noise in noises):
            unit = float(f"{unit:.2g}")  # it is part of a key
        if ball.wanted:
            steps = _USUAL_RADII[noises[0].norm]
            found[ball.name] = [0.0, 1.0, 2.0] if ball.norm == "l0" else [step * unit for step in steps]
    return found


def _fewest_samples(probit: float, alpha: float) -> float:
    """With no miss in n samples, the class's probability is at least α^(1/n). That must exceed Φ(probit)."""
    each = float(special.log_ndtr(probit))
    return math.floor(math.log(alpha) / each) + 1 if math.log(alpha) > each * MOST_SAMPLES else math.inf


def _furthest(noise: Noise) -> float:
    """What no miss at all certifies, at an input whose every coordinate can cross [0, 1]."""
    return float(noise.distance(np.zeros(1), np.zeros(1), np.ones((1, noise.caps_needed)))[0])
