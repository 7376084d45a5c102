"""From the settings as they were asked for to a training with every choice made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from certens import targets
from certens.console import note
from certens.data import Dataset
from certens.errors import InputError
from certens.maths.noises import NOISES
from certens.models import Classifier, Normalization, fingerprint
from certens.training.architectures import family
from certens.training.batches import TrainingData, training_data
from certens.training.learner import new_model
from certens.training.networks import classes_of, load_start
from certens.training.objective import Objective, with_loss_settled
from certens.training.settings import TrainSettings, TrainSpecification

_LARGEST_SMALL_IMAGE = 128
_EVIDENCE = 16  # images from which a checkpoint's normalisation and layout are told


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainSettings
    data: TrainingData
    starts: list[Classifier]  # none, one for all the members, or one for each

    @staticmethod
    def of(asked: TrainSettings, device: torch.device, seed: int) -> "TrainingPlan":
        asked = with_loss_settled(asked)
        Objective.of(asked).check()
        data, starts = training_data(asked), []
        if asked.init:
            images = torch.stack(list(data.dataset.images(data.training[:_EVIDENCE]))).float()
            starts = [load_start(path, asked.normalize, images) for path in asked.init]
        settings = replace(
            asked if starts else _with_network_settled(asked, data.dataset.shape),
            seed=seed,
            validation_size=data.validation_size,
            radii=_in_one_spelling(asked.radii, asked.noise),
            tolerance=_in_one_spelling(asked.tolerance, asked.noise),
            device=device.type,
            precision=asked.precision or ("float16" if device.type == "cuda" else "float32"),
        )
        return TrainingPlan(settings, data, starts)

    def specification(self) -> TrainSpecification:
        """What a resumed training must share with its start. A class list counts by its labels."""
        dataset, validation = self.data.dataset, self.data.validation
        by_content = replace(
            self.settings,
            data=dataset.fingerprint(),
            validation=validation.fingerprint() if isinstance(validation, Dataset) else None,
            init=[fingerprint(start) for start in self.starts] or None,
            classes=None,
        )
        return TrainSpecification(settings=by_content, classes=dataset.class_count)

    def model(self, member: int) -> Classifier:
        start = self.starts[member % len(self.starts)] if self.starts else None
        return new_model(
            self.settings, self.data.dataset.shape[0], self.data.dataset.class_count, member, start
        )

    def introduce(self, device: torch.device, processes: int) -> None:
        settings, data = self.settings, self.data
        for line in data.dataset.notes:
            note(line)
        for path, start in zip(settings.init or [], self.starts, strict=True):
            note(f"Starting from {path}: {' '.join(start.notes)}")
            if start.noise not in (None, settings.noise):
                note(f"It was trained with {start.noise} noise, and goes on with {settings.noise} (--noise).")
            if (own := classes_of(start.network)) != data.dataset.class_count:
                note(f"It has {own} classes, not {data.dataset.class_count}, so its last layer is new.")
        networks = settings.architecture or " or ".join(dict.fromkeys(s.architecture for s in self.starts))
        place = device if processes == 1 else f"{processes} processes on {device.type}"
        source = f"of {settings.validation}" if settings.validation else "that are held out"
        note(
            f"Training {settings.members} × {networks} on {len(data.training):,} images "
            f"(loss {settings.loss}, noise {settings.noise}, {place}, {settings.precision}, "
            f"seed {settings.seed}), and certifying {data.validation_size:,} {source}."
        )


def _in_one_spelling(given: Sequence[float | str] | None, noise: str) -> list[float | str] | None:
    if given is None:
        return None
    own = NOISES[noise].norm
    return list(dict.fromkeys(targets.as_stored(targets.by_threat(given, own), own)))


def _with_network_settled(asked: TrainSettings, shape: tuple[int, ...]) -> TrainSettings:
    channels, *sides = shape
    large = min(sides) > _LARGEST_SMALL_IMAGE and channels == 3 and not asked.width
    architecture = asked.architecture or ("resnet50" if large else "cifar_resnet20")
    kind = family(architecture)
    if kind == "torchvision" and channels != 3:
        raise InputError(
            f"{architecture} takes 3 channels, and these images have {channels}. Use a CIFAR ResNet."
        )
    usual = "imagenet" if kind == "torchvision" else "cifar10" if channels == 3 else "none"
    normalization = Normalization.named(asked.normalize or usual)
    if len(normalization.mean) not in (1, channels):
        raise InputError(f"{normalization.name} normalises 3 channels, not {channels}. Use --normalize none.")
    width = (asked.width or 16) if kind == "cifar" else None
    return replace(asked, architecture=architecture, width=width, normalize=normalization.name)
