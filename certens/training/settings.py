"""The settings of `certens train`. Like `certens.settings`, quick to import."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from certens import targets
from certens.errors import InputError
from certens.settings import check_choices, check_integer, setting
from certens.training.architectures import family

LOSSES = ("gaussian", "consistency", "smoothadv", "macer", "smoothmix")
_AMOUNTS = (
    *("weight_decay", "consistency", "loss_weight", "entropy", "epsilon", "step_size"),
    *("margin", "inverse_temperature", "warm_up"),
)


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Train ResNets under noise into the folder --out. The same command resumes."""

    data: str = setting("", "cifar10, imagenet, a folder of class folders, or an .npz with images and labels")
    out: str = setting("", "the folder for the checkpoints and curve.csv", free=True)
    sigma: float | None = setting(None, "deviation of the noise, for images in [0, 1]")
    noise: str = setting(
        "gaussian", "of the training and its monitor", "gaussian", "uniform", "split", "split-exact"
    )
    members: int = setting(1, "how many models, each from a seed of its own")
    architecture: str | None = setting(
        None,
        "cifar_resnetDEPTH, wrn-DEPTH-WIDTH, preact_resnetDEPTH, or one of torchvision's, alone or followed "
        "by _3x3; else cifar_resnet20, or resnet50 over 128 pixels",
    )
    width: int | None = setting(None, "channels in the first stage of a CIFAR ResNet; else 16")
    init: Sequence[str] | None = setting(None, "a ResNet's checkpoint to start from, or one for each member")
    epochs: int = setting(90, "passes over the data")
    batch_size: int = setting(128, "images in a step, over all processes")
    learning_rate: float = setting(0.1, "at its peak, between a warm-up and a cosine decay")
    weight_decay: float = setting(5e-4, "of SGD")

    loss: str | None = setting(None, "else gaussian, which is cross-entropy under any noise", *LOSSES)
    copies: int | None = setting(None, "noisy copies of an image; else the loss's own, as for those below")
    loss_weight: float | None = setting(None, "weight of the added term of consistency, macer or smoothmix")
    consistency: float | None = setting(None, "short for --loss consistency with this --loss-weight")
    entropy: float | None = setting(None, "weight of the entropy term of consistency")
    epsilon: float | None = setting(None, "l2 radius of the attack of smoothadv")
    steps: int | None = setting(None, "of the attack of smoothadv or smoothmix")
    step_size: float | None = setting(None, "l2 length of a step of smoothmix")
    margin: float | None = setting(None, "of the hinge of macer")
    inverse_temperature: float | None = setting(None, "of the softmax in that hinge")
    warm_up: float | None = setting(
        None, "epochs over which --epsilon or --loss-weight rises from 0; else a tenth, or 0 for consistency"
    )

    augment: str = setting(
        "crop-flip", "random shifts and mirror images", "crop-flip", "crop", "flip", "none"
    )
    normalize: str | None = setting(None, "such as cifar10 or none; else what is usual for the architecture")
    seed: int | None = setting(None, "seed of the weights, the order and the noise; else one is drawn")
    classes: str | None = setting(None, "a file that lists all class folders' names in label order")
    validation: str | None = setting(None, "a source like --data; else images are held out from training")
    validation_size: int | None = setting(None, "images to certify; else 200, or a tenth of a small --data")
    radii: Sequence[float | str] | None = setting(
        None, "of the curve: 0.5 in the noise's own norm, or l1=1.0; else three that suit the noise"
    )
    tolerance: Sequence[float | str] | None = setting(
        None, "also sample an image until more would add less radius: 0.02, or l1=0.05"
    )
    budget: int | None = setting(None, "the most noisy samples to spend on certifying, after each epoch")
    best_by: str | None = setting(
        None, "the column of the curve that picks the best epoch; else the mean of the accuracies"
    )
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
        for name in _AMOUNTS:
            if getattr(self, name) is not None and not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite, and 0 or more, not {getattr(self, name)}.")
        for name, least, most in (
            ("members", 1, 1000),
            ("width", 1, 1024),
            ("epochs", 1, math.inf),
            ("batch_size", 2, math.inf),  # batch norm needs two
            ("copies", 1, 1024),
            ("steps", 1, 1000),
            ("seed", 0, math.inf),
            ("validation_size", 1, math.inf),
            ("budget", 1, math.inf),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        targets.check(self.radii, self.tolerance)
        if self.architecture is not None and family(self.architecture) != "cifar" and self.width:
            raise InputError(f"{self.architecture} has a fixed width. Leave out --width.")
        if self.init is not None:
            self._check_init(self.init)

    def _check_init(self, init: Sequence[str]) -> None:
        if self.architecture or self.width:
            raise InputError(
                "The checkpoint of --init decides the network. Leave out --architecture and --width."
            )
        if isinstance(init, str) or len(init) not in (1, self.members):
            raise InputError(
                f"--init takes a list of one checkpoint, or as many as --members, {self.members}."
            )


@dataclass(frozen=True, kw_only=True)
class TrainSpecification:
    """In `settings` every choice is made, and `data`, `validation` and `init` are hashes: files may move."""

    settings: TrainSettings
    classes: int  # how many
