"""Rewriting a model's convolutions: the batch norm folded in, and the sum and the ReLU after it fused."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from certens.engine.forms.conv import tracing
from certens.engine.forms.conv.cudnn import Cudnn
from certens.engine.forms.conv.fused import Fused
from certens.engine.forms.conv.onednn import Onednn
from certens.engine.forms.conv.pooling import Tiled
from certens.engine.forms.conv.tracing import layer_of, only_user
from certens.engine.forms.conv.winograd import Winograd

_RELUS = (torch.relu, torch.relu_, functional.relu, functional.relu_, "relu", "relu_")
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_SUMS = (operator.add, operator.iadd, torch.add)


def fold(model: nn.Module, dtype: torch.dtype) -> fx.GraphModule:
    """A traced model without the batch norms that follow convolutions. It shares `model`'s other layers."""
    traced = tracing.trace(model)
    norms = tracing.layers(traced, nn.BatchNorm2d)
    for node, convolution in tracing.layers(traced, nn.Conv2d).items():
        norm = only_user(node)
        if norm is not None and norm in norms:
            folded = fuse_conv_bn_eval(convolution, norms[norm])
            tracing.swap_in(traced, [node, norm], folded.to(dtype))
    for convolution in tracing.layers(traced, nn.Conv2d).values():
        convolution.to(memory_format=torch.channels_last)
    output = traced.graph.output_node()
    for node in traced.graph.find_nodes(op="call_method", target="view"):
        # A view cannot flatten channels last. A copy can, and is the same unless something writes to it.
        if not tracing.may_write_between(traced, node, output) and not isinstance(node.args[-1], torch.dtype):
            node.target = "reshape"
    return tracing.finish(traced)


def fuse(
    traced: fx.GraphModule, example: Tensor, dtype: torch.dtype, *, tiles: bool = True
) -> fx.GraphModule:
    """Turn each convolution of a folded model, with the sum and the ReLU after it, into one `Fused` layer.

    `tiles` allows Winograd's, in float32.
    """
    with torch.autocast(example.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        shapes = tracing.measure(traced, example, Tensor.size)
    for node, convolution in tracing.layers(traced, nn.Conv2d).items():
        if convolution.padding_mode != "zeros" or isinstance(convolution.padding, str):
            continue
        chain = [node]
        addend = None
        user = only_user(node)
        if user and user.target in _SUMS and not user.kwargs and len(user.all_input_nodes) == 2:
            (other,) = (source for source in user.all_input_nodes if source is not node)
            # An in-place sum into the other operand may be seen elsewhere, so that one stays as it is.
            into_other = user.target is operator.iadd and user.args[0] is other
            movable = not (into_other or tracing.may_write_between(traced, node, user))
            if movable and shapes.get(other) == shapes[node]:
                chain.append(user)
                addend = other
                user = only_user(user)
        rectified = user is not None and (user.target in _RELUS or type(layer_of(traced, user)) is nn.ReLU)
        if user and rectified:
            chain.append(user)
        shape = shapes[node.all_input_nodes[0]]
        library = _library(convolution, shape, tiles and dtype == torch.float32)
        fused = library(convolution, shape, rectified, dtype)
        call = tracing.swap_in(traced, chain, fused, addend)
        shapes[call] = shapes[node]

    ours = tracing.layers(traced, Fused)
    for node, fused in ours.items():
        for addend in node.all_input_nodes[1:]:
            fused.overwrites = is_spent(addend, node, ours)
            if fused.overwrites and only_user(addend) and not ours[addend].rectified:
                fused.take_bias(ours[addend])
    return tracing.finish(traced)


def _library(layer: nn.Conv2d, shape: torch.Size, tiles: bool) -> type[Fused]:
    if layer.weight.is_cuda:
        return Cudnn
    return Winograd if tiles and Winograd.suits(layer, *shape[2:]) else Onednn


def keep_nans(traced: fx.GraphModule, *, every_layer: bool = False) -> fx.GraphModule:
    """Carry a NaN from another layer to the scores, where it is noticed. A fused ReLU would make it zero."""
    output = traced.graph.output_node()
    fused = tracing.layers(traced, Fused)
    clean: set[fx.Node] = set()
    pools = tracing.layers(traced, nn.MaxPool2d) | tracing.layers(traced, Tiled)
    for node, layer in fused.items():
        clean |= {pool for pool in pools if clean.issuperset(pool.all_input_nodes)}
        doubtful = [value for value in node.all_input_nodes if value not in clean]
        if layer.rectified or every_layer or not doubtful:
            clean.add(node)
            for value in doubtful:
                with traced.graph.inserting_before(node):
                    zeros = traced.graph.call_function(_zero_if_finite, (value,))
                with traced.graph.inserting_before(output):
                    output.args = (traced.graph.call_function(operator.add, (output.args[0], zeros)),)
    return tracing.finish(traced)


def starts_with_arithmetic(traced: fx.GraphModule) -> bool:
    """Whether the batch is read only by operators that make a new tensor, as in a normalisation."""
    batch = next(iter(traced.graph.nodes))
    return all(user.target in ARITHMETIC for user in batch.users)


def _zero_if_finite(images: Tensor) -> Tensor:
    return 0 * images.sum((1, 2, 3), dtype=torch.float32)[:, None]


def is_spent(value: fx.Node, after: fx.Node, ours: dict[fx.Node, nn.Module]) -> bool:
    """Whether no one can hold or read the value after that node. Our layers keep no reference to a tensor."""
    return {value, *value.users} <= ours.keys() and max(value.users) is after
