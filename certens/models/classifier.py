"""A network with all that comes between it and the noise, so that σ and radii are in the inputs' units."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from certens.models.normalization import Normalization
from certens.models.scores import as_scores


@dataclass(frozen=True)
class Preprocessing:
    """How a model wants a photograph scaled and cropped. That makes the input, so it precedes the noise."""

    description: str
    transform: Callable[[Any], Tensor] = field(compare=False)  # a PIL image to uint8 (3, height, width)


class Classifier(nn.Module):
    """Images in [0, 1], (batch, channels, height, width), to class scores (batch, classes).

    They pass through `denoiser`, are resized to `size` with `interpolation`, are normalised, and go to
    `network`. With `takes_images=False` the inputs may have any range, and with no normalisation any shape.

    `sigma` and `noise` are the deviation and the name of the training noise, where they are known. `notes` is
    what a user should be told about the model.
    """

    input_range = (0.0, 1.0)
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        normalization: Normalization | str,
        *,
        denoiser: nn.Module | None = None,
        size: int | tuple[int, int] | None = None,
        interpolation: str = "bicubic",
        preprocessing: Preprocessing | None = None,
        takes_images: bool = True,
        architecture: str | None = None,
        source: str | None = None,
        sigma: float | None = None,
        noise: str | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.network = network
        self.normalization = Normalization.named(normalization)
        self.size = (size, size) if isinstance(size, int) else size
        self.interpolation = interpolation
        self.preprocessing = preprocessing
        self.takes_images = takes_images
        self.architecture = architecture or str(getattr(network, "architecture", type(network).__name__))
        self.sigma = sigma
        self.noise = noise
        self.notes = list(notes)
        self._source = source or self.architecture
        self._normalizes = not self.normalization.is_identity
        self.register_buffer("mean", torch.tensor(self.normalization.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(self.normalization.std).view(-1, 1, 1))

    @property
    def source(self) -> str:
        """What the model is, apart from its weights and wherever its files lie."""
        text = self._source
        if self.size is not None:
            text += f" at {self.size[0]}x{self.size[1]}, {self.interpolation}"
        if self.denoiser is not None:
            text += f", denoised by {getattr(self.denoiser, 'source', type(self.denoiser).__name__)}"
        return text

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(images if self.denoiser is None else self.denoiser(images))

    def classify(self, images: Tensor) -> Tensor:
        """All that follows the denoiser."""
        if self.size is not None:
            images = _resized(images, self.size, self.interpolation)
        if self._normalizes:
            images = (images - self.mean) / self.std
        return as_scores(self.network(images))


@fx.wrap
def _resized(images: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    if images.shape[2:] == tuple(size):
        return images
    # Antialiasing gives Pillow's filters, which models are trained with. It has no half-precision kernels.
    wide = images.to(torch.promote_types(images.dtype, torch.float32))
    smooth = interpolation != "nearest"
    return functional.interpolate(wide, size, mode=interpolation, antialias=smooth).to(images.dtype)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def fingerprint(model: nn.Module) -> str:
    """The SHA-256 of a model's state: names, types, shapes and values, a `Classifier`'s normalisation too.

    It does not depend on the device, the memory layout or the file that the model came from. What the state
    holds outside tensors is left out, such as the packed weights of a quantised linear layer.
    """
    digest = hashlib.sha256()
    for name, value in sorted(model.state_dict().items()):
        if isinstance(value, Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}\n".encode())
            if value.layout == torch.strided:
                digest.update(_bytes_of(value))
            else:
                sparse = value.to_sparse().coalesce()
                digest.update(_bytes_of(sparse.indices()))
                digest.update(_bytes_of(sparse.values()))
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    # Not `view(-1)`: a single number counts as contiguous whatever its stride, and would keep that.
    flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
