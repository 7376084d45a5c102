"""What a checkpoint says of the noise and the normalisation that its network was trained with."""

import argparse
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certens.errors import InputError
from certens.models.normalization import NONE, OF_DATA_SETS, Normalization

_MEAN = re.compile(r"(.*[._])?(means?|mu)")
_STD = re.compile(r"(.*[._])?(stds?|sds?|sigma)")
_OF_SETTINGS = re.compile(r"args|cfg|config|hparams|hyper_parameters|opts?|normali[sz](e|ation)|data|meta")
_PREFIXES = ("", "data_", "dataset_", "image_", "img_", "input_", "norm_", "normalize_", "pixel_")
_ASK = "Give the one that it was trained with, by --normalize."


def recorded_sigma(checkpoint: Mapping[str, Any]) -> float | None:
    sigma = checkpoint.get("sigma")
    return float(sigma) if isinstance(sigma, int | float) and math.isfinite(sigma) and sigma >= 0 else None


def recorded_normalization(checkpoint: Mapping[str, Any]) -> Normalization | None:
    """The one that `save_checkpoint` wrote."""
    record = checkpoint.get("normalization")
    if not isinstance(record, dict) or record.keys() != {"name", "mean", "std"}:
        return None
    try:
        return Normalization(**record)
    except (TypeError, ValueError):
        raise InputError(f"The normalisation that it records is damaged. {_ASK}") from None


def listed_normalization(checkpoint: Mapping[str, Any]) -> Normalization | None:
    """Entries such as `mean` and `std`, beside the weights or among a training script's settings."""
    holders = [checkpoint, *(value for key, value in checkpoint.items() if _OF_SETTINGS.fullmatch(str(key)))]
    found = set()
    for holder in holders:
        entries = vars(holder) if isinstance(holder, argparse.Namespace) else holder
        # Among a state dict's tensors, they are the buffers of a layer.
        if not isinstance(entries, Mapping) or any(str(key).endswith(".weight") for key in entries):
            continue
        for prefix in _PREFIXES:
            mean, std = entries.get(f"{prefix}mean"), entries.get(f"{prefix}std")
            if mean is not None and std is not None:
                found.add(_of_images(mean, std))
    if len(found) > 1:
        raise InputError(
            f"It stores the normalisations {' and '.join(sorted(n.name for n in found))}. {_ASK}"
        )
    return found.pop() if found else None


def layer_normalization(state: Mapping[str, Tensor]) -> tuple[Normalization | None, list[str]]:
    """The normalisation layer among tensors that lie outside a network, and the names of any others."""
    means, stds = (
        {tuple(value.flatten().tolist()) for key, value in state.items() if kind.fullmatch(key)}
        for kind in (_MEAN, _STD)
    )
    others = [key for key in state if not (_MEAN.fullmatch(key) or _STD.fullmatch(key))]
    if others or len(means) != 1 or len(stds) > 1:
        return None, others or list(state)
    mean = means.pop()
    stored = Normalization("custom", mean, stds.pop() if stds else (1.0,) * len(mean))
    # Stored runs hold the name, so a layer with any other constants stays `custom`.
    for known in (*OF_DATA_SETS, *map(Normalization.center_only, OF_DATA_SETS), NONE):
        if len(known.mean) == len(mean) and stored.computes(known):
            return known, []
    return stored, []


def _of_images(mean: Any, std: Any) -> Normalization:
    mean, std = (value.tolist() if torch.is_tensor(value) else value for value in (mean, std))
    try:
        found = Normalization.named((mean, std))
    except InputError:
        found = None
    if found is None or not all(0 <= value <= 1 for value in found.mean):
        raise InputError(
            f"It stores the mean {mean!s:.50} and the deviation {std!s:.50}, which are not of images in "
            f"[0, 1].\n{_ASK}"
        )
    return found
