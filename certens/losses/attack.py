"""The ℓ2 attack on the mean softmax (Salman et al. 2019), which leaves no trace in the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from certens.engine.copies import unwrapped
from certens.losses.copies import log_mean, log_probabilities


def adversary(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    offsets: Tensor,
    *,
    steps: int,
    step_size: float | Tensor,
    epsilon: float | Tensor | None,
    clamp: bool,
) -> Tensor:
    """Where `steps` steps of length `step_size` up −log F̄_y end, each brought back within `epsilon`.

    With `clamp` no value leaves [0, 1], and one that starts outside gets no further from it.
    """
    images = images.detach()
    lowest, highest = images.clamp(max=0), images.clamp(min=1)
    point = images
    with _probed(model) as bare:
        for _ in range(steps):
            gradient = _ascent(bare, point, labels, offsets)
            # An image whose gradient is zero, or has overflowed, stays where it is.
            point = point + step_size * (gradient / _lengths(gradient)).nan_to_num(0, 0, 0)
            if epsilon is not None:
                shift = point - images
                point = images + shift * (epsilon / _lengths(shift)).nan_to_num(1).clamp(max=1)
            if clamp:
                point = point.clamp(lowest, highest)
    return point


def _ascent(model: nn.Module, point: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
    """For each image, a positive multiple of the gradient of −log F̄_y.

    It is that of log((1 − F̄_y) / F̄_y), which does not underflow in float16 where the model is confident.
    """
    with torch.inference_mode(False), torch.enable_grad():
        point = point.clone().requires_grad_()
        mean = log_mean(log_probabilities(model, point + offsets))
        is_label = torch.arange(mean.shape[1], device=mean.device) == labels[:, None]
        odds = mean.masked_fill(is_label, -torch.inf).logsumexp(1) - mean.where(is_label, 0).sum(1)
        kind = point.device.type  # a backward pass belongs outside autocast
        with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
            (gradient,) = torch.autograd.grad(odds.sum(), point)
    return gradient


def _lengths(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True)


@contextmanager
def _probed(model: nn.Module) -> Iterator[nn.Module]:
    """The model in evaluation mode, and such that DDP expects no gradients from a call of it."""
    bare = unwrapped(model)
    with ExitStack() as stack:
        for layer in bare.modules():
            # Each has its own flag back: `train()` would wake a batch norm that the user has frozen.
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
            if isinstance(layer, nn.parallel.DistributedDataParallel):
                stack.enter_context(layer.no_sync())
        yield bare
