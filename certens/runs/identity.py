"""From a job's settings, models and data to the manifest of its run."""

import hashlib
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import certens
from certens.certification.job import Job
from certens.models import fingerprint
from certens.runs.loading import Loaded
from certens.runs.manifest import Manifest
from certens.runs.settings import RunSettings

_AS_GIVEN = (
    "n0",
    "n",
    "alpha",
    "estimator",
    "two_sided",
    "consensus",
    "tolerance",
    "drop_wrong",
    "keep_gradients",
)


def identity(job: Job, loaded: Loaded, settings: RunSettings) -> dict[str, Any]:
    """The settings that define a run's certificates, except its seed and precision."""
    subspaces = hashlib.sha256()
    for ball, space in job.balls.items():
        # An orthonormal basis is not unique, but its projection of a fixed vector is.
        if space.basis is not None:
            shadow = space.project(np.cos(np.arange(space.basis.shape[1]))) @ space.basis
            subspaces.update((shadow.round(5) + 0.0).astype("<f8").tobytes())
        if space.coordinates is not None:
            subspaces.update(ball.name.encode() + space.coordinates.astype("<i8").tobytes())
    return {
        "sigma": job.sigma,
        "order": job.method.order,
        **{name: getattr(settings, name) for name in _AS_GIVEN},
        "radii": sorted(map(float, settings.radii or ())),
        "threats": [ball.name for ball in job.balls if ball.wanted],
        "weights": job.panel.weights,
        "classifiers": job.panel.names,
        "device": job.device.type,
        "normalize": [member.normalization.name for member in loaded.members],
        "checkpoints": [fingerprint(member) for member in loaded.members],
        "data": loaded.dataset.fingerprint(),
        "subspaces": subspaces.hexdigest(),
        "schedule": asdict(job.method.schedule),
    }


def describe(job: Job, loaded: Loaded, settings: RunSettings) -> Manifest:
    origin = {
        "checkpoints": list(map(str, settings.checkpoints)),
        "architectures": [member.architecture for member in loaded.members],
        "data": str(settings.data),
        "shape": job.shape,
        "device": torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else platform.machine(),
        "versions": {
            "certens": certens.__version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "torchvision", "numpy", "scipy")},
        },
    }
    chosen = {"seed": job.seed, "precision": job.precision} | identity(job, loaded, settings)
    return Manifest(chosen, [asdict(ball) for ball in job.balls], job.classes, origin)
