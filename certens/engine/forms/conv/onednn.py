"""A fused convolution on a CPU, by the operators that torch's compiler emits, without its half minute."""

import torch
from torch import Tensor, nn

from certens.engine.forms.conv.fused import Fused


class Onednn(Fused):
    def __init__(
        self, layer: nn.Conv2d, input_shape: torch.Size, rectified: bool, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, input_shape, rectified, dtype)
        self.geometry = self.padding, self.stride, self.dilation, self.groups
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, input_shape)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x = self.accept(x)
        layer = self.packed, self.bias, *self.geometry
        convolve = torch.ops.mkldnn._convolution_pointwise
        activation = "relu" if self.rectified else None
        if addend is None:
            return convolve.default(x, *layer, activation or "none", [], "")
        addend = self.accept(addend)
        after = "add", None, activation, (), ""
        if self.overwrites:
            return torch.ops.mkldnn._convolution_pointwise_.binary(addend, x, *layer, *after)
        return convolve.binary(x, addend, *layer, *after)
