"""The names of the ResNets that `certens train` builds. Reading one needs no torch."""

import re
from collections.abc import Sequence

from certens.errors import InputError

TORCHVISION = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("wide_resnet50_2", "wide_resnet101_2", "resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
)
SMALL_STEM = "_3x3"  # after one of torchvision's names: a 3×3 first layer and no max-pool, for small images
# The blocks of each stage, and whether they are bottlenecks.
PRE_ACTIVATION: dict[str, tuple[Sequence[int], bool]] = {
    "preact_resnet18": ((2, 2, 2, 2), False),
    "preact_resnet34": ((3, 4, 6, 3), False),
    "preact_resnet50": ((3, 4, 6, 3), True),
    "preact_resnet101": ((3, 4, 23, 3), True),
    "preact_resnet152": ((3, 8, 36, 3), True),
}
_DEEPEST = 1202  # the deepest of He et al. 2016
_WIDEST = 64


def family(architecture: str) -> str:
    """Refuses a name that is of none."""
    if architecture.removesuffix(SMALL_STEM) in TORCHVISION:
        return "small stem" if architecture.endswith(SMALL_STEM) else "torchvision"
    if architecture in PRE_ACTIVATION:
        return "pre-activation"
    if architecture.startswith("wrn"):
        wide_shape(architecture)
        return "wide"
    cifar_depth(architecture)
    return "cifar"


def cifar_depth(architecture: str) -> int:
    found = re.fullmatch(r"cifar_resnet(\d{1,4})", architecture)
    if not found or int(found[1]) not in range(8, _DEEPEST + 1, 6):
        raise InputError(
            f"Unknown architecture {architecture!r}. Use cifar_resnet with a depth of 8, 14, 20, ... "
            f"{_DEEPEST}, a WideResNet such as wrn-28-10, {', '.join(PRE_ACTIVATION)},\n"
            f"or one of {', '.join(TORCHVISION)}, alone or followed by {SMALL_STEM}."
        )
    return int(found[1])


def wide_shape(architecture: str) -> tuple[int, int]:
    """A WideResNet's depth and its factor of width."""
    found = re.fullmatch(r"wrn-(\d{1,4})-(\d{1,2})", architecture)
    if not found or int(found[1]) not in range(10, _DEEPEST, 6) or not 1 <= int(found[2]) <= _WIDEST:
        raise InputError(
            f"Unknown architecture {architecture!r}. A WideResNet has a depth of 10, 16, 22, ... and a width "
            f"from 1 to {_WIDEST}, as in wrn-28-10."
        )
    return int(found[1]), int(found[2])
