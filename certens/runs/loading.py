"""From the names in the settings to models, inputs and threats."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certens.certification.inputs import check_values, choose_sigma
from certens.console import note
from certens.data import Dataset, open_dataset
from certens.errors import InputError
from certens.maths.threats import Threat
from certens.models import Classifier, load_model, noise_warning
from certens.runs.sources import Sources

_EXAMPLES = 13


@dataclass(frozen=True)
class Loaded:
    members: list[Classifier]
    dataset: Dataset
    indices: range  # the inputs that were asked for
    examples: Tensor  # the data set's first few, so that every shard and attempt probes the same

    def inputs(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for index, image in zip(indices, self.dataset.images(indices), strict=True):
            check_values(image[None], [index], self.members)
            yield image


def load(settings: Sources, *, tell: bool = True) -> Loaded:
    """Open the data and the checkpoints and, on standard error, tell the user what was found."""
    dataset = open_dataset(settings.data, split=settings.split, classes=settings.classes)
    examples = torch.stack(list(dataset.images(range(min(_EXAMPLES, len(dataset))))))
    normalisations = list(settings.normalize) * (len(settings.checkpoints) // len(settings.normalize))
    members = [
        load_model(source, normalize=normalize, images=examples)
        for source, normalize in zip(settings.checkpoints, normalisations, strict=True)
    ]
    sigma = choose_sigma(settings.sigma, members)
    indices = range(0, len(dataset), settings.skip)[: settings.limit]
    if tell:
        for line in dataset.notes:
            note(line)
        if len(indices) < (settings.limit or 0):
            note(f"The limit is {settings.limit}, but the data has only {len(indices)} inputs to take.")
        for j, member in enumerate(members):
            warning = noise_warning(member, examples, sigma)
            note(f"member{j}: {' '.join([*member.notes, *filter(None, [warning])])}")
    return Loaded(members, dataset, indices, examples)


def read_threat(threat: str) -> str | Threat:
    """`l2:mask=eyes.npy` and `l2:basis=dct.npy` take their array, and their name, from the file."""
    found = re.fullmatch(r"(\w+):(mask|basis)=(.+)", threat)
    if not found:
        return threat
    norm, kind, path = found.groups()
    try:
        with Path(path).expanduser().open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False).astype(np.float64)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read the {kind} {path}: {error}\nSave one array there with numpy.save."
        ) from None
    return Threat(norm, name=Path(path).stem, **{kind: array})
