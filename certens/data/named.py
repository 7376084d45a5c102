"""torchvision's data sets of small images, by name."""

import os
import tempfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from certens.data.arrays import from_arrays
from certens.data.dataset import Dataset
from certens.errors import InputError

_BY_FLAG = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS")  # these take train=
_BY_NAME = ("SVHN", "STL10")  # and these split=
_LOOSE_FILES = {
    "SVHN": {"test": "test_32x32.mat", "train": "train_32x32.mat"},
    "USPS": {"test": "usps.t.bz2", "train": "usps.bz2"},
}
NAMES = {name.lower(): name for name in (*_BY_FLAG, *_BY_NAME)}


def torchvision_name(source: str) -> str | None:
    """The class that a name such as `cifar-100` or `torchvision:MNIST` stands for."""
    return NAMES.get(source.lower().removeprefix("torchvision:").replace("-", "").replace("_", ""))


def open_named(name: str, split: str) -> Dataset:
    """From the folder in `$<NAME>_DIR`, or else from the cache. What is missing there is downloaded."""
    from torchvision import datasets

    if split not in ("test", "train"):
        raise InputError(f"{name} has no split {split!r}. Use test or train.")
    kind = getattr(datasets, name)
    options = {"train": split == "train"} if name in _BY_FLAG else {"split": split}
    variable = f"{name.upper()}_DIR"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "certens")
    root = Path(os.environ.get(variable) or cache).expanduser()
    # Most keep their files in a folder of their own, which the variable may name too.
    folder = getattr(kind, "base_folder", name if "MNIST" in name else None)
    if root.name == folder and not (root / root.name).is_dir():
        root = root.parent
    stored = root / (folder or _LOOSE_FILES[name][split])
    if not stored.exists():
        _download(kind, root, options, variable)
    try:
        data = kind(root, **options)  # verifies a file's checksum before it unpickles
    except (RuntimeError, OSError, ValueError, EOFError) as error:
        raise InputError(f"{stored} is incomplete or damaged. Delete it, and it is fetched again.") from error

    labels = data.targets if name in _BY_FLAG else data.labels
    dataset = from_arrays(name.lower(), np.asarray(data.data), np.asarray(labels))
    dataset.split = split
    dataset.notes.append(f"{len(dataset)} images of {name}.")
    return dataset


def _download(kind: Any, root: Path, options: dict[str, Any], variable: str) -> None:
    """Unpack in private and rename, so that jobs which start together never see half of the files."""
    from torchvision.datasets import utils

    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as private:
            if hasattr(kind, "tgz_md5") and utils.check_integrity(root / kind.filename, kind.tgz_md5):
                utils.extract_archive(root / kind.filename, private)
            else:
                kind(private, download=True, **options)
            for made in Path(private).iterdir():
                try:
                    made.rename(root / made.name)
                except OSError:
                    if not (root / made.name).is_dir():  # else another job finished first
                        raise
    except (OSError, HTTPException, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        wanted = getattr(kind, "filename", "the files that torchvision downloads")
        raise InputError(
            f"Cannot download {kind.__name__} to {root}: {cause}.\n"
            f"Put {wanted} there, or set {variable} to such a folder."
        ) from error
