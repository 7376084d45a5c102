"""The interface of Cohen et al.'s program (locuslab/smoothing), on this engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certens.certification.inputs import as_batch, reader
from certens.certification.job import Job
from certens.certification.smoothing import Smoothing, check_predictable
from certens.engine.engine import Engine
from certens.errors import InputError
from certens.maths.proofs import ABSTAIN
from certens.settings import Sampling, Settings


class Smooth:
    """`base_classifier`, smoothed with Gaussian noise of deviation `sigma`, by Cohen et al. 2019.

    The model is prepared at the first call, and again whenever it has changed. Each call draws its seed from
    torch's global generator, so `torch.manual_seed` repeats it. The keywords are those of `certens.certify`.
    """

    ABSTAIN = ABSTAIN

    def __init__(
        self,
        base_classifier: nn.Module,
        num_classes: int,
        sigma: float,
        *,
        device: str | None = None,
        precision: str | None = None,
        form: str | None = None,
    ) -> None:
        if not isinstance(base_classifier, nn.Module):
            raise InputError("Give an nn.Module. For a checkpoint, use certens.load_model(path).")
        self.base_classifier, self.num_classes, self.sigma = base_classifier, num_classes, sigma
        self._choices = {"noise": "gaussian", "device": device, "precision": precision, "form": form}
        self._engine, self._called = Engine([base_classifier], kept=True), False

    def certify(self, x: Tensor, n0: int, n: int, alpha: float, batch_size: int) -> tuple[int, float]:
        """The class at one input and its ℓ2 radius, true with probability 1 − `alpha`; or `ABSTAIN` and 0.

        `n0` samples choose the class, and `n` more bound its probability. No batch exceeds `batch_size`.
        """
        batch = self._batch(x)
        settings = Settings(n0=n0, order=0, threats=["l2"], **self._settings(n, alpha, batch_size))
        job = Job([self.base_classifier], batch, settings, self._own_engine())
        (outcome,) = job.outcomes(reader(batch), [0])
        self._check_classes(job)
        return int(outcome.certificates.prediction[0, 0]), float(outcome.certificates.radius[0, 0, 0])

    def predict(self, x: Tensor, n: int, alpha: float, batch_size: int) -> int:
        """The class at one input, or `ABSTAIN`. It is another class with probability at most `alpha`."""
        batch = self._batch(x)
        settings = Sampling(**self._settings(n, alpha, batch_size))
        check_predictable(settings)
        smoothing = Smoothing([self.base_classifier], batch, settings, self._own_engine())
        (answer,) = smoothing.answers(reader(batch), 1)
        self._check_classes(smoothing)
        return int(answer)

    def _batch(self, x: Tensor) -> Tensor:
        first, self._called = not self._called, True
        return as_batch(x[None], [self.base_classifier], warn=first)

    def _settings(self, n: int, alpha: float, batch_size: int) -> dict[str, Any]:
        if self.sigma is None or np.prod(np.shape(self.sigma)) != 1:
            raise InputError("Smooth takes one number as sigma. For any other noise, use certens.certify.")
        seed = int(torch.randint(2**62, (), device="cpu"))
        given = {"sigma": float(self.sigma), "n": n, "alpha": alpha, "batch_size": batch_size, "seed": seed}
        return given | self._choices

    def _own_engine(self) -> Engine:
        if self._engine.models[0] is not self.base_classifier:
            self._engine = Engine([self.base_classifier], kept=True)
        return self._engine

    def _check_classes(self, smoothing: Smoothing) -> None:
        if smoothing.classes > self.num_classes:
            raise InputError(f"num_classes is {self.num_classes}, but the model has {smoothing.classes}.")
