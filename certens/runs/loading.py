"""From the names in the settings to models, inputs and threats."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from certens.certification.noises import choose_noises, read_array
from certens.certification.units import check_values, units_warning
from certens.console import note
from certens.data import Dataset, open_dataset
from certens.maths.noises import Noise
from certens.maths.threats import Threat
from certens.models import Classifier, at_noises, load_denoiser, load_model, noise_warning
from certens.runs.sources import Sources

_EXAMPLES = 13


@dataclass(frozen=True)
class Loaded:
    members: Sequence[nn.Module]
    dataset: Dataset
    indices: range  # the inputs that were asked for
    examples: Tensor  # the data set's first few, so that every shard and attempt probes the same

    def inputs(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for index, image in zip(indices, self.dataset.images(indices), strict=True):
            check_values(image[None], [index], self.members)
            yield image


def load(settings: Sources, *, tell: bool = True) -> Loaded:
    """Open the data and the checkpoints and, on standard error, tell the user what was found."""
    dataset = open_dataset(
        settings.data, split=settings.split, classes=settings.classes, labels=settings.labels
    )
    examples = first_examples(dataset)
    denoiser = None if settings.denoiser is None else load_denoiser(settings.denoiser)
    members = [
        load_model(
            source,
            normalize=settings.normalization_of(j),
            denoiser=denoiser,
            layout=settings.layout,
            images=examples,
        )
        for j, source in enumerate(settings.checkpoints)
    ]
    # All members see the same input, so the first that wants photographs cropped in its own way decides.
    wishes = [member.preprocessing for member in members if member.preprocessing is not None]
    prepared = dataset.prepared_by(wishes[0] if wishes else None)
    if prepared is not dataset:
        dataset, examples = prepared, first_examples(prepared)
    noises = choose_noises(settings, members, tuple(examples.shape[1:]))
    members = at_noises(members, noises)
    loaded = Loaded(members, dataset, range(0, len(dataset), settings.skip)[: settings.limit], examples)
    if tell:
        for line in _notes(loaded, members, noises, settings.limit):
            note(line)
    return loaded


def first_examples(dataset: Dataset) -> Tensor:
    return torch.stack(list(dataset.images(range(min(_EXAMPLES, len(dataset))))))


def _notes(
    loaded: Loaded, members: Sequence[Classifier], noises: Sequence[Noise], limit: int | None
) -> Iterator[str]:
    if loaded.dataset.split is not None:
        yield f"Reading the split {loaded.dataset.split}."
    yield from loaded.dataset.notes
    if len(loaded.indices) < (limit or 0):
        yield f"The limit is {limit}, but the data has only {len(loaded.indices)} inputs to take."
    if warning := units_warning(loaded.examples, loaded.members):
        yield warning
    for j, member in enumerate(members):
        remarks = list(member.notes)
        if member.size is not None and loaded.examples.shape[2:] != member.size:
            remarks.append("It resizes after the noise, so the radii are in the input's pixels.")
        noise = noises[j % len(noises)]
        if member.noise and not noise.name.startswith(member.noise):
            remarks.append(f"It was trained with {member.noise} noise, and is smoothed with {noise.name}.")
        elif member.noise == noise.name != "gaussian":
            remarks.append(f"It is smoothed with {noise.name} noise, as it was trained.")
        # Only additive noise shows in the batch norms as such.
        if (noise.is_additive or member.sigma) and (
            warning := noise_warning(member, loaded.examples, noise.sigma)
        ):
            remarks.append(warning)
        yield f"member{j}: {' '.join(remarks)}"


def read_threat(threat: str | Threat) -> str | Threat:
    """`l2:mask=eyes.npy`, `l2:basis=dct.npy` and `l2:direction=up.npy` take the file's array and name."""
    found = isinstance(threat, str) and re.fullmatch(r"(\w+):(mask|basis|direction)=(.+)", threat)
    if not found:
        return threat
    norm, kind, path = found.groups()
    return Threat(norm, name=Path(path).stem, **{kind: read_array(path, kind)})
