"""Max pooling on a CPU. torch's own also finds where each maximum was, and takes no bytes at speed."""

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.utils import _pair

from certens.engine.forms.conv import tracing


def without_indices(traced: fx.GraphModule) -> fx.GraphModule:
    """Replace each pool whose windows do not overlap."""
    for node, pool in tracing.layers(traced, nn.MaxPool2d).items():
        window, stride, padding, dilation = geometry(pool)
        if (stride, padding, dilation) == (window, (0, 0), (1, 1)) and min(window) > 1 and is_usual(pool):
            tracing.swap_in(traced, [node], Tiled(window))
    return tracing.finish(traced)


def geometry(pool: nn.MaxPool2d) -> list[tuple[int, int]]:
    return [_pair(each) for each in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)]


def is_usual(pool: nn.MaxPool2d) -> bool:
    return not (pool.return_indices or pool.ceil_mode)


class Tiled(nn.Module):
    """The maximum of each tile: first over its rows, which are long runs of memory, and then its columns."""

    def __init__(self, window: tuple[int, int]) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        for axis, size in zip((-2, -1), self.window, strict=True):
            first, *others = x.unfold(axis, size, size).unbind(-1)
            for other in others:
                first = torch.maximum(first, other)
            x = first
        return x


class OnBytes(nn.Module):
    """Rounding keeps the order of values, so a pool may come after it."""

    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.geometry = geometry(pool)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.max_pool2d(x, *self.geometry, False)
