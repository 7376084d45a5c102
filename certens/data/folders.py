"""Folders of images, in the order of torchvision's ImageFolder: by class, and then by path."""

import copy
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certens.data import classes, decoding, tree
from certens.data.dataset import Dataset
from certens.data.labels import as_numbers, find_label_file, read_label_file
from certens.errors import InputError
from certens.models import Preprocessing

_THREADS = 4  # Pillow releases the interpreter's lock while it decodes and resizes
_AHEAD = 64  # images: 10 MB of ImageNet crops
_HASHED_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _Listing:
    """The image files of each class, by the class's name. The paths are relative to the root."""

    files: dict[str, list[str]]
    label_file: Path | None
    remarks: list[str]


class FolderDataset(Dataset):
    """The images under `root/<class>/`, or those of a flat folder with a label file.

    A class's label is its place in the class list, or else among the sorted names.
    """

    def __init__(
        self, root: Path, class_list: Path | None, label_file: Path | None, crop: decoding.Crop | None = None
    ) -> None:
        listing = _listing(root, label_file)
        names = list(listing.files)
        self._root, self._class_list, self._listing = root, class_list, listing
        self._files = [file for each in listing.files.values() for file in each]
        self._classes: int | None = len(names)
        if class_list is not None:
            lines = classes.read_class_list(class_list)
            self._classes = len(lines)
            labels = classes.labels_of(names, lines, class_list)
            self._order = str(class_list)
        elif listing.label_file is not None and (numbers := as_numbers(names, listing.label_file)):
            self._classes = None  # the numbers do not show how many there are
            labels = numbers
            self._order = "its numbers"
        else:
            _check_order(root, names)
            labels = list(range(len(names)))
            self._order = "the order of their names"

        sample = self._files[:: math.ceil(len(self._files) / decoding.SIZE_SAMPLE)]
        crop = crop or decoding.choose_crop([decoding.size_of(root / file) for file in sample])
        self._treatment: decoding.Crop | Preprocessing = crop
        counts = [len(each) for each in listing.files.values()]
        super().__init__(str(root), np.repeat(labels, counts), (3, crop.crop, crop.crop), self._notes())

    @property
    def class_count(self) -> int:
        return self._classes or super().class_count

    def prepared_by(self, preprocessing: Preprocessing | None) -> Dataset:
        if preprocessing is None or self._treatment != decoding.IMAGENET:
            return self
        other = copy.copy(self)
        other._treatment = preprocessing
        other._fingerprint = None
        other.shape = decoding.read(self._root / self._files[0], preprocessing).shape
        other.notes = other._notes()
        return other

    def check_classes(self, count: int) -> None:
        if self._classes is None:
            return super().check_classes(count)
        if self._classes == count:
            return None
        if self._class_list is not None:
            raise InputError(
                f"{self._class_list} lists {self._classes} classes, but the model has {count}. "
                f"It must be {classes.HOW}, with no heading."
            )
        kind = "classes" if self._listing.label_file else "class folders"
        raise InputError(
            f"{self._listing.label_file or self.name} has {self._classes} {kind}, but the model has {count} "
            f"classes, so the labels are unknown.\nGive a class list with --classes: {classes.HOW}."
        )

    def _notes(self) -> list[str]:
        label_file, count = self._listing.label_file, len(self._listing.files)
        where = f"{count} classes of {label_file}" if label_file else f"{count} class folders"
        summary = f"{len(self._files)} images in {where}, {self._treatment.description}"
        return [f"{summary}, labelled by {self._order}.", *self._listing.remarks]

    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[np.uint8]]:
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="certens-decode")
        pending: deque[Future[NDArray[np.uint8]]] = deque()
        try:
            for index in indices:
                pending.append(pool.submit(decoding.read, self._root / self._files[index], self._treatment))
                if len(pending) > _AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _content(self) -> Iterator[bytes]:
        """Every file's name and size, and the bytes of all files or, past 128 MiB, of an even sample."""
        if isinstance(self._treatment, Preprocessing):
            yield self._treatment.description.encode()
        with tree.reading():
            sizes = [os.path.getsize(os.path.join(self._root, file)) for file in self._files]
            for file, size in zip(self._files, sizes, strict=True):
                yield os.fsencode(f"{file} {size}\n")
            for file in self._files[:: sum(sizes) // _HASHED_BYTES + 1]:
                yield (self._root / file).read_bytes()


def _listing(root: Path, label_file: Path | None) -> _Listing:
    folders = tree.subfolders(root)
    files: dict[str, list[str]] = {}
    added, hidden, others = [], [], []
    for folder in folders:
        files[folder] = []
        for parent, name in sorted(tree.files(root, folder)):
            file = f"{parent}/{name}"
            usual = name.lower().endswith(decoding.EXTENSIONS)
            if not tree.is_visible(file):
                if usual:
                    hidden.append(file)
            elif usual or decoding.is_image(os.path.join(root, file)):
                files[folder].append(file)
                if not usual:
                    added.append(file)
            else:
                others.append(file)
    loose = sorted(tree.own_images(root))
    inside = [file for each in files.values() for file in each]

    if not inside and not loose:
        raise InputError(
            f"{root} has no images. They belong in a folder for each class: <class>/<image>.png."
        )
    is_flat = len(inside) == len(files.get("images", ()))
    if label_file is None and is_flat:
        label_file = find_label_file(root)
    if label_file is not None:
        return _by_label_file(label_file, loose + inside)
    if len(loose) > len(inside) or (is_flat and folders == ["images"]):
        raise InputError(
            f"{root} has {len(loose) or len(inside)} images outside any class folder, and no labels.\n"
            f"Move each to {root / '<class>'}/, or give the file of their classes with --labels."
        )

    hidden += [e.name for e in os.scandir(root) if e.is_dir() and not tree.is_visible(e.name)]
    remarks = {
        "Indices or labels differ from ImageFolder's, which reads hidden files and folders": hidden,
        "Indices differ from ImageFolder's, which skips images for their extension": added,
        "Images outside the class folders are left out": loose,
        "Files that are no images are left out": others,
    }
    return _Listing(files, None, [f"{what}: {_some(found)}." for what, found in remarks.items() if found])


def _by_label_file(path: Path, images: list[str]) -> _Listing:
    kinds, named = read_label_file(path, images)
    files: dict[str, list[str]] = {name: [] for name in sorted(named)}
    for image, kind in sorted(zip(images, kinds, strict=True)):
        files[kind].append(image)
    return _Listing(files, path, [])


def _some(files: list[str]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"


def _check_order(root: Path, folders: list[str]) -> None:
    if all(map(str.isdecimal, folders)) and folders != sorted(folders, key=int):
        raise InputError(
            f"The folders of {root} are numbers, which sort one way as text (1, 10, 2) and another by value."
            f"\nSay which the model was trained with, by --classes: {classes.HOW}."
        )
