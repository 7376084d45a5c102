"""One certification from its settings to a stream of solved inputs. Every interface goes through it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from certens.certification.methods import choose_balls, choose_method
from certens.certification.smoothing import Read, Smoothing, Withdraw
from certens.console import note
from certens.engine.engine import Engine
from certens.errors import InputError
from certens.maths import deciding
from certens.maths.arrays import Integers, Marks
from certens.maths.certificates import solve
from certens.maths.proofs import Certificates
from certens.maths.summarising import Summariser
from certens.maths.tally import Summary, Tally, means
from certens.sampling.sampler import Plan
from certens.settings import Settings

_MOMENT_BYTES = 2**32
_EARLY_SAVING = 15  # about what stopping early saves, when guessing how long a job is
_LONG_JOB = 10**6  # samples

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
        self.settings = settings
        self.balls = choose_balls(settings, self.noises, self.shape)
        self.method, self._goals = choose_method(settings, self.noises, self.voters, self.balls)
        self._summarise = Summariser(self.balls, self.method, self.shape)
        self._check_second_moments()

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
            summary = self._summarise(tallies)
            gradient = np.stack([self._gradient(t) for t in tallies]) if gradients and method.order else None
            keep(Outcome(summary, solve(summary, method), gradient, forms))

        finished = partial(self._finished, labels if self.settings.drop_wrong else None)
        n0, looks = 0 if method.is_exact else self.settings.n0, method.schedule.looks
        plan = Plan(self.noises, self.seed, n0, looks, method.order > 0, self._summarise.features, finished)
        self._sample(plan, read, indices, solved, withdraw, progress)

    def outcomes(self, read: Read, indices: Sequence[int], **options: Any) -> list[Outcome]:
        """What `certify` keeps in the end, for a caller that stores nothing on the way."""
        kept: list[Outcome] = []
        self.certify(read, indices, kept.append, lambda fault: kept.clear(), **options)
        return kept

    def suggest_targets(self, count: int) -> None:
        """Tell the user, if targets would shorten a long job of this many inputs."""
        method = self.method
        if not (self._goals or method.is_exact) and method.n >= 10_000 and count * method.n >= _LONG_JOB:
            steps = (1, 2, 3) if method.noises[0].norm == "l2" else (0.5, 1, 1.5)
            radii = " ".join(f"{step * method.sigma:g}" for step in steps)
            note(
                f"This takes {count * method.n:,} samples. If accuracy at a few radii is enough, as with "
                f"--radii {radii}, inputs stop early: on CIFAR-10 at n=100,000 that saves about 90% of them."
            )

    def _expected_samples(self) -> int:
        return self.settings.n0 + self.method.n // (_EARLY_SAVING if self._goals else 1)

    def _finished(self, labels: ByIndex | None, tallies: list[Tally], live: Marks) -> Marks:
        assert self._goals is not None
        summary, wrong = self._summarise(tallies, curvature=False), np.zeros_like(live)
        if labels is not None:  # the pilot's class is the only one that can be predicted
            wrong = summary.top != labels_of(summary, labels)[:, None]
        done = deciding.finished(summary, self.method, self._goals, live & ~wrong)
        if self.method.curved and len(rows := np.flatnonzero(done.any(-1))):
            summary = self._summarise([tallies[row] for row in rows])
            done[rows] = deciding.finished(summary, self.method, self._goals, done[rows])
        return done | wrong

    def _gradient(self, tally: Tally) -> NDArray[np.float32]:
        """A mixture of different noises has none."""
        *_, mean = means(tally, self.method.estimator)
        gradient = np.full(mean.shape, np.nan, np.float32)
        for noise, classifiers in self.method.groups:
            gradient[classifiers] = mean[classifiers] / np.array(noise.constants or noise.sigma)
        return gradient.reshape(-1, *self.shape)

    def _check_second_moments(self) -> None:
        size = len(self._summarise.features or ())
        most = math.isqrt(_MOMENT_BYTES // (8 * len(self.voters.names)))
        if size > most:
            raise InputError(
                f"Order 2 would keep second moments of {size:,} coordinates for each classifier, "
                f"and {most:,} fit in its {_MOMENT_BYTES >> 30} GiB.\nPut l1 and subspace threats on fewer, "
                f"as in --threats l2 l1:patch{math.isqrt(most // 3)}, or use order 1."
            )


def labels_of(summary: Summary, labels: ByIndex) -> Integers:
    return np.array([labels[index] for index in summary.index.tolist()])
