"""A fused model's convolutions in 8-bit integers, for an x86 CPU.

The result is another classifier, and it is the one that gets certified. It must not depend on the inputs, or
a perturbed input would meet yet another, so the ranges come from made-up pictures that never change.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from certens.engine.forms.conv import pooling, tracing
from certens.engine.forms.conv.fused import Fused
from certens.maths.noises import Noise

_LARGEST_WEIGHT = 63  # without VNNI, two products are added in 16 bits, and larger weights would saturate
_NUMBERS = 2**19  # in the made-up pictures


@dataclass(frozen=True)
class Grid:
    """The 256 values `step * (byte - zero)`."""

    step: float
    zero: int

    @staticmethod
    def around(values: Tensor) -> "Grid":
        low, high = min(float(values.min()), 0), max(float(values.max()), 1e-20)
        # On a coarse ladder, so that another processor's rounding all but surely leads to the same grid.
        step = 2 ** (math.ceil(4 * math.log2((high - low) / 255)) / 4)
        return Grid(step, round(-low / step))

    def to_bytes(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.uint8 else (x / self.step).add_(self.zero + 0.5).clamp_(0, 255).byte()

    def to_floats(self, x: Tensor) -> Tensor:
        return x.float().sub_(self.zero).mul_(self.step) if x.dtype == torch.uint8 else x


def made_up_pictures(shape: tuple[int, ...], noise: Noise) -> Tensor:
    """Noisy pictures in [0, 1] with structure at every scale, from faint to saturated."""
    channels, *size = shape
    generator = torch.Generator().manual_seed(0)
    count = min(max(_NUMBERS // math.prod(shape), 4), 256)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator, dtype=torch.float32, device="cpu")

    sides = [2**k for k in range(1, max(size).bit_length())]
    fields = [normal(1, side, side) + normal(channels, side, side) / 2 for side in sides]
    picture = sum(functional.interpolate(field, size, mode="bilinear") for field in fields)
    contrast = torch.linspace(0.1, 0.8, count).view(-1, 1, 1, 1) / math.sqrt(max(len(sides), 1))
    return noise.sample((0.5 + contrast * picture).clamp(0, 1), generator)


def quantise(traced: fx.GraphModule, pictures: Tensor) -> fx.GraphModule:
    """Replace each `Fused` layer. Bytes pass between two, also through a pool, and floats elsewhere."""
    fused = tracing.layers(traced, Fused)
    if not fused:
        raise ValueError("the model has no convolution")
    grids = tracing.measure(traced, pictures, lambda x: Grid.around(x) if x.is_floating_point() else None)
    outputs = {node: grids[node] for node in fused if node.users.keys() <= fused.keys()}
    for node, pool in tracing.layers(traced, nn.MaxPool2d).items():
        source = node.all_input_nodes[0]
        between = source in fused and tracing.only_user(source) and node.users.keys() <= fused.keys()
        if between and pooling.is_usual(pool):
            outputs[source] = grids[node]
            call = tracing.swap_in(traced, [node], pooling.OnBytes(pool))
            grids[call] = grids[node]
    for node, layer in fused.items():
        source, addend = node.all_input_nodes[0], node.all_input_nodes[-1]
        quantised = Quantised(layer, grids[source], grids[addend], outputs.get(node))
        traced.add_submodule(str(node.target), quantised)
    return tracing.finish(traced)


class Quantised(nn.Module):
    """A `Fused` layer on these grids. With no grid for its output, it gives floats."""

    def __init__(self, layer: Fused, source: Grid, addend: Grid, output: Grid | None) -> None:
        super().__init__()
        self.source, self.addend, self.output = source, addend, output
        self.overwrites = layer.overwrites
        self.activation = "relu" if layer.rectified else "none"
        weight = layer.weight
        # On several threads, oneDNN's own strided 1×1 kernel mixes up the samples of a narrow layer.
        pointwise = weight.shape[2:] == (1, 1) and layer.padding == (0, 0)
        self.skip = layer.stride if pointwise else (1, 1)
        stride = (1, 1) if pointwise else layer.stride
        geometry = stride, layer.padding, layer.dilation, layer.groups
        steps = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / _LARGEST_WEIGHT
        integers = (weight / steps.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        # Weights that are laid out for another shape may be laid out again at every call.
        shape = self._picked(torch.empty(layer.input_shape, device="meta")).shape
        packed = torch.ops.onednn.qconv_prepack(integers, steps, source.step, source.zero, *geometry, shape)
        self.weights = source.step, source.zero, packed, steps, torch.zeros(len(steps), dtype=torch.int64)
        result = (1.0, 0, torch.float32) if output is None else (output.step, output.zero, None)
        self.rest = layer.bias, *geometry, *result

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        convolve = torch.ops.onednn.qconv2d_pointwise
        x = self.source.to_bytes(self._picked(x)).contiguous(memory_format=torch.channels_last)
        if addend is None:
            return convolve.default(x, *self.weights, *self.rest, self.activation, [], "")
        if self.output is None:
            total, grid = self.addend.to_floats(addend), Grid(1.0, 0)
        else:
            total, grid = self.addend.to_bytes(addend), self.addend
        total = total.to(memory_format=torch.channels_last, copy=total is addend and not self.overwrites)
        after = grid.step, grid.zero, "sum", 1.0, self.activation, (), ""
        return convolve.binary(x, *self.weights, total, *self.rest, *after)

    def _picked(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.skip[0], :: self.skip[1]]
