"""`certify` and `predict`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from certens import targets
from certens.api import keywords
from certens.api.given import Given, receive
from certens.api.result import Result, assemble
from certens.api.solved import Packed, Solved
from certens.certification import layout
from certens.certification.inputs import Models, as_members
from certens.certification.job import Job, Outcome
from certens.certification.methods import choose_order
from certens.certification.noises import choose_noises, noise_settings
from certens.certification.smoothing import Answers, Smoothing, check_predictable
from certens.data.given import NAME, is_batch
from certens.engine.randomness import own_randomness
from certens.errors import InputError
from certens.maths.threats import Threat
from certens.runs.loading import read_threat
from certens.runs.settings import NO_GRADIENT, PredictSettings, RunSettings, SharedSettings
from certens.settings import Sampling, Settings

S = TypeVar("S", bound=SharedSettings)

_OF_CERTIFY = keywords.declared(Settings, "skip", "limit", "shard", "member_names")
_OF_PREDICT = keywords.declared(Sampling, "skip", "limit")


@keywords.lists_keywords(_OF_CERTIFY)
def certify(
    models: Models,
    inputs: Any,
    sigma: Any = None,
    *,
    labels: Any = None,
    out: str | os.PathLike[str] | None = None,
    keep_gradients: bool | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Certify a model, or several and their ensembles, smoothed with noise of deviation `sigma`.

    For each input and classifier, with probability at least 1 − `alpha`, the result either abstains or gives
    the smoothed classifier's answer, which no perturbation smaller than a threat's radius can change.

    models: any `nn.Module` from a batch to (batch, classes) scores, or a list of them, left as they were
    inputs: a Dataset, a DataLoader or (inputs, labels), read as they are needed; or a batch of any shape.
        uint8 is scaled to [0, 1]
    sigma: deviation of the noise, in input units; else the checkpoints' own. A tensor that broadcasts to one
        input has one for each coordinate. A list has one for each member, and so may `noise`
    labels: the classes of a batch
    out: a folder in which each input is stored as it finishes. The same call resumes
    keep_gradients: keep each input's gradient estimate; else only for a bare batch
    progress: show a bar on standard error
    """
    members = as_members(models)
    chosen = _settings(
        RunSettings, members, out, keywords.checked("certify", settings, list(_OF_CERTIFY)), sigma
    )
    if chosen.shard is not None and out is None:
        raise InputError("Shards meet in a stored run. Give out= too.")
    with _reading(members, inputs, labels, chosen, stores=out is not None) as given:
        chosen = replace(_in_the_models_layout(chosen, given), threats=_threats(chosen.threats, given))
        order = choose_order(chosen, choose_noises(chosen, members, tuple(given.loaded.examples.shape[1:])))
        if keep_gradients and not order:
            raise InputError(NO_GRADIENT)
        if keep_gradients is None:
            keep_gradients = is_batch(inputs) and order > 0
        chosen = replace(chosen, keep_gradients=bool(keep_gradients))
        if out is None:
            return _certify_in_memory(given, chosen, progress)
        from certens.api import stored  # late, as storage has dependencies of its own

        return stored.certify(given, chosen, progress)


@keywords.lists_keywords(_OF_PREDICT)
def predict(
    models: Models,
    inputs: Any,
    sigma: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Tensor:
    """The smoothed classifier's answers as an int64 tensor, by the test of Cohen et al. 2019; −1 abstains.

    An answer differs from the smoothed classifier's with probability at most `alpha`. Several models answer
    as their `logits` ensemble. `models`, `inputs`, `sigma` and `progress` are those of `certify`.

    out: a CSV file for the answers, which are stored as they finish. The same call resumes
    """
    members = as_members(models)
    chosen = _settings(
        PredictSettings, members, out, keywords.checked("predict", settings, list(_OF_PREDICT)), sigma
    )
    check_predictable(chosen)
    with _reading(members, inputs, None, chosen, stores=out is not None) as given:
        chosen = _in_the_models_layout(chosen, given)
        if out is None:
            return _predict_in_memory(given, chosen, progress)
        from certens.api import stored

        return stored.predict(given, chosen, progress)


def _settings(kind: type[S], members: list[nn.Module], out: Any, given: dict[str, Any], sigma: Any) -> S:
    """A command's settings. The models and the data are at hand, so their names only describe them."""
    if out is not None and not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out is a path to write to, not {out!r}.")
    names = [type(member).__name__ for member in members]
    for name, value in noise_settings(sigma, given.pop("noise", None)).items():
        if given.get(name) is not None:
            raise InputError(f"{name} is given twice, once as sigma or noise. Give only one of them.")
        given[name] = value
    return kind(checkpoints=names, data=NAME, out=os.fspath(out or os.devnull), **given)


def _in_the_models_layout(settings: S, given: Given) -> S:
    if settings.deviations is None or given.last_shape is None:
        return settings
    moved = [layout.deviations_channels_first(each, given.last_shape) for each in settings.deviations]
    return replace(settings, deviations=moved)


@contextmanager
def _reading(
    members: list[nn.Module], inputs: Any, labels: Any, settings: SharedSettings, *, stores: bool
) -> Iterator[Given]:
    """A data set may draw from the global generators, which must be as they were afterwards."""
    with own_randomness(torch.device("cpu"), 0):
        given = receive(members, inputs, labels, settings.skip, settings.limit)
        if stores and not given.has_labels:
            raise InputError(
                "What out= stores has each input's label. Give (inputs, labels), or labelled data."
            )
        yield given


def _threats(threats: Any, given: Given) -> Any:
    listed = [
        read_threat(each)
        for each in dict.fromkeys([threats] if isinstance(threats, str | Threat) else threats)
    ]
    return listed if given.last_shape is None else layout.threats_channels_first(listed, given.last_shape)


def _certify_in_memory(given: Given, settings: RunSettings, progress: bool) -> Result:
    loaded = given.loaded
    job = Job(loaded.members, loaded.examples, settings)
    labels = loaded.dataset.labels if given.has_labels else None
    if given.has_labels:
        job.prepare(len(loaded.indices))
        loaded.dataset.check_classes(job.classes)
    if progress:
        job.suggest_targets(len(loaded.indices))
    packed: list[Packed] = []

    def keep(outcome: Outcome) -> None:
        packed.append(Packed.of(layout.gradient_channels_last(outcome) if given.last_shape else outcome))

    options: dict[str, Any] = {"labels": labels, "gradients": settings.keep_gradients, "progress": progress}
    job.certify(loaded.inputs, loaded.indices, keep, lambda fault: packed.clear(), **options)
    solved = Solved.of(packed, labels, job.method, job.precision)
    decided = targets.by_threat(settings.radii, job.noises[0].norm)
    solved = replace(solved, decided_radii=decided, member_names=settings.member_names)
    return assemble(solved, job.seed, job.refusals)


def _predict_in_memory(given: Given, settings: PredictSettings, progress: bool) -> Tensor:
    loaded = given.loaded
    answers = np.empty(len(loaded.indices), np.int64)

    def keep(found: Answers) -> None:
        answers[found.index // loaded.indices.step] = found.prediction

    # A replay overwrites every answer, so there is nothing to withdraw.
    smoothing = Smoothing(loaded.members, loaded.examples, settings)
    smoothing.predict(loaded.inputs, loaded.indices, keep, lambda fault: None, progress=progress)
    return torch.from_numpy(answers)
