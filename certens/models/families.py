"""The architecture that a set of tensors belongs to, read from their names and shapes."""

from dataclasses import dataclass
from itertools import count

import torch
from torch import nn

from certens.errors import InputError
from certens.models.classifier import NORMALIZATIONS, Normalization
from certens.models.resnet import CifarResNet, Shortcut
from certens.models.weights import State, fill

ANCHOR = "layer1.0.conv1.weight"  # every ResNet has one, and only one
NEEDS_FACTORY = "For other models, name a factory: package.module:function@FILE."


@dataclass(frozen=True)
class Recognized:
    """A network with its weights, and what is usual in its family."""

    network: nn.Module
    architecture: str
    description: str
    channels: int
    normalization: Normalization
    image_size: int


def recognize(state: State) -> Recognized:
    """The CIFAR or torchvision ResNet that has exactly these tensors. Nothing is initialised at random."""
    akamaster = "linear.weight" in state and "fc.weight" not in state
    if akamaster:
        state = {f"fc{key[6:]}" if key.startswith("linear.") else key: value for key, value in state.items()}
    try:
        with torch.device("meta"):
            found = _torchvision(state) if _blocks(state, 4) else _cifar(state, akamaster)
        fill(found.network, state, assign=True)
    except ValueError as error:
        raise InputError(f"Not a CIFAR or torchvision ResNet. {error}\n{NEEDS_FACTORY}") from None
    for name, value in found.network.state_dict().items():
        if not all(bound.isfinite() for bound in value.aminmax()):
            raise InputError(f"{name} is not finite: training diverged. Use an earlier checkpoint.")
    return found


def _cifar(state: State, akamaster: bool) -> Recognized:
    width, channels, _, _ = _shape(state, "conv1.weight", 4)
    classes, _ = _shape(state, "fc.weight", 2)
    shortcut: Shortcut = "projection" if "layer2.0.downsample.0.weight" in state else "padding"
    network = CifarResNet(6 * _blocks(state, 1) + 2, classes, width, shortcut, channels)
    usual = "cifar100" if classes == 100 else "cifar10"
    if akamaster and shortcut == "padding":
        usual = "imagenet"  # that family trains on CIFAR-10 with ImageNet's constants
    description = f"CIFAR ResNet-{network.depth} of width {width}, {shortcut} shortcuts, {classes} classes"
    return Recognized(network, network.architecture, description, channels, NORMALIZATIONS[usual], 32)


def _torchvision(state: State) -> Recognized:
    from torchvision.models import resnet

    blocks = [_blocks(state, stage) for stage in (1, 2, 3, 4)]
    classes, _ = _shape(state, "fc.weight", 2)
    width, per_group, _, _ = _shape(state, "layer1.0.conv2.weight", 4)
    groups = width // per_group
    bottleneck = "layer1.0.conv3.weight" in state
    block = resnet.Bottleneck if bottleneck else resnet.BasicBlock
    network = resnet.ResNet(block, blocks, classes, groups=max(groups, 1), width_per_group=per_group)

    depth = (3 if bottleneck else 2) * sum(blocks) + 2
    if groups > 1:
        name = f"resnext{depth}_{groups}x{per_group}d"
    else:
        name = f"resnet{depth}" if width == 64 else f"wide_resnet{depth}_{width / 64:g}"
    description = f"torchvision's {name}, {classes} classes"
    return Recognized(network, name, description, 3, NORMALIZATIONS["imagenet"], 224)


def _blocks(state: State, stage: int) -> int:
    return next(block for block in count() if f"layer{stage}.{block}.conv1.weight" not in state)


def _shape(state: State, name: str, dimensions: int) -> torch.Size:
    if name not in state or state[name].ndim != dimensions or not state[name].numel():
        raise InputError(f"It lacks a {name} of {dimensions} dimensions.")
    return state[name].shape
