"""All that turns tallies into certificates. It is fixed before sampling."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats
from certens.maths.noises import Gaussian, Noise
from certens.maths.stopping import Schedule
from certens.maths.threats import NORMS, ThreatBall
from certens.maths.voters import Voters


@dataclass(frozen=True)
class Method:
    """The first balls are the full norms, in the order of `NORMS`."""

    noises: tuple[Noise, ...]  # one for all members, or one for each
    voters: Voters
    alpha: float
    order: int
    estimator: str
    two_sided: bool
    shares: str  # of α: "pilot" or "fixed", as `spending` says
    schedule: Schedule
    balls: tuple[ThreatBall, ...]
    scales: tuple[tuple[float, ...], ...] = ()  # `Noise.scale` by noise and ball, unless it is the ball's own

    def __post_init__(self) -> None:
        for noise in self.noises:
            if self.order not in noise.orders:
                raise InputError(
                    f"Order {self.order} rests on the gradient under Gaussian noise, and {noise.name} noise "
                    "has none.\nLeave the order out, or use Gaussian noise."
                )
        if not self.is_exact and any(ball.norm == "l0" for ball in self.balls):
            raise InputError(
                "Only the noise split-exact certifies l0. Use that noise, or leave the threat out."
            )

    @property
    def n(self) -> int:
        return self.schedule.looks[-1]

    @property
    def sigma(self) -> float:
        """The largest deviation."""
        return max(noise.sigma for noise in self.noises)

    @property
    def is_exact(self) -> bool:
        return self.noises[0].is_exact

    def require_round_gaussian(self, what: str) -> None:
        noise, *others = self.noises
        if others or noise.constants or not isinstance(noise, Gaussian):
            raise InputError(f"{what} needs Gaussian noise, with one sigma for all coordinates and members.")

    @property
    def own_ball(self) -> int:
        """That of the noise's own norm, which a radius is in if no threat is named."""
        return NORMS.index(self.noises[0].norm)

    @property
    def groups(self) -> list[tuple[Noise, list[int]]]:
        """Each noise, and the classifiers under it. A mixture of different noises is under none."""
        names = self.voters.names
        if len(self.noises) == 1:
            return [(self.noises[0], list(range(len(names))))]
        pairs = zip(self.noises, self.voters.members, strict=True)
        return [(noise, [names.index(name)] if name in names else []) for noise, name in pairs]

    def noises_of(self, classifier: int) -> tuple[Noise, ...]:
        """Its own, or all of them for a mixture of different ones."""
        return next(((noise,) for noise, under in self.groups if classifier in under), self.noises)

    @cached_property
    def noise_units(self) -> Floats:
        """(noises, balls): the radius that the distance 1 gives."""
        scales = self.scales or [[ball.scale for ball in self.balls]] * len(self.noises)
        return np.array([[noise.sigma] for noise in self.noises]) * scales

    @cached_property
    def units(self) -> Floats:
        """The same for each classifier. Those of a mixture of different noises are only a guide."""
        units = np.tile(self.noise_units.mean(0), (len(self.voters.names), 1))
        for own, (_, classifiers) in zip(self.noise_units, self.groups, strict=True):
            units[classifiers] = own
        return units

    @property
    def mixture(self) -> int | None:
        """The mixture's place among the classifiers, if its members' own bounds certify it."""
        if "mixture" not in self.voters.names or self.is_exact:
            return None
        gains = len(self.noises) > 1 or (self.shares == "pilot" and not self.noises[0].is_linear)
        return self.voters.names.index("mixture") if gains else None

    @property
    def caps_needed(self) -> int:
        return min(max(noise.caps_needed for noise in self.noises), self.balls[0].dimension)

    @property
    def directed(self) -> list[int]:
        """The balls that get a bound of their own on the gradient along their directions."""
        return [i for i, ball in enumerate(self.balls) if i and ball.wanted and self.order]

    @property
    def curved(self) -> list[int]:
        """The balls that get a bound on the second moment."""
        return [i for i, ball in enumerate(self.balls) if ball.uses_curvature and self.order == 2]
