"""Folders of class folders, in the order of torchvision's ImageFolder."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from certens.data import classes
from certens.data.dataset import Dataset
from certens.data.decoding import EXTENSIONS, Preprocessing, choose_preprocessing
from certens.errors import InputError

_THREADS = 4  # Pillow releases the interpreter's lock while it decodes and resizes
_AHEAD = 64  # images: 10 MB of ImageNet crops
_SIZE_SAMPLE = 32  # files
_HASHED_BYTES = 128 * 2**20


class FolderDataset(Dataset):
    """The images under `root/<class>/`, labelled by a class list or else by the order of the folders."""

    def __init__(
        self, root: Path, class_list: Path | None, preprocessing: Preprocessing | None = None
    ) -> None:
        folders = sorted(each.name for each in os.scandir(root) if each.is_dir() and _visible(each.name))
        files = [_image_files(root, folder) for folder in folders]
        self._root, self._class_list = root, class_list
        self._files = [file for each in files for file in each]
        _check_sorted(root, len(self._files))

        if class_list is None:
            _check_order(root, folders)
            self._classes, labels = len(folders), list(range(len(folders)))
        else:
            lines = classes.read_class_list(class_list)
            self._classes, labels = len(lines), classes.labels_of(folders, lines, class_list)

        sample = self._files[:: math.ceil(len(self._files) / _SIZE_SAMPLE)]
        self._preprocessing = preprocessing or choose_preprocessing([root / file for file in sample])
        resize, crop = self._preprocessing.resize, self._preprocessing.crop
        treatment = (
            f"kept at {crop}×{crop}" if resize == crop else f"resized to {resize} and cropped to {crop}"
        )
        note = (
            f"{len(self._files)} images in {len(folders)} class folders, {treatment}, "
            f"labelled by {class_list or 'the order of the folders'}."
        )
        super().__init__(str(root), np.repeat(labels, list(map(len, files))), (3, crop, crop), [note])

    @property
    def class_count(self) -> int:
        return self._classes

    def check_classes(self, count: int) -> None:
        if self._classes == count:
            return
        if self._class_list is not None:
            raise InputError(
                f"{self._class_list} lists {self._classes} classes, but the model has {count}. "
                f"It must be {classes.HOW}, with no heading."
            )
        raise InputError(
            f"{self.name} has {self._classes} class folders, but the model has {count} classes, so the "
            f"labels are unknown.\nGive a class list with --classes: {classes.HOW}."
        )

    def _read(self, indices: Iterator[int]) -> Iterator[NDArray[np.uint8]]:
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="certens-decode")
        pending: deque[Future[NDArray[np.uint8]]] = deque()
        try:
            for index in indices:
                pending.append(pool.submit(self._preprocessing.read, self._root / self._files[index]))
                if len(pending) > _AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _content(self) -> Iterator[bytes]:
        """Every file's name and size, and the bytes of all files or, past 128 MiB, of an even sample."""
        try:
            sizes = [os.path.getsize(os.path.join(self._root, file)) for file in self._files]
            yield from (
                os.fsencode(f"{file} {size}\n") for file, size in zip(self._files, sizes, strict=True)
            )
            for file in self._files[:: sum(sizes) // _HASHED_BYTES + 1]:
                yield (self._root / file).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(EXTENSIONS)


def _image_files(root: Path, folder: str) -> list[str]:
    """The images at any depth in one class folder, relative to `root`."""

    def fail(error: OSError) -> None:
        raise error

    found, seen = [], set()
    for parent, children, names in os.walk(root / folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        children[:] = [c for c in children if _visible(c) and os.path.realpath(Path(parent, c)) not in seen]
        relative = Path(parent).relative_to(root).as_posix()
        found += [(relative, name) for name in names if _is_image(name)]
    return [f"{parent}/{name}" for parent, name in sorted(found)]


def _check_sorted(root: Path, in_folders: int) -> None:
    loose = sum(map(_is_image, os.listdir(root)))
    if loose > in_folders:
        raise InputError(
            f"{root} has {loose} images outside any class folder, so they have no labels.\n"
            f"Move each to {root / '<class>'}/. For ImageNet's val, LOC_val_solution.csv gives each file's "
            "class, or torchvision.datasets.ImageNet(root, 'val') sorts the original archives."
        )
    if not in_folders:
        raise InputError(
            f"{root} has no images. They belong in a folder for each class: <class>/<image>.png."
        )


def _check_order(root: Path, folders: list[str]) -> None:
    if all(map(str.isdecimal, folders)) and folders != sorted(folders, key=int):
        raise InputError(
            f"The folders of {root} are numbers, which sort one way as text (1, 10, 2) and another by value."
            f"\nSay which the model was trained with, by --classes: {classes.HOW}."
        )
