"""Every setting of a certification, declared once for Python, flags and config files.

This module imports nothing heavy, so that `--help` and a mistyped flag answer at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from certens import targets
from certens.errors import InputError

# Larger samples would claim miss probabilities that the tails of float32 noise do not resolve.
MOST_SAMPLES = 10**7


def setting(default: Any, description: str, *choices: object, free: bool = False, opposite: str = "") -> Any:
    """A field of a settings class. The command line makes a flag of it.

    A `free` one may change when stored work goes on. Any other is part of the work's specification.
    A switch that is None unless given has a second flag, its `opposite`.
    """
    metadata = {"help": description, "choices": choices, "free": free, "opposite": opposite}
    return field(default=default, metadata=metadata)


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")


def check_choices(settings: Any) -> None:
    for name, declared in settings.__dataclass_fields__.items():
        value, choices = getattr(settings, name), declared.metadata["choices"]
        if choices and value is not None and value not in choices:
            raise InputError(f"Unknown {name} {value!r}. Use one of {', '.join(map(str, choices))}.")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Which smoothed classifiers, and how they are sampled. None leaves the choice to certens."""

    sigma: float | None = setting(None, "deviation of the noise, in input units; else the checkpoints' own")
    noise: str | None = setting(
        None, "gaussian, uniform, split or split-exact; else the checkpoints' own, or gaussian"
    )
    member_sigma: Sequence[float] | None = setting(None, "a deviation for each member")
    member_noise: Sequence[str] | None = setting(None, "a noise for each member")
    # A run knows these by what they hold.
    deviations: Sequence[str] | None = setting(
        None,
        ".npy files of a deviation for each coordinate or channel: one for all members, or each",
        free=True,
    )
    n: int = setting(100_000, "noisy samples for each input")
    alpha: float = setting(0.001, "chance of a false result, for each input and classifier")
    seed: int | None = setting(None, "seed of the noise; else one is drawn and recorded")
    weights: Sequence[float] | None = setting(None, "the members' weights in the ensembles; else equal")
    consensus: int | None = setting(None, "add the K-consensus ensemble, with this K")
    classifiers: Sequence[str] | None = setting(None, "only these, such as member0 or mixture; else all")
    device: str | None = setting(None, "cpu, cuda or cuda:N; else a GPU if there is one")
    precision: str | None = setting(
        None,
        "else float32 on a CPU and float16 on a GPU",
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int8",
    )
    batch_size: int | None = setting(None, "the largest batch to use", free=True)
    form: str | None = setting(None, "how the models are run, such as plain; else the fastest", free=True)
    compile: bool | None = setting(None, "true or false; else compile when the job is long enough", free=True)

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("weights", "classifiers", "radii", "member_sigma", "member_noise", "deviations"):
            if isinstance(value := getattr(self, name, None), str | Real):
                raise InputError(f"{name} takes a list, as in {name}=[{value!r}].")
        for sigma in (self.sigma, *(self.member_sigma or ())):
            if sigma is not None and not 0 < sigma < math.inf:
                raise InputError(f"sigma must be positive and finite, not {sigma}.")
        for names in (("sigma", "member_sigma", "deviations"), ("noise", "member_noise")):
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise InputError(f"{' and '.join(given)} say the same thing. Give only one of them.")
        if not 0 < self.alpha < 1:
            raise InputError(
                f"alpha is a probability of failure, strictly between 0 and 1, not {self.alpha}."
            )
        check_integer("n", self.n, 1, MOST_SAMPLES)
        for name, least in (("seed", 0), ("batch_size", 1), ("consensus", 1)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least)


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    """The keywords of `certens.certify`."""

    n0: int = setting(100, "pilot samples, which choose the class and are not used again")
    threats: Sequence[str] = setting(
        ("l2", "l1", "linf"), "l1, l2 or linf, alone or on a subspace, as in l2:red or l1:patch8"
    )
    order: int | None = setting(
        None, "0 is Cohen et al.; else 1, or 0 for other noises and when stopping early in l2 alone", 0, 1, 2
    )
    estimator: str = setting("adaptive", "the gradient's intervals", "adaptive", "subgaussian")
    two_sided: bool | None = setting(
        None, "bound the runner-up too; else yes, unless order 0 is asked for", opposite="one-sided"
    )
    shares: str | None = setting(
        None, "how alpha is divided between the bounds; else as the pilot suggests", "pilot", "fixed"
    )
    radii: Sequence[float | str] | None = setting(
        None, "stop once these are decided: 0.5 in the noise's own norm, or l1=1.0"
    )
    tolerance: float | Sequence[float | str] | None = setting(
        None, "stop once more samples would add less radius: 0.02, or l1=0.05"
    )
    drop_wrong: bool = setting(False, "when stopping early, also stop inputs whose class is wrong")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("n0", self.n0, 1, MOST_SAMPLES)
        targets.check(self.radii, self.tolerance)
        if self.drop_wrong and not self.stops_early:
            raise InputError("drop_wrong applies when stopping early. Give radii or a tolerance too.")

    @property
    def stops_early(self) -> bool:
        return bool(targets.by_threat(self.radii, "") or targets.by_threat(self.tolerance, ""))
