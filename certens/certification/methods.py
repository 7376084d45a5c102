"""From the settings of a certification to its method, and to the goals at which its classifiers stop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_FLOOR, Context

from certens import targets
from certens.errors import InputError
from certens.maths import spending, stopping
from certens.maths.deciding import Goals
from certens.maths.method import Method
from certens.maths.noises import Noise, SplitExact
from certens.maths.stopping import Schedule
from certens.maths.threats import NORMS, Subspace, Threat, ThreatBall, resolve
from certens.maths.voters import Voters
from certens.settings import Settings


def choose_order(settings: Settings, noises: Sequence[Noise]) -> int:
    """The gradient is estimated wherever it can pay. With targets in ℓ2 alone it costs more than it gives."""
    if settings.order is not None:
        return settings.order
    if not all(1 in noise.orders for noise in noises):
        return 0
    return int(_goal_threats(settings, "l2") != ["l2"])


def choose_balls(
    settings: Settings, noises: Sequence[Noise], shape: tuple[int, ...]
) -> dict[ThreatBall, Subspace]:
    """The threats, then any that only a goal names, and under split-exact `l0`."""
    given = [settings.threats] if isinstance(settings.threats, str | Threat) else list(settings.threats)
    names = {each.full_name if isinstance(each, Threat) else each for each in given}
    for each in targets.threat_objects(settings.radii, settings.tolerance):
        if each.full_name not in names:
            given.append(each)
            names.add(each.full_name)
    more = [name for name in _goal_threats(settings, noises[0].norm) if name not in (*names, noises[0].norm)]
    if from_files := [name for name in more if "=" in name]:
        raise InputError(
            f"A target cannot read the file of {from_files[0]}.\n"
            "Give that to --threats, and call it by the file's name in the target, as in l2:eyes=0.5."
        )
    if noises[0].is_exact:
        more.append("l0")
    return resolve([*given, *more], shape)


def choose_method(
    settings: Settings, noises: tuple[Noise, ...], voters: Voters, balls: Mapping[ThreatBall, Subspace]
) -> tuple[Method, Goals | None]:
    first = noises[0]
    scales = tuple(tuple(noise.scale(*pair) for pair in balls.items()) for noise in noises)
    if first.norm == "l2" and set(scales) == {tuple(ball.scale for ball in balls)}:
        scales = ()
    method = Method(
        noises,
        voters,
        settings.alpha,
        choose_order(settings, noises),
        settings.estimator,
        settings.order != 0 if settings.two_sided is None else settings.two_sided,
        settings.shares or "pilot",
        Schedule.fixed(first.passes if isinstance(first, SplitExact) else settings.n),
        tuple(balls),
        tuple(tuple(map(_rounded_down, own)) for own in scales),
    )
    goals = None
    if settings.stops_early and not method.is_exact:
        goals = _goals(settings, method)
        method = replace(method, schedule=_schedule(method, goals))
    spending.check_can_certify(method)
    return method, goals


def _rounded_down(scale: float) -> float:
    """To digits that another machine finds too, even if it lands on the other side of a round number."""
    return float(Context(9, ROUND_FLOOR).create_decimal(scale * (1 - 1e-12)))


def _goal_threats(settings: Settings, own: str) -> list[str]:
    return list(targets.by_threat(settings.radii, own) | targets.by_threat(settings.tolerance, own))


def _goals(settings: Settings, method: Method) -> Goals:
    own, places = NORMS[method.own_ball], {ball.name: i for i, ball in enumerate(method.balls)}
    radii, tolerances = (targets.by_threat(given, own) for given in (settings.radii, settings.tolerance))
    for name in radii | tolerances:
        if name not in places:
            raise InputError(f"A target names the threat {name}, but the threats are {', '.join(places)}.")
    return Goals(
        {places[name]: values for name, values in radii.items()},
        {places[name]: min(values) for name, values in tolerances.items()},
    )


def _schedule(method: Method, goals: Goals) -> Schedule:
    needed = [
        noise.probit_needed(target / float(units[ball]))
        for noise, units in zip(method.noises, method.noise_units, strict=True)
        for ball, own in goals.targets.items()
        for target in own
    ]
    alphas = [method.alpha * share for share in spending.unanimous_shares(method)]
    return stopping.plan(method.n, alphas, needed)
