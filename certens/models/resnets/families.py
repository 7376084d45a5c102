"""The ResNet that a set of tensors belongs to, read from their names and shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import nn

from certens.errors import InputError
from certens.models.normalization import NONE, NORMALIZATIONS, Normalization
from certens.models.resnets.cifar import CifarResNet, Shortcut
from certens.models.resnets.preactivation import PreActivationResNet
from certens.models.weights import State, fill

# A ResNet has one of these, and only one. The second is a WideResNet's.
ANCHORS = ("layer1.0.conv1.weight", "block1.layer.0.conv1.weight")
NEEDS_FACTORY = "For other models, name a factory: package.module:function@FILE."

# Other repositories' names for the parts that torchvision names.
_SYNONYMS = {r"^linear\.": "fc.", r"\.shortcut\.": ".downsample."}
_WIDE_SYNONYMS = {
    r"^block(\d)\.layer\.": r"layer\1.",
    r"\.convShortcut\.": ".downsample.0.",
    r"^bn1\.": "bn.",
}


@dataclass(frozen=True)
class Recognized:
    """Networks with the file's weights, and what is usual in their family.

    There are several `layouts` where parts without weights differ between repositories. A family's only
    layout is named "". `usual_layout` is None if no layout is safe to assume.
    """

    layouts: dict[str, nn.Module]
    architecture: str
    description: str
    channels: int
    normalization: Normalization
    image_size: int = 32
    usual_layout: str | None = ""
    unused: Sequence[str] = ()


def recognize(state: State) -> Recognized:
    """The ResNet that has exactly these tensors. Nothing is initialised at random."""
    wide = ANCHORS[1] in state
    linear_head = "linear.weight" in state and "fc.weight" not in state
    # TRADES builds this copy of the first stage, saves it, and never calls it.
    used = {key: value for key, value in state.items() if not (wide and key.startswith("sub_block1."))}
    renamed = _renamed(used, _WIDE_SYNONYMS if wide else _SYNONYMS)
    try:
        with torch.device("meta"):
            if wide or "bn1.weight" not in renamed:
                found = _pre_activation(renamed, wide)
            elif _blocks(renamed, 4):
                found = _four_stages(renamed, may_pool=not linear_head)
            else:
                found = _three_stages(renamed, linear_head)
        for network in found.layouts.values():
            fill(network.eval(), renamed, assign=True)
    except ValueError as error:
        raise InputError(f"Not a ResNet of a known family. {error}\n{NEEDS_FACTORY}") from None
    for name, value in network.state_dict().items():
        if not all(bound.isfinite() for bound in value.aminmax()):
            raise InputError(f"{name} is not finite: training diverged. Use an earlier checkpoint.")
    return replace(found, unused=["sub_block1"] if len(used) < len(state) else [])


def _three_stages(state: State, linear_head: bool) -> Recognized:
    width, channels, _, _ = _shape(state, "conv1.weight", 4)
    classes, _ = _shape(state, "fc.weight", 2)
    shortcut: Shortcut = "projection" if "layer2.0.downsample.0.weight" in state else "padding"
    network = CifarResNet(6 * _blocks(state, 1) + 2, classes, width, shortcut, channels)
    usual = _for_cifar(classes)
    if linear_head and shortcut == "padding":
        usual = NORMALIZATIONS["imagenet"]  # akamaster trains on CIFAR-10 with ImageNet's constants
    description = f"CIFAR ResNet-{network.depth} of width {width}, {shortcut} shortcuts, {classes} classes"
    return Recognized({"": network}, network.architecture, description, channels, usual)


def _four_stages(state: State, may_pool: bool) -> Recognized:
    from torchvision.models import resnet

    blocks = [_blocks(state, stage) for stage in (1, 2, 3, 4)]
    _, channels, kernel, _ = _shape(state, "conv1.weight", 4)
    classes, _ = _shape(state, "fc.weight", 2)
    width, per_group, _, _ = _shape(state, "layer1.0.conv2.weight", 4)
    groups = max(width // per_group, 1)
    bottleneck = "layer1.0.conv3.weight" in state

    def build(stem: nn.Conv2d, pool: bool) -> nn.Module:
        block = resnet.Bottleneck if bottleneck else resnet.BasicBlock
        network: nn.Module = resnet.ResNet(block, blocks, classes, groups=groups, width_per_group=per_group)
        network.conv1 = stem
        if not pool:
            network.maxpool = nn.Identity()
        return network

    depth = (3 if bottleneck else 2) * sum(blocks) + 2
    if groups > 1:
        name = f"resnext{depth}_{groups}x{per_group}d"
    else:
        name = f"resnet{depth}" if width == 64 else f"wide_resnet{depth}_{width / 64:g}"
    if kernel != 3:
        network = build(nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False), pool=True)
        description = f"torchvision's {name}, {classes} classes"
        return Recognized({"": network}, name, description, channels, NORMALIZATIONS["imagenet"], 224)

    stem = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    layouts = {"no-pool": build(stem, pool=False)}
    if may_pool:
        layouts["pool"] = build(stem, pool=True)
    description = f"{name} with a 3×3 stem, {classes} classes"
    return Recognized(layouts, f"{name}_3x3", description, channels, _for_cifar(classes), usual_layout=None)


def _pre_activation(state: State, wide: bool) -> Recognized:
    stem, channels, _, _ = _shape(state, "conv1.weight", 4)
    classes, _ = _shape(state, "fc.weight", 2)
    stages = range(1, 5 if _blocks(state, 4) else 4)
    blocks = [_blocks(state, stage) for stage in stages]
    widths = [_shape(state, f"layer{stage}.0.conv1.weight", 4)[0] for stage in stages]
    bottleneck = "layer1.0.conv3.weight" in state
    if not wide and "layer2.0.downsample.1.weight" in state:  # a batch norm there is of the ordinary kind
        raise InputError("It lacks bn1.weight.")

    def build(raw_shortcut: bool) -> nn.Module:
        return PreActivationResNet(
            blocks,
            widths,
            channels=channels,
            stem=stem,
            classes=classes,
            bottleneck=bottleneck,
            final_norm="bn.weight" in state,
            bias="fc.bias" in state,
            raw_shortcut=raw_shortcut,
        )

    if wide:
        size = f"{2 * sum(blocks) + 4}-{widths[0] / 16:g}"
        description = f"WideResNet-{size}, {classes} classes"
        return Recognized({"": build(raw_shortcut=False)}, f"wrn-{size}", description, channels, NONE)
    depth = (3 if bottleneck else 2) * sum(blocks) + 2
    return Recognized(
        {"activated-shortcut": build(raw_shortcut=False), "raw-shortcut": build(raw_shortcut=True)},
        f"preact_resnet{depth}",
        f"Pre-activation ResNet-{depth}, {classes} classes",
        channels,
        _for_cifar(classes),
        usual_layout="activated-shortcut",
    )


def _for_cifar(classes: int) -> Normalization:
    return NORMALIZATIONS["cifar100" if classes == 100 else "cifar10"]


def _renamed(state: State, synonyms: dict[str, str]) -> State:
    for theirs, ours in synonyms.items():
        renamed = {re.sub(theirs, ours, key): value for key, value in state.items()}
        if len(renamed) == len(state):  # else the file has both, and `fill` names the one too many
            state = renamed
    return state


def _blocks(state: State, stage: int) -> int:
    return next(block for block in count() if f"layer{stage}.{block}.conv1.weight" not in state)


def _shape(state: State, name: str, dimensions: int) -> torch.Size:
    if name not in state or state[name].ndim != dimensions or not state[name].numel():
        raise InputError(f"It lacks a {name} of {dimensions} dimensions.")
    return state[name].shape
