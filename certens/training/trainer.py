"""`certens train`: the members one after another, each certified and saved after every epoch."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from certens.certification.monitor import Monitor
from certens.console import note, progress_bar, redraw_seconds
from certens.data import Dataset
from certens.engine.devices import choose_device
from certens.errors import InputError
from certens.models import Normalization, read_checkpoint, save_checkpoint
from certens.storage.specification import check_same
from certens.training.batches import Batches, Split, split
from certens.training.folder import Folder, Record, Row
from certens.training.learner import Learner, new_model
from certens.training.settings import TORCHVISION, TrainSettings, TrainSpecification

_LARGEST_SMALL_IMAGE = 128


def train(asked: TrainSettings, report: Callable[[Row], object] = lambda row: None) -> list[Path]:
    """Train what the folder still lacks, and return the checkpoints. `report` gets every row of the curve.

    On one machine with one number of threads, the weights do not depend on where the training was stopped.
    """
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("certens train is one process on one device. Start it without torchrun.")
    folder, device = Folder(Path(asked.out).expanduser()), choose_device(asked.device, [])
    records, data = folder.records(asked.members), split(asked)
    seeds = [asked.seed, *(record.spec.settings.seed for record in records.values()), secrets.randbits(32)]
    settings = _settled(asked, data, device, next(seed for seed in seeds if seed is not None))
    spec = _specify(settings, data)
    for record in records.values():
        check_same(f"The training in {folder.path}", record.spec, spec)
    _introduce(settings, data, device)

    build = partial(new_model, settings, data.dataset.shape[0], data.dataset.class_count)
    curves: list[list[Row]] = [records[j].curve if j in records else [] for j in range(settings.members)]
    batches = None
    if records:  # the last attempt may have stopped between a checkpoint and the curve
        folder.write_curve([row for curve in curves for row in curve])
    for member, curve in enumerate(curves):
        for row in curve:
            report(row)
        if len(curve) == settings.epochs:
            continue
        learner = Learner(build(member), settings, member, device)
        if curve:
            learner.restore(read_checkpoint(folder.checkpoint(member)))
        monitor = _monitor(learner, settings, data)
        batches = batches or Batches(data, settings.batch_size, learner.model, device)
        folder.path.mkdir(parents=True, exist_ok=True)
        for epoch in range(len(curve) + 1, settings.epochs + 1):
            loss = _epoch(learner, batches, epoch, f"member{member}, epoch {epoch}/{settings.epochs}")
            curve.append({"member": member, "epoch": epoch, "loss": loss, **monitor()})
            extra = learner.state() | Record(member, spec, curve).entry()
            save_checkpoint(
                folder.checkpoint(member), learner.model, sigma=settings.sigma, epoch=epoch, extra=extra
            )
            folder.write_curve([row for each in curves for row in each])
            report(curve[-1])
    return [folder.checkpoint(member) for member in range(settings.members)]


def _settled(asked: TrainSettings, data: Split, device: torch.device, seed: int) -> TrainSettings:
    """The settings with the choices made that were left to us."""
    channels, *sides = data.dataset.shape
    large = min(sides) > _LARGEST_SMALL_IMAGE and channels == 3 and not asked.width
    architecture = asked.architecture or ("resnet50" if large else "cifar_resnet20")
    if architecture in TORCHVISION and channels != 3:
        raise InputError(
            f"{architecture} takes 3 channels, and these images have {channels}. Use a CIFAR ResNet."
        )
    usual = "imagenet" if architecture in TORCHVISION else "cifar10" if channels == 3 else "none"
    normalization = Normalization.named(asked.normalize or usual)
    if len(normalization.mean) not in (1, channels):
        raise InputError(f"{normalization.name} normalises 3 channels, not {channels}. Use --normalize none.")
    return replace(
        asked,
        architecture=architecture,
        width=None if architecture in TORCHVISION else asked.width or 16,
        normalize=normalization.name,
        seed=seed,
        validation_size=data.validation_size,
        radii=None if asked.radii is None else sorted(set(map(float, asked.radii))),
        device=device.type,
        precision=asked.precision or ("float16" if device.type == "cuda" else "float32"),
    )


def _specify(settings: TrainSettings, data: Split) -> TrainSpecification:
    """What a resumed training must share with its start. A class list counts by the labels that it gives."""
    validation = data.validation.fingerprint() if isinstance(data.validation, Dataset) else None
    by_content = replace(settings, data=data.dataset.fingerprint(), validation=validation, classes=None)
    return TrainSpecification(settings=by_content, classes=data.dataset.class_count)


def _introduce(settings: TrainSettings, data: Split, device: torch.device) -> None:
    for line in data.dataset.notes:
        note(line)
    source = f"of {settings.validation}" if settings.validation else "that are held out"
    note(
        f"Training {settings.members} × {settings.architecture} on {len(data.training):,} images ({device}, "
        f"{settings.precision}, seed {settings.seed}), and certifying {data.validation_size:,} {source}."
    )


def _monitor(learner: Learner, settings: TrainSettings, data: Split) -> Monitor:
    return Monitor(
        learner.model,
        data.validation,
        radii=settings.radii,
        size=data.validation_size,
        budget=settings.budget,
        prefix="",
        distributed=False,
    )


def _epoch(learner: Learner, batches: Batches, epoch: int, title: str) -> float:
    # A terminal shows a bar that then goes; a job's log gets one only when an epoch is long.
    interval = redraw_seconds(in_a_log=60)
    with progress_bar(
        desc=title, total=len(batches), leave=False, delay=interval, mininterval=interval
    ) as bar:
        try:
            return learner.train(batches, epoch, bar.update)
        except torch.OutOfMemoryError:
            raise InputError("The GPU ran out of memory. Use a smaller --batch-size.") from None
