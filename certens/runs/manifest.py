"""`run.json`: a specification, and where it came from. The file is written once, and never again."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from certens.errors import InputError
from certens.runs.specification import Specification
from certens.storage.specification import as_stored, check_format, damaged, from_stored

FORMAT = 2

Spec = TypeVar("Spec", bound=Specification)


@dataclass(frozen=True)
class Manifest(Generic[Spec]):
    spec: Spec
    origin: dict[str, Any]  # for people: it is never compared
    format: int
    digest: str  # of the specification as it is stored. Each record repeats it


def encode(spec: Specification, origin: dict[str, Any]) -> bytes:
    stored = {"format": FORMAT, "command": spec.command, **as_stored(spec), "origin": origin}
    return json.dumps(stored, indent=1).encode() + b"\n"


def read(path: Path, kind: type[Spec]) -> Manifest[Spec]:
    try:
        stored = json.loads(path.read_bytes())
        number = stored["format"]
        check_format(number, FORMAT, path)
        # Before any upgrade or default, so that no later release changes it.
        bound = json.dumps(stored | {"origin": None}, sort_keys=True)
        if number == 1:
            stored = _upgraded(stored)
        del stored["format"]
        command, origin = stored.pop("command"), dict(stored.pop("origin"))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None
    if command != kind.command:
        raise InputError(f"{path.parent} is from certens {command}, not {kind.command}. Name another folder.")
    digest = hashlib.sha256(bound.encode()).hexdigest()[:16]
    return Manifest(from_stored(kind, stored, path), origin, number, digest)


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 as format 2. The settings that it lacks get their defaults."""
    settings, origin = stored["settings"] | {"noise": "gaussian", "shares": "fixed"}, dict(stored["origin"])
    alpha = origin.pop("stopped_for_alpha", None) or settings["alpha"]
    stopped_for = {"alpha": alpha} | {name: settings[name] for name in ("estimator", "order", "two_sided")}
    moved = {
        "subspaces": settings.pop("subspaces"),
        "schedule": settings.pop("schedule"),
        "stopped_for": None if alpha == settings["alpha"] else stopped_for,
    }
    return stored | moved | {"command": "certify", "settings": settings, "models": None, "origin": origin}
