import math
from collections.abc import Sequence
from dataclasses import dataclass

from certens.cli.flags import parse
from certens.console import note
from certens.errors import InputError
from certens.runs import sweep
from certens.runs.settings import StoredRun
from certens.settings import setting

_DECIMALS = 6


@dataclass(frozen=True, kw_only=True)
class Options(StoredRun):
    """Print the mixture's best weights on a run's inputs, for --weights in a later run on other inputs."""

    radius: float | None = setting(None, "maximise accuracy at this l2 radius; else the average radius")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and not 0 <= self.radius < math.inf:
            raise InputError(f"The radius must be finite and at least 0, not {self.radius}.")


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "weights", arguments, "run")
    sweep.refuse(options.run)
    import numpy as np

    from certens.geometry.mixture import choose_weights, mixture_radii
    from certens.reports.measures import floor_text
    from certens.runs.solving import hits_and_misses
    from certens.runs.store import Run

    run = Run.with_records(options.run)
    run.spec.method.require_round_gaussian("Choosing weights")
    counts, method = hits_and_misses(run), run.spec.method
    labels, known = np.zeros(len(counts), np.int64), {"sigma": method.sigma, "alpha": method.alpha}
    best = choose_weights(counts, labels, radius=options.radius, **known)
    # Rounding the running sum keeps the total at exactly 1.
    weights = np.diff((best.cumsum() * 10**_DECIMALS).round(), prepend=0) / 10**_DECIMALS
    print(*(f"{weight:.{_DECIMALS}f}" for weight in weights))

    chosen, equal = (mixture_radii(counts, labels, each, **known) for each in (weights, None))
    if options.radius is None:
        gain = f"an average radius of {floor_text(chosen.mean(), 4)}, against {floor_text(equal.mean(), 4)}"
    else:
        first, second = (((radii > 0) & (radii >= options.radius)).mean() for radii in (chosen, equal))
        gain = f"an accuracy of {first:.1%} at radius {options.radius:g}, against {second:.1%}"
    note(
        f"On these {len(counts):,} inputs the mixture is forecast {gain} with equal weights.\n"
        "Give the weights to --weights in a later run on other inputs: they were fitted to these."
    )
