"""`certens train`: the members one after another, each certified and saved after every epoch.

Under torchrun every process trains and certifies its share, and only the first reads or writes the folder.
"""

import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from certens.certification.monitor import Monitor
from certens.certification.ranks import Ranks
from certens.console import progress_bar, redraw_seconds
from certens.errors import InputError
from certens.models import Classifier, read_checkpoint, save_checkpoint
from certens.storage.specification import check_same
from certens.training.batches import Batches
from certens.training.folder import Epoch, Folder, Record
from certens.training.learner import Diverged, Learner
from certens.training.plan import TrainingPlan
from certens.training.processes import joined
from certens.training.settings import TrainSettings


def train(
    asked: TrainSettings,
    report: Callable[[Epoch], object] = lambda row: None,
    finished: Callable[[Folder], object] = lambda folder: None,
) -> list[Path]:
    """Train what the folder still lacks, and return the last checkpoints.

    In the first process, `report` gets every row of the curve, and `finished` is called at the end. On one
    machine with one number of threads, the weights do not depend on where the training was stopped.
    """
    with joined(asked.device) as (ranks, device):
        training = _Training(asked, ranks, device)
        for member in range(asked.members):
            for row in training.rows(member):
                if ranks.rank == 0:
                    report(row)
        if ranks.rank == 0:
            finished(training.folder)
    return [training.folder.checkpoint(member) for member in range(asked.members)]


class _Training:
    def __init__(self, asked: TrainSettings, ranks: Ranks, device: torch.device) -> None:
        self.folder, self._ranks, self._device = Folder(Path(asked.out).expanduser()), ranks, device
        self._records = ranks.on_first(lambda: self.folder.records(asked.members))
        seeds = [
            asked.seed,
            *(each.spec.settings.seed for each in self._records.values()),
            secrets.randbits(32),
        ]
        seed = ranks.from_first(next(seed for seed in seeds if seed is not None))
        self._plan = ranks.each(lambda: TrainingPlan.of(asked, device, seed))
        self._settings, self._spec = self._plan.settings, ranks.each(self._plan.specification)
        ranks.each(partial(check_same, "Rank 0", ranks.from_first(self._spec), self._spec))
        for record in self._records.values():
            check_same(f"The training in {self.folder.path}", record.spec, self._spec)
        if ranks.rank == 0:
            self._plan.introduce(device, ranks.count)
        if self._records:  # the last attempt may have stopped just after a checkpoint
            ranks.on_first(lambda: self._catch_up(*self._records.values()))
        self._batches: Batches | None = None

    def rows(self, member: int) -> Iterator[Epoch]:
        """The member's curve: what is stored, and then each epoch as it is trained and saved."""
        record, ranks = self._records.get(member), self._ranks
        curve = record.curve if record else []
        yield from curve
        if len(curve) == self._settings.epochs:
            return
        learner = Learner(self._plan.model(member), self._settings, member, self._device, ranks)
        monitor = self._monitor(learner.model)
        if record:
            learner.restore(ranks.on_first(lambda: read_checkpoint(self.folder.checkpoint(member))))
            monitor.load_state_dict(record.monitor or monitor.state_dict() | {"calls": len(curve)})
        self._batches = self._batches or ranks.each(
            lambda: Batches(self._plan.data, self._settings.batch_size, learner.model, self._device, ranks)
        )
        ranks.on_first(lambda: self.folder.path.mkdir(parents=True, exist_ok=True))
        for epoch in range(len(curve) + 1, self._settings.epochs + 1):
            loss = self._epoch(learner, self._batches, member, epoch)
            curve = [*curve, {"member": member, "epoch": epoch, "loss": loss, **monitor()}]
            self._records[member] = Record(member, self._spec, curve, monitor.state_dict())
            ranks.on_first(partial(self._save, learner, self._records[member]))
            yield curve[-1]

    def _monitor(self, model: Classifier) -> Monitor:
        settings = self._settings
        return Monitor(
            model,
            self._plan.data.validation,
            noise=settings.noise,
            radii=settings.radii,
            size=settings.validation_size,
            tolerance=settings.tolerance,
            budget=settings.budget,
            best_by=settings.best_by,
            prefix="",
            distributed=self._ranks.count > 1,
        )

    def _epoch(self, learner: Learner, batches: Batches, member: int, epoch: int) -> float:
        # A terminal shows a bar that then goes; a job's log gets one only when an epoch is long.
        interval = redraw_seconds(in_a_log=60)
        title = f"member{member}, epoch {epoch}/{self._settings.epochs}"
        look: dict[str, Any] = {"leave": False, "delay": interval, "mininterval": interval}
        with progress_bar(desc=title, total=len(batches), disable=self._ranks.rank > 0, **look) as bar:
            try:
                return learner.train(batches, epoch, bar.update)
            except torch.OutOfMemoryError:
                raise InputError(
                    "The GPU ran out of memory. Use a smaller --batch-size, or fewer --copies."
                ) from None
            except Diverged as cause:
                kept = f" Epoch {epoch - 1} is kept in {self.folder.checkpoint(member)}." if epoch > 1 else ""
                raise InputError(
                    f"member{member} diverged in epoch {epoch}: {cause}.{kept}\n"
                    f"Start again in another --out, with {_gentler(self._settings)}."
                ) from None

    def _save(self, learner: Learner, record: Record) -> None:
        save_checkpoint(
            self.folder.checkpoint(record.member),
            learner.model,
            sigma=self._settings.sigma,
            noise=self._settings.noise,
            epoch=len(record.curve),
            extra=learner.state() | record.entry(),
        )
        self._catch_up(record)

    def _catch_up(self, *saved: Record) -> None:
        """Write the files that follow from these checkpoints."""
        for record in saved:
            self.folder.keep_if_best(record)
        self.folder.write_curve([row for _, record in sorted(self._records.items()) for row in record.curve])


def _gentler(settings: TrainSettings) -> str:
    remedies = ["a lower --learning-rate"]
    if settings.loss_weight:
        remedies.append("a lower --loss-weight")
    if settings.precision == "float16":
        remedies.append("--precision bfloat16")
    return " or ".join(remedies)
