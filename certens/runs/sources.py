"""The settings that name models and data. Like `certens.settings`, quick to import."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from certens.errors import InputError
from certens.settings import Sampling, check_integer, setting


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Sampling):
    """Which models, on which inputs, and where the result goes."""

    checkpoints: Sequence[str] = setting(
        (), "the members: files, timm:NAME, hf:OWNER/NAME, model folders, or package.module:function[@FILE]"
    )
    data: str = setting("", "imagenet, cifar10 and the like, a folder, an .npz or .pt file, or a factory")
    out: str = setting("", "where to write", free=True)
    skip: int = setting(1, "take every K-th input", free=True)
    limit: int | None = setting(None, "and only the first C of those", free=True)
    split: str | None = setting(None, "such as train or val; else test, or val if there is no other")
    classes: str | None = setting(None, "a file that lists all class folders' names in label order")
    normalize: Sequence[str] = setting(
        ("auto",), "such as cifar10-center, none or MEAN/STD: one for all members, or each"
    )
    # A run knows these three by what they load: the data's fingerprint, and each member's `source`.
    labels: str | None = setting(None, "a file with the class of each image in a flat folder", free=True)
    denoiser: str | None = setting(
        None, "before every member: hf:OWNER/NAME, a diffusers folder or a factory", free=True
    )
    layout: str | None = setting(
        None,
        "of a ResNet whose names do not show it; else its statistics do",
        "pool",
        "no-pool",
        "activated-shortcut",
        "raw-shortcut",
        free=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, flag in (("checkpoints", "a CHECKPOINT"), ("data", "--data"), ("out", "--out")):
            if not getattr(self, name):
                raise InputError(f"Give {flag}, or set {name} in the file of --config.")
        check_integer("skip", self.skip, 1)
        if self.limit is not None:
            check_integer("limit", self.limit, 1)
        if len(self._normalizations()) not in (1, len(self.checkpoints)):
            raise InputError(
                f"Give one normalisation, or one for each of the {len(self.checkpoints)} members."
            )

    def normalization_of(self, member: int) -> str:
        given = self._normalizations()
        return given[member if len(given) > 1 else 0]

    def _normalizations(self) -> list[str]:
        """Bare numbers, as in `--normalize 0.5 0.25`, are the means and then the deviations."""
        given = [str(each) for each in self.normalize]
        if not given or len(given) % 2 or not all(re.fullmatch(r"[\d.,e+-]+", each) for each in given):
            return given
        numbers = [each.strip(",") for each in given]
        half = len(numbers) // 2
        return [f"{','.join(numbers[:half])}/{','.join(numbers[half:])}"]
