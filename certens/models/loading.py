"""From a path or a factory to a classifier that takes images in [0, 1]."""

import os

from torch import Tensor

from certens.errors import InputError
from certens.models.checkpoints import read_checkpoint
from certens.models.classifier import Classifier, Normalization
from certens.models.families import ANCHOR, recognize
from certens.models.weights import find_state, under_prefix


def load_model(
    source: str | os.PathLike[str], *, normalize: str = "auto", images: Tensor | None = None
) -> Classifier:
    checkpoint = read_checkpoint(source)
    weights = under_prefix(find_state(checkpoint), ANCHOR)
    if weights is None:
        raise InputError(f"{source} is not a ResNet.")
    found = recognize(weights.state)
    usual = (
        Normalization(**checkpoint["normalization"]) if "normalization" in checkpoint else found.normalization
    )
    return Classifier(
        found.network,
        usual if normalize == "auto" else normalize,
        architecture=found.architecture,
        sigma=checkpoint.get("sigma"),
        notes=[found.description],
    ).eval()
