"""Certified accuracy inside a training loop."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import nn

from certens.certification.inputs import Models, as_batch, as_members, reader
from certens.certification.job import Job, labels_of
from certens.certification.noises import choose_sigma
from certens.certification.ranks import Ranks, training_group
from certens.certification.standing import Standing
from certens.certification.subset import subset
from certens.engine.devices import gpu_of
from certens.engine.engine import Engine
from certens.errors import InputError
from certens.settings import MOST_SAMPLES, Settings, check_integer

USUAL_SIZE = 200
_USUAL_SAMPLES = 1000  # for each input, at most
_PILOT = 32

_Verdict = tuple[bool, float, int]  # of one input: whether it is correct, its radius, and the samples it took


class Monitor:
    """Call it for the certified ℓ2 accuracy of the current weights, on a fixed subset of `data`.

    `data` is a DataLoader, a data set, or (inputs, labels). `size` of its inputs are chosen once, at random.
    `radii` are 0, σ and 2σ unless given. A call draws at most `budget` noisy samples, pilots included, and
    each input's certificate holds with probability 1 − `alpha`. Several models count as their `logits`
    ensemble. Weights, buffers, modes, random states and the loader are left as they were.

    In a process group every rank must call it: they share the inputs, and all get the totals. With
    `distributed=False` a process works alone, so rank 0 can be the only one to call.
    """

    def __init__(
        self,
        model: Models,
        data: Any,
        sigma: float | None = None,
        *,
        radii: Sequence[float] | None = None,
        size: int | None = None,
        budget: int | None = None,
        alpha: float = 0.001,
        seed: int = 0,
        prefix: str = "certified/",
        distributed: bool = True,
        precision: str | None = None,
        batch_size: int | None = None,
        form: str | None = None,
    ) -> None:
        self._members, self._prefix, self._distributed = as_members(model), prefix, distributed
        self._group = training_group(model if isinstance(model, nn.Module) else model[0])
        sigma = choose_sigma(sigma, self._members)
        self.radii = sorted(set(map(float, (0, sigma, 2 * sigma) if radii is None else radii)))
        check_integer("seed", seed, 0)
        self._settings = Settings(
            sigma=sigma,
            noise="gaussian",
            alpha=alpha,
            seed=seed,
            n0=_PILOT,
            radii=self.radii or [0],
            drop_wrong=True,
            threats=["l2"],
            classifiers=["logits"] if len(self._members) > 1 else None,
            precision=precision,
            batch_size=batch_size,
            form=form,
            compile=False,
        )
        if not self.radii or not all(0 <= radius < math.inf for radius in self.radii):
            raise InputError(f"Give one or more radii, each finite and 0 or more, not {radii}.")
        for name, value in (("size", size), ("budget", budget)):
            if value is not None:
                check_integer(name, value, 1)

        self._least = _PILOT + _fewest_samples(self.radii[-1], sigma, alpha)
        # Three times the least lets an input miss now and then, and still certify the largest radius.
        self._usual, self._budget = max(_USUAL_SAMPLES, 3 * self._least), budget
        if size is None:
            size = USUAL_SIZE if budget is None else min(max(2 * budget // self._usual, 1), USUAL_SIZE)
        inputs, self.labels = subset(data, size, seed, self._device())
        self.inputs = as_batch(inputs, self._members)
        self._shared, self._standing = False, Standing()
        self._engine = Engine(self._members, kept=True)
        self._allowance()

    @torch.inference_mode(False)  # gloo's threads cannot write to tensors that were made in inference mode
    def __call__(self) -> dict[str, float]:
        """Python numbers, under names that start with `prefix`:

        `accuracy_at_R`: the share of inputs that are correct and certified at each radius R.
        `average_radius_lower_bound`: an input stops once the radii are decided, so its own may be larger.
        `inputs` and `samples`: how many this call took, over all ranks.
        """
        ranks = Ranks.of(self._group, self._device()) if self._distributed else Ranks()
        if ranks.count > 1 and not self._shared:  # a stream or a transform may have given each rank others
            self.inputs, self.labels = ranks.from_first((self.inputs, self.labels))
            self._shared = True
        verdicts = chain(*ranks.gathered(lambda: self._certify(ranks)))
        correct, radius, samples = map(np.array, zip(*verdicts, strict=True))
        found = {
            f"accuracy_at_{np.format_float_positional(r, trim='-')}": float(np.mean(correct & (radius >= r)))
            for r in self.radii
        } | {
            "average_radius_lower_bound": math.fsum(radius[correct]) / len(radius),
            "inputs": len(radius),
            "samples": int(samples.sum()),
        }
        found |= self._standing.enter(np.mean([correct & (radius >= r) for r in self.radii], 0))
        return {self._prefix + name: value for name, value in found.items()}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._standing)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._standing = Standing(**state)

    def _certify(self, ranks: Ranks) -> list[_Verdict]:
        """This rank's share. An input's index, and so its noise, is its place in the subset."""
        mine = slice(ranks.rank, None, ranks.count)
        places, labels = range(len(self.inputs))[mine], dict(enumerate(self.labels.tolist()))
        verdicts: list[_Verdict] = []
        with ranks.one_model(self._members):
            if not places:
                return verdicts
            settings = replace(self._settings, n=self._allowance() - _PILOT, device=str(self._device()))
            job = Job(self._members, self.inputs, settings, self._engine)
            job.prepare(len(places))
            self._check_labels(job.classes)
            for outcome in job.outcomes(reader(self.inputs), places, labels=labels):
                summary, found = outcome.summary, outcome.certificates
                correct = found.prediction[:, 0] == labels_of(summary, labels)
                columns = correct, found.radius[:, 0, 0], summary.samples[:, 0] + _PILOT
                verdicts += zip(*(column.tolist() for column in columns), strict=True)
        return verdicts

    def _allowance(self) -> int:
        """The most samples for one input. All get the same, so that no rank or order changes a result."""
        count = len(self.inputs)
        allowance = self._usual if self._budget is None else self._budget // count
        if allowance < self._least:
            raise InputError(
                f"A budget of {self._budget:,} samples for {count} inputs can never certify the radius "
                f"{self.radii[-1]:g}. The smallest that can is {self._least * count:,}; "
                "or use fewer inputs or smaller radii."
            )
        return min(allowance, MOST_SAMPLES + _PILOT)

    def _check_labels(self, classes: int) -> None:
        if self.labels.min() < 0 or self.labels.max() >= classes:
            raise InputError(
                f"The labels run from {self.labels.min()} to {self.labels.max()}, but the model's "
                f"classes are 0 to {classes - 1}. Use the data that the model is trained for."
            )

    def _device(self) -> torch.device:
        """The GPU that the model is on now, or else the CPU."""
        return gpu_of(self._members) or torch.device("cpu")


def _fewest_samples(radius: float, sigma: float, alpha: float) -> int:
    """With no miss in n samples, the bound on the class's probability is α^(1/n). It must exceed Φ(r/σ)."""
    each = float(special.log_ndtr(radius / sigma))
    if math.log(alpha) <= each * MOST_SAMPLES:
        raise InputError(
            f"The radius {radius:g} is {radius / sigma:.3g} times sigma, more than any sample can certify. "
            "Use smaller radii."
        )
    return math.floor(math.log(alpha) / each) + 1
