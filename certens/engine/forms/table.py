"""Every form. A new one is a function that builds it, and a row here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certens.engine.forms import compiled, eager, packed
from certens.engine.forms.conv import builders
from certens.engine.forms.scoring import HALVES, Call
from certens.engine.member import Member
from certens.errors import InputError


@dataclass(frozen=True)
class Form:
    name: str
    applies: Callable[[Member, torch.dtype], bool]  # at this precision
    build: Callable[[Member, torch.dtype, Tensor], Call]  # from an example batch; it may raise anything
    rewrites: bool = True  # so it is captured on a GPU, and is no place to fall back on
    one_size: bool = False  # it prepares anew for each size of batch
    build_seconds: float = 0  # roughly, where that is long enough to decide whether a race tries it
    races: bool = True  # if not, it runs only when it is named or nothing else can


def _floats(member: Member, precision: torch.dtype) -> bool:
    return precision != torch.int8


def _convolves(member: Member, precision: torch.dtype) -> bool:
    return _floats(member, precision) and _has_convolutions(member)


def _has_convolutions(member: Member) -> bool:
    return member.probe.rows.ndim == 4 and any(isinstance(m, nn.Conv2d) for m in member.network.modules())


def _onednn(member: Member, precision: torch.dtype) -> bool:
    if member.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if precision == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return precision == torch.float32


def _fuses(member: Member, precision: torch.dtype) -> bool:
    cudnn = member.device.type == "cuda" and precision in (torch.float32, *HALVES)
    return _has_convolutions(member) and (cudnn or _onednn(member, precision))


def _packs(member: Member, precision: torch.dtype) -> bool:
    return _onednn(member, precision) and bool(packed.hidden_linear_layers(member.network, member.classes))


def _quantises(member: Member, precision: torch.dtype) -> bool:
    return precision == torch.int8 and _fuses(member, torch.float32) and member.device.type == "cpu"


def _on_a_gpu(member: Member, precision: torch.dtype) -> bool:
    return member.device.type == "cuda"


def _suits_triton(member: Member, precision: torch.dtype) -> bool:
    return _on_a_gpu(member, precision) and precision in HALVES and _has_convolutions(member)


# A job that is too short for a race takes the first that passes its check.
FORMS = (
    Form("quantised", _quantises, builders.quantised, one_size=True),
    Form("fused", _fuses, builders.fused),
    Form("folded", _convolves, builders.folded),
    Form("channels-last", _convolves, eager.channels_last),
    Form("captured", _on_a_gpu, eager.plain),
    Form("plain", _floats, eager.plain, rewrites=False),
    Form("packed", _packs, packed.packed),
    Form("compiled", _floats, compiled.compiled, one_size=True, build_seconds=20),
    Form("triton", _suits_triton, builders.triton, build_seconds=5, races=False),  # it has not run on a GPU
    Form("single", _floats, eager.single, rewrites=False, races=False),
)


def named(name: str) -> Form:
    for form in FORMS:
        if form.name == name:
            return form
    raise InputError(f"Unknown form {name!r}. Use one of {', '.join(form.name for form in FORMS)}.")
