"""One certification from its settings to a stream of solved inputs. Every interface goes through it."""

import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from certens.certification.inputs import choose_sigma, probe_batch
from certens.console import note, redraw_seconds
from certens.errors import InputError
from certens.maths import stopping
from certens.maths.bounds import Method
from certens.maths.certificates import solve
from certens.maths.normal import Integers
from certens.maths.panel import Panel
from certens.maths.proofs import Certificates
from certens.maths.regimes import simplex_weights
from certens.maths.tally import Features, Summary, Tally, means, summarise
from certens.maths.threats import resolve
from certens.sampling.engine import Engine, choose_device
from certens.sampling.isolation import isolated
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Sampling, Settings

_MOMENT_BYTES = 2**32
_EARLY_SAVING = 15  # about what stopping early saves, when guessing how long a job is


@dataclass(frozen=True)
class Outcome:
    """Some inputs, solved. `gradient` is (inputs, classifiers, ...): that of the top class's probability."""

    summary: Summary
    certificates: Certificates
    gradient: NDArray[np.float32] | None = None


class Smoothing:
    """The smoothed classifiers that some models and settings define. Making one runs no model."""

    def __init__(self, members: Sequence[nn.Module], examples: Tensor, settings: Sampling) -> None:
        """`examples` are a few of the inputs, on which the models and the fast paths are checked."""
        self._members, self._examples, self._sampling = members, examples, settings
        self.sigma = choose_sigma(settings.sigma, members)
        self.seed = secrets.randbits(32) if settings.seed is None else int(settings.seed)
        self.device = choose_device(settings.device, members)
        weights = simplex_weights(settings.weights, len(members)).tolist()
        self.panel = Panel.of(weights, settings.consensus, settings.classifiers)

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """Copies of the models as they are now, checked and ready. Sample only inside this block."""
        with isolated(self._members, self.device):
            probe = probe_batch(self._examples, self.sigma, self.device)
            yield Engine(self._members, self.panel, probe, self.sigma, self._sampling)


class Job(Smoothing):
    def __init__(self, members: Sequence[nn.Module], examples: Tensor, settings: Settings) -> None:
        super().__init__(members, examples, settings)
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

    def outcomes(
        self,
        engine: Engine,
        inputs: Iterable[tuple[int, Tensor]],
        count: int,
        *,
        labels: dict[int, int] | None = None,
        gradients: bool = False,
        progress: bool = False,
    ) -> Iterator[Outcome]:
        """Sample and solve `count` pairs of an index and a float32 input. They may finish out of order."""
        n0, method = self.settings.n0, self.method
        if self.settings.drop_wrong and labels is None:
            raise InputError("drop_wrong needs to know which predictions are wrong. Give labels too.")
        finished = partial(self._finished, labels if self.settings.drop_wrong else None)
        plan = Plan(
            self.sigma, self.seed, n0, method.schedule.looks, method.order > 0, self._features, finished
        )
        engine.prepare(count * (n0 + method.n // (_EARLY_SAVING if self.settings.stops_early else 1)))
        with progress_bar(engine, count * (n0 + method.n), progress) as bar:
            done = spared = 0
            for tallies in Sampler(engine, plan, bar.update).tallies(inputs):
                summary = Summary.join([summarise(tally, self.balls, self._features) for tally in tallies])
                gradient = (
                    np.stack([self._gradient(t) for t in tallies]) if gradients and method.order else None
                )
                yield Outcome(summary, solve(summary, method), gradient)
                done += len(tallies)
                spared += int((method.n - summary.samples).sum())
                bar.total = count * (n0 + method.n) - spared
                bar.set_postfix_str(f"{done}/{count} inputs", refresh=False)

    def _finished(self, labels: dict[int, int] | None, tallies: list[Tally]) -> NDArray[np.bool_]:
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


def labels_of(summary: Summary, labels: dict[int, int]) -> Integers:
    return np.array([labels[index] for index in summary.index.tolist()])


def progress_bar(engine: Engine, samples: int, shown: bool) -> tqdm:
    if shown:
        note(f"Sampling on {engine.description}.")
    return tqdm(
        total=samples,
        disable=not shown,
        unit=" samples",
        unit_scale=True,
        mininterval=redraw_seconds(),
        smoothing=0.05,
    )
