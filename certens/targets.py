"""The targets and tolerances of stopping early, as users write them and as a run stores them.

Like `certens.settings`, this imports nothing heavy.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from certens.errors import InputError

ByThreat = dict[str, list[float]]


def by_threat(given: Any, own: str) -> ByThreat:
    """From `[0.5, "l1=1.0"]`, `{"l1": [0.5, 1.0]}` or one number. A bare number is for the threat `own`."""
    found: ByThreat = {}
    for threat, value in _pairs(given):
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"Cannot read {value!r} as a radius. Write a number, or a threat and a number: l1=0.5."
            ) from None
        found.setdefault(threat or own, []).append(number)
    return {threat: sorted(found[threat]) for threat in sorted(found, key=lambda name: (name != own, name))}


def threat_objects(*goals: Any) -> list[Any]:
    """The threats that are given as objects, and so need no entry of their own among the threats."""
    return [key for each in goals if isinstance(each, Mapping) for key in each if hasattr(key, "full_name")]


def as_stored(found: ByThreat, own: str) -> list[float | str]:
    return [value if threat == own else f"{threat}={value!r}" for threat in found for value in found[threat]]


def check(radii: Any, tolerance: Any) -> None:
    if not all(0 <= value < math.inf for own in by_threat(radii, "").values() for value in own):
        raise InputError("The radii to certify must be finite, and 0 or more.")
    if not all(0 < value < math.inf for own in by_threat(tolerance, "").values() for value in own):
        raise InputError("The tolerance must be positive and finite. Leave it out to use every sample.")


def _pairs(given: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        for threat, values in given.items():
            yield from ((getattr(threat, "full_name", str(threat)), value) for value in _listed(values))
        return
    for each in _listed(given):
        threat, _, value = each.rpartition("=") if isinstance(each, str) else ("", "", each)
        yield threat.strip(), value


def _listed(values: Any) -> list[Any]:
    if values is None:
        return []
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
