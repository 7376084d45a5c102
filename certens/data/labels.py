"""Label files, which give the class of each image in a flat folder."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from certens.data.classes import read_lines, whole_number
from certens.errors import InputError

_CLASS_HEADINGS = {"predictionstring", "label", "class", "classid", "class_id", "target", "category"}
_HOW = "Each line is an image's name and then its class, between tabs, commas, semicolons or spaces."


def find_label_file(folder: Path) -> Path | None:
    """Tiny ImageNet's or ImageNet's, where their archives put it."""
    folder = folder.absolute()
    holder = folder.parent if folder.name == "images" else folder
    places = [holder / "val_annotations.txt", holder / "LOC_val_solution.csv"]
    if holder.name == "val":  # Kaggle's archive has ILSVRC/Data/CLS-LOC/val
        places += [above / "LOC_val_solution.csv" for above in holder.parents[:4]]
        places.append(holder.parent / "val_annotations.txt")
    return next(filter(Path.is_file, places), None)


def read_label_file(path: Path, images: Sequence[str]) -> tuple[list[str], set[str]]:
    """The class of each of these image files, and all the classes that the file names.

    It may leave out the images' extensions, and may list more images than there are.
    """
    owners: dict[str, list[str]] = {}
    for image in images:
        for name in {Path(image).name, Path(image).stem}:
            owners.setdefault(name, []).append(image)
    rows, file_column, class_column = _table(path, read_lines(path, "label file"), owners)
    patterns = {_pattern(name) for name in owners}

    found: dict[str, str] = {}
    named = set()
    for row in rows:
        file = _file_name(row, file_column)
        if _pattern(file) not in patterns:  # a title, a heading or a total
            continue
        if len(row) <= class_column or not row[class_column]:
            raise InputError(f"{path} gives no class for {file}. {_HOW}")
        # ImageNet's cell goes on with boxes.
        kind = re.sub(r"(?<=^n\d{8})\s.*", "", row[class_column])
        named.add(kind)
        if len(owners.get(file, ())) > 1:
            raise InputError(f"{path} names {file}, which is {' or '.join(owners[file][:2])}. Rename one.")
        for image in owners.get(file, ()):
            if found.setdefault(image, kind) != kind:
                raise InputError(f"{path} gives {file} the classes {found[image]} and {kind}. Keep one line.")
    if lacking := [image for image in images if image not in found]:
        raise InputError(
            f"{path} has no line for {lacking[0]}, one of {len(lacking)} such images. "
            "Add the lines, or remove those images."
        )
    return [found[image] for image in images], named


def as_numbers(names: Sequence[str], path: Path) -> list[int] | None:
    """The classes of a label file as labels, if it gives numbers. None if it gives names."""
    numbers = [number for number in map(whole_number, names) if number is not None]
    if 2 * len(numbers) < len(names):
        return None
    for name in names:
        if (number := whole_number(name)) is None or not 0 <= number < 2**53:
            raise InputError(f"{path} has the class {name!r} among numbers. Give each a number, from 0.")
    return numbers


def _table(path: Path, lines: list[str], owners: dict[str, list[str]]) -> tuple[list[list[str]], int, int]:
    """The cells, under the delimiter at which some of them name images, and the two columns that matter."""
    for delimiter in "\t,; ":
        try:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip().strip("'") for cell in row] for row in reader]
        except csv.Error:
            continue
        start = next((n for n, row in enumerate(rows) if _names_an_image(row, owners)), None)
        if start is None:
            continue
        width = max(map(len, rows))
        matches = [len({_file_name(row, column) for row in rows} & owners.keys()) for column in range(width)]
        file_column = matches.index(max(matches))
        headed = [n for row in rows[:start] for n, cell in enumerate(row) if cell.lower() in _CLASS_HEADINGS]
        if len(headed) == 1 and headed[0] != file_column:
            return rows, file_column, headed[0]
        # Under a heading, the second of many columns may be anything.
        if not headed and file_column == 0 and not (start and len(rows[start - 1]) == width > 2):
            return rows, 0, 1
        raise InputError(f"{path} does not show which column is the class. {_HOW}")
    raise InputError(f"{path} names none of the images, such as {next(iter(owners.values()))[0]}. {_HOW}")


def _names_an_image(row: list[str], owners: dict[str, list[str]]) -> bool:
    return len(row) > 1 and any(_file_name(row, column) in owners for column in range(len(row)))


def _file_name(row: list[str], column: int) -> str:
    cell = row[column] if column < len(row) else ""
    return PureWindowsPath(cell).name if "/" in cell or "\\" in cell else cell


def _pattern(name: str) -> str:
    """What the names of one series share, such as val_7 and val_12."""
    return re.sub(r"\d+", "0", name)
