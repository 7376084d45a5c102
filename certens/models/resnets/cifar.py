"""The CIFAR ResNets of He et al. (2016), with the parameter names of the reference checkpoints."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from certens.errors import InputError

Shortcut = Literal["projection", "padding"]


class CifarResNet(nn.Module):
    """Normalised images (batch, channels, any height, any width) to class scores (batch, classes).

    Three stages of `(depth - 2) / 6` blocks have `width`, twice and four times `width` channels. Between
    stages the shortcut is a 1×1 convolution (`projection`), or every second pixel with zeros for the new
    channels (`padding`).
    """

    def __init__(
        self,
        depth: int = 20,
        classes: int = 10,
        width: int = 16,
        shortcut: Shortcut = "projection",
        channels: int = 3,
    ) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise InputError(f"A CIFAR ResNet has depth 6k + 2 (8, 14, 20, 32, 56, 110, ...), not {depth}.")
        if shortcut not in ("projection", "padding"):
            raise InputError(f"The shortcut is 'projection' or 'padding', not {shortcut!r}.")
        if min(classes, width, channels) < 1:
            raise InputError(f"classes, width and channels must be positive: got {classes, width, channels}.")
        self.depth, self.width, self.shortcut = depth, width, shortcut

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            widths = [inputs] + [outputs] * (depth // 6 - 1)
            return nn.Sequential(*(_Block(each, outputs, shortcut) for each in widths))

        self.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = stage(width, width)
        self.layer2 = stage(width, 2 * width)
        self.layer3 = stage(2 * width, 4 * width)
        self.fc = nn.Linear(4 * width, classes)
        for module in self.modules():
            # A network built on the meta device is about to be given its weights.
            if isinstance(module, nn.Conv2d) and not module.weight.is_meta:
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    @property
    def architecture(self) -> str:
        """The reference program's name for this network."""
        return f"cifar_resnet{self.depth}"

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.fc(x.mean((2, 3)))


class _Block(nn.Module):
    """A basic block, which halves the resolution wherever it widens."""

    def __init__(self, inputs: int, outputs: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=outputs // inputs, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module | None
        if inputs == outputs:
            self.downsample = None
        elif shortcut == "padding":
            self.downsample = _PaddingShortcut(outputs - inputs)
        else:
            projection = nn.Conv2d(inputs, outputs, 1, stride=2, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        return functional.relu(residual + (x if self.downsample is None else self.downsample(x)))


class _PaddingShortcut(nn.Module):
    def __init__(self, added: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, added // 2, added - added // 2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[:, :, ::2, ::2], self.padding)
