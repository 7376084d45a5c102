"""From a job's settings, models and data to its specification, and checking those against a stored run."""

import hashlib
import platform
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

import certens
from certens import targets
from certens.certification.job import Job
from certens.certification.smoothing import Smoothing
from certens.data.arrays import ArrayDataset
from certens.engine.copies import unwrapped
from certens.errors import InputError
from certens.maths.noises import Noise, SplitExact
from certens.models import Classifier, at_noises, fingerprint
from certens.runs.lines import Head
from certens.runs.loading import Loaded
from certens.runs.probe import Margins, noisy_rows
from certens.runs.settings import PredictSettings, RunSettings
from certens.runs.specification import ModelIdentity, PredictSpecification, RunSpecification, S, Specification
from certens.runs.store import Store
from certens.settings import Settings
from certens.storage import write_once
from certens.storage.specification import check_same, damaged

_PROBE_IMAGES = 4
_PROBE_ROWS = 8
_NOT_FOR_EXACT = ("alpha", "n0", "radii", "tolerance", "drop_wrong")


def settled(job: Smoothing, loaded: Loaded, settings: S) -> S:
    """The settings with files as hashes, and the job's choices but for its seed and precision.

    Any other setting stays as it was given, and so is compared as it was given.
    """
    members = _members(job, loaded)
    chosen: dict[str, Any] = {
        "checkpoints": [fingerprint(member) for member in members],
        "normalize": [_normalization(member) for member in members],
        "data": loaded.dataset.fingerprint(),
        **_noise_settings(job.noises),
        "weights": job.voters.weights,
        "classifiers": job.voters.names,
        "device": job.device.type,
    }
    if isinstance(job, Job):
        method = job.method
        own = job.noises[0].norm
        tolerance = targets.as_stored(targets.by_threat(job.settings.tolerance, own), own)
        is_one_number = len(tolerance) == 1 and isinstance(tolerance[0], float)
        chosen |= {
            "order": method.order,
            "two_sided": method.two_sided,
            "shares": method.shares,
            "radii": targets.as_stored(targets.by_threat(job.settings.radii, own), own),
            "tolerance": tolerance[0] if is_one_number else tolerance or None,
            "threats": [ball.name for ball in job.balls if ball.wanted],
        }
    noise = job.noises[0]
    if isinstance(noise, SplitExact):  # it uses none of these, so any values will do
        unused = [name for name in _NOT_FOR_EXACT if hasattr(settings, name)]
        chosen |= {name: getattr(Settings(), name) for name in unused} | {"seed": job.seed, "n": noise.passes}
    return replace(settings, **chosen)


def specify_run(job: Job, loaded: Loaded, settings: RunSettings) -> RunSpecification:
    """For a job that is prepared, and its `settled` settings."""
    return RunSpecification(
        settings=replace(settings, seed=job.seed, precision=job.precision),
        classes=job.classes,
        models=_models(job, loaded),
        constants=_constants(job),
        subspaces=_subspaces(job),
        balls=job.method.balls,
        scales=job.method.scales,
        schedule=job.method.schedule,
    )


def specify_predictions(job: Smoothing, loaded: Loaded, settings: PredictSettings) -> PredictSpecification:
    return PredictSpecification(
        settings=replace(settings, seed=job.seed, precision=job.precision),
        classes=job.classes,
        models=_models(job, loaded),
        constants=_constants(job),
    )


def origin(job: Smoothing, loaded: Loaded, settings: S) -> dict[str, Any]:
    return {
        "checkpoints": list(map(str, settings.checkpoints)),
        "architectures": list(map(_architecture, loaded.members)),
        "data": str(settings.data),
        "split": loaded.dataset.split,
        "shape": loaded.dataset.shape,
        "device": torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else platform.machine(),
        "versions": {
            "certens": certens.__version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "torchvision", "numpy", "scipy")},
        },
    }


