"""The members of a job in the forms that won, ready to run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from certens.engine import randomness
from certens.engine.faults import Caught, Disagreement, Fault
from certens.engine.forms.check import Checked, Checker
from certens.maths.noises import SplitExact

DRAWS = "the model draws random numbers on some samples"


@dataclass(frozen=True)
class Runner:
    checkers: tuple[Checker, ...]  # of every member
    entries: Mapping[int, Checked]  # of those that any classifier needs
    batch: int

    @property
    def precision(self) -> str:
        return str(self.checkers[0].precision).removeprefix("torch.")

    @property
    def forms(self) -> tuple[str, ...]:
        """Of each member."""
        return tuple(
            self.entries[j].form.name if j in self.entries else "unused" for j in range(len(self.checkers))
        )

    @property
    def classes(self) -> int:
        return self.checkers[0].member.classes

    @property
    def example(self) -> Tensor:
        """A few noisy inputs, with the shape, the type and the device of all."""
        return self.checkers[0].member.probe.example

    @property
    def description(self) -> str:
        forms = ", ".join(dict.fromkeys(entry.form.name for entry in self.entries.values()))
        return f"{self.example.device}, {self.precision}, batches of {self.batch} ({forms})"

    @property
    def refusals(self) -> list[str]:
        """A line for each form that was tried and failed its check or an audit."""
        return [
            f"member{j} does not run as {form}: {reason}"
            for j, checker in enumerate(self.checkers)
            for form, reason in checker.refused.items()
        ]

    def rows_to_run(self, rows: int) -> int:
        """How many rows of the buffer to run, of which the first `rows` count."""
        forms = [entry.form for entry in self.entries.values()]
        if all(form.name == "single" for form in forms):
            return rows
        if self.example.is_cuda or any(form.one_size for form in forms):
            return self.batch
        return max(rows, min(self.batch, 2))  # some models lose a batch of one

    def scores(self, members: Iterable[int], noisy: Tensor) -> dict[int, Tensor]:
        """(rows, classes) for each of these members. Nothing here waits for the device."""
        denoised: dict[object, Tensor] = {}
        found = {}
        for j in members:
            checker, entry = self.checkers[j], self.entries[j]
            member = checker.member
            is_alone = entry.form.name == "single" and not isinstance(member.noise, SplitExact)
            may_draw = member.reference.draws or is_alone
            try:
                before = None if may_draw else randomness.state(noisy.device)
                if member.denoiser not in denoised:
                    denoised[member.denoiser] = noisy if checker.denoise is None else checker.denoise(noisy)
                found[j] = entry.call(denoised[member.denoiser])
                if not may_draw and randomness.state(noisy.device) != before:
                    raise Disagreement(DRAWS)
            except Disagreement as error:
                raise Caught(Fault(j, entry.form.name, str(error))) from None
        return found
