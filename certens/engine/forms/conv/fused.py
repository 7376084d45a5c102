"""A convolution with the sum and the ReLU after it, in as few passes over memory as the device allows."""

import torch
from torch import Tensor, nn


class Fused(nn.Module):
    """`relu(convolution(x) + addend)`, or a part of it. Each library has a subclass."""

    def __init__(
        self, layer: nn.Conv2d, input_shape: torch.Size, rectified: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.padding, self.stride, self.dilation = layer.padding, layer.stride, layer.dilation
        self.groups, self.input_shape, self.rectified = layer.groups, input_shape, rectified
        self.weight = layer.weight.detach().to(dtype).contiguous(memory_format=torch.channels_last)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.overwrites = False  # a sum is much faster into its addend

    def take_bias(self, shortcut: "Fused") -> None:
        """Add the shortcut's bias here, as cuDNN would spend a pass over the memory on it."""
        if self.bias is not None and shortcut.bias is not None:
            self.bias, shortcut.bias = self.bias + shortcut.bias, None

    def accept(self, x: Tensor) -> Tensor:
        """Only a network's first layer is likely to get another layout or type."""
        return x.to(self.weight.dtype, memory_format=torch.channels_last)

    def finish(self, total: Tensor, addend: Tensor | None) -> Tensor:
        """The sum and the ReLU as passes of their own."""
        total = total if addend is None else total.add_(addend)
        return total.relu_() if self.rectified else total
