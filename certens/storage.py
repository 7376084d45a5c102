"""What lets a run or a training go on after a kill: files that appear whole, and settings that stay."""

import json
import os
import secrets
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from certens.errors import InputError


@contextmanager
def whole_file(path: Path, publish: Callable[[Path, Path], object] = os.replace) -> Iterator[BinaryIO]:
    """A file that appears under its name complete, or not at all."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with saving(path):
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and name the file if writing it fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Check the free space and the permissions. What was saved is kept, and the same command goes on."
        ) from error


def check_same(
    work: str,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    *,
    hashes: Container[str],
    derived: Container[str] = (),
) -> None:
    """Refuse to go on with `work` under other settings, and name the first few that differ.

    A setting that is not stored is still open. The values of `hashes` would tell a reader nothing. Nor would
    those of the `derived` settings, which follow from others, and are named only if they alone differ.
    """
    stored, given = json.loads(json.dumps([stored, given]))  # a tuple may have been stored as a list
    differing = [name for name, value in given.items() if stored.get(name, value) != value]
    causes = [name for name in differing if name not in derived] or differing
    differences = [
        f"other {name}"
        if name in hashes or name in derived
        else f"{name}={stored[name]} and not {given[name]}"
        for name in sorted(causes, key=lambda name: name not in hashes)
    ]
    if differences:
        raise InputError(
            f"{work} was started with {', '.join(differences[:4])}. Nothing was changed.\n"
            "Repeat its settings to go on with it, or choose another --out."
        )
