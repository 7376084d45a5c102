"""Denoisers, which come between the noise and a classifier (Salman et al. 2020), and telling them σ."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.maths.noises import Noise
from certens.models import weights
from certens.models.classifier import Classifier, fingerprint
from certens.models.factories import Factory, takes

M = TypeVar("M", bound=nn.Module)


class Denoiser(nn.Module):
    """Noisy images to clean ones, both in the units of [0, 1], for noise of deviation `sigma`."""

    def __init__(self, network: nn.Module | None, source: str) -> None:
        super().__init__()
        self.network = network
        self.source = source
        self.sigma: float | None = None
        self.needs_sigma = True
        self.notes: list[str] = []

    def at(self, sigma: float) -> Self:
        """A denoiser for this σ, which shares the weights of this one."""
        other = _sibling(self)
        other.sigma = sigma
        return other

    def suits(self, sigma: float) -> bool:
        return self.sigma == sigma or not self.needs_sigma

    def ready(self) -> nn.Module:
        if self.network is None or (self.needs_sigma and self.sigma is None):
            raise InputError(
                "The denoiser does not know σ yet. certens.certify tells it; to call the model yourself, "
                "use certens.models.at_sigma([model], sigma)[0]."
            )
        return self.network


class OwnDenoiser(Denoiser):
    """A module of the user's. It gets σ as `forward(images, sigma)` if it has that parameter."""

    def __init__(self, network: nn.Module | None, source: str) -> None:
        super().__init__(network, source)
        self._passes_sigma = network is not None and takes(network.forward, "sigma")
        self.needs_sigma = network is None or self._passes_sigma

    def forward(self, images: Tensor) -> Tensor:
        network = self.ready()
        return network(images, sigma=self.sigma) if self._passes_sigma else network(images)


class FactoryDenoiser(OwnDenoiser):
    """What a factory builds. One with a parameter `sigma` is called once σ is known, and for each σ."""

    placement: Tensor

    def __init__(self, factory: Factory, state: weights.State) -> None:
        waits = factory.asks_for("sigma")
        super().__init__(None if waits else _built(factory, state), factory.name)
        self._factory = factory if waits else None
        self._state = state if waits else {}
        self._fixed_sigma = factory.argument("sigma")
        self.needs_sigma |= self._fixed_sigma is not None
        # Follows `.to(device)`, for a network that is built later.
        self.register_buffer("placement", torch.empty(0), persistent=False)

    def at(self, sigma: float) -> Self:
        if self._fixed_sigma not in (None, sigma):
            raise InputError(
                f"The denoiser {self.source} is built for another σ than {sigma:g}. "
                "Leave sigma out of its arguments, and it gets the certification's."
            )
        other = super().at(sigma)
        if self._factory is not None:
            other.network = _built(self._factory, self._state, sigma=sigma).to(self.placement.device)
            other._passes_sigma = takes(other.network.forward, "sigma")
        return other


def at_sigma(members: Iterable[M], sigma: float) -> list[M]:
    """The members, with their denoisers set for noise of deviation `sigma`. The given ones do not change.

    Weights are shared and not copied. Members that share a denoiser, or loaded the same diffusion model,
    share one in the result. A module with no denoiser to set is returned itself.
    """
    done: list[tuple[nn.Module, nn.Module]] = []

    def set_denoiser(denoiser: nn.Module) -> nn.Module:
        for given, result in done:
            if given is denoiser or _interchangeable(given, denoiser):
                return result
        result = denoiser
        if not isinstance(result, Denoiser) and takes(result.forward, "sigma"):
            result = OwnDenoiser(result, type(result).__name__)
            result.training = denoiser.training
        if isinstance(result, Denoiser) and not result.suits(sigma):
            result = result.at(float(sigma))
        done.append((denoiser, result))
        return result

    results = []
    for member in members:
        if isinstance(member, Classifier) and member.denoiser is not None:
            denoiser = set_denoiser(member.denoiser)
            if denoiser is not member.denoiser:
                member = _sibling(member)
                member.denoiser = denoiser
        if any(isinstance(part, Denoiser) and not part.suits(sigma) for part in member.modules()):
            raise InputError(
                f"A denoiser inside the {type(member).__name__} is not set for σ = {sigma:g}.\n"
                "Wrap the model that certens.models.at_sigma([model], sigma)[0] gives."
            )
        results.append(member)
    return results


def at_noises(members: Iterable[M], noises: Sequence[Noise]) -> list[M]:
    """`at_sigma`, for one noise or for one each. A denoiser is set for the largest deviation."""
    if len(noises) == 1:
        return at_sigma(members, noises[0].sigma)
    return [at_sigma([member], noise.sigma)[0] for member, noise in zip(members, noises, strict=True)]


def split_denoiser(model: nn.Module) -> tuple[nn.Module | None, nn.Module]:
    """A loaded model's denoiser, and a module for all that follows it. Any other model stays whole."""
    if type(model) is not Classifier or model.denoiser is None:
        return None, model
    if model._forward_hooks or model._forward_pre_hooks or {"forward", "classify"} & vars(model).keys():
        return None, model
    rest = _sibling(model)
    rest.denoiser = None
    return model.denoiser, rest


def _built(factory: Factory, state: weights.State, **more: float) -> nn.Module:
    network = factory.network(**more)
    if state and weights.give(network, state):
        raise InputError("The denoiser's file holds a normalisation too. Make that a part of its module.")
    return network.cpu().eval()


def _interchangeable(one: nn.Module, other: nn.Module) -> bool:
    """Two loads of one diffusion model. A module of the user's may differ in more than its weights."""
    if not all(isinstance(each, Denoiser) and not isinstance(each, OwnDenoiser) for each in (one, other)):
        return False
    parts = (*one.modules(), *other.modules())
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in parts)
    return one.source == other.source and not hooked and fingerprint(one) == fingerprint(other)


def _sibling(module: M) -> M:
    """A module with the same parts, whose attributes can be replaced without touching the original's."""
    other = copy.copy(module)
    other._modules = dict(module._modules)
    other._buffers = dict(module._buffers)
    other._parameters = dict(module._parameters)
    return other
