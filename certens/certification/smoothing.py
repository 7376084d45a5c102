"""The smoothed classifiers that some models and settings define, and sampling them at some inputs."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from certens.certification.noises import choose_noises
from certens.console import note, progress_bar
from certens.data import to_float
from certens.engine.choosing import Request
from certens.engine.devices import choose_device
from certens.engine.engine import Engine
from certens.engine.faults import Caught
from certens.engine.faults import Fault as Fault
from certens.engine.forms import table
from certens.engine.runner import DRAWS
from certens.errors import InputError
from certens.maths import binomial, exact
from certens.maths.arrays import Integers
from certens.maths.noises import SplitExact
from certens.maths.proofs import ABSTAIN
from certens.maths.regimes import top_two
from certens.maths.tally import Tally
from certens.maths.voters import Voters, simplex_weights
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Sampling

_EXAMPLES = 5

Read = Callable[[Sequence[int]], Iterable[Tensor]]  # the inputs at these indices, as often as it is asked
Withdraw = Callable[[Fault], object]


@dataclass(frozen=True)
class Answers:
    """The main classifier's answers at some inputs, and the form in which each member ran."""

    index: Integers
    prediction: Integers
    forms: tuple[str, ...]


class Smoothing:
    """Making one runs no model. `prepare` does, and so does sampling, which need not wait for it."""

    def __init__(
        self, members: Sequence[nn.Module], examples: Tensor, settings: Sampling, engine: Engine | None = None
    ) -> None:
        """The models are examined on `examples`, a few of the inputs. An `engine` of theirs may be reused."""
        self._examples, self._sampling = to_float(examples[:_EXAMPLES]), settings
        self.shape = tuple(examples.shape[1:])
        self.noises = choose_noises(settings, members, self.shape)
        self.seed = secrets.randbits(32) if settings.seed is None else int(settings.seed)
        self.device = choose_device(settings.device, members)
        weights = simplex_weights(settings.weights, len(members)).tolist()
        self.voters = Voters.of(
            weights, settings.consensus, settings.classifiers, one_noise=len(self.noises) == 1
        )
        dtype, precision = _number_format(members, self._examples, settings.precision), settings.precision
        self._passes = self.noises[0].passes if isinstance(self.noises[0], SplitExact) else None
        if self._passes:
            self.seed = 0  # nothing is drawn
            precision = _exact_precision(dtype, precision)
            if "mixture" in self.voters.names:
                exact.whole_weights(weights)
        self._engine = engine or Engine(members)
        self._request = Request(
            self.voters,
            self.noises,
            self.device,
            self.shape,
            dtype,
            precision,
            settings.form and table.named(settings.form).name,
            settings.batch_size,
            settings.compile,
        )

    def prepare(self, count: int, avoid: Sequence[Fault] = ()) -> None:
        """Check the models, and choose their forms for a job of `count` inputs, but none of `avoid`."""
        with self._engine.session(self.device):
            self._prepare(count, avoid)

    @property
    def classes(self) -> int:
        return self._engine.runner.classes

    @property
    def precision(self) -> str:
        return self._engine.runner.precision

    @property
    def refusals(self) -> list[str]:
        return self._engine.runner.refusals

    def scores(self, batch: Tensor) -> list[Tensor | None]:
        """Each model's own scores on the CPU, whatever the form and precision. None for one that draws."""
        references = [checker.member.reference for checker in self._engine.runner.checkers]
        with self._engine.session(self.device):
            return [
                None if each.draws else each.alone(batch.to(self._request.dtype)).cpu() for each in references
            ]

    def predict(
        self,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[Answers], object],
        withdraw: Withdraw,
        *,
        progress: bool = False,
    ) -> None:
        """Hand answers to `keep`, by the test of Cohen et al. 2019, or under split-exact with no need of one.

        `withdraw` is as in `Job.certify`.
        """
        main, alpha = self.voters.names.index(self.voters.main), self._sampling.alpha

        def answer(tallies: list[Tally], forms: tuple[str, ...]) -> None:
            counts = np.stack([tally.counts[main] for tally in tallies])
            clear = True if self._passes else binomial.tie_p_value(*top_two(counts)) <= alpha
            index = np.array([tally.index for tally in tallies])
            keep(Answers(index, np.where(clear, counts.argmax(-1), ABSTAIN), forms))

        plan = Plan(self.noises, self.seed, n0=0, looks=(self._passes or self._sampling.n,))
        self._sample(plan, read, indices, answer, withdraw, progress)

    def answers(self, read: Read, count: int, *, progress: bool = False) -> Integers:
        """What `predict` gives in the end for the first `count` inputs."""
        answers = np.empty(count, np.int64)

        def keep(found: Answers) -> None:
            answers[found.index] = found.prediction

        # A replay overwrites every answer, so there is nothing to withdraw.
        self.predict(read, range(count), keep, lambda fault: None, progress=progress)
        return answers

    def _expected_samples(self) -> int:
        """For each input."""
        return self._passes or self._sampling.n

    def _prepare(self, count: int, avoid: Sequence[Fault] = ()) -> None:
        samples = max(count * self._expected_samples(), 1)
        self._engine.prepare(self._request, self._examples, samples, avoid)
        for j, checker in enumerate(self._engine.runner.checkers):
            if self._passes and checker.member.reference.draws:
                raise _not_exact(j)

    def _sample(
        self,
        plan: Plan,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[list[Tally], tuple[str, ...]], None],
        withdraw: Withdraw,
        progress: bool,
    ) -> None:
        """A replay has the same noise, pilot included, since fresh noise would spend α twice."""
        served = 0
        try:
            while True:
                with self._engine.session(self.device):
                    self._prepare(len(indices))
                    fault = self._pass(plan, read, indices, keep, progress)
                if fault is None:
                    break
                withdraw(fault)
                if self._passes and fault.reason == DRAWS:
                    raise _not_exact(fault.member)
                note(
                    f"An audit caught member{fault.member} in the form {fault.form}: {fault.reason}. "
                    "All that it ran in that form is withdrawn."
                )
                self._engine.distrust(fault)
            served = max(len(indices), 1) * self._expected_samples()
        finally:
            self._engine.end_job(served)

    def _pass(
        self,
        plan: Plan,
        read: Read,
        indices: Sequence[int],
        keep: Callable[[list[Tally], tuple[str, ...]], None],
        progress: bool,
    ) -> Fault | None:
        """Sample every input, or as many as come before an audit fails."""
        engine, done = self._engine, 0
        if progress:
            note("\n".join([f"Sampling on {engine.runner.description}.", *engine.runner.refusals]))
        inputs = ((index, self._checked(index, x)) for index, x in zip(indices, read(indices), strict=True))
        total = len(indices) * (plan.n0 + plan.looks[-1])
        with progress_bar(total=total, disable=not progress, unit=" samples", unit_scale=True) as bar:

            def finished(tallies: list[Tally], forms: tuple[str, ...]) -> None:
                nonlocal done, total
                keep(
                    [exact.completed(each, self.voters) for each in tallies] if self._passes else tallies,
                    forms,
                )
                done += len(tallies)
                total -= sum(plan.looks[-1] - int(tally.counts.sum(-1).max()) for tally in tallies)
                bar.total = total
                bar.set_postfix_str(f"{done}/{len(indices)} inputs", refresh=False)

            try:
                Sampler(engine, self.voters, plan, finished, bar.update).run(inputs)
            except Caught as caught:
                return caught.fault
        return None

    def _checked(self, index: int, x: Tensor) -> Tensor:
        wanted = self._request
        if x.shape != wanted.shape or torch.promote_types(x.dtype, wanted.dtype) != wanted.dtype:
            raise InputError(
                f"Input {index} is {x.dtype} {tuple(x.shape)}, but the first are "
                f"{wanted.dtype} {wanted.shape}. Give all inputs one shape and type."
            )
        x = x.to(wanted.dtype)
        for noise in self.noises:
            if objection := noise.objection(x.cpu().numpy()):
                raise InputError(f"Input {index} {objection}")
        return x


def _number_format(members: Sequence[nn.Module], examples: Tensor, precision: str | None) -> torch.dtype:
    """Of the inputs and the noise: float64 if the inputs, any weights or the precision have it."""
    types = {examples.dtype, *(weight.dtype for member in members for weight in member.parameters())}
    return torch.float64 if torch.float64 in types or precision == "float64" else torch.float32


def _not_exact(member: int) -> InputError:
    return InputError(
        f"member{member} draws random numbers, so its passes prove nothing under split-exact.\n"
        "Make it deterministic, or use the noise split."
    )


def _exact_precision(dtype: torch.dtype, asked: str | None) -> str:
    if asked not in (None, "float32", "float64"):
        raise InputError(
            f"Under split-exact each vote must be the model's own, which {asked} does not ensure.\n"
            "Leave the precision out, or use the noise split."
        )
    return asked or str(dtype).removeprefix("torch.")


def check_predictable(settings: Sampling) -> None:
    if settings.noise != SplitExact.name and settings.n < (
        needed := binomial.fewest_trials(settings.alpha / 2)
    ):
        raise InputError(
            f"n={settings.n} can never predict anything at alpha={settings.alpha}, even with no dissent. "
            f"The smallest n that can is {needed}."
        )
