"""Handing a fused model's narrow convolutions to the Triton kernel, a stage of residual blocks at once."""

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor, fx, nn
from torch.nn import functional

from certens.engine.forms.conv import tracing
from certens.engine.forms.conv.folding import ARITHMETIC, is_spent
from certens.engine.forms.conv.fused import Fused
from certens.engine.forms.conv.tracing import only_user
from certens.engine.forms.conv.triton_kernel import convolve, normalise

_LARGEST_IMAGE = 2**15  # numbers. Beyond it a program's images leave the cache.
# By the number of chunks that a unit reads, at most: the warps, the units for each, the chunks in flight,
# and the units for each program. Large weights need many units to repay their trip to shared memory.
TUNING = {6: (4, 16, 6, 512), 9: (4, 16, 9, 512), 18: (8, 16, 6, 512)}


def onto_chip(traced: fx.GraphModule) -> fx.GraphModule:
    """Replace the `Fused` layers that the kernel suits, and compile it for them. Raises if there are none."""
    fused = tracing.layers(traced, Fused)
    left = {node: layer for node, layer in fused.items() if _suits(layer, adds=len(node.args) > 1)}
    if not left:
        raise ValueError("no convolution suits the kernel")
    while left:
        first = next(iter(left))
        chain = _residual_run(traced, first, left)
        addend = first.all_input_nodes[-1] if len(first.args) > 1 else None
        tracing.swap_in(traced, chain, Stage([left.pop(node) for node in chain], addend is not None), addend)

    stages = tracing.layers(traced, Stage)
    for node, stage in stages.items():
        if stage.inputs < 4:
            _take_normalisation(traced, node, stage)
    ours = stages | tracing.layers(traced, Fused)
    for node, stage in stages.items():
        if len(node.all_input_nodes) == len(node.args):  # else one tensor is both the input and the addend
            stage.spent = [is_spent(value, node, ours) for value in node.all_input_nodes]
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        for stage in stages.values():
            stage.compile_kernel()
    return tracing.finish(traced)


def only_reads_its_input(traced: fx.GraphModule) -> bool:
    """Whether nothing sees the batch but `normalise`."""
    batch = next(iter(traced.graph.nodes))
    stages = tracing.layers(traced, Stage)
    return all(user in stages and stages[user].inputs < 4 for user in batch.users)


def _take_normalisation(traced: fx.GraphModule, node: fx.Node, stage: "Stage") -> None:
    """Move arithmetic with a constant for each channel from before the stage into it."""
    while (step := node.all_input_nodes[0]).target in ARITHMETIC and only_user(step) and not step.kwargs:
        source, constant = step.args
        if not (isinstance(source, fx.Node) and isinstance(constant, fx.Node) and constant.op == "get_attr"):
            return
        values = operator.attrgetter(str(constant.target))(traced)
        per_channel = values.shape in ((stage.inputs, 1, 1), (1, stage.inputs, 1, 1))
        if not per_channel or tracing.may_write_between(traced, step, node):
            return
        line = torch.arange(2.0, dtype=torch.float64, device=values.device)[:, None]
        at_zero, at_one = functional.pad(step.target(line, values.flatten()), (0, 4 - stage.inputs))
        stage.shift = stage.shift + stage.scale * at_zero.float()
        stage.scale = stage.scale * (at_one - at_zero).float()
        node.replace_input_with(step, source)
        traced.graph.erase_node(step)


