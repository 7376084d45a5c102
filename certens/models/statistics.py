"""What a network's first batch norm remembers of its training inputs."""

from torch import Tensor, nn


def noise_warning(model: nn.Module, images: Tensor, sigma: float) -> str | None:
    return None
