"""The names by which reports call a run's members. They are no part of its specification."""

import json
from collections.abc import Sequence
from pathlib import Path

from certens.errors import InputError
from certens.storage import whole_file

_FILE = "member-names.json"
_ENSEMBLES = ("logits", "softmax", "majority", "mixture", "consensus")


def check_names(names: Sequence[str], members: int) -> None:
    """Either none, or one for each member that is no other classifier's."""
    if names and len(names) != members:
        raise InputError(f"There are {members} members and {len(names)} names. Give one name for each.")
    for j, name in enumerate(names):
        if not name.strip() or not name.isprintable():
            raise InputError(f"A member's name must be printable text on one line, not {name!r}.")
        if name in (*_ENSEMBLES, *names[:j], *(f"member{k}" for k in range(members) if k != j)):
            raise InputError(f"{name} names another classifier. Give each member a name of its own.")


def write(folder: Path, names: Sequence[str]) -> None:
    read(folder)  # which refuses a file that is not ours
    with whole_file(folder / _FILE) as file:
        file.write(json.dumps({"member_names": list(names)}).encode() + b"\n")


def read(folder: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads((folder / _FILE).read_bytes())["member_names"]]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / _FILE} is damaged, or not from certens. Move it away.") from None
