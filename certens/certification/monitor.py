"""Certified accuracy inside a training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certens import targets
from certens.certification.inputs import Models, as_batch, as_members, reader
from certens.certification.job import Job, labels_of
from certens.certification.noises import choose_noises, noise_settings
from certens.certification.ranks import ALONE, Ranks, training_group
from certens.certification.standing import Standing, mean_of, standard_error
from certens.certification.subset import subset
from certens.certification.watching import Figure, Watch
from certens.engine.devices import gpu_of
from certens.engine.engine import Engine
from certens.errors import InputError
from certens.maths.noises import Noise
from certens.maths.threats import Threat
from certens.settings import MOST_SAMPLES, Settings, check_integer

USUAL_SIZE = 200
_PILOT = 32

# Of one input: whether it is correct, its radius for each threat, and the samples it took.
_Verdict = tuple[bool, list[float], int]


class Monitor:
    """Call it for the certified accuracy of the current weights, on a fixed subset of `data`.

    `data` is a DataLoader, a data set, or (inputs, labels). `size` of its inputs are chosen once, at random.
    `sigma`, `noise`, `threats`, `radii`, `tolerance`, `order` and `two_sided` are those of `certify`. The
    radii are 0, σ and 2σ in ℓ2 unless given, or 0, σ/2 and σ under a noise for ℓ1. A call draws at most
    `budget` noisy samples, pilots included, and each input's certificate holds with probability 1 − `alpha`.
    Several models count as their `logits` ensemble, or as their `mixture` if their noises differ. Weights,
    buffers, modes, random states and the loader are left as they were.

    Calls are ranked by their score: the figure whose key is `best_by`, or else the mean of the accuracies.

    In a process group every rank must call it: they share the inputs, and all get the totals. With
    `distributed=False` a process works alone, so rank 0 can be the only one to call.
    """

    def __init__(
        self,
        model: Models,
        data: Any,
        sigma: float | Sequence[float] | Tensor | None = None,
        *,
        noise: str | Sequence[str] | None = None,
        threats: Sequence[str | Threat] | None = None,
        radii: Sequence[float | str] | Mapping[Any, Any] | None = None,
        tolerance: float | Sequence[float | str] | Mapping[Any, float] | None = None,
        order: int | None = None,
        two_sided: bool = False,
        best_by: str | None = None,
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
        self._engine, self._budget, self._shared = Engine(self._members, kept=True), budget, False
        check_integer("seed", seed, 0)
        for name, value in (("size", size), ("budget", budget)):
            if value is not None:
                check_integer(name, value, 1)
        settings = Settings(
            **noise_settings(sigma, noise),
            n=MOST_SAMPLES,
            n0=_PILOT,
            alpha=alpha,
            seed=seed,
            order=order,
            two_sided=two_sided,
            precision=precision,
            batch_size=batch_size,
            form=form,
            compile=False,
        )
        inputs, labels = subset(data, size or USUAL_SIZE, seed, self._device())
        self.inputs = as_batch(inputs, self._members)
        shape = tuple(self.inputs.shape[1:])
        noises = choose_noises(settings, self._members, shape)
        self._watch = watch = Watch.of(threats, radii, tolerance, noises, shape)
        self.radii = watch.radii.get(watch.own, [])
        self._scored = _scored(watch.figures, best_by, prefix)
        self._classifier = (
            "member0" if len(self._members) == 1 else "logits" if len(noises) == 1 else "mixture"
        )
        chosen: list[Any] = list(watch.threats.values())
        self._settings = replace(
            settings,
            threats=chosen,
            radii=targets.as_stored(watch.radii, watch.own),
            tolerance=targets.as_stored(targets.by_threat(tolerance, watch.own), watch.own) or None,
            drop_wrong=True,
            classifiers=[self._classifier],
        )

        method = self._job(self._settings).method
        self._pilot = 0 if method.is_exact else _PILOT
        self._least, self._usual = watch.samples(method, self._pilot)
        if size is None and budget is not None:  # the first few of a subset are a subset too
            size = max(budget // max(self._usual // 2, self._least), 1)
        self.inputs, self.labels = self.inputs[:size], labels[:size]
        self._standing = Standing()
        self._allowance()
        self._check_inputs(noises)

    @torch.inference_mode(False)  # gloo's threads cannot write to tensors that were made in inference mode
    def __call__(self) -> dict[str, float]:
        """Python numbers, under names that start with `prefix`:

        `accuracy_at_R`: the share of inputs that are correct and certified at each radius R.
        `average_radius_lower_bound`: an input stops once the radii are decided, so its own may be larger.
        `standard_error_at_R` and `average_radius_standard_error`: theirs, from the choice of the inputs.
        `inputs` and `samples`: how many this call took, over all ranks.
        `score`, and `gain`, which is that less the best earlier call's on the same inputs. Each has a
        `_standard_error`.
        `best_call`: the call with the highest score so far, from 1.

        For a threat other than the noise's own norm, its name comes first, as in `l2_red_accuracy_at_0.5`.
        """
        ranks = Ranks.of(self._group, self._device()) if self._distributed else ALONE
        if ranks.count > 1 and not self._shared:  # a stream or a transform may have given each rank others
            self.inputs, self.labels, self._standing = ranks.from_first(
                (self.inputs, self.labels, self._standing)
            )
            self._shared = True
        shares = ranks.gathered(lambda: self._certify(ranks))
        verdicts = [verdict for _, verdict in sorted(chain(*(share.items() for share in shares)))]
        correct, radius, samples = map(np.array, zip(*verdicts, strict=True))
        radii = dict(zip(self._watch.threats, radius.T, strict=True))
        values = {figure: figure.values(correct, radii[figure.threat]) for figure in self._watch.figures}
        found = {figure.key: mean_of(each) for figure, each in values.items()}
        found |= {"inputs": len(correct), "samples": int(samples.sum())}
        found |= {figure.error_key: standard_error(each) for figure, each in values.items()}
        found |= self._standing.enter(np.mean([values[figure] for figure in self._scored], 0))
        return {self._prefix + name: value for name, value in found.items()}

    @property
    def is_best(self) -> bool:
        """Whether the last call scored higher than every one before it."""
        return self._standing.best_call == self._standing.calls > 0

    def state_dict(self) -> dict[str, Any]:
        """Its memory of the best call, as plain Python values, for a checkpoint."""
        return asdict(self._standing) | {"of": self._description()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a monitor of the same data and settings."""
        if state.keys() != self.state_dict().keys():
            raise InputError("This is not a monitor's state. Give what its state_dict() returned.")
        if state["of"] != self._description():
            raise InputError(
                f"The state is of {state['of']}, and this monitor of {self._description()}.\n"
                "Give it the same settings, or leave the state out."
            )
        self._standing = Standing(**{name: value for name, value in state.items() if name != "of"})

    def _description(self) -> str:
        keys = ", ".join(figure.key for figure in self._scored)
        return f"{len(self.inputs)} inputs from the seed {self._settings.seed}, scored by {keys}"

    def _certify(self, ranks: Ranks) -> dict[int, _Verdict]:
        """This rank's share. An input's index, and so its noise, is its place in the subset."""
        mine = slice(ranks.rank, None, ranks.count)
        places, labels = range(len(self.inputs))[mine], dict(enumerate(self.labels.tolist()))
        verdicts: dict[int, _Verdict] = {}
        with ranks.one_model(self._members):
            if not places:
                return verdicts
            job = self._job(replace(self._settings, n=self._allowance() - self._pilot))
            job.prepare(len(places))
            self._check_labels(job.classes)
            names, k = [ball.name for ball in job.method.balls], job.voters.names.index(self._classifier)
            balls = [names.index(name) for name in self._watch.threats]
            for outcome in job.outcomes(reader(self.inputs), places, labels=labels):
                summary, found = outcome.summary, outcome.certificates
                correct = found.prediction[:, k] == labels_of(summary, labels)
                columns = correct, found.radius[:, k][:, balls], summary.samples.max(1) + self._pilot
                rows = zip(*(column.tolist() for column in columns), strict=True)
                verdicts.update(zip(summary.index.tolist(), rows, strict=True))
        return verdicts

    def _job(self, settings: Settings) -> Job:
        return Job(self._members, self.inputs, replace(settings, device=str(self._device())), self._engine)

    def _allowance(self) -> int:
        """The most samples for one input. All get the same, so that no rank or order changes a result."""
        count = len(self.inputs)
        allowance = self._usual if self._budget is None else self._budget // count
        if allowance < self._least:
            raise InputError(
                f"A budget of {self._budget:,} samples for {count} inputs can never certify these radii. "
                f"The smallest that can is {self._least * count:,}; or use fewer inputs or smaller radii."
            )
        return min(allowance, MOST_SAMPLES + self._pilot)

    def _check_inputs(self, noises: Sequence[Noise]) -> None:
        """Now, and not after an epoch has been trained."""
        for x, noise in product(self.inputs, noises):
            if objection := noise.objection(x.numpy()):
                raise InputError(f"A validation input {objection}")

    def _check_labels(self, classes: int) -> None:
        if self.labels.min() < 0 or self.labels.max() >= classes:
            raise InputError(
                f"The labels run from {self.labels.min()} to {self.labels.max()}, but the model's "
                f"classes are 0 to {classes - 1}. Use the data that the model is trained for."
            )

    def _device(self) -> torch.device:
        """The GPU that the model is on now, or else the CPU."""
        return gpu_of(self._members) or torch.device("cpu")


def _scored(figures: list[Figure], best_by: str | None, prefix: str) -> list[Figure]:
    """The figures whose mean is the score."""
    if best_by is None:
        return [figure for figure in figures if figure.radius is not None]
    if not (found := [figure for figure in figures if best_by in (figure.key, prefix + figure.key)]):
        raise InputError(f"best_by is {best_by!r}. Use one of {', '.join(figure.key for figure in figures)}.")
    return found