def check_specification(store: Store[Any], given: Specification, loaded: Loaded) -> None:
    """A run of format 1 names its architectures only. The first job to extend it adds what they compute."""
    if store.spec.models:
        store.spec.check_same(given, store.folder)
        return
    store.spec.check_same(replace(given, models=None), store.folder)
    recorded = store.manifest.origin.get("architectures", ())
    architectures = list(map(_architecture, loaded.members))
    check_same(
        f"The run in {store.folder}", ModelIdentity(recorded, ()), ModelIdentity(tuple(architectures), ())
    )
    path = store.folder / "models.json"
    write_once(path, msgspec.json.encode(given.models) + b"\n")
    try:
        models = msgspec.json.decode(path.read_bytes(), type=ModelIdentity)
    except msgspec.DecodeError as error:
        raise damaged(path, error) from None
    replace(store.spec, models=models).check_same(given, store.folder)


def input_hash(image: Tensor) -> str:
    return hashlib.sha256(image.cpu().contiguous().numpy().data).hexdigest()[:16]


def check_inputs(store: Store[Any], heads: Iterable[Head], loaded: Loaded) -> None:
    """Refuse data in which one of these finished inputs has changed: some data's hash is of a sample."""
    if isinstance(loaded.dataset, ArrayDataset):  # its hash is of every byte
        return
    # A stream with a smaller limit than before ends before some of them.
    stored = {head.idx: head for head in heads if head.input and head.idx < len(loaded.dataset)}
    indices = sorted(stored)
    for index, image in zip(indices, loaded.dataset.images(indices), strict=True):
        if input_hash(image) != stored[index].input or loaded.dataset.labels[index] != stored[index].label:
            raise InputError(
                f"The run in {store.folder} was started with other data: image {index} of "
                f"{loaded.dataset.name} has changed since.\nRestore it, or choose another --out."
            )


def _noise_settings(noises: Sequence[Noise]) -> dict[str, Any]:
    sigmas = [noise.sigma for noise in noises]
    names = [noise.name for noise in noises]
    unset: dict[str, Any] = dict.fromkeys(("sigma", "noise", "member_sigma", "member_noise", "deviations"))
    if len(noises) == 1:
        return unset | {"sigma": sigmas[0], "noise": names[0]}
    return unset | {"member_sigma": sigmas, "member_noise": names}


def _constants(job: Smoothing) -> tuple[tuple[float, ...], ...]:
    constants = tuple(noise.constants for noise in job.noises)
    return constants if any(constants) else ()


def _members(job: Smoothing, loaded: Loaded) -> list[nn.Module]:
    """As they are sampled, and without the wrappers that do not change what they compute."""
    return at_noises(map(unwrapped, loaded.members), job.noises)


def _normalization(member: nn.Module) -> str:
    return member.normalization.name if isinstance(member, Classifier) else "none"


def _architecture(member: nn.Module) -> str:
    inner = unwrapped(member)
    return inner.architecture if isinstance(inner, Classifier) else type(inner).__name__


def _source(member: nn.Module) -> str:
    return member.source if isinstance(member, Classifier) else type(member).__name__


def _models(job: Smoothing, loaded: Loaded) -> ModelIdentity:
    images = loaded.dataset.images(range(min(_PROBE_IMAGES, len(loaded.dataset))))
    sigma = max(noise.sigma for noise in job.noises)
    probe = torch.from_numpy(noisy_rows([image.cpu().numpy() for image in images], _PROBE_ROWS, sigma))
    sources = tuple(map(_source, _members(job, loaded)))
    return ModelIdentity(
        sources, tuple(None if found is None else _margins(found) for found in job.scores(probe))
    )


def _margins(found: Tensor) -> Margins:
    epsilon = torch.finfo(found.dtype).eps if found.is_floating_point() else 0.0
    return Margins.of(found.detach().double().numpy(), epsilon)


def _subspaces(job: Job) -> str:
    """A hash of the masks, bases and directions. Adding 0.0 turns −0.0, which has other bytes, into 0.0."""
    digest = hashlib.sha256()
    for ball, space in job.balls.items():
        if space.basis is not None and space.ray:
            direction = space.basis / np.abs(space.basis).max() + 0.0
            digest.update(ball.name.encode() + direction.astype("<f4").tobytes())
        elif space.basis is not None:
            # An orthonormal basis is not unique, but its projection of a fixed vector is.
            shadow = space.project(np.cos(np.arange(space.basis.shape[1]))) @ space.basis
            digest.update((shadow.round(5) + 0.0).astype("<f8").tobytes())
        if space.coordinates is not None:
            digest.update(ball.name.encode() + space.coordinates.astype("<i8").tobytes())
    return digest.hexdigest()
