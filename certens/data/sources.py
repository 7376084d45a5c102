"""From the name of a source to its data set."""

import os
import tempfile
from http.client import HTTPException
from pathlib import Path

from certens.data.arrays import ArrayDataset, open_npz
from certens.data.dataset import Dataset
from certens.errors import InputError

_SPLIT_FOLDERS = {"test": ("val", "test"), "train": ("train",)}
_CLASS_LISTS = ("classes.txt", "LOC_synset_mapping.txt")


def open_dataset(
    source: str | os.PathLike[str], *, split: str = "test", classes: str | os.PathLike[str] | None = None
) -> Dataset:
    """Open `cifar10`, `imagenet`, a folder of class folders, or an .npz with `images` and `labels`.

    `split` is "test" or "train", for a source that has both. `classes` is the path of a class list, which
    gives class folders their labels. Call `check_classes` before trusting the labels with a model.
    """
    if split not in _SPLIT_FOLDERS:
        raise InputError(f"The split is 'test' or 'train', not {split!r}.")
    path = Path(source).expanduser()
    class_list = None if classes is None else Path(classes).expanduser()
    if source == "imagenet":
        return _imagenet(split, class_list)
    if source != "cifar10" and os.path.isdir(path):
        return _folder(path, split, class_list, imagenet=False)
    if source != "cifar10" and not os.path.exists(path):
        raise InputError(
            f"{source} does not exist. Give cifar10, imagenet, a folder of class folders or an .npz."
        )
    if class_list is not None:
        raise InputError(
            f"A class list is for folders, and {source} has its own labels. Leave out --classes."
        )
    return _cifar10(split) if source == "cifar10" else open_npz(path)


def _imagenet(split: str, class_list: Path | None) -> Dataset:
    root = os.environ.get("IMAGENET_DIR")
    folder = _SPLIT_FOLDERS[split][0]
    if not root:
        raise InputError(f"Set IMAGENET_DIR to the folder that holds ImageNet's {folder}/<class>/*.JPEG.")
    path = Path(root).expanduser()
    if not os.path.isdir(path / folder):
        raise InputError(
            f"IMAGENET_DIR is {root}, which has no {folder} folder. Set it to the one that does."
        )
    dataset = _folder(path, split, class_list, imagenet=True)
    dataset.check_classes(1000)
    return dataset


def _folder(root: Path, split: str, class_list: Path | None, *, imagenet: bool) -> Dataset:
    from certens.data.decoding import IMAGENET
    from certens.data.folders import FolderDataset

    try:
        splits = [root / name for name in _SPLIT_FOLDERS[split] if _holds_split(root / name)]
        if not splits and any(_holds_split(root / name) for name in ("train", "val", "test")):
            raise InputError(f"{root} has no {split} split. Name the folder that holds the class folders.")
        folder = splits[0] if splits else root
        lists = (each / name for each in (folder, root) for name in _CLASS_LISTS)
        class_list = class_list or next(filter(Path.is_file, lists), None)
        return FolderDataset(folder, class_list, IMAGENET if imagenet else None)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _holds_split(path: Path) -> bool:
    """Whether a folder is a split. One named `train` that has no folders in it is the class of trains."""
    return path.is_dir() and (path.name != "train" or any(map(Path.is_dir, path.iterdir())))


def _cifar10(split: str) -> Dataset:
    from torchvision.datasets import CIFAR10

    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "certens")
    root = Path(os.environ.get("CIFAR10_DIR") or cache).expanduser()
    if root.name == CIFAR10.base_folder:
        root = root.parent
    batches = root / CIFAR10.base_folder
    try:
        if not batches.exists():
            _download_cifar10(root)
    except (OSError, HTTPException, RuntimeError) as error:
        raise InputError(
            f"Cannot download CIFAR-10 to {root}: {error}.\n"
            f"Put {CIFAR10.filename} there, or set CIFAR10_DIR to a folder that has it."
        ) from error
    try:
        data = CIFAR10(root, train=split == "train")  # verifies each file's checksum before it unpickles
    except RuntimeError as error:
        raise InputError(
            f"{batches} is incomplete or damaged. Delete it, and it is fetched again."
        ) from error
    return ArrayDataset("cifar10", data.data.transpose(0, 3, 1, 2), data.targets)


def _download_cifar10(root: Path) -> None:
    """Unpack in private and rename, so that jobs which start together never see half of the files."""
    from torchvision.datasets import CIFAR10, utils

    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as private:
        if utils.check_integrity(root / CIFAR10.filename, CIFAR10.tgz_md5):
            utils.extract_archive(root / CIFAR10.filename, private)
        else:
            CIFAR10(private, download=True)
        try:
            Path(private, CIFAR10.base_folder).rename(root / CIFAR10.base_folder)
        except OSError:
            if not (root / CIFAR10.base_folder).is_dir():  # else another job finished first
                raise
