"""Faster forms of one member. None is trusted before it agrees with the plain model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.sampling import folding, quantising
from certens.sampling.fast_paths import attempt
from certens.sampling.probe import agrees
from certens.sampling.votes import Member


@dataclass(frozen=True)
class Formed:
    form: str
    module: Member


def forms_for(device: torch.device, dtype: torch.dtype, *, fuse: bool = True) -> tuple[str, ...]:
    """The forms that need no compiler, fastest first."""
    if dtype == torch.int8:
        return ("quantised",)
    fuse &= device.type == "cuda" or dtype == torch.float32
    return (*["fused"] * fuse, "folded", "channels last", "plain" if dtype == torch.float32 else "autocast")


def unsuited(dtype: torch.dtype) -> InputError:
    if dtype == torch.int8:
        return InputError(
            "int8 is for convolutional networks that torch.fx can trace, on images in [0, 1] and an x86 "
            "processor. A model here is not one, or its scores stray or are not repeatable. Use float32."
        )
    name = str(dtype).removeprefix("torch.")
    return InputError(f"A model overflows or gives other scores in {name}. Use float32.")


@dataclass(frozen=True)
class Original:
    """A member as it was given, and its scores on a probe batch with noise of this σ."""

    network: nn.Module
    probe: Tensor
    scores: Tensor
    sigma: float

    def first_that_agrees(self, forms: Sequence[str], dtype: torch.dtype) -> Formed | None:
        convolves = self.probe.ndim == 4 and any(isinstance(m, nn.Conv2d) for m in self.network.modules())
        for form in forms:
            if form == "plain":  # unchecked, as it may have noise of its own
                return Formed(form, Member(self.network))
            if convolves or form == "autocast":
                with attempt(form):
                    member = self._in_form(form, dtype)
                    if agrees(member(self.probe), self.scores, dtype):
                        return Formed(form, member)
        return None

    def confirmed(self, member: Formed, batch: Tensor, dtype: torch.dtype) -> Formed:
        """The member, or a slower form if it fails on a full batch: libraries choose kernels by its size.

        The batch is the probe, over and over.
        """
        if member.form in ("plain", "autocast"):
            return member
        expected, tolerance = self.scores, dtype
        if dtype == torch.int8:  # integers are exact, and their coarseness would hide a mix-up of samples
            expected, tolerance = torch.cat([member.module(row[None]) for row in self.probe]), torch.float32
        with attempt(member.form):
            if agrees(member.module(batch), expected[torch.arange(len(batch)) % len(expected)], tolerance):
                return member
        forms = forms_for(batch.device, dtype)
        if slower := self.first_that_agrees(forms[forms.index(member.form) + 1 :], dtype):
            return self.confirmed(slower, batch, dtype)
        raise unsuited(dtype)

    def _in_form(self, form: str, dtype: torch.dtype) -> Member:
        dtype = dtype if dtype.is_floating_point else torch.float32
        if form in ("autocast", "channels last"):
            return Member(self.network, dtype, channels_last=form != "autocast")
        traced = folding.fold(self.network, dtype)
        if form != "folded":
            traced = folding.fuse(traced, self.probe, dtype)
        if form == "quantised":
            if not agrees(traced(self.probe.clone()), self.scores):
                raise ValueError("the fused model differs, which int8's tolerance might hide")
            pictures = quantising.made_up_pictures(self.probe.shape[1:], self.sigma)
            traced = quantising.quantise(folding.keep_nans(traced, every_layer=True), pictures)
        return Member(folding.keep_nans(traced), dtype, channels_last=True)
