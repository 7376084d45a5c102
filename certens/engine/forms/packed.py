"""Linear layers as oneDNN's, with their weights laid out and rounded once and not at every call."""

from functools import partial

import torch
from torch import Tensor, nn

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
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(precision))
        bias = None if layer.bias is None else layer.bias.to(precision)
        vars(layer)["forward"] = partial(_linear, weight, bias)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")
