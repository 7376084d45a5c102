"""The jobs that are timed. Their weights are random: speed does not depend on them."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from benchmarks import textbook
from certens.models import CifarResNet, Classifier

SIGMA = 0.25


@dataclass(frozen=True)
class Case:
    network: str
    inputs: int
    n: int = 100_000
    n0: int = 100
    members: int = 1
    precision: str | None = None

    @property
    def imagenet(self):
        return self.network in ("resnet18", "resnet50", "vit")

    @property
    def default_batch(self):
        return 400 if self.imagenet else textbook.DEFAULT_BATCH  # its authors use 400 on ImageNet

    def build(self, device):
        torch.manual_seed(0)
        members = [Classifier(_network(self.network), "cifar10").to(device) for _ in range(self.members)]
        images = torch.rand(self.inputs, 3, *[224 if self.imagenet else 32] * 2, device=device)
        for member in members:  # running statistics that keep the activations of random weights in range
            torch.optim.swa_utils.update_bn([images[:1] + SIGMA * torch.randn_like(images[[0] * 4])], member)
        return [member.eval() for member in members], images


# Each job takes under a minute on two cores, or ten seconds on a large GPU.
CASES = {
    "resnet20": {"cpu": Case("resnet20", 1), "cuda": Case("resnet20", 250)},
    "resnet110": {"cpu": Case("resnet110", 1, 15_000), "cuda": Case("resnet110", 60)},
    "resnet18": {"cpu": Case("resnet18", 1, 2_500), "cuda": Case("resnet18", 8)},
    "resnet50": {"cpu": Case("resnet50", 1, 1_000), "cuda": Case("resnet50", 3)},
    "vit": {"cpu": Case("vit", 1, 1_000), "cuda": Case("vit", 3)},
    "mlp": {"cpu": Case("mlp", 5), "cuda": Case("mlp", 500)},
    "lenet": {"cpu": Case("lenet", 5), "cuda": Case("lenet", 500)},
    "3-members": {"cpu": Case("resnet20", 1, 20_000, members=3), "cuda": Case("resnet20", 80, members=3)},
    "10-members": {"cpu": Case("resnet20", 1, 6_000, members=10), "cuda": Case("resnet20", 25, members=10)},
    "many-inputs": {"cpu": Case("resnet20", 2_000, 20, 10), "cuda": Case("resnet20", 10_000, 1_000)},
}
for _name in ("resnet20", "resnet50"):
    for _precision in ("bfloat16", "int8"):
        CASES[f"{_name}-{_precision}"] = {
            kind: replace(case, precision=_precision) for kind, case in CASES[_name].items()
        }


def has_precision(device, precision):
    if precision == "bfloat16" and device == "cpu":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return precision != "int8" or device == "cpu"


def _network(name):
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, 1024), nn.GELU(), nn.Linear(1024, 10))
    if name == "lenet":
        first, second = (
            [nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)]
            for inputs, outputs in ((3, 6), (6, 16))
        )
        head = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        return nn.Sequential(*first, *second, nn.Flatten(), *head)
    if name in ("resnet20", "resnet110"):
        return _damped(CifarResNet(int(name.removeprefix("resnet"))), "bn2")
    from torchvision import models

    if name == "vit":  # ViT-Ti/16
        network = models.VisionTransformer(224, 16, num_layers=12, num_heads=3, hidden_dim=192, mlp_dim=768)
        nn.init.normal_(network.heads.head.weight, std=0.05)
        return network
    return _damped(getattr(models, name)(), "bn3" if name == "resnet50" else "bn2")


def _damped(network, last_norm):
    """At full strength, random residual branches amplify rounding far more than trained ones do."""
    for name, layer in network.named_modules():
        if name.startswith("layer") and name.endswith(last_norm):
            nn.init.constant_(layer.weight, 0.2)
    return network
