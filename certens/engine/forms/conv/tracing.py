"""A model as a graph of its layers, and the edits that the forms make to it."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from certens.engine.copies import is_untouched

_IN_PLACE = ("iadd", "isub", "imul", "itruediv")


def trace(model: nn.Module) -> fx.GraphModule:
    """The graph shares `model`'s layers."""
    root = nn.Sequential(model)  # so that the model's own hooks and default arguments are traced too
    return fx.GraphModule(root, _Tracer().trace(root))


def measure(traced: fx.GraphModule, batch: Tensor, of: Callable[[Tensor], Any]) -> dict[fx.Node, Any]:
    """A function of every tensor that the graph makes from this batch."""
    found = {}

    class Watcher(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            result = super().run_node(n)
            if isinstance(result, Tensor):
                found[n] = of(result)
            return result

    Watcher(traced).run(batch.clone())
    return found


def layers(traced: fx.GraphModule, kind: type) -> dict[fx.Node, Any]:
    """The calls of layers of this type, in their order. A subclass of torch's may compute anything else."""
    found = {node: layer_of(traced, node) for node in traced.graph.nodes}
    if kind.__module__.startswith("torch."):
        return {node: layer for node, layer in found.items() if type(layer) is kind}
    return {node: layer for node, layer in found.items() if isinstance(layer, kind)}


def layer_of(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """The layer that the node calls, unless a hook or a patch could change what that does."""
    if node.op != "call_module":
        return None
    layer = traced.get_submodule(str(node.target))
    return layer if is_untouched(layer) else None


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def may_write_between(traced: fx.GraphModule, one: fx.Node, other: fx.Node) -> bool:
    """Whether a tensor might be changed in place between two nodes, so that no read may move past them."""
    node, last = sorted((one, other))
    while (node := node.next) is not last:
        if node.op == "call_module":
            layer = layer_of(traced, node)
            writes = layer is None or getattr(layer, "inplace", False)
        else:
            name = str(getattr(node.target, "__name__", node.target))
            by_name = name.endswith("_") or name in (*_IN_PLACE, "setitem")
            writes = by_name or "out" in node.kwargs or node.kwargs.get("inplace")
        if writes:
            return True
    return False


def swap_in(
    traced: fx.GraphModule, chain: list[fx.Node], layer: nn.Module, addend: fx.Node | None = None
) -> fx.Node:
    """Replace a chain of nodes by one call of `layer`, made as soon as its inputs exist."""
    name = f"rewritten_{chain[0].name}"
    traced.add_submodule(name, layer)
    source = chain[0].all_input_nodes[0]
    addend_comes_later = addend is not None and addend > chain[0]
    with traced.graph.inserting_before(chain[1] if addend_comes_later else chain[0]):
        call = traced.graph.call_module(name, (source,) if addend is None else (source, addend))
    chain[-1].replace_all_uses_with(call)
    for node in reversed(chain):
        traced.graph.erase_node(node)
    return call


def finish(traced: fx.GraphModule) -> fx.GraphModule:
    traced.recompile()
    return traced


class _Proxy(fx.Proxy):
    """torch.fx records `x += y` as `x + y`, which hides the change from every other name for `x`."""


def _in_place(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", operation, (self, other), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)
