"""A stored run as a result of the Python API."""

import os

import numpy as np

from certens.certification.job import Outcome
from certens.certification.result import Result, assemble
from certens.runs.store import Run


def load_run(folder: str | os.PathLike[str]) -> Result:
    """A stored run, as far as it got, as `certens.certify` returns it. `index` names its inputs."""
    run = Run.with_records(folder)
    settings, outcomes = run.spec.settings, []
    assert settings.seed is not None and settings.precision  # a specification has made every choice
    for part in run.records():
        paths = map(run.gradient_path, part.summary.index) if settings.keep_gradients else ()
        kept = [np.load(path, allow_pickle=False) for path in paths]
        gradient = np.stack(kept) if kept else None
        outcomes.append(Outcome(part.summary, part.certificates, gradient, part.heads[0].forms or ()))
    return assemble(outcomes, run.spec.method, run.spec.panel, settings.seed, settings.precision)
