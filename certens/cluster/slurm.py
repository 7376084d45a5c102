"""A run as a Slurm job array: queueing what it lacks, and waiting for that."""

import io
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from certens.cluster.progress import Follower
from certens.cluster.submissions import QueuedJob, Submission, ask, known_jobs, live_jobs, log_path
from certens.cluster.task import Task
from certens.console import progress_bar
from certens.errors import InputError
from certens.runs.runner import rehearse
from certens.runs.settings import ClusterSettings, RunSettings, minutes
from certens.runs.specification import check_settings
from certens.runs.store import Run
from certens.storage.specification import as_stored, from_stored

_USUAL_MINUTES = 240
_WARNING_SECONDS = 90


@dataclass(frozen=True)
class Queued:
    folder: Path
    inputs: range
    new: list[QueuedJob]
    earlier: list[QueuedJob]  # still pending or running


@dataclass(frozen=True)
class _Promised:
    """As much of its run's specification as a job has before it starts."""

    settings: RunSettings


def submit(settings: ClusterSettings) -> Queued:
    """Check everything that needs no GPU, then queue the inputs that are neither done nor with a live job."""
    folder = Path(settings.out).expanduser().absolute()
    if not str(folder).isprintable() or {"%", "\\"} & set(str(folder)):
        raise InputError(f"Slurm cannot keep logs in {str(folder)!r}. Choose an --out without % and \\.")
    if not shutil.which("sbatch"):
        raise InputError("There is no sbatch here. Submit from a login node, or use certens certify.")
    # The queue comes first: a job that has left it by now has saved all that it will.
    # One that is completing may have been cancelled, and it is better to double work than to leave it out.
    earlier = [job for job in live_jobs(folder) if job.state != "COMPLETING"]
    run = Run.find(folder)
    promised = [_promised(job) for job in earlier]
    devices = [each.device for each in ([run.spec.settings] if run else promised)]
    settings = _with_defaults(settings, devices[0] if devices else None)
    inputs, settled = rehearse(settings, str(settings.device).partition(":")[0])
    for other in promised:
        for name in () if run else settings.fixed().keys() - other.fixed().keys():
            # Whichever job starts first would decide.
            raise InputError(f"The queued jobs will choose their own {name}. Leave it out, or cancel them.")
        # What either leaves open becomes the other's.
        chosen = settled.fixed() | other.fixed()
        given = other.fixed() | settled.fixed()
        check_settings(replace(other, **chosen), replace(settled, **given), settings.out)

    taken = (run.done() if run else set()).union(*(job.inputs for job in earlier))
    shards = (inputs[shard :: settings.jobs] for shard in range(min(settings.jobs, len(inputs))))
    shares = [share for shard in shards if (share := [index for index in shard if index not in taken])]
    submission = Submission(f"certens-{secrets.token_hex(6)}", as_stored(settled), shares)
    new = _queue(settings, folder, submission) if shares else []
    if run:
        run.request(inputs)
    return Queued(folder, inputs, new, earlier)


def wait(queued: Queued) -> str | None:
    """Show progress until the jobs have ended. As soon as one leaves inputs undone, says which and why."""
    follower, pause, wanted = Follower(queued.folder), 0.5, set(queued.inputs)
    jobs = [job for job in (*queued.earlier, *queued.new) if not wanted.isdisjoint(job.inputs)]
    with progress_bar(total=len(wanted), initial=len(follower.done() & wanted), unit=" inputs") as bar:
        while True:
            states = {job.id: job for job in known_jobs(queued.folder)}
            missing = wanted - follower.done()
            bar.update(len(wanted) - len(missing) - bar.n)
            live = [job for job in jobs if job.id in states and states[job.id].is_live]
            if not missing and not any(wanted.issuperset(job.inputs) for job in live):
                return None
            bar.set_postfix_str(f"{len(live)} jobs queued or running", refresh=False)
            for job in jobs:
                known = states.get(job.id)
                # A network file system can take a minute to show what a job that completed has saved.
                if known and (known.is_live or (known.state == "COMPLETED" and not follower.withdrawals)):
                    continue
                if undone := len(missing.intersection(job.inputs)):
                    return _failure(queued.folder, job.id, known.state if known else "over", undone)
            time.sleep(pause)
            pause = min(pause * 1.05, 30)


def _promised(job: QueuedJob) -> RunSettings:
    # Format 1 kept these two among the settings.
    stored = {name: value for name, value in job.settings.items() if name not in ("schedule", "subspaces")}
    return from_stored(_Promised, {"settings": stored}, f"The submission of job {job.id}").settings


