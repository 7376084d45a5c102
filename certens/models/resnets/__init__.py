"""All that knows ResNets: the networks, and which of them a checkpoint's tensors belong to."""

from certens.models.resnets.cifar import CifarResNet
from certens.models.resnets.loading import load_resnet

__all__ = ["CifarResNet", "load_resnet"]
