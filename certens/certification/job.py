"""One certification from its settings to a stream of solved inputs. Every interface goes through it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from certens.certification.smoothing import Read, Smoothing, Withdraw
from certens.engine.engine import Engine
from certens.errors import InputError
from certens.maths import stopping
from certens.maths.bounds import Method
from certens.maths.certificates import solve
from certens.maths.normal import Integers
from certens.maths.proofs import Certificates
from certens.maths.tally import Features, Summary, Tally, means, summarise
from certens.maths.threats import resolve
from certens.sampling.sampler import Plan
from certens.settings import Settings

_MOMENT_BYTES = 2**32
_EARLY_SAVING = 15  # about what stopping early saves, when guessing how long a job is

ByIndex = dict[int, int] | Integers  # an input's label need not be there until that input has been read


@dataclass(frozen=True)
class Outcome:
    """Some inputs, solved. `gradient` is (inputs, classifiers, ...): that of the top class's probability."""

    summary: Summary
    certificates: Certificates
    gradient: NDArray[np.float32] | None = None
    forms: tuple[str, ...] = ()  # in which each member ran


class Job(Smoothing):
    def __init__(
        self, members: Sequence[nn.Module], examples: Tensor, settings: Settings, engine: Engine | None = None
    ) -> None:
        super().__init__(members, examples, settings, engine)
        self.settings, self.shape = settings, tuple(examples.shape[1:])
        self.balls = resolve(settings.threats, self.shape)
        self._targets = [
            float(radius) / self.sigma for radius in (() if settings.radii is None else settings.radii)
        ]
        self._tolerance = None if settings.tolerance is None else settings.tolerance / self.sigma
        schedule = stopping.plan(settings.n, settings.alpha, self._targets, self._tolerance)
        order = int(not settings.stops_early) if settings.order is None else settings.order
        self.method = Method(
            self.sigma,
            settings.alpha,
            order,
            settings.estimator,
            settings.two_sided,
            schedule,
            tuple(self.balls),
        )
        self._features = self._second_moments() if self.method.curved else None

    def certify(
        self,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[Outcome], object],
        withdraw: Withdraw,
        *,
        labels: ByIndex | None = None,
        gradients: bool = False,
        progress: bool = False,
    ) -> None:
        """Sample and solve these inputs. They go to `keep` as they finish, in any order.

        If an audit fails, `withdraw` must take back all that was kept. The same noise is then replayed in a
        safer form, or the job stops with the cause.
        """
        method = self.method
        if self.settings.drop_wrong and labels is None:
            raise InputError("drop_wrong needs to know which predictions are wrong. Give labels too.")

        def solved(tallies: list[Tally], forms: tuple[str, ...]) -> None:
            summary = Summary.join([summarise(tally, self.balls, self._features) for tally in tallies])
            gradient = np.stack([self._gradient(t) for t in tallies]) if gradients and method.order else None
            keep(Outcome(summary, solve(summary, method), gradient, forms))

        finished = partial(self._finished, labels if self.settings.drop_wrong else None)
        n0, looks = self.settings.n0, method.schedule.looks
        plan = Plan(self.sigma, self.seed, n0, looks, method.order > 0, self._features, finished)
        self._sample(plan, read, indices, solved, withdraw, progress)

    def outcomes(self, read: Read, indices: Sequence[int], **options: Any) -> list[Outcome]:
        """What `certify` keeps in the end, for a caller that stores nothing on the way."""
        kept: list[Outcome] = []
        self.certify(read, indices, kept.append, lambda fault: kept.clear(), **options)
        return kept

    def _expected_samples(self) -> int:
        return self.settings.n0 + self.method.n // (_EARLY_SAVING if self.settings.stops_early else 1)

    def _finished(self, labels: ByIndex | None, tallies: list[Tally]) -> NDArray[np.bool_]:
        summary = Summary.join([summarise(tally, self.balls) for tally in tallies])
        rule = self.method.schedule, self.method.alpha, self._targets, self._tolerance
        done = stopping.finished(summary.misses, summary.samples[:, None], *rule)
        if labels is not None:  # the pilot's class is the only one that can be predicted
            done |= summary.top != labels_of(summary, labels)[:, None]
        return np.asarray(done.all(-1))

    def _gradient(self, tally: Tally) -> NDArray[np.float32]:
        *_, mean = means(tally, self.method.estimator)
        return (mean / self.sigma).astype(np.float32).reshape(-1, *self.shape)

    def _second_moments(self) -> Features:
        features = Features.needed_by(self.balls, math.prod(self.shape))
        most = math.isqrt(_MOMENT_BYTES // (8 * len(self.panel.names)))
        if len(features) > most:
            raise InputError(
                f"Order 2 would keep second moments of {len(features):,} coordinates for each classifier, "
                f"and {most:,} fit in its {_MOMENT_BYTES >> 30} GiB.\nPut l1 and subspace threats on fewer, "
                f"as in --threats l2 l1:patch{math.isqrt(most // 3)}, or use order 1."
            )
        return features


def labels_of(summary: Summary, labels: ByIndex) -> Integers:
    return np.array([labels[index] for index in summary.index.tolist()])
