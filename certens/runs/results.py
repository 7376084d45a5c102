"""A stored run as a result of the Python API."""

import os

import numpy as np

from certens.certification.job import Outcome
from certens.certification.result import Result, assemble
from certens.runs.store import Run


def load_run(folder: str | os.PathLike[str]) -> Result:
    """A stored run, as far as it got, as `certens.certify` returns it. `index` names its inputs."""
    run = Run.with_records(folder)
    manifest, outcomes = run.manifest, []
    for part in run.records():
        paths = map(run.gradient_path, part.summary.index) if manifest.settings["keep_gradients"] else ()
        kept = [np.load(path, allow_pickle=False) for path in paths]
        outcomes.append(Outcome(part.summary, part.certificates, np.stack(kept) if kept else None))
    return assemble(
        outcomes, manifest.method, manifest.panel, manifest.settings["seed"], manifest.settings["precision"]
    )
