"""Rewriting a traced model's convolutions: batch norm folded in and, on a CPU, the sum and ReLU fused too."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

_RELUS = (torch.relu, torch.relu_, functional.relu, functional.relu_, "relu", "relu_")
_SUMS = (operator.add, operator.iadd, torch.add)


def fold(model: nn.Module, dtype: torch.dtype) -> fx.GraphModule:
    """A traced model without the batch norms that follow convolutions. It shares `model`'s other layers."""
    traced = _trace(model)
    for node, convolution in _convolutions(traced):
        norm = _only_user(node)
        if (
            norm
            and isinstance(layer := _layer(traced, norm), nn.BatchNorm2d)
            and type(layer) is nn.BatchNorm2d
        ):
            folded = fuse_conv_bn_eval(convolution, layer)
            _swap_in(traced, [node, norm], folded.to(dtype=dtype, memory_format=torch.channels_last))  # type: ignore[call-overload]
    return _finish(traced)


def fuse(traced: fx.GraphModule, example: Tensor) -> fx.GraphModule:
    """Turn each convolution of a folded model, with the sum and ReLU after it, into one oneDNN call."""
    shapes = _Shapes(traced)
    shapes.run(example.clone())
    for node, convolution in _convolutions(traced):
        if convolution.padding_mode != "zeros" or isinstance(convolution.padding, str):
            continue
        chain, addend, user = [node], None, _only_user(node)
        if user and user.target in _SUMS and not user.kwargs and len(user.all_input_nodes) == 2:
            (other,) = (source for source in user.all_input_nodes if source is not node)
            # An in-place sum into the other operand may be seen elsewhere, so that one stays as it is.
            if shapes.of.get(other) == shapes.of[node] and (
                user.target is not operator.iadd or user.args[0] is node
            ):
                chain, addend, user = [node, user], other, _only_user(user)
        rectified = user is not None and (user.target in _RELUS or type(_layer(traced, user)) is nn.ReLU)
        if user and rectified:
            chain.append(user)
        fused = _FusedConvolution(convolution, shapes.of[node.all_input_nodes[0]], rectified)
        shapes.of[_swap_in(traced, chain, fused, addend)] = shapes.of[node]

    # A sum is much faster into its addend. That is safe once no one else can still hold or read it.
    ours = {node for node in traced.graph.nodes if isinstance(_layer(traced, node), _FusedConvolution)}
    for node in ours:
        for addend in node.all_input_nodes[1:]:
            if {addend, *addend.users} <= ours and max(addend.users) is node:
                traced.get_submodule(str(node.target)).overwrites = True  # type: ignore[assignment]
    return _finish(traced)


class _FusedConvolution(nn.Module):
    """The operators that torch's compiler emits on a CPU, without the half minute that it takes."""

    def __init__(self, convolution: nn.Conv2d, input_shape: torch.Size, rectified: bool) -> None:
        super().__init__()
        self.geometry = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        weight = convolution.weight.detach().contiguous(memory_format=torch.channels_last)
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, input_shape)
        self.bias = None if convolution.bias is None else convolution.bias.detach()
        self.activation = "relu" if rectified else None
        self.overwrites = False

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        convolve, layer = torch.ops.mkldnn._convolution_pointwise, (self.weight, self.bias, *self.geometry)
        if addend is None:
            return convolve.default(x, *layer, self.activation or "none", [], "")
        after = "add", None, self.activation, (), ""
        if self.overwrites:
            return torch.ops.mkldnn._convolution_pointwise_.binary(addend, x, *layer, *after)
        return convolve.binary(x, addend, *layer, *after)


class _Proxy(fx.Proxy):
    """torch.fx records `x += y` as `x + y`, which hides the change from every other name for `x`."""


def _in_place(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", operation, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Shapes(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.of: dict[fx.Node, torch.Size] = {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, Tensor):
            self.of[n] = result.shape
        return result


def _trace(model: nn.Module) -> fx.GraphModule:
    root = nn.Sequential(model)  # so that the model's own hooks and default arguments are traced too
    return fx.GraphModule(root, _Tracer().trace(root))


def _convolutions(traced: fx.GraphModule) -> list[tuple[fx.Node, nn.Conv2d]]:
    layers = [(node, _layer(traced, node)) for node in traced.graph.nodes]
    return [(node, layer) for node, layer in layers if type(layer) is nn.Conv2d]


def _layer(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """The layer that the node calls, unless a hook could change what that does."""
    if node.op != "call_module":
        return None
    layer = traced.get_submodule(str(node.target))
    return None if layer._forward_hooks or layer._forward_pre_hooks else layer


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _swap_in(
    traced: fx.GraphModule, chain: list[fx.Node], layer: nn.Module, addend: fx.Node | None = None
) -> fx.Node:
    """Replace a chain of nodes by one call of `layer`, made as soon as its inputs exist."""
    name = f"rewritten_{chain[0].name}"
    traced.add_submodule(name, layer)
    with traced.graph.inserting_before(chain[1] if addend is not None and addend > chain[0] else chain[0]):
        call = traced.graph.call_module(name, (*chain[0].all_input_nodes, *([addend] if addend else [])))
    chain[-1].replace_all_uses_with(call)
    for node in reversed(chain):
        traced.graph.erase_node(node)
    return call


def _finish(traced: fx.GraphModule) -> fx.GraphModule:
    traced.recompile()
    return traced.eval()
