"""The smoothed classifiers that some models and settings define, and sampling them at some inputs."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from certens.certification.inputs import choose_sigma, probe_batch
from certens.console import note, progress_bar
from certens.errors import InputError
from certens.maths import binomial
from certens.maths.certificates import ABSTAIN
from certens.maths.normal import Integers
from certens.maths.panel import Panel
from certens.maths.regimes import simplex_weights, top_two
from certens.maths.tally import Tally
from certens.sampling.engine import Engine, choose_device
from certens.sampling.isolation import isolated, own_randomness
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Sampling

Read = Callable[[Sequence[int]], Iterable[Tensor]]  # the inputs at these indices, as often as it is asked


@dataclass(frozen=True)
class Fault:
    """An audit found that this member's form does not compute the model. Nothing that it touched counts."""

    member: int
    form: str
    reason: str


Withdraw = Callable[[Fault], object]


@dataclass(frozen=True)
class Answers:
    """The main classifier's answers at some inputs, and the form in which each member ran."""

    index: Integers
    prediction: Integers
    forms: tuple[str, ...]


class Smoothing:
    """Making one runs no model. `prepare` does, and settles `classes` and `precision`."""

    def __init__(self, members: Sequence[nn.Module], examples: Tensor, settings: Sampling) -> None:
        """`examples` are a few of the inputs, on which the models and their forms are checked."""
        self._members, self._examples, self._sampling = members, examples, settings
        self.sigma = choose_sigma(settings.sigma, members)
        self.seed = secrets.randbits(32) if settings.seed is None else int(settings.seed)
        self.device = choose_device(settings.device, members)
        weights = simplex_weights(settings.weights, len(members)).tolist()
        self.panel = Panel.of(weights, settings.consensus, settings.classifiers)

    def prepare(self, count: int, avoid: Sequence[Fault] = ()) -> None:
        """Check the models, and choose their forms for a job of `count` inputs, but none of `avoid`."""
        with isolated(self._members, self.device):
            probe = probe_batch(self._examples, self.sigma, self.device)
            self._engine = Engine(self._members, self.panel, probe, self.sigma, self._sampling)
            self._engine.prepare(max(count, 1) * self._expected_samples())

    @property
    def classes(self) -> int:
        return self._engine.classes

    @property
    def precision(self) -> str:
        return self._engine.precision

    def scores(self, batch: Tensor) -> list[Tensor | None]:
        """Each model's own scores on the CPU, whatever the form and precision. None for one that draws."""
        with isolated(self._members, self.device), own_randomness(self.device, 0):
            return [member(batch.clone()) for member in self._members]

    def predict(
        self,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[Answers], object],
        withdraw: Withdraw,
        *,
        progress: bool = False,
    ) -> None:
        """Hand answers to `keep`, by the test of Cohen et al. 2019. `withdraw` is as in `Job.certify`."""
        main, alpha = self.panel.names.index(self.panel.main), self._sampling.alpha

        def answer(tallies: list[Tally], forms: tuple[str, ...]) -> None:
            counts = np.stack([tally.counts[main] for tally in tallies])
            clear = binomial.tie_p_value(*top_two(counts)) <= alpha
            index = np.array([tally.index for tally in tallies])
            keep(Answers(index, np.where(clear, counts.argmax(-1), ABSTAIN), forms))

        plan = Plan(self.sigma, self.seed, n0=0, looks=(self._sampling.n,))
        self._sample(plan, read, indices, answer, withdraw, progress)

    def _expected_samples(self) -> int:
        """For each input."""
        return self._sampling.n

    def _sample(
        self,
        plan: Plan,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[list[Tally], tuple[str, ...]], None],
        withdraw: Withdraw,
        progress: bool,
    ) -> None:
        if progress:
            note(f"Sampling on {self._engine.description}.")
        total, done = len(indices) * (plan.n0 + plan.looks[-1]), 0
        bar: tqdm
        with (
            isolated(self._members, self.device),
            progress_bar(total=total, disable=not progress, unit=" samples", unit_scale=True) as bar,
        ):
            for tallies in Sampler(self._engine, plan, bar.update).tallies(
                zip(indices, read(indices), strict=True)
            ):
                keep(tallies, tuple(self._engine._forms))
                done += len(tallies)
                bar.total -= sum(plan.looks[-1] - int(tally.counts[0].sum()) for tally in tallies)
                bar.set_postfix_str(f"{done}/{len(indices)} inputs", refresh=False)


def check_predictable(settings: Sampling) -> None:
    if settings.n < (needed := binomial.fewest_trials(settings.alpha / 2)):
        raise InputError(
            f"n={settings.n} can never predict anything at alpha={settings.alpha}, even with no dissent. "
            f"The smallest n that can is {needed}."
        )
