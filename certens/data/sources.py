"""From the name of a source to its data set."""

import os
from pathlib import Path

from certens.data import named, tree
from certens.data.arrays import open_npz, open_tensors
from certens.data.built import open_built
from certens.data.dataset import Dataset
from certens.data.decoding import IMAGENET, Crop
from certens.data.folders import FolderDataset
from certens.errors import InputError
from certens.models.factories import Factory

PathLike = str | os.PathLike[str]

_CLASS_LISTS = ("classes.txt", "LOC_synset_mapping.txt")


def open_dataset(
    source: PathLike,
    *,
    split: str | None = None,
    classes: PathLike | None = None,
    labels: PathLike | None = None,
    default_split: str = "test",
) -> Dataset:
    """Open `imagenet`, a data set of torchvision's by name, a folder, an .npz or .pt file, or a factory.

    A `split` that is asked for must exist. Without one, a source that has splits gives `default_split`, or
    for "test" its validation split if it has no other. `classes` is the path of a class list, and `labels`
    that of a flat folder's label file. Call `check_classes` before trusting the labels with a model.
    """
    path = Path(source).expanduser()
    class_list = None if classes is None else Path(classes).expanduser()
    label_file = None if labels is None else Path(labels).expanduser()
    if source == "imagenet":
        return _imagenet(split or default_split, class_list, label_file)
    name = named.torchvision_name(os.fspath(source)) if source == "cifar10" or not path.exists() else None
    if name is None and path.is_dir():
        return _in_split(_folder(path, split, default_split, class_list, label_file), split)

    factory = Factory.parse(source)
    if name is None and factory is None and not path.exists():
        raise InputError(
            f"{source} does not exist. Give a folder, an .npz or .pt file, a factory, or one of the names "
            f"imagenet, {', '.join(named.NAMES)}."
        )
    if class_list or label_file:
        flag = "--classes" if class_list else "--labels"
        raise InputError(f"{flag} is for folders, and {source} has its own labels. Leave it out.")
    if name is not None:
        return named.open_named(name, split or default_split)
    if factory is not None:
        return _in_split(open_built(factory, split, default_split), split)
    return _in_split(open_tensors(path) if path.suffix in (".pt", ".pth") else open_npz(path), split)


def _in_split(dataset: Dataset, split: str | None) -> Dataset:
    """A source without splits is its own test set, and has no other."""
    if dataset.split is None and split not in (None, "test"):
        raise InputError(f"{dataset.name} has no splits, and so no split {split!r}. Leave out --split.")
    if dataset.split and split and tree.split_kind(split) != tree.split_kind(dataset.split):
        raise InputError(f"{dataset.name} is the split {dataset.split}, and not {split}. Leave out --split.")
    return dataset


def _imagenet(split: str, class_list: Path | None, label_file: Path | None) -> Dataset:
    if split not in ("test", "val", "train"):
        raise InputError(f"imagenet has no split {split!r}. Use val or train.")
    folder = "train" if split == "train" else "val"  # its test labels are secret, so papers test on val
    root = os.environ.get("IMAGENET_DIR")
    if not root:
        raise InputError(f"Set IMAGENET_DIR to the folder that holds ImageNet's {folder}/<class>/*.JPEG.")
    path = Path(root).expanduser()
    if not os.path.isdir(path / folder):
        raise InputError(
            f"IMAGENET_DIR is {root}, which has no {folder} folder. Set it to the one that does."
        )
    dataset = _images(path / folder, path, class_list, label_file, IMAGENET)
    dataset.split = folder
    dataset.check_classes(1000)
    return dataset


def _folder(
    root: Path, split: str | None, default_split: str, class_list: Path | None, label_file: Path | None
) -> Dataset:
    labelled = bool(class_list or label_file or _class_list_in(root))
    with tree.reading():
        folder = tree.choose_split(root, split, default_split, labelled=labelled)
    dataset = _images(folder or root, root, class_list, label_file)
    if folder is not None:
        dataset.split = folder.name
    elif split is not None and tree.split_kind(root.name) == split:
        dataset.split = root.name
    return dataset


def _images(
    folder: Path, root: Path, class_list: Path | None, label_file: Path | None, crop: Crop | None = None
) -> Dataset:
    with tree.reading():
        return FolderDataset(folder, class_list or _class_list_in(folder, root), label_file, crop)


def _class_list_in(*folders: Path) -> Path | None:
    return next(filter(Path.is_file, (each / name for each in folders for name in _CLASS_LISTS)), None)
