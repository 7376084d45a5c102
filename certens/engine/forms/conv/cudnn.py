"""A fused convolution on a GPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.engine.forms.conv.fused import Fused

_ALIGNMENT = 8  # channels of 16 bits: the matrix units take no fewer, and a stem has three


class Cudnn(Fused):
    def __init__(
        self, layer: nn.Conv2d, input_shape: torch.Size, rectified: bool, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, input_shape, rectified, dtype)
        self.added = -layer.in_channels % _ALIGNMENT if layer.groups == 1 and dtype.itemsize == 2 else 0
        self.padded = self._pad(self.weight)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x = self._pad(self.accept(x))
        layer = self.bias, self.stride, self.padding, self.dilation, self.groups
        if not self.rectified:
            return self.finish(torch.ops.aten.conv2d(x, self.padded, *layer), addend)
        if addend is None:
            return torch.ops.aten.cudnn_convolution_relu(x, self.padded, *layer)
        return torch.ops.aten.cudnn_convolution_add_relu(x, self.padded, self.accept(addend), 1, *layer)

    def _pad(self, x: Tensor) -> Tensor:
        return functional.pad(x.permute(0, 2, 3, 1), (0, self.added)).permute(0, 3, 1, 2) if self.added else x