def _failure(folder: Path, job_id: str, state: str, undone: int) -> str:
    tasks = len(list(folder.glob(f"slurm/{job_id}_*_log.out")))
    others = f" (and {tasks - 1} more beside it)" if tasks > 1 else ""
    return (
        f"Job {job_id} is {state}, with {undone:,} inputs undone. "
        f"Its log is {log_path(folder, job_id)}{others}\n"
        "Other jobs go on, and the same command queues what is missing."
    )


def _with_defaults(settings: ClusterSettings, device: str | None) -> ClusterSettings:
    """With the GPUs, the device and the time settled. `device` is the run's kind, if it has one yet."""
    rows = ask("sinfo", "--all", "--format=%P|%G|%l")
    names = settings.partition or os.environ.get("SBATCH_PARTITION")
    rows = [
        row for row in rows if (row[0].rstrip("*") in names.split(",") if names else row[0].endswith("*"))
    ]
    gpus, kind = settings.gpus, settings.device or device
    if settings.precision == "int8":
        kind = "cpu"
    if gpus is None and not settings.gpus_in_options():
        wanted = kind != "cpu" if kind else any("gpu" in gres for _, gres, _ in rows)
        gpus = int(wanted or settings.gpu_type is not None)
    limit = min([_USUAL_MINUTES, *filter(None, (minutes(limit) for _, _, limit in rows))])
    return replace(
        settings,
        gpus=gpus,
        device=settings.device or ("cuda" if gpus or settings.gpus_in_options() else "cpu"),
        time=settings.time or str(limit),
    )


def _queue(settings: ClusterSettings, folder: Path, submission: Submission) -> list[QueuedJob]:
    limit = minutes(str(settings.time))
    assert limit  # the settings have checked it
    own = settings.options()
    gpus = ":".join(filter(None, ["gpu", settings.gpu_type, str(settings.gpus)])) if settings.gpus else None
    gres = ",".join(str(each) for each in (gpus, own.pop("gres", None)) if each)
    named = {"partition": settings.partition, "account": settings.account, "mem": settings.mem, "gres": gres}
    options = {name: value for name, value in {"requeue": True, **named, **own}.items() if value}
    # A task counts its own fruitless attempts, so submitit's count of them never runs out.
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=sys.maxsize)
    executor.update_parameters(
        job_name=submission.name,
        time=limit,
        signal_delay_s=min(_WARNING_SECONDS, limit * 15),
        ntasks_per_node=settings.gpus or settings.gpus_in_options() or 1,
        cpus_per_task=settings.cpus,
        array_parallelism=len(submission.shares),
        stderr_to_stdout=True,
        wckey=None,
        srun_args=["--kill-on-bad-exit=1", *([f"--cpus-per-task={settings.cpus}"] if settings.cpus else [])],
        additional_parameters={
            # sbatch reads a backslash as an escape, even inside the quotes that submitit adds.
            name: value.replace("\\", "\\\\") if isinstance(value, str) else value
            for name, value in options.items()
        },
    )
    saved = submission.save(folder)  # first, so that no kill leaves jobs that we do not know of
    try:
        with _own_environment(options), redirect_stderr(io.StringIO()):  # submitit prints what it raises
            jobs = executor.submit_array([Task(settings, share, os.getcwd()) for share in submission.shares])
    except FailedJobError as error:
        saved.unlink()
        raise InputError(
            f"Slurm refused the jobs. {' '.join(str(error).split())}\n"
            "Check --partition, --account, --gpus, --time and --jobs."
        ) from None
    return [
        QueuedJob(job.job_id, "PENDING", share, submission.settings)
        for job, share in zip(jobs, submission.shares, strict=True)
    ]


@contextmanager
def _own_environment(options: Iterable[str]) -> Iterator[None]:
    """Hide the variables of a job that we may be running in, and the SBATCH_ ones that overrule ours."""
    ours = "|".join(name.upper().replace("-", "_") for name in options)
    overruling = rf"SBATCH_({ours}|ARRAY_INX|JOB_NAME|NO_REQUEUE|OUTPUT|SIGNAL|TIMELIMIT)$"
    kept = {
        name: value
        for name, value in os.environ.items()
        if re.match("SLURM_CONF|SLURM_CLUSTERS|SLURM_JWT|SBATCH_", name) and not re.match(overruling, name)
    }
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield
