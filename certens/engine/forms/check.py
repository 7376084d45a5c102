"""The one check that every form must pass: on full batches, it gives the reference's scores on the probe."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from certens.engine.agreement import TOLERANCE, describe
from certens.engine.devices import is_out_of_memory
from certens.engine.faults import Disagreement
from certens.engine.forms import eager
from certens.engine.forms.scoring import Call
from certens.engine.forms.table import Form
from certens.engine.graphs import Captured
from certens.engine.member import Member
from certens.engine.probe import repeated
from certens.engine.reference import Alone, Reference
from certens.errors import first_line

_MOST_INT8_ERROR = 0.25  # as a share of the largest lead
_MASKED = 100  # times the usual lead over the runner-up


@dataclass(frozen=True)
class Checked:
    """A member in a form that has passed, for batches of one size."""

    form: Form
    built: Call  # as it was before any capture
    call: Call


class Checker:
    """Builds and checks one member's forms at one precision. `refused` keeps the reason for each failure."""

    def __init__(self, member: Member, precision: torch.dtype, *, whole_batches: bool = True) -> None:
        """Without `whole_batches` the member gets parts of them too, so nothing is captured."""
        self.member, self.precision, self._whole_batches = member, precision, whole_batches
        self.denoise = None if member.denoiser is None else eager.denoising(member, precision)
        self.tolerance = max(TOLERANCE[precision], member.reference.tolerance)
        self.refused: dict[str, str] = {}

    @cached_property
    def rows(self) -> Tensor:
        """The probe as a form gets it."""
        return self._denoised(self.member.probe.rows)

    @cached_property
    def _example(self) -> Tensor:
        return self._denoised(self.member.probe.example)

    def passing(self, form: Form, batch: int, built: Call | None = None) -> Checked | None:
        """The form, built unless it is given, if it passes. Only a lack of memory is raised."""
        example = self._example
        with self._attempt(form.name, None):
            built = built or form.build(self.member, self.precision, example)
        if built is None:
            return None
        if self.member.device.type == "cuda" and form.rewrites and self._whole_batches:
            with self._attempt(f"{form.name} in a CUDA graph", built):
                return self._check(Checked(form, built, Captured(built, repeated(example, batch))), batch)
        if form.name != "captured":
            with self._attempt(form.name, built):
                return self._check(Checked(form, built, built), batch)
        return None

    def _denoised(self, noisy: Tensor) -> Tensor:
        return noisy if self.denoise is None else self.denoise(noisy)

    def _check(self, found: Checked, batch: int) -> Checked:
        reference = self.member.reference
        expected = reference.scores
        if self.precision == torch.int8:
            expected = Alone(found.built, self.member.device, reference.alone.copies)(self.rows)
            # Not for soundness, but so that no one spends hours on a classifier that is of no use.
            if not _is_of_use(expected, reference):
                raise Disagreement("its scores stray from the model's by over a quarter of the largest lead")
        # Kernels differ with the size of a batch. For the model as it is, that is left to the audits.
        as_it_is = not found.form.rewrites and self.precision == self.member.probe.rows.dtype
        size = min(len(self.rows), batch) if as_it_is or found.form.name == "single" else batch
        for start in range(0, len(self.rows), size):
            scores = found.call(repeated(self.rows, size, start))
            wanted = scores if reference.draws else repeated(expected, size, start)
            error = reference.scale.error(scores, wanted)
            if error > self.tolerance:
                raise Disagreement(describe(error))
        return found

    @contextmanager
    def _attempt(self, name: str, built: Call | None) -> Iterator[None]:
        """A form may fail in any way on a model that we have never seen."""
        with warnings.catch_warnings(action="ignore"):
            try:
                yield
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # cuDNN has the same words for a workspace that does not fit and a layer that it cannot do.
                if is_out_of_memory(error) and built and self._takes_a_few(built):
                    raise
                self.refused[name] = first_line(error)

    def _takes_a_few(self, built: Call) -> bool:
        with suppress(RuntimeError):
            built(self._example)
            return True
        return False


def _is_of_use(scores: Tensor, reference: Reference) -> bool:
    """Compares the best class's leads, so that neither an offset nor a masked class hides an error."""
    best, top = reference.scores.max(1, keepdim=True)
    leads = best - reference.scores
    usual = leads.kthvalue(2).values.max() + reference.scale.spread
    counted = leads <= _MASKED * usual
    change = (scores.gather(1, top) - scores - leads).abs()
    return bool(change[counted].max() <= _MOST_INT8_ERROR * leads[counted].max())  # a NaN fails too
