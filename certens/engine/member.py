"""One model of a job, examined: its reference, and whether and in what size it can take batches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certens.console import note
from certens.engine.agreement import TOLERANCE
from certens.engine.copies import Moved, unwrapped
from certens.engine.devices import is_out_of_memory
from certens.engine.probe import Probe
from certens.engine.randomness import RowDraws, own_randomness
from certens.engine.reference import Failure, Reference, dependent
from certens.errors import first_line
from certens.maths.noises import Noise
from certens.models import as_scores, split_denoiser

SHARED_DRAW = "it makes a random draw that is not seen to be torch's, with a row for each sample"


@dataclass(frozen=True)
class Member:
    """Forms are made of `network`. They get what `denoiser` makes of a batch, which members may share."""

    reference: Reference
    probe: Probe
    noise: Noise
    denoiser: nn.Module | None
    network: nn.Module
    unbatched: str | None  # why it must take one sample at a time
    largest_activation: int  # numbers, for one sample

    @property
    def device(self) -> torch.device:
        return self.probe.rows.device

    @property
    def classes(self) -> int:
        return self.reference.scores.shape[1]

    @property
    def runs_as_it_is(self) -> bool:
        """No rewrite can be checked against random scores, nor closely against ones that round coarsely.

        A trace drops a model's own autocast, for one, and computes another classifier.
        """
        return self.reference.draws or self.reference.tolerance > TOLERANCE[self.probe.rows.dtype]

    def in_place(self, part: nn.Module, dtype: torch.dtype) -> Moved:
        """The user's own network or denoiser on the job's device, for inputs of this type."""
        as_given = dtype == self.probe.rows.dtype and not self.reference.converted
        return Moved(unwrapped(part), self.device, None if as_given else dtype)


def examine(
    models: Sequence[nn.Module],
    noises: Sequence[Noise],
    examples: Tensor,
    device: torch.device,
    *,
    batched: bool = True,
) -> list[Member]:
    """Refuse models whose votes on different samples are not independent, unless they get no batches.

    `noises` has one for all of them, or one for each.
    """
    probes, home = [Probe.around(examples, noise, device) for noise in noises], examples.device
    members = []
    for j, model in enumerate(models):
        probe, noise = probes[j % len(noises)], noises[j % len(noises)]
        reference = _reference(f"member{j}", model, probe, home)
        model = reference.model
        own = Moved(unwrapped(model), probe.rows.device, probe.rows.dtype if reference.converted else None)
        largest = _Largest(len(probe.rows), probe.rows[0].numel())
        unbatched = _why_unbatched(reference, own, probe.rows, largest) if batched else "it was asked for"
        if reference.draws:
            note(
                f"{reference.name} draws random numbers, or another thread does, so it runs as it is, with "
                "no audit. If it adds the smoothing noise itself, take that out, or it gets that twice."
            )
        denoiser, network = (None, model) if reference.draws or unbatched else split_denoiser(model)
        members.append(Member(reference, probe, noise, denoiser, network, unbatched, largest.numbers))
    return members


def _reference(name: str, model: nn.Module, probe: Probe, home: torch.device) -> Reference:
    """A model that cannot take float64, such as a quantised one, gets the samples as float32."""
    try:
        return Reference.of(name, model, probe, home)
    except Failure as failure:
        if probe.rows.dtype != torch.float64:
            raise
        try:
            found = Reference.of(name, _InFloat32(model), probe, home)
        except Failure:
            raise failure from failure.__cause__
    note(f"{name} takes no float64, so each noisy input is rounded to float32 for it.")
    return found


class _InFloat32(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Any:
        return self.model(batch.float())


def _why_unbatched(
    reference: Reference, model: Callable[[Tensor], Any], rows: Tensor, largest: "_Largest"
) -> str | None:
    def run(batch: Tensor, watch: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Tensor:
        with own_randomness(rows.device, 0), watch():
            return as_scores(model(batch.clone())).clone()

    def differ(found: Tensor, expected: Tensor) -> bool:
        return reference.scale.error(found, expected) > reference.tolerance

    def depends_on_others() -> bool:
        # A row keeps its place, and so its draws. It could be the one that sets a maximum, so we try two.
        return any(differ(run(rows[row].expand_as(rows))[[row]], scores[[row]]) for row in (0, len(rows) - 1))

    try:
        scores = run(rows, lambda: largest)
    except Exception as error:
        if is_out_of_memory(error):
            return None  # a smaller batch may fit, and each form is checked on its own
        return f"it fails on a batch: {first_line(error)}"
    if scores.shape != reference.scores.shape:
        return f"its scores for a batch of {len(rows)} have the shape {tuple(scores.shape)}"
    if not reference.draws:
        if not differ(scores, reference.scores):
            return None
        if depends_on_others():
            raise dependent(reference.name, "a sample's scores change with the others in its batch")
        return "its scores in a batch are not those of one sample alone, as when it rounds its activations"
    for row, extreme in product((0, len(rows) - 1), (torch.amin, torch.amax)):
        with own_randomness(rows.device, 0), RowDraws(rows.device, len(rows), row, extreme) as draws:
            altered = as_scores(model(rows.clone()))
            if not draws.by_rows or differ(altered[[row]], scores[[row]]):
                return SHARED_DRAW
    return "a sample's scores change with the others in its batch" if depends_on_others() else None


class _Largest(TorchFunctionMode):
    """Notes the largest tensor that grows with the batch."""

    def __init__(self, rows: int, numbers: int) -> None:
        super().__init__()
        self.rows, self.numbers = rows, numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and result.shape[0] % self.rows == 0:
            self.numbers = max(self.numbers, result.numel() // self.rows)
        return result
