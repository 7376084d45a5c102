"""Networks, their normalisation and denoisers, and the files that hold them."""

from certens.models.checkpoints import read_checkpoint, save_checkpoint
from certens.models.classifier import Classifier, Preprocessing, fingerprint
from certens.models.denoisers import at_noises, at_sigma, split_denoiser
from certens.models.loading import load_denoiser, load_model
from certens.models.normalization import NORMALIZATIONS, Normalization
from certens.models.resnets import CifarResNet
from certens.models.scores import as_scores, check_scores
from certens.models.statistics import noise_warning

__all__ = [
    "NORMALIZATIONS",
    "CifarResNet",
    "Classifier",
    "Normalization",
    "Preprocessing",
    "as_scores",
    "at_noises",
    "at_sigma",
    "check_scores",
    "fingerprint",
    "load_denoiser",
    "load_model",
    "noise_warning",
    "read_checkpoint",
    "save_checkpoint",
    "split_denoiser",
]
