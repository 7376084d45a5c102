"""From the flags of `certens train` to a function of `certens.losses` and its keywords."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from certens import losses
from certens.errors import InputError
from certens.losses.definitions import USUAL_LENGTH
from certens.training.settings import LOSSES, TrainSettings

# The settings that go to a loss, and their keywords there.
_KEYWORDS = {"loss_weight": "weight"} | {
    name: name
    for name in ("copies", "entropy", "epsilon", "steps", "step_size", "margin", "inverse_temperature")
}
_RISING = ("epsilon", "weight")  # a loss has one of these at most
_USUAL_WARM_UP = 0.1  # of the epochs


@dataclass(frozen=True)
class Objective:
    function: Callable[..., Tensor]
    keywords: dict[str, Any]
    warm_up: float  # epochs

    @staticmethod
    def of(settings: TrainSettings) -> "Objective":
        settings = with_loss_settled(settings)
        given = {keyword: getattr(settings, name) for name, keyword in _KEYWORDS.items()}
        keywords = {keyword: value for keyword, value in given.items() if value is not None}
        keywords |= {"sigma": settings.sigma, "noise": settings.noise}
        return Objective(getattr(losses, str(settings.loss)), keywords, settings.warm_up or 0)

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, generator: torch.Generator, epochs_done: float
    ) -> Tensor:
        share = epochs_done / self.warm_up if epochs_done < self.warm_up else 1
        risen = {name: share * self.keywords[name] for name in _RISING if name in self.keywords}
        return self.function(model, images, labels, generator=generator, **self.keywords | risen)

    def check(self) -> None:
        """Let the loss refuse what does not suit it, on a toy batch."""
        toy = torch.zeros(1, 2, device="cpu")
        self(nn.Identity(), toy, toy[:, 0].long(), torch.Generator(), self.warm_up)


def with_loss_settled(asked: TrainSettings) -> TrainSettings:
    """The settings with the loss named, each of its own filled in, and those of other losses None."""
    if asked.consistency is not None and (asked.consistency or asked.loss == "consistency"):
        if asked.loss not in (None, "consistency") or asked.loss_weight is not None:
            raise InputError(
                "--consistency W is short for --loss consistency --loss-weight W. Give one or the other."
            )
        asked = replace(asked, loss="consistency", loss_weight=asked.consistency)
    elif asked.loss is None:  # without --consistency its entropy term is off too
        asked = replace(asked, loss="gaussian", entropy=None)
    loss = str(asked.loss)
    chosen: dict[str, Any] = {"consistency": None}
    usual = _defaults(loss, asked)
    for name in (*_KEYWORDS, "warm_up"):
        value = getattr(asked, name)
        if value is not None and name not in usual:
            suited = " or ".join(other for other in LOSSES if name in _defaults(other, asked))
            raise InputError(
                f"The loss {loss} has no --{name.replace('_', '-')}. Leave it out, or use --loss {suited}."
            )
        chosen[name] = usual.get(name) if value is None else value
    return replace(asked, **chosen)


def _defaults(loss: str, settings: TrainSettings) -> dict[str, float]:
    """Those of the settings that this loss has."""
    assert settings.sigma is not None
    declared = inspect.signature(getattr(losses, loss)).parameters
    found = {name: declared[keyword].default for name, keyword in _KEYWORDS.items() if keyword in declared}
    found = {name: USUAL_LENGTH * settings.sigma if value is None else value for name, value in found.items()}
    if any(keyword in declared for keyword in _RISING):
        found["warm_up"] = 0.0 if loss == "consistency" else _USUAL_WARM_UP * settings.epochs
    return found
