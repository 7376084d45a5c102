"""What `certens submit` has queued for a run, and what Slurm says has become of it."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certens.errors import InputError
from certens.storage import whole_file

# Not PREEMPTED: our jobs ask to be requeued, and pass through that state on their way back to the queue.
_ENDED = re.compile("BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|TIMEOUT")


@dataclass(frozen=True)
class Submission:
    """One job array. Its name is unique, which a job's number is not for ever."""

    name: str
    settings: dict[str, Any]  # as in run.json, which the first job to start writes
    shares: list[list[int]]  # each job's inputs

    def save(self, folder: Path) -> Path:
        path = folder / "slurm" / f"{self.name}.json"
        with whole_file(path) as file:
            file.write(json.dumps(vars(self)).encode())
        return path


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    inputs: list[int]
    settings: dict[str, Any]

    @property
    def is_live(self) -> bool:
        return not _ENDED.fullmatch(self.state)


def known_jobs(folder: Path) -> list[QueuedJob]:
    """The run's jobs that Slurm still knows of: the live ones, and those that ended in the last minutes."""
    paths = {path.stem: path for path in folder.glob("slurm/certens-*.json")}
    if not paths or not shutil.which("squeue"):  # a run that was copied off its cluster has no jobs
        return []
    lines = ask(
        "squeue", "--all", "--array", "--states=all", f"--name={','.join(paths)}", "--format=%j|%i|%T"
    )
    submissions = {name: _read(paths[name]) for name in {name for name, _, _ in lines}}
    # A submission of one job is no array, and its id has no task number.
    return [
        QueuedJob(job, state, submissions[name].shares[int(task or 0)], submissions[name].settings)
        for name, job, state in lines
        if not (task := job.partition("_")[2]).startswith("[")  # tasks that were cancelled before they began
    ]


def live_jobs(folder: Path) -> list[QueuedJob]:
    return [job for job in known_jobs(folder) if job.is_live]


def log_path(folder: Path, job_id: str) -> Path:
    return folder / "slurm" / f"{job_id}_0_log.out"


def ask(program: str, *arguments: str) -> list[list[str]]:
    """The lines that one of Slurm's programs prints, split at `|`."""
    answer = subprocess.run([program, "--noheader", *arguments], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"Slurm does not answer. {' '.join(answer.stderr.split())}\nTry again in a while.")
    return [line.split("|") for line in answer.stdout.splitlines()]


def _read(path: Path) -> Submission:
    try:
        return Submission(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(
            f"{path} is damaged. Cancel its jobs with scancel --name={path.stem}, and delete it."
        ) from None
