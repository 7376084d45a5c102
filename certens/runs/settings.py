"""The settings of the commands that make or read a run. Like `certens.settings`, quick to import."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from certens.errors import InputError
from certens.runs.names import check_names
from certens.runs.sources import Sources
from certens.settings import Settings, check_integer, setting

NO_GRADIENT = "Order 0 estimates no gradient to keep. Use order 1, under Gaussian noise."

# The options of sbatch on which requeueing, and finding the jobs again, depend.
_OURS = ("array", "job-name", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "time", "wrap")


@dataclass(frozen=True, kw_only=True)
class SharedSettings(Sources):
    """The settings of work that is stored as it goes, and that processes can share."""

    shard: str | None = setting(
        None, "I/K: do only share I of K, from 0; under torchrun, the rank's", free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.share()

    def fixed(self) -> dict[str, Any]:
        """The seed and the precision, where they are given. If not, they are the run's."""
        given = {"seed": self.seed, "precision": self.precision}
        return {name: value for name, value in given.items() if value is not None}

    def share(self) -> tuple[int, int]:
        """This process's shard and the number of shards. torchrun's ranks divide `shard` between them."""
        found = re.fullmatch(r"(\d+)/(\d+)", self.shard or "0/1")
        if not found or int(found[1]) >= int(found[2]):
            raise InputError(f"A shard is I/K with I from 0 to K − 1, such as 0/4, not {self.shard!r}.")
        shard, shards = int(found[1]), int(found[2])
        if "LOCAL_RANK" not in os.environ:  # a cluster may set RANK and WORLD_SIZE for its own ends
            return shard, shards
        return shard + shards * int(os.environ.get("RANK", 0)), shards * int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True, kw_only=True)
class PredictSettings(SharedSettings):
    """Write the smoothed classifier's answers to the CSV file --out. The same command resumes."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings, SharedSettings):
    """Certify checkpoints and their ensembles into the folder --out. The same command resumes a run."""

    keep_gradients: bool = setting(False, "store each input's gradient estimate too")
    member_names: Sequence[str] = setting(
        (), "what the tables call the members; else member0, ...", free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names(self.member_names, len(self.checkpoints))
        if self.keep_gradients and self.order == 0:
            raise InputError(NO_GRADIENT)

    def fixed(self) -> dict[str, Any]:
        """Also how α is spent: a run keeps that when a default changes."""
        two_sided = False if self.two_sided is None and self.order == 0 else self.two_sided
        given = {"two_sided": two_sided, "shares": self.shares}
        return super().fixed() | {name: value for name, value in given.items() if value is not None}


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
        on_gpu = self.device != "cpu" and (
            self.device or self.gpus or self.gpu_type or self.gpus_in_options()
        )
        if self.precision == "int8" and on_gpu:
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


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """What the commands that read a run have in common."""

    run: str = setting("", "the run's folder")

    def __post_init__(self) -> None:
        if not self.run:
            raise InputError("Name the RUN: the folder that was given as --out.")


def minutes(limit: str) -> int | None:
    """A time limit in any of Slurm's forms, rounded up. None if it is in none of them."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60)
