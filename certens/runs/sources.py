"""The settings that name models and data. Like `certens.settings`, quick to import."""

from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.settings import Sampling, check_integer, setting


@dataclass(frozen=True, kw_only=True)
class Sources(Sampling):
    """Which models, on which inputs, and where the result goes."""

    checkpoints: Sequence[str] = setting(
        (), "the members: checkpoint files, or package.module:function[@FILE]"
    )
    data: str = setting("", "cifar10, imagenet, a folder of class folders, or an .npz with images and labels")
    out: str = setting("", "where to write", free=True)
    skip: int = setting(1, "take every K-th input", free=True)
    limit: int | None = setting(None, "and only the first C of those", free=True)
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
