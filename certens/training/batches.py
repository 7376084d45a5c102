"""The training images: which are held out, and shuffled, augmented batches of the rest."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.certification.monitor import USUAL_SIZE
from certens.certification.ranks import ALONE, Ranks
from certens.certification.units import check_values
from certens.data import Dataset, open_dataset
from certens.errors import InputError
from certens.maths.arrays import Integers
from certens.training.settings import TrainSettings

_KEPT_BYTES = 2**30  # CIFAR-10 takes 0.6 GiB
_MOST_CLASSES = 10**5


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    training: Integers  # indices into `dataset`
    validation: Dataset | tuple[Tensor, Integers]
    validation_size: int


def training_data(settings: TrainSettings) -> TrainingData:
    """What is held out does not depend on the seed, so models from separate runs have all not seen it."""
    dataset = open_dataset(settings.data, default_split="train", classes=settings.classes)
    if len(dataset.shape) != 3:
        raise InputError(f"A ResNet takes images, but {dataset.name} has inputs of shape {dataset.shape}.")
    if not 2 <= dataset.class_count <= _MOST_CLASSES:
        raise InputError(
            f"The labels of {dataset.name} run up to {dataset.class_count - 1}. Training needs from 2 to "
            f"{_MOST_CLASSES:,} classes, numbered from 0."
        )
    dataset.check_classes(dataset.class_count)
    held = 0 if settings.validation else settings.validation_size or min(USUAL_SIZE, -(-len(dataset) // 10))
    if len(dataset) - held < 2:
        raise InputError(
            f"{dataset.name} has {len(dataset)} images and {held} are held out, which leaves too few to "
            "train on. Give more images, or a smaller --validation-size."
        )
    order = np.random.default_rng(0).permutation(len(dataset))
    if not settings.validation:
        images = torch.stack(list(dataset.images(order[:held]))).float()
        return TrainingData(dataset, np.sort(order[held:]), (images, dataset.labels[order[:held]]), held)

    has_folders = settings.validation == "imagenet" or os.path.isdir(os.path.expanduser(settings.validation))
    other = open_dataset(settings.validation, classes=settings.classes if has_folders else None)
    other.check_classes(dataset.class_count)
    if other.shape != dataset.shape:
        raise InputError(
            f"{other.name} has images of shape {other.shape}, and {dataset.name} of {dataset.shape}. "
            "Validate on images like those of the training."
        )
    return TrainingData(
        dataset, np.sort(order), other, min(settings.validation_size or USUAL_SIZE, len(other))
    )


class Batches:
    """Batches of one size on the device. Up to 1 GiB of images stay there; more are read as needed."""

    def __init__(
        self, data: TrainingData, size: int, model: nn.Module, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        """Each rank gets an equal part of every batch. `model` is only for checking the images' units."""
        self._dataset, self._indices, self._model, self._device = data.dataset, data.training, model, device
        self._size, self._ranks = min(size, len(self._indices)) // ranks.count, ranks
        if size % ranks.count or self._size < 2:  # batch norm needs two
            raise InputError(
                f"{ranks.count} processes cannot share batches of {min(size, len(self._indices))} images. "
                f"Give a --batch-size that is a multiple of {ranks.count}, with 2 or more for each."
            )
        self._labels = torch.from_numpy(self._dataset.labels[self._indices]).to(device)
        self._kept: Tensor | None = None
        if 4 * len(self._indices) * math.prod(self._dataset.shape) <= _KEPT_BYTES:
            self._kept = torch.empty(len(self._indices), *self._dataset.shape, device=device)
            for rows, images in zip(self._kept.split(self._size), self._read(self._indices), strict=True):
                rows.copy_(images)

    def __len__(self) -> int:
        return len(self._indices) // (self._size * self._ranks.count)

    def shuffled(self, generator: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """One epoch of clean images and their labels. The few that do not fill a batch sit it out."""
        order = generator.permutation(len(self._indices))[: len(self) * self._size * self._ranks.count]
        order = order[self._ranks.rank :: self._ranks.count].copy()
        groups = torch.from_numpy(order).to(self._device).split(self._size)
        kept = self._kept
        images = self._read(self._indices[order]) if kept is None else (kept[rows] for rows in groups)
        return zip(images, (self._labels[rows] for rows in groups), strict=True)

    def _read(self, indices: Integers) -> Iterator[Tensor]:
        stream = self._dataset.images(indices)
        for start in range(0, len(indices), self._size):
            images = torch.stack(list(islice(stream, self._size))).float()
            check_values(images, indices[start : start + self._size].tolist(), [self._model])
            if self._device.type == "cuda":  # a copy from pageable memory may wait, even if non-blocking
                images = images.pin_memory()
            yield images.to(self._device, non_blocking=True)


def augmented(images: Tensor, how: str, generator: torch.Generator) -> Tensor:
    """Each image shifted over black by up to an eighth of its side (`crop`), and half mirrored (`flip`)."""
    if how == "none":
        return images
    (count, _, height, width), device = images.shape, images.device
    margin = min(height, width) // 8 if "crop" in how else 0
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=generator, device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if "flip" in how:
        mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = functional.pad(images, [margin] * 4).permute(0, 2, 3, 1)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
