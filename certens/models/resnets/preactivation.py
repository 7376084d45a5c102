"""Pre-activation ResNets (He et al. 2016), and so WideResNets (Zagoruyko and Komodakis 2016)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class PreActivationResNet(nn.Module):
    """Normalised images to class scores. Stage `i` has `blocks[i]` blocks of `widths[i]` channels.

    Each stage but the first halves the resolution. With `final_norm`, a batch norm and a ReLU precede the
    pooling. A projection reads its block's input after the activation, or with `raw_shortcut` before it.
    """

    def __init__(
        self,
        blocks: Sequence[int],
        widths: Sequence[int],
        *,
        channels: int,
        stem: int,
        classes: int,
        bottleneck: bool,
        final_norm: bool,
        bias: bool,
        raw_shortcut: bool,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, stem, 3, padding=1, bias=False)
        self.stages = [f"layer{number + 1}" for number in range(len(blocks))]
        inputs = stem
        for name, count, width in zip(self.stages, blocks, widths, strict=True):
            stage = nn.Sequential()
            for position in range(count):
                stride = 2 if position == 0 and name != "layer1" else 1
                stage.append(_Block(inputs, width, stride, bottleneck, raw_shortcut))
                inputs = 4 * width if bottleneck else width
            self.add_module(name, stage)
        self.bn = nn.BatchNorm2d(inputs) if final_norm else None
        self.fc = nn.Linear(inputs, classes, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        for name in self.stages:
            x = self.get_submodule(name)(x)
        if self.bn is not None:
            x = functional.relu(self.bn(x))
        return self.fc(x.mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, raw_shortcut: bool) -> None:
        super().__init__()
        outputs = 4 * width if bottleneck else width
        self.bottleneck = bottleneck
        self.raw_shortcut = raw_shortcut
        self.bn1 = nn.BatchNorm2d(inputs)
        if bottleneck:
            self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        else:
            self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride if bottleneck else 1, padding=1, bias=False)
        if bottleneck:
            self.bn3 = nn.BatchNorm2d(width)
            self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.downsample: nn.Module | None = None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        activated = functional.relu(self.bn1(x))
        residual = self.conv2(functional.relu(self.bn2(self.conv1(activated))))
        if self.bottleneck:
            residual = self.conv3(functional.relu(self.bn3(residual)))
        if self.downsample is None:
            return residual + x
        return residual + self.downsample(x if self.raw_shortcut else activated)
