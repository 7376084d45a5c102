"""Other repositories' ResNets, written from their papers and layouts, and sharing no code with certens."""

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, relu
from torchvision.models import resnet


def conv(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Block(nn.Module):
    """Basic or bottleneck, with the activation after or before the convolutions."""

    def __init__(self, inputs, planes, stride, deep, pre, raw):
        super().__init__()
        self.outputs, self.pre, self.raw = planes * (4 if deep else 1), pre, raw
        shapes = [(inputs, planes, 3, stride), (planes, planes, 3)]
        if deep:
            shapes = [(inputs, planes, 1), (planes, planes, 3, stride), (planes, self.outputs, 1)]
        self.steps = []
        for number, shape in enumerate(shapes, 1):
            self.steps.append((conv(*shape), nn.BatchNorm2d(shape[0 if pre else 1])))
            self.add_module(f"conv{number}", self.steps[-1][0])
            self.add_module(f"bn{number}", self.steps[-1][1])
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.shortcut.append(conv(inputs, self.outputs, 1, stride))
            if not pre:
                self.shortcut.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x):
        out = x
        if self.pre:
            for convolution, norm in self.steps:
                out = convolution(relu(norm(out)))
            return out + self.shortcut(relu(self.bn1(x)) if len(self.shortcut) and not self.raw else x)
        for convolution, norm in self.steps[:-1]:
            out = relu(norm(convolution(out)))
        convolution, norm = self.steps[-1]
        return relu(norm(convolution(out)) + self.shortcut(x))


class FourStages(nn.Module):
    """kuangliu's layout."""

    def __init__(self, blocks, deep=False, pre=False, final=False, raw=False, base=64):
        super().__init__()
        self.conv1 = conv(3, base, 3)
        self.bn1 = None if pre else nn.BatchNorm2d(base)
        inputs = base
        for stage, count in enumerate(blocks):
            layer = nn.Sequential()
            for stride in [2 if stage else 1] + [1] * (count - 1):
                layer.append(Block(inputs, base * 2**stage, stride, deep, pre, raw))
                inputs = layer[-1].outputs
            self.add_module(f"layer{stage + 1}", layer)
        self.bn = nn.BatchNorm2d(inputs) if final else None
        self.linear = nn.Linear(inputs, 10)

    def forward(self, x):
        x = relu(self.bn1(self.conv1(x))) if self.bn1 else self.conv1(x)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.linear(avg_pool2d(relu(self.bn(x)) if self.bn else x, 4).flatten(1))


def small_stem(pool):
    """torchvision's ResNet, as tutorials adapt it to CIFAR."""
    network = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 10)
    network.conv1 = conv(3, 64, 3)
    if not pool:
        network.maxpool = nn.Identity()
    return network


class WideBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs, 3)
        self.convShortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x):
        activated = relu(self.bn1(x))
        out = self.conv2(relu(self.bn2(self.conv1(activated))))
        return torch.add(self.convShortcut(activated) if self.convShortcut else x, out)


class Wide(nn.Module):
    """The layout of TRADES, whose `sub_block1` is never called, and of RobustBench."""

    def __init__(self, depth, factor, spare=False, bias=True):
        super().__init__()

        def group(inputs, outputs, stride):
            rest = [WideBlock(outputs, outputs, 1) for _ in range((depth - 4) // 6 - 1)]
            return nn.ModuleDict({"layer": nn.Sequential(WideBlock(inputs, outputs, stride), *rest)})

        self.conv1 = conv(3, 16, 3)
        self.block1 = group(16, 16 * factor, 1)
        self.sub_block1 = group(16, 16 * factor, 1) if spare else None
        self.block2 = group(16 * factor, 32 * factor, 2)
        self.block3 = group(32 * factor, 64 * factor, 2)
        self.bn1 = nn.BatchNorm2d(64 * factor)
        self.fc = nn.Linear(64 * factor, 10, bias=bias)

    def forward(self, x):
        x = self.block3.layer(self.block2.layer(self.block1.layer(self.conv1(x))))
        return self.fc(avg_pool2d(relu(self.bn1(x)), 8).flatten(1))
