"""The constants by which a network's inputs are centred and scaled."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from certens.errors import InputError


@dataclass(frozen=True)
class Normalization:
    """`(image - mean) / std`, with one value for each channel or one for all."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        finite = all(map(math.isfinite, self.mean + self.std))
        if not (finite and len(self.mean) == len(self.std) > 0 and min(self.std) > 0):
            raise InputError(
                "A normalisation needs a finite mean and a positive deviation for each channel, "
                f"not {self.mean} and {self.std}."
            )

    @staticmethod
    def named(name: "str | Normalization | tuple[Any, Any]") -> "Normalization":
        """One of `NORMALIZATIONS`, or numbers: the text `MEAN/STD`, or a pair. An instance passes through."""
        if isinstance(name, Normalization):
            return name
        spelling = str(name).lower().replace("centre", "center").replace("_", "-")
        if spelling in NORMALIZATIONS:
            return NORMALIZATIONS[spelling]
        try:
            parts = [part.split(",") for part in name.split("/")] if isinstance(name, str) else name
            mean, std = np.broadcast_arrays(*(np.array(part, np.float64).ravel() for part in parts))
        except (TypeError, ValueError):
            raise InputError(
                f"Unknown normalisation {name!r}. Use {', '.join(NORMALIZATIONS)},\n"
                "or numbers as MEAN/STD, such as 0.5/0.25 or 0.49,0.48,0.45/0.25,0.24,0.26."
            ) from None
        # Seven digits are those of float32. The name is text that `named` reads back.
        text = "/".join(",".join(f"{value:.7g}" for value in part) for part in (mean, std))
        given = Normalization(text, tuple(mean), tuple(std))
        return next((known for known in NORMALIZATIONS.values() if given.computes(known)), given)

    @property
    def is_identity(self) -> bool:
        return not any(self.mean) and set(self.std) == {1.0}

    def center_only(self) -> "Normalization":
        """The same mean, and no scaling."""
        return Normalization(f"{self.name}-center", self.mean, (1.0,) * len(self.std))

    def computes(self, other: "Normalization") -> bool:
        """Whether the two are one function in float32."""
        ours, theirs = (np.array([each.mean, each.std], np.float32) for each in (self, other))
        return len(other.mean) in (1, len(self.mean)) and bool((ours == theirs).all())


OF_DATA_SETS = (
    Normalization("cifar10", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    Normalization("cifar100", (0.5070, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)),
    Normalization("imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
NONE = Normalization("none", (0,), (1,))
NORMALIZATIONS = {
    each.name: each
    for each in (
        *OF_DATA_SETS,
        *map(Normalization.center_only, OF_DATA_SETS),
        Normalization("cifar10-std", (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
        Normalization("mnist", (0.1307,), (0.3081,)),
        Normalization("half", (0.5,), (0.5,)),
        NONE,
    )
}
