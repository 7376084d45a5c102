"""A network together with its normalisation, so that σ and radii are in units of images in [0, 1]."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
    def named(name: "str | Normalization") -> "Normalization":
        """One of `NORMALIZATIONS`, with "centre" in either spelling. A `Normalization` passes through."""
        if isinstance(name, Normalization):
            return name
        try:
            return NORMALIZATIONS[str(name).lower().replace("centre", "center").replace("_", "-")]
        except KeyError:
            raise InputError(f"Unknown normalisation {name!r}. Use {', '.join(NORMALIZATIONS)}.") from None

    def center_only(self) -> "Normalization":
        """The same mean, and no scaling."""
        return Normalization(f"{self.name}-center", self.mean, (1.0,) * len(self.std))


_STANDARD = (
    Normalization("cifar10", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    Normalization("cifar100", (0.5070, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)),
    Normalization("imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
NORMALIZATIONS = {
    each.name: each
    for each in (*_STANDARD, *map(Normalization.center_only, _STANDARD), Normalization("none", (0,), (1,)))
}


class Classifier(nn.Module):
    """Images in [0, 1], (batch, channels, height, width), to class scores: normalisation, then `network`.

    `sigma` is the training noise, where it is known. `notes` is what a user should be told about the model.
    """

    input_range = (0.0, 1.0)
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        normalization: Normalization | str,
        *,
        architecture: str | None = None,
        sigma: float | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = Normalization.named(normalization)
        self.architecture = architecture or str(getattr(network, "architecture", type(network).__name__))
        self.sigma = sigma
        self.notes = list(notes)
        # Skipping the identity lets a network that is not normalised take inputs of any shape.
        self._normalizes = any(self.normalization.mean) or set(self.normalization.std) != {1.0}
        self.register_buffer("mean", torch.tensor(self.normalization.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(self.normalization.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std if self._normalizes else images)


def fingerprint(model: nn.Module) -> str:
    """The SHA-256 of a model's state: names, types, shapes and values, a `Classifier`'s normalisation too.

    It does not depend on the device, the memory layout or the file that the model came from.
    """
    digest = hashlib.sha256()
    for name, value in sorted(model.state_dict().items()):
        if isinstance(value, Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}\n".encode())
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
