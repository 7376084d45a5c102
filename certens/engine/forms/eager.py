"""Forms that run the model's own Python code."""

import torch
from torch import Tensor

from certens.engine.copies import private_copy
from certens.engine.faults import Disagreement
from certens.engine.forms.scoring import HALVES, Call, Scoring, storage_dtype
from certens.engine.member import SHARED_DRAW, Member
from certens.engine.randomness import RowDraws
from certens.engine.reference import Alone


def plain(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    """The user's own module on a whole batch."""
    call = _own(member, precision)
    if not member.reference.draws:
        return call

    def watched(batch: Tensor) -> Tensor:
        with RowDraws(batch.device, len(batch)) as draws:
            scores = call(batch)
        if not draws.by_rows:
            raise Disagreement(SHARED_DRAW)
        return scores

    return watched


def single(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    """The user's own module on one sample at a time."""
    return Alone(_own(member, precision), member.device, member.reference.alone.copies)


def channels_last(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    network = private_copy(member.network, member.device, storage_dtype(precision))
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return Scoring(network, precision, member.classes, torch.channels_last)


def denoising(member: Member, precision: torch.dtype) -> Call:
    """The member's denoiser, which runs as it is whatever the form of the network behind it."""
    assert member.denoiser is not None
    dtype = storage_dtype(precision)
    denoiser = member.in_place(member.denoiser, dtype)

    def denoise(batch: Tensor) -> Tensor:
        half = precision if precision in HALVES else None
        with torch.autocast(batch.device.type, half, enabled=half is not None, cache_enabled=False):
            clean: Tensor = denoiser(batch.to(dtype, copy=True))
        return clean.to(dtype)

    return denoise


def _own(member: Member, precision: torch.dtype) -> Call:
    return Scoring(member.in_place(member.network, storage_dtype(precision)), precision, member.classes)
