"""A convolution with the sum and the ReLU after it, in as few passes over memory as the device allows."""

import torch
from torch import Tensor, nn

from certens.sampling.winograd import Winograd


class Fused(nn.Module):
    """`relu(convolution(x) + addend)`, or a part of it, as one call of oneDNN or cuDNN.

    On a CPU these are the operators that torch's compiler emits, without the half minute that it takes.
    """

    def __init__(
        self, layer: nn.Conv2d, input_shape: torch.Size, rectified: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.padding, self.stride, self.dilation = layer.padding, layer.stride, layer.dilation
        self.groups, self.input_shape, self.rectified = layer.groups, input_shape, rectified
        self.weight = layer.weight.detach().to(dtype).contiguous(memory_format=torch.channels_last)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.overwrites = False  # a sum is much faster into its addend
        self.winograd = None
        if self.weight.is_cpu and dtype == torch.float32 and Winograd.suits(layer, *input_shape[2:]):
            self.winograd = Winograd(self.weight, *input_shape[2:])
        elif self.weight.is_cpu:
            geometry = self.padding, self.stride, self.dilation, self.groups
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, input_shape)

    def take_bias(self, shortcut: "Fused") -> None:
        """Add the shortcut's bias here, as cuDNN would spend a pass over the memory on it."""
        if self.bias is not None and shortcut.bias is not None:
            self.bias, shortcut.bias = self.bias + shortcut.bias, None

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x, addend = x.to(self.weight.dtype), None if addend is None else addend.to(self.weight.dtype)
        if self.winograd is not None:
            return self._finish(self.winograd(x, self.bias), addend)
        return self._cudnn(x, addend) if x.is_cuda else self._onednn(x, addend)

    def _finish(self, total: Tensor, addend: Tensor | None) -> Tensor:
        total = total if addend is None else total.add_(addend)
        return total.relu_() if self.rectified else total

    def _cudnn(self, x: Tensor, addend: Tensor | None) -> Tensor:
        layer = self.bias, self.stride, self.padding, self.dilation, self.groups
        if not self.rectified:
            return self._finish(torch.ops.aten.conv2d(x, self.weight, *layer), addend)
        if addend is None:
            return torch.ops.aten.cudnn_convolution_relu(x, self.weight, *layer)
        return torch.ops.aten.cudnn_convolution_add_relu(x, self.weight, addend, 1, *layer)

    def _onednn(self, x: Tensor, addend: Tensor | None) -> Tensor:
        layer = self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
        convolve, activation = torch.ops.mkldnn._convolution_pointwise, "relu" if self.rectified else None
        if addend is None:
            return convolve.default(x, *layer, activation or "none", [], "")
        after = "add", None, activation, (), ""
        if self.overwrites:
            return torch.ops.mkldnn._convolution_pointwise_.binary(addend, x, *layer, *after)
        return convolve.binary(x, addend, *layer, *after)
