"""Linear layers as oneDNN's, with their weights laid out and rounded once and not at every call."""

from functools import partial

import torch
from torch import Tensor, nn

from certens.engine.copies import private_copy
from certens.engine.forms.scoring import Call, Scoring
from certens.engine.member import Member


def packed(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    network = private_copy(member.network, member.device, torch.float32)
    layers = [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear and layer.out_features not in (1, member.classes)
    ]
    if not layers:
        raise ValueError("the model has no hidden linear layer")
    for layer in layers:  # each keeps its hooks, and its weight for code that reads it
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(precision))
        bias = None if layer.bias is None else layer.bias.to(precision)
        vars(layer)["forward"] = partial(_linear, weight, bias)
    return Scoring(network, precision, member.classes)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")
