"""One process's part in a run, of certificates or of predictions: joining it, and saving to it."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from certens.certification.smoothing import Fault, Smoothing
from certens.console import note
from certens.errors import InputError
from certens.maths.arrays import Integers
from certens.runs import identity
from certens.runs.lines import Head
from certens.runs.loading import Loaded, load
from certens.runs.specification import S, Specification, check_settings
from certens.runs.store import Append, Store, Withdrawal

J = TypeVar("J", bound=Smoothing)
R = TypeVar("R", bound=Store[Any])


class _Overruled(Exception):
    """Another process has withdrawn a form that this one runs."""


class Attempt(ABC, Generic[S, J, R]):
    """One process's go at a run.

    Making one loads the files and checks them against the stored run, or starts the run if there is none.
    """

    kind: type[R]
    store: R

    def __init__(
        self,
        settings: S,
        folder: Path,
        *,
        loaded: Loaded | None = None,
        only: Sequence[int] | None = None,
        progress: bool = True,
    ) -> None:
        """`loaded` takes the place of the files that the settings name, and `only` of their shard."""
        found = self.kind.find(folder)
        self.settings, self.progress = settings, progress
        self.loaded = loaded or load(settings, tell=progress)
        shard, shards = settings.share()
        self.mine = self.loaded.indices[shard::shards] if only is None else only
        spec = self._prepare(found)
        self.store = found or self.kind.start(folder, spec, identity.origin(self.job, self.loaded, settings))
        if not found and self.store.spec.settings.fixed() != spec.settings.fixed():
            spec = self._prepare(self.store)  # another shard was first, and has chosen for all
        identity.check_specification(self.store, spec, self.loaded)
        self.store.request(self.loaded.indices)
        self._hashes: dict[int, str] = {}
        self._append: Append | None = None

    @property
    def is_alone(self) -> bool:
        return len(self.mine) == len(self.loaded.indices)

    def work(self, saved: Callable[[], object] = lambda: None) -> None:
        """Sample what this process's share lacks, and again whatever is withdrawn from it meanwhile.

        `saved` is called whenever records have been stored.
        """
        if self.progress and len(self.todo) < len(self.mine):
            note(f"{len(self.mine) - len(self.todo)} of {len(self.mine)} inputs are done already.")
        self._saved = saved
        while self.todo:
            self._clock = time.monotonic()
            with suppress(_Overruled):
                self._sample()
            if self.store.withdrawals() == self._avoided:
                return
            self.store.discard_tables()
            if self.store.done().issuperset(self.mine):
                return
            self._prepare(self.store)

    def is_last(self) -> bool:
        """Whether all of the settings' inputs are done. Each shard saves before it looks, so one sees it."""
        if self.is_alone and not self.store.withdrawals():
            return True
        return self.store.done().issuperset(self.loaded.indices)

    @abstractmethod
    def _make_job(self, settings: S) -> J: ...

    @abstractmethod
    def _specify(self, settled: S) -> Specification: ...

    @abstractmethod
    def _sample(self) -> None:
        """Run the job on `todo`, through `_read`, `_save` and `_withdraw`."""

    def _prepare(self, store: R | None) -> Specification:
        """Make the job for what is left to do. A seed or precision that was not given is the run's."""
        inherited = store.spec.settings.fixed() if store else {}
        settings = replace(self.settings, **inherited | self.settings.fixed(), device=_device(self.settings))
        self.job = self._make_job(settings)
        settled = identity.settled(self.job, self.loaded, settings)
        self._avoided: list[Withdrawal] = []
        done = set()
        if store:
            check_settings(store.spec.settings, settled, store.folder)
            self._avoided = store.withdrawals()
            heads = store.heads()
            done = {head.idx for head in heads}
            others = set(self.loaded.indices).difference(self.mine)  # their shards check them
            identity.check_inputs(store, (head for head in heads if head.idx not in others), self.loaded)
        self.todo = [index for index in self.mine if index not in done]
        self.job.prepare(len(self.todo), avoid=[Fault(w.member, w.form, w.reason) for w in self._avoided])
        self.loaded.dataset.check_classes(self.job.classes)
        return self._specify(settled)

    def _read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for index, image in zip(indices, self.loaded.inputs(indices), strict=True):
            self._hashes[index] = identity.input_hash(image)
            yield image

    def _save(
        self, indices: Integers, samples: Integers, forms: tuple[str, ...], fields: list[dict[str, Any]]
    ) -> None:
        """Store a record for each input. The time since the last ones is divided as the samples were."""
        for withdrawal in self.store.withdrawals():
            if withdrawal.voids(forms):
                if withdrawal not in self._avoided:
                    raise _Overruled
                raise InputError(f"An audit withdrew {withdrawal}\nNo other form ran, so nothing was saved.")
        if not self._append:
            self.store.discard_tables()
            self._append = self.store.appender()
        now = time.monotonic()
        seconds = ((now - self._clock) * samples / samples.sum()).round(6)
        self._clock = now
        labels = self.loaded.dataset.labels
        heads = [
            Head(index, int(labels[index]), spent, input=self._hashes[index], forms=forms)
            for index, spent in zip(indices.tolist(), seconds.tolist(), strict=True)
        ]
        self._append(zip(heads, fields, strict=True))
        self._saved()

    def _withdraw(self, fault: Fault) -> None:
        self.store.withdraw(Withdrawal(fault.member, fault.form, fault.reason))
        self._append = None


def _device(settings: S) -> str | None:
    """Under torchrun, each rank takes a GPU of its own."""
    if "LOCAL_RANK" in os.environ and settings.device in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return settings.device
