"""What a Slurm job runs. It imports torch late, so that submitit listens for signals from the start."""

import os
import sys
import time
from dataclasses import dataclass, replace

import submitit
from submitit.core.utils import JobPaths
from submitit.helpers import DelayedSubmission

from certens.console import note
from certens.errors import InputError
from certens.runs.settings import RunSettings

_MOST_FRUITLESS = 5


@dataclass
class Task:
    """A job's share of a run. A job with several GPUs has a process for each, which divide the share."""

    settings: RunSettings
    inputs: list[int]
    directory: str  # where the settings' relative paths start
    fruitless: int = 0  # attempts in a row that were stopped before they saved an input

    def __call__(self) -> None:
        from certens.runs.runner import certify_run

        job = submitit.JobEnvironment()
        os.chdir(self.directory)
        os.environ.update(LOCAL_RANK=str(job.local_rank))
        try:
            certify_run(self.settings, only=self.inputs[job.global_rank :: job.num_tasks], saved=self._saved)
        except InputError as error:
            sys.exit(f"certens: {error}")
        # Only the first process requeues the job, so it stays until the others have ended.
        others = [JobPaths(job.paths.folder, job.job_id, rank) for rank in range(1, job.num_tasks)]
        while job.global_rank == 0 and not all(other.result_pickle.exists() for other in others):
            time.sleep(1)

    def checkpoint(self) -> DelayedSubmission | None:
        """What to requeue. submitit then exits at any line of ours, which a run survives like any kill."""
        if self.fruitless + 1 >= _MOST_FRUITLESS:
            note(f"certens: {_MOST_FRUITLESS} attempts saved no input. Give a longer --time.")
            return None
        return DelayedSubmission(replace(self, fruitless=self.fruitless + 1))

    def _saved(self) -> None:
        self.fruitless = -1  # this attempt will not count
