"""Linear layers as oneDNN's, with their weights laid out and rounded once and not at every call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.engine.copies import is_untouched, private_copy
from certens.engine.forms.scoring import Call, Scoring
from certens.engine.member import Member


def packed(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    network = private_copy(member.network, member.device, torch.float32)
    pack_linear_layers(network, precision, member.classes)
    return Scoring(network, precision, member.classes)


def hidden_linear_layers(network: nn.Module, classes: int) -> list[nn.Linear]:
    """The one that gives the scores stays in float32."""
    layers = [each for each in network.modules() if type(each) is nn.Linear and is_untouched(each)]
    return [layer for layer in layers if layer.out_features not in (1, classes)]


def pack_linear_layers(network: nn.Module, precision: torch.dtype, classes: int) -> None:
    """Each keeps its weight, for code that reads that."""
    for layer in hidden_linear_layers(network, classes):
        vars(layer)["forward"] = _packed_linear(layer.weight, layer.bias, precision)
    for attention in network.modules():
        if type(attention) is nn.MultiheadAttention and is_untouched(attention) and _is_usual(attention):
            vars(attention)["forward"] = _SelfAttention(attention, precision)


def _packed_linear(weight: Tensor, bias: Tensor | None, precision: torch.dtype) -> Call:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(precision))
    return partial(_linear, packed, None if bias is None else bias.to(precision))


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def _is_usual(attention: nn.MultiheadAttention) -> bool:
    has_extra_keys = attention.bias_k is not None or attention.add_zero_attn
    return attention.batch_first and attention.in_proj_weight is not None and not has_extra_keys


class _SelfAttention:
    """torch's attention holds its projections as bare weights. Any call but a plain one goes to it."""

    def __init__(self, attention: nn.MultiheadAttention, precision: torch.dtype) -> None:
        self._forward, self._heads = attention.forward, attention.num_heads
        self._into = _packed_linear(attention.in_proj_weight, attention.in_proj_bias, precision)
        self._out_of = _packed_linear(attention.out_proj.weight, attention.out_proj.bias, precision)

    def __call__(self, *given: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        is_self_attention = len(given) == 3 and given[0] is given[1] is given[2] and given[0].ndim == 3
        is_plain = all(value is None or value is False for value in options.values())
        if not (is_self_attention and is_plain and "need_weights" in options):
            return self._forward(*given, **options)
        query, key, value = self._into(given[0]).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self._out_of(mixed.transpose(1, 2).flatten(2)), None
