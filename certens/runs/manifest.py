"""`run.json`: what made a run, and all that is needed to solve its tallies."""

import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

from certens.errors import InputError
from certens.maths.bounds import Method
from certens.maths.panel import Panel
from certens.maths.stopping import Schedule
from certens.maths.threats import Ball
from certens.storage import check_same

FORMAT = 1
_HASHES = ("checkpoints", "data", "subspaces")


@dataclass(frozen=True)
class Manifest:
    """A run goes on only with the same `settings`. `origin` is never compared."""

    settings: dict[str, Any]
    balls: list[dict[str, Any]]
    classes: int
    origin: dict[str, Any]

    @cached_property
    def method(self) -> Method:
        balls = tuple(replace(Ball(**ball), inside=tuple(ball["inside"])) for ball in self.balls)
        plain = {name: self.settings[name] for name in ("sigma", "alpha", "order", "estimator", "two_sided")}
        return Method(**plain, schedule=Schedule(**self.settings["schedule"]), balls=balls)

    @cached_property
    def panel(self) -> Panel:
        return Panel.of(self.settings["weights"], self.settings["consensus"], self.settings["classifiers"])

    @property
    def stops_early(self) -> bool:
        return len(self.method.schedule.looks) > 1

    @property
    def decided_radii(self) -> list[float]:
        """The targets, unless the inputs stopped for another α: at this one they may still be open."""
        stopped_for = self.origin.get("stopped_for_alpha", self.settings["alpha"])
        return self.settings["radii"] if stopped_for == self.settings["alpha"] else []

    def changed(self, **settings: Any) -> "Manifest":
        moves = self.stops_early and settings.get("alpha", self.method.alpha) != self.method.alpha
        origin = {"stopped_for_alpha": self.method.alpha} | self.origin if moves else self.origin
        return replace(self, settings=self.settings | settings, origin=origin)

    def check_same(self, settings: dict[str, Any], folder: object) -> None:
        check_settings(self.settings, settings, folder)

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"

    @staticmethod
    def loads(text: str | bytes, path: object) -> "Manifest":
        try:
            stored = json.loads(text)
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {stored['format']}, from a newer certens; "
                    f"this one reads up to {FORMAT}. Upgrade certens to open it."
                )
            manifest = Manifest(**{field.name: stored[field.name] for field in fields(Manifest)})
            manifest.method, manifest.panel  # noqa: B018 (a damaged file fails here, and not later)
            itemgetter("seed", "precision", "device", "keep_gradients", "radii", *_HASHES)(manifest.settings)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or not from certens: {error!r}.") from None
        return manifest


def check_settings(stored: dict[str, Any], given: dict[str, Any], folder: object) -> None:
    """Refuse settings that are not those of the run, or of a job that is queued for it."""
    check_same(f"The run in {folder}", stored, given, hashes=_HASHES, derived=("schedule", "subspaces"))
