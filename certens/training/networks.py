"""The ResNet that a training starts from: a new one of some family, or a checkpoint's."""

import os

from torch import Tensor, nn

from certens.errors import InputError
from certens.models import CifarResNet, Classifier, load_model
from certens.models.resnets.preactivation import PreActivationResNet
from certens.training.architectures import PRE_ACTIVATION, SMALL_STEM, cifar_depth, family, wide_shape


def new_network(architecture: str, width: int | None, channels: int, classes: int) -> nn.Module:
    """Its weights are drawn from torch's global generator."""
    kind = family(architecture)
    if kind == "cifar":
        return CifarResNet(cifar_depth(architecture), classes, width or 16, channels=channels)
    if kind in ("wide", "pre-activation"):
        return _pre_activation(architecture, channels, classes)
    from torchvision.models import get_model

    network: nn.Module = get_model(architecture.removesuffix(SMALL_STEM), num_classes=classes)
    if kind == "small stem":
        network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    return network


def load_start(path: str, normalize: str | None, images: Tensor) -> Classifier:
    """Only a ResNet's file will do, since what is saved must load again with nothing else at hand."""
    if not os.path.isfile(os.path.expanduser(path)):
        raise InputError(
            f"--init takes a ResNet's checkpoint, and there is no file {path}. "
            "Train any other model in a loop of your own, with certens.losses."
        )
    return load_model(path, normalize=normalize or "auto", images=images)


def classes_of(network: nn.Module) -> int:
    return len(network.get_parameter("fc.weight"))


def with_classes(network: nn.Module, classes: int) -> nn.Module:
    """The network, with a new last layer if its own is for another number of classes."""
    if classes_of(network) != classes:
        network.fc = nn.Linear(network.get_parameter("fc.weight").shape[1], classes)
    return network


def layout_of(network: nn.Module) -> str | None:
    """The `layout` of `load_model`: what a checkpoint must say, because its weights do not."""
    if isinstance(network, PreActivationResNet):
        return "raw-shortcut" if network.get_submodule("layer1.0").raw_shortcut else "activated-shortcut"
    if hasattr(network, "maxpool") and network.get_parameter("conv1.weight").shape[-1] == 3:
        return "no-pool" if isinstance(network.maxpool, nn.Identity) else "pool"
    return None


def _pre_activation(architecture: str, channels: int, classes: int) -> nn.Module:
    if architecture in PRE_ACTIVATION:
        blocks, bottleneck = PRE_ACTIVATION[architecture]
        stem, widths = 64, [64, 128, 256, 512]
    else:
        depth, factor = wide_shape(architecture)
        blocks, bottleneck = [(depth - 4) // 6] * 3, False
        stem, widths = 16, [16 * factor, 32 * factor, 64 * factor]
    network = PreActivationResNet(
        blocks,
        widths,
        channels=channels,
        stem=stem,
        classes=classes,
        bottleneck=bottleneck,
        final_norm=True,
        bias=True,
        raw_shortcut=False,
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network
