"""Class lists: the names of a model's classes, one a line, in the order of its outputs."""

import re
from collections.abc import Sequence
from pathlib import Path

from certens.errors import InputError

HOW = "a text file with the folder name of each of the model's classes, one a line, in label order"
# A space ends only an ImageNet identifier: a folder `tiger` is not the class `tiger shark`.
_SEPARATOR = re.compile(r"[,;\t]|(?<=n\d{8})\s")
_MAX_BYTES = 64 * 2**20


def read_class_list(path: Path) -> list[str]:
    """The lines that name a class, in label order. Where they end in a number, that is the label."""
    lines = read_lines(path, "class list")
    rows = [_SEPARATOR.split(line) for line in lines]
    numbers = [whole_number(row[1]) if len(row) > 1 else None for row in rows]
    if 2 * numbers.count(None) >= len(lines) or numbers == list(range(1, len(lines) + 1)):
        return lines
    if set(numbers) != set(range(len(lines))):
        raise InputError(
            f"The class list {path} gives its classes numbers, but not one each from 0 to {len(lines) - 1}."
            "\nMend those and remove any heading, or give only the names, in label order."
        )
    return [lines[numbers.index(label)] for label in range(len(lines))]


def whole_number(cell: str) -> int | None:
    """Also as a spreadsheet writes one: 2.0, 2,0 or 2E+00."""
    try:
        value = float(cell.strip("\"' ").replace(",", "."))
    except ValueError:
        return None
    return int(value) if value.is_integer() else None


def read_lines(path: Path, what: str) -> list[str]:
    """The lines of a small text file that hold something."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over 64 MiB, too large for a {what}.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = (line.strip().strip(",;").strip() for line in text.splitlines())
    return [line for line in lines if line]


def labels_of(folders: Sequence[str], lines: Sequence[str], path: Path) -> list[int]:
    """Each folder's place in the list. A description may follow the name, as in `n01440764 tench`."""
    whole: dict[str, list[int]] = {}
    leading: dict[str, list[int]] = {}
    for label, line in enumerate(lines):
        whole.setdefault(line.strip("\"'"), []).append(label)
        name = _SEPARATOR.split(line)[0]
        leading.setdefault(name.strip("\"' "), []).append(label)

    labels = []
    for folder in folders:
        found = whole.get(folder) or leading.get(folder)
        if not found:
            raise InputError(
                f"The class list {path} has no line for the folder {folder!r}. It must be {HOW}."
            )
        if len(found) > 1:
            raise InputError(
                f"The class list {path} names {folder!r} {len(found)} times. Keep one line for it."
            )
        labels.append(found[0])
    return labels
