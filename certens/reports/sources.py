"""Runs and logs in one form: for each classifier and threat, a radius at each input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.maths.method import Method
from certens.maths.normal import Floats, Integers
from certens.maths.threats import column_name
from certens.runs.coverage import Coverage
from certens.runs.names import check_names
from certens.runs.store import Run
from certens.runs.tables import Tables

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class About:
    """What a report must know of a certification, beside its tables."""

    method: Method
    precision: str
    decided_radii: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the targets, by threat
    member_names: Sequence[str] = ()  # to show in the place of member0, member1, ...


@dataclass(frozen=True, eq=False)
class Curve:
    """One classifier against one threat. Its radii may be compared with `scale` times an ℓ2 radius."""

    classifier: str
    threat: str
    radius: Floats
    correct: NDArray[np.bool_]
    scale: float = 1.0
    zeroth: Floats | None = None  # what zeroth order gives against this threat, if it differs

    @property
    def credit(self) -> Floats:
        """The radius where the prediction is right, and else 0."""
        return np.where(self.correct, self.radius, 0)


@dataclass(frozen=True, eq=False)
class Source:
    """A run or a log. None stands for what it does not record."""

    name: str
    rows: dict[str, Columns]  # by classifier; a log's only one is called ""
    curves: list[Curve]
    main: str = ""  # the classifier that stands for the whole
    sigma: float | None = None
    order: int | None = None
    stops_early: bool | None = False
    targets: Sequence[float] = ()
    coverage: Coverage | None = None
    data: str | None = None  # the data set's hash
    regimes: Columns = field(default_factory=dict)
    notes: Sequence[str] = ()
    alpha: float | None = None
    settings: Mapping[str, str] = field(default_factory=dict)  # the others that bear on its figures, as text
    members: Sequence[str] = ()  # those of the classifiers that are no ensembles
    renamed: Mapping[str, str] = field(default_factory=dict)  # from member0 and so on to the names shown
    is_named: bool = False  # by the user, and not after its path
    sweep: str = ""  # the name of the sweep that it is part of
    run: Run | None = None

    def __len__(self) -> int:
        return len(self.rows[self.main]["correct"])

    @property
    def index(self) -> Integers:
        return self.rows[self.main].get("idx", np.arange(len(self)))

    @property
    def is_lower_bound(self) -> bool:
        """Whether the radii may be less than the whole sample would give."""
        return self.stops_early is not False

    @property
    def ensembles(self) -> list[str]:
        return [name for name in self.rows if name not in self.members]

    def curve(self, classifier: str, threat: str) -> Curve | None:
        return next((c for c in self.curves if (c.classifier, c.threat) == (classifier, threat)), None)

    def falls_short(self, radius: float) -> bool:
        """Whether the accuracy at this ℓ2 radius is only a lower bound, as inputs stopped undecided."""
        return self.is_lower_bound and not np.isclose(radius, self.targets, rtol=1e-9, atol=0).any()


def from_tables(name: str, tables: Tables, about: About) -> Source:
    """A certification's tables, with only the threats that it asked for."""
    method, panel = about.method, about.method.panel
    check_names(about.member_names, len(panel.members))
    renamed = dict(zip(panel.members, about.member_names or panel.members, strict=True))
    rows = {renamed.get(key, key): own for key, own in split(tables.certificates, "classifier").items()}
    threats = [(b.name, f"radius_{column_name(b.name)}", b.scale) for b in method.balls if b.wanted]
    return Source(
        name,
        rows,
        curves_of(rows, threats, beyond_zeroth=bool(method.order or method.two_sided)),
        renamed.get(panel.main, panel.main),
        method.sigma,
        method.order,
        len(method.schedule.looks) > 1,
        about.decided_radii.get(method.noises[0].norm, ()),
        regimes=tables.regimes,
        alpha=method.alpha,
        settings=_settings(about),
        members=[shown for shown in renamed.values() if shown in rows],
        renamed=renamed,
    )


def curves_of(
    rows: dict[str, Columns], threats: list[tuple[str, str, float]], beyond_zeroth: bool
) -> list[Curve]:
    """`threats` holds each one's name, column and scale."""
    return [
        Curve(name, threat, own[column], own["correct"], scale, own["radius_zeroth"] * scale)
        if beyond_zeroth
        else Curve(name, threat, own[column], own["correct"], scale)
        for name, own in rows.items()
        for threat, column, scale in threats
    ]


def split(table: Columns, by: str) -> dict[str, Columns]:
    """The rows of a table for each value of one column, in the order of their first appearance."""
    masks = {name: table[by] == name for name in dict.fromkeys(table[by].tolist() if table else ())}
    return {name: {key: column[own] for key, column in table.items()} for name, own in masks.items()}


def same_data(first: Source, second: Source) -> bool:
    """False if they give the same index different labels, and so come from different data sets."""
    labels = [source.rows[source.main].get("label") for source in (first, second)]
    if labels[0] is None or labels[1] is None:
        return True
    _, here, there = np.intersect1d(first.index, second.index, return_indices=True)
    return np.array_equal(labels[0][here], labels[1][there])


def same_inputs(first: Source, second: Source) -> bool:
    """As far as they record: the same indices, labels and data set's hash."""
    same_hash = len({first.data, second.data} - {None}) < 2
    return (
        same_hash and np.array_equal(np.sort(first.index), np.sort(second.index)) and same_data(first, second)
    )


def groups(sources: Sequence[Source], alike: Callable[[Source, Source], bool]) -> list[list[Source]]:
    found: list[list[Source]] = []
    for source in sources:
        if home := next((group for group in found if all(alike(source, other) for other in group)), None):
            home.append(source)
        else:
            found.append([source])
    return found


def contests(sources: Sequence[Source]) -> dict[Source, int]:
    """A number that is the same for sources among which one may be called the best: same data, same α."""
    found = groups(sources, lambda first, second: first.alpha == second.alpha and same_data(first, second))
    return {source: number for number, group in enumerate(found) for source in group}


def _settings(about: About) -> dict[str, str]:
    method, panel = about.method, about.method.panel
    settings = {
        "n": f"{method.n:,}",
        "order": str(method.order),
        "precision": about.precision,
        "bound": "two-sided" if method.two_sided else "one-sided",
    }
    if method.order:
        settings["estimator"] = method.estimator
    if panel.ensembles:
        settings["members"] = str(len(panel.members))
        is_even = len(set(panel.weights)) == 1
        settings["weights"] = "equal" if is_even else " ".join(f"{weight:.3g}" for weight in panel.weights)
    if panel.consensus:
        settings["consensus"] = str(panel.consensus)
    return settings
