"""`certify` and `predict`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from certens.certification.inputs import Models, as_batch, as_labels, as_members, reader
from certens.certification.job import Job
from certens.certification.result import Result, assemble
from certens.certification.smoothing import Answers, Smoothing, check_predictable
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
    job.prepare(len(batch))
    outcomes = job.outcomes(reader(batch), range(len(batch)), labels=truth, gradients=True, progress=progress)
    return assemble(outcomes, job.method, job.panel, job.seed, job.precision)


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
    smoothing.prepare(len(batch))
    answers = np.empty(len(batch), np.int64)

    def keep(found: Answers) -> None:
        answers[found.index] = found.prediction

    # A replay overwrites every answer, so there is nothing to withdraw.
    smoothing.predict(reader(batch), range(len(batch)), keep, lambda fault: None, progress=progress)
    return torch.from_numpy(answers)
