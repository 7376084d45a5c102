"""`certify` and `predict`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certens.certification import layout
from certens.certification.inputs import Models, as_batch, as_labels, as_members, has_channels_last, reader
from certens.certification.job import Job
from certens.certification.result import Result, assemble
from certens.certification.smoothing import Smoothing, check_predictable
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
    permuted = has_channels_last(np.shape(inputs), members)
    if permuted:
        chosen = replace(chosen, threats=layout.threats_channels_first(chosen.threats, np.shape(inputs)[1:]))
    job = Job(members, batch, chosen)
    outcomes = job.outcomes(reader(batch), range(len(batch)), labels=truth, gradients=True, progress=progress)
    if permuted:
        outcomes = list(map(layout.gradient_channels_last, outcomes))
    return assemble(outcomes, job.method, job.panel, job.seed, job.precision, job.refusals)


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
    return torch.from_numpy(smoothing.answers(reader(batch), len(batch), progress=progress))
