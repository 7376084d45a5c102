"""The settings of `certens submit`. Like `certens.settings`, quick to import."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.runs.settings import RunSettings
from certens.settings import check_integer, setting

# The options of sbatch on which requeueing, and finding the jobs again, depend.
_OURS = ("array", "job-name", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "time", "wrap")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(RunSettings):
    """Certify as a Slurm job array. The same command queues only what is neither done nor queued."""

    jobs: int = setting(1, "how many jobs share the inputs", free=True)
    partition: str | None = setting(None, "else the cluster's default", free=True)
    account: str | None = setting(None, "else the cluster's default", free=True)
    time: str | None = setting(None, "a job's limit: minutes or [D-]HH:MM:SS; else up to 4 hours", free=True)
    gpus: int | None = setting(None, "for each job; else one, if the partition has any", free=True)
    gpu_type: str | None = setting(None, "such as a100; else any", free=True)
    cpus: int | None = setting(None, "cores for each GPU, or for a job without one", free=True)
    mem: str | None = setting(None, "memory for each job, such as 16G", free=True)
    sbatch: Sequence[str] = setting(
        (), "more options of sbatch, without dashes: qos=long exclusive", free=True
    )
    wait: bool = setting(False, "show progress until the run is complete, or a job fails", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard is not None:
            raise InputError("submit makes the shards itself. Leave out --shard, and give --jobs.")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device or "cpu"):
            raise InputError(f"Unknown device {self.device!r}. Use cpu or cuda.")
        check_integer("jobs", self.jobs, 1)
        for name, least in (("gpus", 0), ("cpus", 1)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least)
        if self.time is not None and not minutes(self.time):
            raise InputError(f"time is a number of minutes, HH:MM:SS or D-HH:MM:SS, not {self.time!r}.")
        for text in (self.partition, self.account, self.gpu_type, self.mem, *self.sbatch):
            if text and not text.isprintable():  # it would end the #SBATCH line
                raise InputError(f"Slurm's options cannot hold line breaks or the like, as {text!r} does.")
        for name in self.options():
            if not re.fullmatch(r"[a-z][a-z-]*", name):
                raise InputError(
                    f"Write each of --sbatch as NAME=VALUE or NAME, with no dashes, not {name!r}."
                )
            if name in _OURS:
                raise InputError(f"certens sets sbatch's {name} itself. See certens submit --help.")
        if self.gpus_in_options() and (self.gpus is not None or self.gpu_type):
            raise InputError("--sbatch asks for GPUs, and so does --gpus or --gpu-type. Leave out one.")
        asks_for_gpu = any((self.device, self.gpus, self.gpu_type, self.gpus_in_options()))
        if self.precision == "int8" and self.device != "cpu" and asks_for_gpu:
            raise InputError("int8 runs only on a CPU. Ask for no GPU, or leave the precision out.")

    def options(self) -> dict[str, str | bool]:
        parts = (option.partition("=") for option in self.sbatch)
        return {name: value if equals else True for name, equals, value in parts}

    def gpus_in_options(self) -> int:
        """How many GPUs `sbatch` asks for, as in gpus=4, gpus-per-node=a100:4 or gres=gpu:4,tmp:10G."""
        counts = [0]
        for name, value in self.options().items():
            if name == "gres":
                asked = [each for each in str(value).split(",") if re.match(r"(gres[/:])?gpu(:|$)", each)]
                ends = [each.rpartition(":")[2] for each in asked]
                counts.append(sum(int(end) if end.isdecimal() else 1 for end in ends))
            elif name.startswith("gpus"):
                ends = [each.rpartition(":")[2] for each in str(value).split(",")]
                is_for_the_job = name in ("gpus", "gpus-per-node") or ends == ["1"]
                if not (is_for_the_job and all(map(str.isdecimal, ends))):
                    raise InputError(f"Cannot start a process for each GPU of {name}={value}. Use --gpus N.")
                counts.append(sum(map(int, ends)))
        return max(counts)


def minutes(limit: str) -> int | None:
    """A time limit in any of Slurm's forms, rounded up. None if it is in none of them."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60)
