"""What tells a report's rows apart, and the notes on what keeps them from being compared."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from certens.reports.formats import Row
from certens.reports.measures import Measure
from certens.reports.sources import Source, groups, same_inputs

_ALWAYS_TOLD = ("n", "order", "precision")


class Labels:
    """What starts each source's rows. Short ones leave out a name or a count that all rows share."""

    def __init__(self, sources: Sequence[Source], *, short: bool = False) -> None:
        self.sources = sources
        self._short = short
        self._sets = groups(sources, same_inputs)
        self._inputs = {source: self._describe_inputs(source) for source in sources}
        self._is_one_family = len({source.sweep or source for source in sources}) == 1
        noises = (noise for source in sources for own in source.noises.values() for noise in own)
        self._tells_noise = any(noise.name != "gaussian" for noise in noises)
        names = dict.fromkeys(name for source in sources for name in source.settings)
        self._settings = [
            name
            for name in names
            if name in _ALWAYS_TOLD or len({s.settings[name] for s in sources if name in s.settings}) > 1
        ]

    @cached_property
    def on_inputs(self) -> str:
        """For a title, if that can take the place of a column."""
        count = len(self.sources[0])
        if not self._short or any(self.inputs(source) != str(count) for source in self.sources):
            return ""
        return f" on {count:,} inputs" if count > 1 else " on 1 input"

    def row(self, source: Source, measures: list[Measure], **more: str) -> Row:
        classifier = more.get("classifier", "")
        labels = {"source": source.name, "σ": source.sigma_text(classifier)}
        if self._short:
            is_needless = self._is_one_family and source.main and not source.is_named
            labels["source"] = "" if is_needless else source.sweep or source.name
        labels["inputs"] = "" if self.on_inputs else self.inputs(source)
        unknown = "?" if any(other.alpha is not None for other in self.sources) else ""
        settings = {"noise": source.noise_text(classifier)} if self._tells_noise else {}
        settings["α"] = source.alpha_text() or unknown
        settings |= {name: source.settings.get(name, "") for name in self._settings}
        return Row(labels | more, measures, settings)

    def inputs(self, source: Source) -> str:
        """If the sources cover different inputs, a letter tells each set of them."""
        return self._inputs[source]

    def _describe_inputs(self, source: Source) -> str:
        coverage, text = source.coverage, str(len(source))
        if coverage and not coverage.is_complete:
            text += ", incomplete" if coverage.unrequested else f" of {len(coverage.requested)}"
        if len(self._sets) > 1:
            place = next(j for j, group in enumerate(self._sets) if source in group)
            text += f" ({chr(ord('A') + place % 26) * (1 + place // 26)})"
        return text

    def place(self, source: Source) -> str:
        """How a sentence about this source begins."""
        if len(self.sources) == 1:
            return ""
        return f"At σ = {source.sigma_text()}, " if self._is_one_family else f"In {source.name}, "

    def notes(self) -> list[str]:
        found = []
        if len(self._sets) > 1:
            found.append("These cover different inputs. Only rows with the same letter cover the same ones.")
        if any(s.alpha is None for s in self.sources) and any(s.alpha for s in self.sources):
            found.append("A log does not record α, so it competes with a run only if --log-alpha gives it.")
        about: dict[str, list[str]] = defaultdict(list)
        for source in self.sources:
            if own := [*source.notes, *_early_note(source)]:
                about[" ".join(own)].append(source.name)
        for text, names in about.items():
            if len(self.sources) == 1:
                found.append(text)
            else:
                found.append(f"About {'each' if len(names) == len(self.sources) else listed(names)}: {text}")
        return found


def listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _early_note(source: Source) -> list[str]:
    if not source.stops_early:
        return []
    targets = "; ".join(
        f"{', '.join(f'{radius:g}' for radius in own)} in {threat}" for threat, own in source.targets.items()
    )
    return [
        "It stopped early, so the figures marked ≥ are lower bounds: the average radius, and the "
        f"accuracy at {f'any radius but a target ({targets})' if targets else 'every radius'}."
    ]
