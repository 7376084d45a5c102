"""The settings of the commands that make or read a run. Like `certens.settings`, quick to import."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from certens.errors import InputError
from certens.runs.names import check_names
from certens.runs.sources import SourceSettings
from certens.settings import Settings, setting

NO_GRADIENT = "Order 0 estimates no gradient to keep. Use order 1, under Gaussian noise."


@dataclass(frozen=True, kw_only=True)
class SharedSettings(SourceSettings):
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
class StoredRun:
    """What the commands that read a run have in common."""

    run: str = setting("", "the run's folder")

    def __post_init__(self) -> None:
        if not self.run:
            raise InputError("Name the RUN: the folder that was given as --out.")
