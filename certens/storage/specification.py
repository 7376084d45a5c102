"""Storing, reading and comparing a specification: the frozen dataclass that says what some work is.

Every field counts, those of the settings within it too, unless `setting(..., free=True)` made it. A field
that an older release did not store has its default, so a new setting's default must be what was done before.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import msgspec

from certens.errors import InputError

T = TypeVar("T")

_LONGEST_SHOWN = 60  # characters: a hash or a table of numbers would tell a reader nothing


def as_stored(value: Any) -> Any:
    """Plain dicts and lists, without the fields that are free to change."""
    if is_dataclass(value):
        kept = [field.name for field in fields(value) if not field.metadata.get("free")]
        return {name: as_stored(getattr(value, name)) for name in kept}
    if isinstance(value, list | tuple):
        return [as_stored(item) for item in value]
    return value


def from_stored(kind: type[T], stored: dict[str, Any], path: object) -> T:
    """The specification that `as_stored` gave, with its types checked. It has a field `settings`."""
    try:
        # Settings are not valid without a place to write to, which is free and so is not stored.
        found = msgspec.convert(stored | {"settings": stored["settings"] | {"out": str(path)}}, kind)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise damaged(path, error) from None
    if unknown := list(_unknown_keys(stored, as_stored(found))):
        raise InputError(
            f"{path} has {', '.join(unknown[:4])}, which this certens does not know. "
            "Upgrade certens to open it."
        )
    return found


def check_same(work: str, stored: Any, given: Any) -> None:
    """Refuse to go on with `work` under another specification, and name the first few differences."""
    if differences := list(_differences(stored, given)):
        raise InputError(
            f"{work} was started with {', '.join(differences[:4])}. Nothing was changed.\n"
            "Repeat its settings to go on with it, or choose another --out."
        )


def check_format(number: int, newest: int, path: object) -> None:
    if number > newest:
        raise InputError(
            f"{path} has format {number}, from a newer certens; this one reads up to {newest}. "
            "Upgrade certens to open it."
        )


def damaged(path: object, error: Exception) -> InputError:
    return InputError(f"{path} is damaged, or not from certens: {error!r}.")


def _differences(stored: Any, given: Any) -> Iterator[str]:
    ours, theirs = as_stored(stored), as_stored(given)
    for field in fields(stored):
        name = field.name
        if name not in ours or ours[name] == theirs[name]:
            continue
        if "called" in field.metadata:
            yield f"other {field.metadata['called']}"
        elif isinstance(ours[name], dict) and isinstance(theirs[name], dict):
            yield from _differences(getattr(stored, name), getattr(given, name))
        elif max(len(str(ours[name])), len(str(theirs[name]))) > _LONGEST_SHOWN:
            yield f"other {name}"
        else:
            yield f"{name}={ours[name]} and not {theirs[name]}"


def _unknown_keys(stored: Any, understood: Any) -> Iterator[str]:
    if isinstance(stored, dict):
        for name, value in stored.items():
            if name in understood:
                yield from _unknown_keys(value, understood[name])
            else:
                yield name
    elif isinstance(stored, list):
        for value, known in zip(stored, understood, strict=True):
            yield from _unknown_keys(value, known)
