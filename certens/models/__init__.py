"""Networks, their normalisation, and the files that hold them."""

from certens.models.checkpoints import read_checkpoint, save_checkpoint
from certens.models.classifier import NORMALIZATIONS, Classifier, Normalization, fingerprint
from certens.models.loading import load_model
from certens.models.resnet import CifarResNet
from certens.models.statistics import noise_warning

__all__ = [
    "NORMALIZATIONS",
    "CifarResNet",
    "Classifier",
    "Normalization",
    "fingerprint",
    "load_model",
    "noise_warning",
    "read_checkpoint",
    "save_checkpoint",
]
