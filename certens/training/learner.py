"""One member's network and optimiser, and an epoch of training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.engine.randomness import own_randomness
from certens.errors import InputError
from certens.models import CifarResNet, Classifier
from certens.training.batches import Batches, augmented
from certens.training.settings import TORCHVISION, TrainSettings, cifar_depth

_WARM_UP = 0.05  # of all steps
_COPIES = 2  # noisy copies of an image under the consistency loss, as in Jeong and Shin 2020
# On a CPU, torch 2.14's backward pass of a strided 1×1 convolution in channels last corrupts the heap when
# there are fewer input channels than a vector register holds: 8 with AVX2, and AVX-512's hold 16.
_VECTOR = 16
# Fused SGD skips a step that overflowed on the device; for any other, GradScaler waits to read the flag.
_FUSED_DEVICES = ("cuda",)


def new_model(settings: TrainSettings, channels: int, classes: int, member: int) -> Classifier:
    """An untrained model, for settings with every choice made. The global random state is left as it was."""
    name = str(settings.architecture)
    with own_randomness(torch.device("cpu"), int(_randomness(settings, member, 0).integers(2**63))):
        if name in TORCHVISION:
            from torchvision.models import get_model

            network: nn.Module = get_model(name, num_classes=classes)
        else:
            network = CifarResNet(cifar_depth(name), classes, settings.width or 16, channels=channels)
    return Classifier(network, str(settings.normalize), architecture=name, sigma=settings.sigma)


class Learner:
    """An epoch depends only on the settings, the member, its own number and the state that it starts from."""

    def __init__(self, model: Classifier, settings: TrainSettings, member: int, device: torch.device) -> None:
        narrow = device.type == "cpu" and (settings.width or _VECTOR) < _VECTOR
        self._layout = torch.contiguous_format if narrow else torch.channels_last
        self.model = model.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self._settings, self._member, self._device = settings, member, device
        self._dtype = getattr(torch, str(settings.precision))
        self._fused = device.type in _FUSED_DEVICES
        self._optimizer = torch.optim.SGD(
            model.parameters(),
            momentum=0.9,
            nesterov=True,
            weight_decay=settings.weight_decay,
            foreach=not self._fused,
            fused=self._fused,
        )
        self._prepare_momentum()
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights."""
        return {"optimizer": self._optimizer.state_dict(), "scaler": self._scaler.state_dict()}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        weights = {name.removeprefix("1."): value for name, value in checkpoint["state_dict"].items()}
        self.model.network.load_state_dict(weights)
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        # The checkpoint brings its own flags, and GradScaler goes by those that the optimiser was made with.
        self._optimizer.param_groups[0].update(foreach=not self._fused, fused=self._fused)
        self._prepare_momentum()
        self._scaler.load_state_dict(checkpoint["scaler"])

    def _prepare_momentum(self) -> None:
        """Fused SGD needs buffers in their weights' layout, and leaves its own unset if step 1 overflows."""
        if not self._fused:
            return
        for weight in self.model.parameters():
            state, buffer = self._optimizer.state[weight], torch.zeros_like(weight)
            if state.get("momentum_buffer") is not None:
                buffer.copy_(state["momentum_buffer"])
            state["momentum_buffer"] = buffer

    def train(self, batches: Batches, epoch: int, progress: Callable[[], object]) -> float:
        """Run the epoch with this number, from 1, and return its mean loss."""
        settings, randomness = self._settings, _randomness(self._settings, self._member, epoch)
        generator = torch.Generator(self._device).manual_seed(int(randomness.integers(2**63)))
        total = torch.zeros((), device=self._device)
        self.model.train()
        with _repeatable(), torch.enable_grad():
            for step, (images, labels) in enumerate(batches.shuffled(randomness), (epoch - 1) * len(batches)):
                share = schedule((step + 0.5) / (settings.epochs * len(batches)))
                self._optimizer.param_groups[0]["lr"] = settings.learning_rate * share
                total += self.step(images, labels, generator)
                progress()
        finite = [value.isfinite().all() for value in (total, *self.model.state_dict().values())]
        if not torch.stack(finite).all():
            raise InputError(
                f"member{self._member} diverged in epoch {epoch}. "
                "Start again in another --out, with a lower --learning-rate."
            )
        return total.item() / len(batches)

    def step(self, images: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        settings = self._settings
        copies = _COPIES if settings.consistency else 1
        clean = augmented(images, settings.augment, generator).repeat(copies, 1, 1, 1)
        noise = torch.randn(clean.shape, generator=generator, device=self._device)
        noisy = clean.add_(noise, alpha=settings.sigma).contiguous(memory_format=self._layout)
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            scores = self.model(noisy).float()
        loss = functional.cross_entropy(scores, labels.repeat(copies))
        if settings.consistency:
            by_copy = scores.unflatten(0, (copies, -1))
            loss = loss + consistency_loss(by_copy, settings.consistency, settings.entropy)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach()


def consistency_loss(scores: Tensor, weight: float, entropy: float) -> Tensor:
    """λ·KL(F̂ ‖ F) + η·H(F̂) of Jeong and Shin 2020, averaged over scores of shape (copies, images, classes).

    F is one noisy copy's softmax, and F̂ the mean over an image's copies.
    """
    each = scores.log_softmax(-1)
    mean = each.logsumexp(0) - math.log(len(scores))
    return (mean.exp() * (weight * (mean - each.mean(0)) - entropy * mean)).sum(-1).mean()


def schedule(progress: float) -> float:
    """The share of the peak learning rate, as training goes from 0 to 1."""
    return min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)


def _randomness(settings: TrainSettings, member: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(member, epoch)))


@contextmanager
def _repeatable() -> Iterator[None]:
    """cuDNN must choose the same, deterministic algorithms after a resume."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
