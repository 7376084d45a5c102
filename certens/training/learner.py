"""One member's network and optimiser, and an epoch of training."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certens.certification.ranks import ALONE, Ranks
from certens.engine.randomness import own_randomness
from certens.models import Classifier
from certens.training.batches import Batches, augmented
from certens.training.networks import layout_of, new_network, with_classes
from certens.training.objective import Objective
from certens.training.settings import TrainSettings

_WARM_UP = 0.05  # of all steps
# On a CPU, torch 2.14's backward pass of a strided 1×1 convolution in channels last corrupts the heap when
# there are fewer input channels than a vector register holds: 8 with AVX2, and AVX-512's hold 16.
_VECTOR = 16
# Fused SGD skips a step that overflowed on the device; for any other, GradScaler waits to read the flag.
_FUSED_DEVICES = ("cuda",)


class Diverged(Exception):
    """Says what was not finite, and when."""


def new_model(
    settings: TrainSettings, channels: int, classes: int, member: int, start: Classifier | None = None
) -> Classifier:
    """An untrained model or a copy of `start`, for settings with every choice made.

    The global random state is left as it was.
    """
    with own_randomness(torch.device("cpu"), int(_randomness(settings, member, 0).integers(2**63))):
        if start is None:
            name, normalization = str(settings.architecture), str(settings.normalize)
            network = new_network(name, settings.width, channels, classes)
            return Classifier(network, normalization, architecture=name, sigma=settings.sigma)
        network = with_classes(copy.deepcopy(start.network), classes)
        return Classifier(network, start.normalization, architecture=start.architecture, sigma=settings.sigma)


class Learner:
    """An epoch depends only on the settings, the member, the ranks, its number and the state at its start."""

    def __init__(
        self,
        model: Classifier,
        settings: TrainSettings,
        member: int,
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        layout = (
            torch.contiguous_format if device.type == "cpu" and _is_narrow(model) else torch.channels_last
        )
        self.model = model.to(device, memory_format=layout)  # type: ignore[call-overload]
        self._trained: nn.Module = _InLayout(self.model, layout)
        if ranks.count > 1:
            self._trained = nn.parallel.DistributedDataParallel(self._trained, process_group=ranks.group)
        self._settings, self._member, self._device, self._ranks = settings, member, device, ranks
        self._objective = Objective.of(settings)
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
        return {
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "layout": layout_of(self.model.network),
        }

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
        """Run the epoch with this number, from 1, and return its mean loss over all ranks."""
        settings, randomness = self._settings, _randomness(self._settings, self._member, epoch)
        generator = torch.Generator(self._device)
        generator.manual_seed(int(randomness.integers(2**63)) + self._ranks.rank)
        losses = torch.zeros(len(batches), device=self._device)
        self._trained.train()
        with _repeatable(), torch.enable_grad():
            for step, (images, labels) in enumerate(batches.shuffled(randomness)):
                steps_done = (epoch - 1) * len(batches) + step + 0.5
                share = schedule(steps_done / (settings.epochs * len(batches)))
                self._optimizer.param_groups[0]["lr"] = settings.learning_rate * share
                losses[step] = self.step(images, labels, generator, steps_done / len(batches))
                progress()
        # An attack reads the batch norms before DDP has shared them, and a resume has only those of rank 0.
        self._ranks.copy_from_first(self.model.buffers())
        losses = self._ranks.mean(losses).cpu()
        if len(bad := (~losses.isfinite()).nonzero()):
            step = int(bad[0])
            raise Diverged(f"the loss was {losses[step]:g} at step {step + 1} of {len(batches)}")
        if not torch.stack([value.isfinite().all() for value in self.model.state_dict().values()]).all():
            raise Diverged("its weights or statistics are not finite")
        return float(losses.mean())

    def step(
        self, images: Tensor, labels: Tensor, generator: torch.Generator, epochs_done: float = math.inf
    ) -> Tensor:
        clean = augmented(images, self._settings.augment, generator)
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            loss = self._objective(self._trained, clean, labels, generator, epochs_done)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach()


class _InLayout(nn.Module):
    """Hands a model its images in the memory layout of its weights."""

    def __init__(self, model: nn.Module, layout: torch.memory_format) -> None:
        super().__init__()
        self.model, self._layout = model, layout

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.contiguous(memory_format=self._layout))


def _is_narrow(model: nn.Module) -> bool:
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return any(each.kernel_size == (1, 1) and each.in_channels < _VECTOR for each in convolutions)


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
