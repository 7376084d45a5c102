"""Stored runs from Python, through the code of the command line."""

import os
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from certens.api.given import Given
from certens.api.result import Result, assemble
from certens.api.solved import Packed, Solved
from certens.certification import layout
from certens.certification.job import Outcome
from certens.errors import InputError
from certens.runs import names
from certens.runs.coverage import Coverage
from certens.runs.predictions import predict_to_file
from certens.runs.runner import certify_run
from certens.runs.settings import PredictSettings, RunSettings
from certens.runs.store import Run


def load_run(folder: str | os.PathLike[str]) -> Result:
    """A stored run, as far as it got, as `certens.certify` returns it. `index` names its inputs."""
    run = Run.with_records(folder)
    return _result(run, run.requests())


def certify(given: Given, settings: RunSettings, progress: bool) -> Result:
    """The inputs that were asked for, though the run may have more. Other shards' may still be missing."""
    indices = given.loaded.indices
    # Not `settings.share()`: under torchrun, a training script may call this on one rank alone.
    shard, shards = map(int, (settings.shard or "0/1").split("/"))
    if not indices[shard::shards]:
        raise InputError(
            f"The shard {settings.shard} gets none of the {len(indices)} inputs. Use fewer shards."
        )
    run, _ = certify_run(settings, loaded=given.loaded, only=indices[shard::shards], progress=progress)
    if settings.member_names:
        names.write(run.folder, settings.member_names)
    return _result(run, [indices], run.done().difference(indices), channels_last=bool(given.last_shape))


def predict(given: Given, settings: PredictSettings, progress: bool) -> Tensor:
    indices = given.loaded.indices
    _, rows = predict_to_file(settings, loaded=given.loaded, only=indices, progress=progress)
    assert rows is not None  # there is no other shard to wait for
    return torch.tensor([row.predict for row in rows if row.idx in indices])


def _result(
    run: Run, requests: Sequence[range], skip: Container[int] = (), *, channels_last: bool = False
) -> Result:
    spec, packed = run.spec, []
    labels: dict[int, int] = {}
    for part in run.records(skip):
        paths = map(run.gradient_path, part.summary.index) if spec.settings.keep_gradients else ()
        kept = [np.load(path, allow_pickle=False) for path in paths]
        outcome = Outcome(
            part.summary, part.certificates, np.stack(kept) if kept else None, part.heads[0].forms or ()
        )
        packed.append(Packed.of(layout.gradient_channels_last(outcome) if channels_last else outcome))
        labels |= {head.idx: head.label for head in part.heads}
    seed, precision = spec.settings.seed, spec.settings.precision
    assert seed is not None and precision  # a specification has made every choice
    coverage = Coverage(set(labels), requests)
    solved = replace(
        Solved.of(packed, labels, spec.method, precision),
        decided_radii=spec.decided_radii,
        member_names=names.read(run.folder),
        shortfall="" if coverage.is_complete else str(coverage),
    )
    return assemble(solved, seed, folder=run.folder)
