"""What a tree of image folders holds: its images, and whether its folders are classes or splits."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from certens.data.decoding import is_image
from certens.data.labels import find_label_file
from certens.errors import InputError

_KINDS = {
    "train": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "valset", "dev", "eval"},
    "test": {"test", "testing", "testset"},
}


@dataclass(frozen=True)
class _Branch:
    """One folder of the root."""

    path: Path
    folders: frozenset[str]  # those in it that hold images
    has_own_images: bool

    @property
    def kind(self) -> str | None:
        return split_kind(self.path.name)

    @property
    def is_flat(self) -> bool:
        return self.folders <= {"images"}

    @property
    def has_labels(self) -> bool:
        return not self.is_flat or find_label_file(self.path) is not None


def split_kind(name: str) -> str | None:
    """train, val or test, for a name such as `Train`, `test_set` or `val2017`."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    kinds = [kind for kind, spellings in _KINDS.items() if words & spellings]
    return kinds[0] if len(kinds) == 1 else None


def choose_split(root: Path, asked: str | None, default: str, *, labelled: bool) -> Path | None:
    """The folder of the split, or None if the folders of `root` are classes.

    `asked` is a folder's name or a kind. Without it, the test split is taken if it has labels, and else the
    validation split. `labelled` says that the user has given a class list or a label file.
    """
    branches = [branch for name in subfolders(root) if (branch := _branch(root / name))]
    named = [each for each in branches if each.path.name == asked]
    if named and not named[0].is_flat and not named[0].kind:
        return named[0].path
    if not _are_splits(root, branches, labelled):
        return None

    if asked:
        kinds = [split_kind(asked) or asked]
    elif default == "test":
        kinds = ["test", "val"]
    else:
        kinds = [default]
    for kind in kinds:
        found = named or [each for each in branches if each.kind == kind]
        # Kaggle's test images lie in one folder, named for no class.
        most = max(len(each.folders) for each in branches)
        hidden = [each for each in found if kind == "test" and len(each.folders) == 1 < most]
        if not asked:
            found = [each for each in found if each.has_labels and (each not in hidden or each.is_flat)]
        if len(found) > 1:
            raise InputError(f"{root} has the {kind} splits {_names(found)}. Name one with --split.")
        if found:
            return found[0].path
    lacking = f"no {asked} split" if asked else f"no {' or '.join(kinds)} split with labels"
    raise InputError(f"{root} has {lacking}. It has {_names(branches)}: name one with --split.")


@contextmanager
def reading() -> Iterator[None]:
    """Name the file or folder that cannot be read."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def subfolders(folder: Path) -> list[str]:
    return sorted(each.name for each in os.scandir(folder) if each.is_dir() and is_visible(each.name))


def files(root: Path, folder: str) -> Iterator[tuple[str, str]]:
    """The files at any depth in one folder, hidden ones too: the path of each one's parent, and its name."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, children, names in os.walk(root / folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        children[:] = [c for c in children if os.path.realpath(Path(parent, c)) not in seen]
        relative = Path(parent).relative_to(root).as_posix()
        yield from ((relative, name) for name in names)


def own_images(folder: Path) -> Iterator[str]:
    """The names of the images that lie directly in a folder."""
    with os.scandir(folder) as entries:
        yield from (e.name for e in entries if is_visible(e.name) and not e.is_dir() and is_image(e.path))


def is_visible(path: str) -> bool:
    return not any(part.startswith(".") or part == "__MACOSX" for part in path.split("/"))


def _are_splits(root: Path, branches: list[_Branch], labelled: bool) -> bool:
    """A split has class folders or a label file. A class has images, or folders that others lack."""
    splits = [each for each in branches if each.kind and each.has_labels]
    others = [each for each in branches if not each.kind]
    if splits and (not others or len({each.kind for each in splits}) > 1):
        return True
    if any(split.is_flat or len(split.folders & other.folders) > 1 for split in splits for other in others):
        return True

    if labelled:  # then a flat folder can be a split, and the class list checks the classes
        return bool(branches) and not others and len({each.kind for each in branches}) > 1
    nested = [each for each in branches if len(each.folders) > 1 and not each.has_own_images]
    alike = len(nested) == len(branches) > 1 and len({each.folders for each in nested}) == 1
    odd_one = any(each.kind for each in nested) and any(each.is_flat for each in others)
    if alike or odd_one or (len(branches) > 1 and not others):
        raise InputError(
            f"The folders of {root} ({_names(branches)}) could be classes or splits.\n"
            "Name a split's own folder as --data, or list the classes with --classes."
        )
    return False


def _branch(path: Path) -> _Branch | None:
    """None for a folder without images."""

    def holds_images(name: str) -> bool:
        found = (f"{parent}/{file}" for parent, file in files(path, name))
        return any(is_visible(file) and is_image(f"{path}/{file}") for file in found)

    folders = frozenset(filter(holds_images, subfolders(path)))
    has_own_images = any(own_images(path))
    return _Branch(path, folders, has_own_images) if folders or has_own_images else None


def _names(branches: list[_Branch]) -> str:
    shown = ", ".join(each.path.name for each in branches[:5])
    return f"{shown}, ..." if len(branches) > 5 else shown
