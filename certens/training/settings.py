"""The settings of `certens train`. Like `certens.settings`, quick to import."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.settings import check_choices, check_integer, setting

TORCHVISION = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("wide_resnet50_2", "wide_resnet101_2", "resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
)
_DEEPEST = 1202  # the deepest of He et al. 2016


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Train ResNets with Gaussian noise into the folder --out. The same command resumes."""

    data: str = setting("", "cifar10, imagenet, a folder of class folders, or an .npz with images and labels")
    out: str = setting("", "the folder for the checkpoints and curve.csv", free=True)
    sigma: float | None = setting(None, "deviation of the noise, for images in [0, 1]")
    members: int = setting(1, "how many models, each from a seed of its own")
    architecture: str | None = setting(
        None, "cifar_resnetDEPTH, or one of torchvision's; else cifar_resnet20, or resnet50 over 128 pixels"
    )
    width: int | None = setting(None, "channels in the first stage of a CIFAR ResNet; else 16")
    epochs: int = setting(90, "passes over the data")
    batch_size: int = setting(128, "images in a step")
    learning_rate: float = setting(0.1, "at its peak, between a warm-up and a cosine decay")
    weight_decay: float = setting(5e-4, "of SGD")
    consistency: float = setting(0.0, "weight of the consistency loss of Jeong and Shin 2020, such as 10")
    entropy: float = setting(0.5, "weight of that loss's entropy term")
    augment: str = setting(
        "crop-flip", "random shifts and mirror images", "crop-flip", "crop", "flip", "none"
    )
    normalize: str | None = setting(None, "such as cifar10 or none; else what is usual for the architecture")
    seed: int | None = setting(None, "seed of the weights, the order and the noise; else one is drawn")
    classes: str | None = setting(None, "a file that lists all class folders' names in label order")
    validation: str | None = setting(None, "a source like --data; else images are held out from training")
    validation_size: int | None = setting(None, "images to certify; else 200, or a tenth of a small --data")
    radii: Sequence[float] | None = setting(None, "l2 radii of the curve; else 0, sigma and twice sigma")
    budget: int | None = setting(None, "the most noisy samples to spend on certifying, after each epoch")
    device: str | None = setting(None, "cpu, cuda or cuda:N; else a GPU if there is one")
    precision: str | None = setting(
        None, "else float32 on a CPU and mixed float16 on a GPU", "float32", "float16", "bfloat16"
    )

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("data", "out", "sigma"):
            if getattr(self, name) in ("", None):
                raise InputError(f"Give --{name}, or set {name} in the file of --config.")
        for name in ("sigma", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be positive and finite, not {getattr(self, name)}.")
        for name in ("weight_decay", "consistency", "entropy"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite, and 0 or more, not {getattr(self, name)}.")
        for name, least, most in (
            ("members", 1, 1000),
            ("width", 1, 1024),
            ("epochs", 1, math.inf),
            ("batch_size", 2, math.inf),  # batch norm needs two
            ("seed", 0, math.inf),
            ("validation_size", 1, math.inf),
            ("budget", 1, math.inf),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        if self.architecture not in (None, *TORCHVISION):
            cifar_depth(str(self.architecture))
        elif self.architecture and self.width:
            raise InputError(f"{self.architecture} has a fixed width. Leave out --width.")


@dataclass(frozen=True, kw_only=True)
class TrainSpecification:
    """In `settings` every choice is made, and `data` and `validation` are hashes, so that files may move."""

    settings: TrainSettings
    classes: int  # how many


def cifar_depth(architecture: str) -> int:
    found = re.fullmatch(r"cifar_resnet(\d{1,4})", architecture)
    if not found or int(found[1]) not in range(8, _DEEPEST + 1, 6):
        raise InputError(
            f"Unknown architecture {architecture!r}. Use cifar_resnet with a depth of 8, 14, 20, ... "
            f"{_DEEPEST}, as in cifar_resnet110,\nor one of {', '.join(TORCHVISION)}."
        )
    return int(found[1])
