"""The settings of the commands that read checkpoints and data. Like `certens.settings`, quick to import."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.settings import Sampling, Settings, check_integer, setting


@dataclass(frozen=True, kw_only=True)
class Sources(Sampling):
    """Which models, on which inputs, and where the result goes."""

    checkpoints: Sequence[str] = setting(
        (), "the members: checkpoint files, or package.module:function[@FILE]"
    )
    data: str = setting("", "cifar10, imagenet, a folder of class folders, or an .npz with images and labels")
    out: str = setting("", "where to write")
    skip: int = setting(1, "take every K-th input")
    limit: int | None = setting(None, "and only the first C of those")
    split: str = setting("test", "of cifar10 or imagenet", "test", "train")
    classes: str | None = setting(None, "a file that lists all class folders' names in label order")
    normalize: Sequence[str] = setting(
        ("auto",), "such as cifar10-center or none: one for all members, or each"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, flag in (("checkpoints", "a CHECKPOINT"), ("data", "--data"), ("out", "--out")):
            if not getattr(self, name):
                raise InputError(f"Give {flag}, or set {name} in the file of --config.")
        check_integer("skip", self.skip, 1)
        if self.limit is not None:
            check_integer("limit", self.limit, 1)
        if len(self.normalize) not in (1, len(self.checkpoints)):
            raise InputError(
                f"Give one normalisation, or one for each of the {len(self.checkpoints)} members."
            )


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings, Sources):
    """Certify checkpoints and their ensembles into the folder --out. The same command resumes a run."""

    shard: str | None = setting(None, "I/K: do only share I of K, from 0; under torchrun, the rank's")
    keep_gradients: bool = setting(False, "store each input's gradient estimate too")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.share()
        if self.keep_gradients and (self.order == 0 or self.stops_early):
            raise InputError("Order 0 estimates no gradient to keep. Use order 1, with a fixed n.")

    def share(self) -> tuple[int, int]:
        """This process's shard and the number of shards. torchrun's ranks divide `shard` between them."""
        found = re.fullmatch(r"(\d+)/(\d+)", self.shard or "0/1")
        if not found or int(found[1]) >= int(found[2]):
            raise InputError(f"A shard is I/K with I from 0 to K − 1, such as 0/4, not {self.shard!r}.")
        shard, shards = int(found[1]), int(found[2])
        if "LOCAL_RANK" not in os.environ:  # a cluster may set RANK and WORLD_SIZE for its own ends
            return shard, shards
        return shard + shards * int(os.environ.get("RANK", 0)), shards * int(os.environ.get("WORLD_SIZE", 1))
