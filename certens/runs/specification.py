"""What makes two runs the same. `certens.storage.specification` stores and compares it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from certens import targets
from certens.maths import spending
from certens.maths.method import Method
from certens.maths.noises import Noise, named
from certens.maths.stopping import Schedule
from certens.maths.threats import ThreatBall
from certens.maths.voters import Voters
from certens.runs.probe import Margins
from certens.runs.settings import PredictSettings, RunSettings, SharedSettings
from certens.storage.specification import check_same

S = TypeVar("S", bound=SharedSettings)

# These only choose the images and labels, so any values will do that choose the same ones.
_CHOOSE_THE_DATA = ("split", "classes")


@dataclass(frozen=True)
class ModelIdentity:
    """What the members compute. Their weights alone do not say: code gives those their meaning."""

    sources: tuple[str, ...]
    scores: tuple[Margins | None, ...] = field(  # None for a member that draws random numbers
        metadata={"called": "scores: the models computed something else on the same inputs"}
    )

    def agree(self, other: "ModelIdentity") -> bool:
        return self.sources == other.sources and all(
            ours.agree(theirs) if ours and theirs else ours is theirs
            for ours, theirs in zip(self.scores, other.scores, strict=True)
        )


@dataclass(frozen=True)
class SolveSettings:
    """The settings that `certens solve` may change."""

    alpha: float
    estimator: str
    order: int | None
    two_sided: bool | None

    @staticmethod
    def of(settings: RunSettings) -> "SolveSettings":
        return SolveSettings(settings.alpha, settings.estimator, settings.order, settings.two_sided)


@dataclass(frozen=True, kw_only=True)
class Specification:
    """In `settings` every choice is made, and `checkpoints` and `data` are hashes, so that files may move."""

    command: ClassVar[str]

    settings: SharedSettings
    classes: int
    models: ModelIdentity | None  # format 1 did not record them
    # Of each noise, if any has them: a deviation or an offset for each coordinate.
    constants: tuple[tuple[float, ...], ...] = field(
        default=(), metadata={"called": "deviations or other constants of the noise"}
    )

    def __post_init__(self) -> None:
        for name in ("seed", "precision", "device"):
            if getattr(self.settings, name) is None:
                raise ValueError(f"the settings lack {name}")
        _ = self.voters, self.noises  # so that a damaged file fails here, and not later

    @cached_property
    def noises(self) -> tuple[Noise, ...]:
        given = self.settings
        names: Sequence[str | None] = given.member_noise or (given.noise,)
        sigmas: Sequence[float | None] = given.member_sigma or (given.sigma,)
        found = []
        for name, sigma, constants in zip(names, sigmas, self.constants or [()] * len(names), strict=True):
            if name is None or sigma is None:
                raise ValueError("the settings lack the noise or its sigma")
            found.append(replace(named(name, sigma), constants=constants))
        return tuple(found)

    @cached_property
    def voters(self) -> Voters:
        return Voters.of(self.settings.weights or (), self.settings.consensus, self.settings.classifiers)

    def check_same(self, given: Self, place: object) -> None:
        """Other settings are named first, as they change much of the rest."""
        check_settings(self.settings, given.settings, place)
        given = replace(given, settings=self.settings)
        if self.models and given.models and self.models.agree(given.models):
            given = replace(given, models=self.models)
        check_same(f"The run in {place}", self, given)


@dataclass(frozen=True, kw_only=True)
class PredictSpecification(Specification):
    command = "predict"

    settings: PredictSettings


@dataclass(frozen=True, kw_only=True)
class RunSpecification(Specification):
    """Also all that is needed to solve a run's tallies."""

    command = "certify"

    settings: RunSettings
    subspaces: str  # a hash of the masks, bases and directions
    balls: tuple[ThreatBall, ...]
    scales: tuple[tuple[float, ...], ...] = ()
    schedule: Schedule = field(metadata={"called": "looks in its schedule"})
    stopped_for: SolveSettings | None = None  # if the inputs stopped early, and for other settings than these

    def __post_init__(self) -> None:
        super().__post_init__()
        spending.check_can_certify(self.method)

    @cached_property
    def method(self) -> Method:
        given = self.settings
        if given.order is None or given.two_sided is None or given.shares is None:
            raise ValueError("the settings lack the order, the sides or the shares")
        spent = given.alpha, given.order, given.estimator, given.two_sided, given.shares
        return Method(self.noises, self.voters, *spent, self.schedule, self.balls, self.scales)

    @property
    def stops_early(self) -> bool:
        return len(self.schedule.looks) > 1

    @property
    def decided_radii(self) -> targets.ByThreat:
        """The targets, unless the inputs stopped for other bounds: under these they may still be open."""
        return {} if self.stopped_for else targets.by_threat(self.settings.radii, self.noises[0].norm)

    def changed(self, **changes: Any) -> "RunSpecification":
        settings = replace(self.settings, **changes)
        stopped_for = self.stopped_for or SolveSettings.of(self.settings)
        moved = self.stops_early and SolveSettings.of(settings) != stopped_for
        return replace(self, settings=settings, stopped_for=stopped_for if moved else None)


def check_settings(stored: S, given: S, place: object) -> None:
    """Refuse settings that are not those of the run, or of a job that is queued for it."""
    if given.data == stored.data:
        given = replace(given, **{name: getattr(stored, name) for name in _CHOOSE_THE_DATA})
    check_same(f"The run in {place}", stored, given)
