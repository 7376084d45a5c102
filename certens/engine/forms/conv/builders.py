"""The forms of a convolutional network. Each goes one step further than the last.

They call a trace's `forward`, since a call of the module would print the traceback of any error.
"""

import torch
from torch import Tensor, fx

from certens.engine.agreement import TOLERANCE
from certens.engine.copies import private_copy
from certens.engine.forms.conv import folding, int8, pooling
from certens.engine.forms.packed import pack_linear_layers
from certens.engine.forms.scoring import Call, Scoring, storage_dtype
from certens.engine.member import Member


def folded(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    return Scoring(_folded(member, precision).forward, precision, member.classes, torch.channels_last)


def fused(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    traced = _fused(member, precision, example)
    if member.device.type == "cpu":
        pack_linear_layers(pooling.without_indices(traced), precision, member.classes)
    return _scoring(folding.keep_nans(traced), member, precision)


def quantised(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    traced = folding.fuse(_folded(member, torch.float32), example.float(), torch.float32, tiles=False)
    reference = member.reference
    if member.denoiser is None:
        scores = _scoring(traced, member, torch.float32)(member.probe.rows)
        if reference.scale.error(scores, reference.scores) > max(reference.tolerance, TOLERANCE[precision]):
            raise ValueError("the traced model differs in float32, which int8's tolerance might hide")
    pictures = int8.made_up_pictures(example.shape[1:], member.noise)
    return _scoring(int8.quantise(folding.keep_nans(traced, every_layer=True), pictures), member, precision)


def triton(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    from certens.engine.forms.conv import triton_stages  # torch brings Triton along only on Linux

    traced = triton_stages.onto_chip(_fused(member, precision, example))
    only_reads = triton_stages.only_reads_its_input(traced)
    return _scoring(folding.keep_nans(traced), member, precision, only_reads)


def _folded(member: Member, precision: torch.dtype) -> fx.GraphModule:
    return folding.fold(private_copy(member.network, member.device, storage_dtype(precision)), precision)


def _fused(member: Member, precision: torch.dtype, example: Tensor) -> fx.GraphModule:
    return folding.fuse(_folded(member, precision), example.to(torch.float32), precision)


def _scoring(
    traced: fx.GraphModule, member: Member, precision: torch.dtype, only_reads: bool = False
) -> Call:
    """With channels first until the first convolution, as arithmetic on three interleaved ones is slow."""
    only_reads = only_reads or folding.starts_with_arithmetic(traced)
    return Scoring(traced.forward, precision, member.classes, only_reads=only_reads)
