"""A sweep: a folder that holds a run for each σ, as `sigma-S`. Like `certens.settings`, quick to import."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from certens.errors import InputError
from certens.runs.settings import RunSettings

S = TypeVar("S", bound=RunSettings)

PLACEHOLDER = "{sigma}"
_NAME = re.compile(r"sigma-((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


def folders(folder: Path) -> list[Path]:
    """The runs' folders by rising σ. There are none unless this is a sweep."""
    return [path for _, path in sorted(_by_sigma(folder).items())]


def refuse(folder: str) -> None:
    """For a command that takes a single run."""
    if runs := folders(Path(folder).expanduser()):
        raise InputError(f"{folder} is a sweep. Name one of its runs, such as {runs[0]}.")


def expand(settings: S, sigmas: Sequence[str]) -> list[S]:
    """The settings of a run for each σ, which is as the user wrote it, since file names depend on that.

    A single σ is a plain run, unless `out` already holds a sweep, which it then joins.
    """
    out = Path(settings.out).expanduser()
    known = _by_sigma(out)
    if not sigmas:
        if known or any(PLACEHOLDER in source for source in settings.checkpoints):
            cause = f"{settings.out} holds a sweep" if known else f"A checkpoint has {PLACEHOLDER}"
            raise InputError(f"{cause}, so give --sigma.")
        return [settings]
    if len(set(map(float, sigmas))) < len(sigmas):
        raise InputError(f"--sigma {' '.join(sigmas)} names a value twice. Give each once.")
    if len(sigmas) > 1 and (out / "run.json").exists():
        raise InputError(f"{settings.out} holds a single run. Give a sweep an --out of its own.")
    runs = []
    for text in sigmas:
        checkpoints = [source.replace(PLACEHOLDER, text) for source in settings.checkpoints]
        run = replace(settings, sigma=float(text), checkpoints=checkpoints)
        if known or len(sigmas) > 1:
            name = f"sigma-{text}" if _NAME.fullmatch(f"sigma-{text}") else f"sigma-{float(text)}"
            run = replace(run, out=str(known.get(float(text), out / name)))
        runs.append(run)
    return runs


def _by_sigma(folder: Path) -> dict[float, Path]:
    if not folder.is_dir() or (folder / "run.json").exists():
        return {}
    found: dict[float, Path] = {}
    for path in sorted(folder.iterdir()):
        name = _NAME.fullmatch(path.name)
        # A run that is only queued has the folder `slurm`, and no run.json yet.
        if not name or not ((path / "run.json").exists() or (path / "slurm").exists()):
            continue
        sigma = float(name[1])
        if sigma in found:
            raise InputError(f"{found[sigma]} and {path} are runs at the same σ. Move one out of the sweep.")
        found[sigma] = path
    return found
