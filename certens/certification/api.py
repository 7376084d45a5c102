"""`certify` and `predict`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certens.certification.inputs import Models, as_batch, as_labels, as_members, numbered
from certens.certification.job import Job, Smoothing, progress_bar
from certens.certification.result import Result, assemble
from certens.errors import InputError
from certens.maths import binomial
from certens.maths.certificates import ABSTAIN
from certens.maths.regimes import top_two
from certens.sampling.engine import Engine
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Sampling, Settings


def certify(
    models: Models,
    inputs: Any,
    sigma: float | None = None,
    *,
    labels: Any = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Certify a model, or several and their ensembles, smoothed with Gaussian noise of deviation `sigma`.

    For each input and classifier, with probability at least 1 − `alpha`, the result either abstains or gives
    the smoothed classifier's answer, which no perturbation smaller than a threat's radius can change.

    A model is any `nn.Module` from a batch to (batch, classes) scores, and is left as it was. `inputs` is a
    batch of any shape; uint8 is scaled to [0, 1]. `labels` serve `drop_wrong`. The other keywords are the
    fields of `certens.settings.Settings`: `n`, `n0`, `alpha`, `seed`, `threats`, `order`, `radii` and more.
    """
    chosen, members = Settings(sigma=sigma, **settings), as_members(models)
    batch = as_batch(inputs, members)
    truth = None if labels is None else dict(enumerate(as_labels(labels, len(batch)).tolist()))
    job = Job(members, batch, chosen)
    with job.engine() as engine:
        pairs = numbered(batch, range(len(batch)))
        outcomes = job.outcomes(engine, pairs, len(batch), labels=truth, gradients=True, progress=progress)
        return assemble(outcomes, job.method, job.panel, job.seed, engine.precision)


def predict(
    models: Models, inputs: Any, sigma: float | None = None, *, progress: bool = False, **settings: Any
) -> Tensor:
    """The smoothed classifier's answers as an int64 tensor, by the test of Cohen et al. 2019; −1 abstains.

    An answer differs from the smoothed classifier's with probability at most `alpha`. Several models answer
    as their `logits` ensemble. The other keywords are the fields of `certens.settings.Sampling`.
    """
    chosen, members = Sampling(sigma=sigma, **settings), as_members(models)
    check_predictable(chosen)
    batch = as_batch(inputs, members)
    smoothing = Smoothing(members, batch, chosen)
    with smoothing.engine() as engine:
        pairs = numbered(batch, range(len(batch)))
        answers = dict(predictions(smoothing, engine, pairs, len(batch), chosen, progress=progress))
    return torch.from_numpy(np.array([answers[index] for index in range(len(batch))]))


def predictions(
    smoothing: Smoothing,
    engine: Engine,
    inputs: Iterable[tuple[int, Tensor]],
    count: int,
    settings: Sampling,
    *,
    progress: bool = False,
) -> Iterator[tuple[int, int]]:
    """Each input's index and the main classifier's answer, in the order of the inputs."""
    plan = Plan(smoothing.sigma, smoothing.seed, n0=0, looks=(settings.n,))
    main = smoothing.panel.names.index(smoothing.panel.main)
    engine.prepare(count * settings.n)
    with progress_bar(engine, count * settings.n, progress) as bar:
        for tallies in Sampler(engine, plan, bar.update).tallies(inputs):
            counts = np.stack([tally.counts[main] for tally in tallies])
            answers = np.where(
                binomial.tie_p_value(*top_two(counts)) <= settings.alpha, counts.argmax(-1), ABSTAIN
            )
            yield from zip([tally.index for tally in tallies], answers.tolist(), strict=True)


def check_predictable(settings: Sampling) -> None:
    if settings.n < (needed := binomial.fewest_trials(settings.alpha / 2)):
        raise InputError(
            f"n={settings.n} can never predict anything at alpha={settings.alpha}, even with no dissent. "
            f"The smallest n that can is {needed}."
        )