def _suits(layer: Fused, *, adds: bool) -> bool:
    outputs, inputs, taps, _ = layer.weight.shape
    _, _, height, width = layer.input_shape
    stride = layer.stride[0]
    return (
        layer.weight.shape[2:] in ((1, 1), (3, 3))
        and layer.stride in ((1, 1), (2, 2))
        and (layer.padding, layer.dilation, layer.groups) == ((taps // 2,) * 2, (1, 1), 1)
        and inputs in (1, 2, 3, 4, 16, 32, 64)
        and outputs in (16, 32, 64)
        and inputs <= outputs
        and height % stride == width % (2 * stride) == 0
        and height * width * max(inputs, outputs // stride**2) <= _LARGEST_IMAGE
        and (not adds or (inputs == outputs and stride == 1))
    )


def _residual_run(traced: fx.GraphModule, first: fx.Node, layers: dict[fx.Node, Fused]) -> list[fx.Node]:
    """The layer, and the blocks of its shape that follow it or that it begins."""

    def alike(node: fx.Node) -> bool:
        return (
            node in layers
            and layers[node].weight.shape == layers[first].weight.shape
            and layers[node].input_shape == layers[first].input_shape
            and layers[node].stride == (1, 1)
            and layers[node].rectified == layers[first].rectified
        )

    def block(node: fx.Node) -> list[fx.Node]:
        last = only_user(node)
        if last is None or not (alike(node) and alike(last)):
            return []
        is_residual = len(node.args) == 1 and last.args == (node, *node.args)
        return [node, last] if is_residual and not tracing.may_write_between(traced, node, last) else []

    run = [first] if len(first.args) > 1 else block(first)
    while run:
        users = sorted(run[-1].users)
        if len(users) != 2 or block(users[0]) != users:
            break
        run += users
    return run or [first]


class Stage(nn.Module):
    """One convolution, or residual blocks of one shape. With `adds` it starts in the middle of a block."""

    def __init__(self, layers: list[Fused], adds: bool) -> None:
        super().__init__()
        first = layers[0]
        outputs, inputs, taps, _ = first.weight.shape
        _, _, height, width = first.input_shape
        stride = first.stride[0]
        self.inputs = inputs
        self.channels = max(inputs, 4)
        self.output_shape = (height // stride, width // stride, outputs)
        start = 1 if adds else 0  # the kernel's odd layers add
        self.layers = (start, start + len(layers) - 1)
        self.spent = [False, False]  # which of its inputs it may overwrite

        unit = max(outputs, 32)
        lead = 8 * math.ceil(taps // 2 * self.channels / 8)  # windows start on 16 bytes
        packed = [_pack(layer, self.channels, unit, lead) for layer in layers]
        self.weights, self.biases = (torch.stack(parts) for parts in zip(*packed, strict=True))
        self.scale, self.shift = self.biases.new_ones(4), self.biases.new_zeros(4)  # for under four channels
        chunks = self.weights.shape[1]
        warps, units_a_warp, ahead, units = next(TUNING[most] for most in TUNING if chunks <= most)
        self.constants: dict[str, Any] = {
            "HEIGHT": height,
            "ROW": width * self.channels,
            "STRIDE": stride,
            "UNITS": width // stride * outputs // unit,
            "WIDTH": unit,
            "TAPS": taps,
            "CHUNKS": chunks // taps,
            "LEAD": lead,
            "RELU": first.rectified,
            "GROUP": max(units * unit // math.prod(self.output_shape), 1),
            "TILE": warps * units_a_warp,
            "WARPS": warps,
            "AHEAD": min(ahead, chunks),
            "num_warps": warps,
        }

    def compile_kernel(self) -> None:
        arguments = self.weights, self.weights, self.weights, self.biases, 1, *self.layers
        convolve.warmup(*arguments, grid=(1,), **self.constants)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        first, last = self.layers
        source = self._pixels(x, copy=last > first and not self.spent[0])
        if addend is None:
            even, odd = source, source.new_empty(len(x), *self.output_shape)
        else:
            even, odd = self._pixels(addend, copy=not self.spent[1]), source
        programs = triton.cdiv(len(x), self.constants["GROUP"])
        convolve[(programs,)](even, odd, self.weights, self.biases, len(x), first, last, **self.constants)
        return (even if last % 2 else odd).permute(0, 3, 1, 2)

    def _pixels(self, x: Tensor, *, copy: bool) -> Tensor:
        """(images, height, width, channels), contiguous."""
        images, _, height, width = x.shape
        if self.inputs == self.channels:
            return x.permute(0, 2, 3, 1).to(self.weights.dtype, copy=copy).contiguous()
        pixels = self.weights.new_empty(images, height, width, 4)
        area = height * width
        x = x.expand(-1, self.inputs, -1, -1)  # as a normalisation may have done to a grey image
        arguments = x.contiguous(), pixels, self.scale, self.shift, images
        normalise[(triton.cdiv(images * area, 512),)](*arguments, CHANNELS=self.inputs, AREA=area, BLOCK=512)
        return pixels


def _pack(layer: Fused, channels: int, unit: int, lead: int) -> tuple[Tensor, Tensor]:
    """The matrices (chunks, 32, unit) that take each chunk of a window to a unit, and the unit's bias."""
    weight = layer.weight
    outputs, inputs, taps, _ = weight.shape
    pixels = unit // outputs
    stride = layer.stride[0]
    skipped = lead // channels - taps // 2
    window = 32 * math.ceil((skipped + (pixels - 1) * stride + taps) * channels / 32)
    matrix = weight.new_zeros(taps, math.ceil(window / channels), channels, pixels, outputs)
    for pixel in range(pixels):
        start = skipped + pixel * stride
        matrix[:, start : start + taps, :inputs, pixel] = weight.permute(2, 3, 1, 0)
    bias = matrix.new_zeros(outputs) if layer.bias is None else layer.bias
    # The matrix unit gives a thread every fourth pair of numbers, and memory gives it four pairs in a row.
    order = torch.arange(unit, device=matrix.device).view(-1, 4, 4, 2).transpose(1, 2).flatten()
    return matrix.view(-1, 32, unit)[:, order[:32, None], order], bias.float().repeat(pixels)[order]
