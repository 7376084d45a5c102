"""Runs and logs in one form: for each classifier and threat, a radius at each input."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certens.maths.arrays import Floats, Integers
from certens.maths.method import Method
from certens.maths.noises import Gaussian, Noise
from certens.maths.threats import column_name
from certens.reports import scales
from certens.runs.coverage import Coverage
from certens.runs.names import check_names
from certens.runs.store import Run
from certens.runs.tables import Tables

Columns = Mapping[str, NDArray[Any]]

EXACT, ALL_PASSES = "0 (exact)", "all passes"  # in the place of α and n


@dataclass(frozen=True)
class About:
    """What a report must know of a certification, beside its tables."""

    method: Method
    precision: str
    decided_radii: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the targets, by threat
    member_names: Sequence[str] = ()  # to show in the place of member0, member1, ...


@dataclass(frozen=True, eq=False)
class Curve:
    """One classifier against one threat."""

    classifier: str
    threat: str
    radius: Floats
    correct: NDArray[np.bool_]
    scale: float = 1.0  # of its radii, beside those in the norm of the noise
    dimension: int | None = None  # of the threat
    zeroth: Floats | None = None  # what zeroth order gives against this threat, if it differs
    is_lower_bound: bool = False  # whether the radii may be less than the whole sample would give
    targets: Sequence[float] = ()  # the radii at which no input stopped undecided

    @property
    def norm(self) -> str:
        return self.threat.partition(":")[0]

    def falls_short(self, radius: float) -> bool:
        """Whether the accuracy at this radius is only a lower bound."""
        return self.is_lower_bound and not np.isclose(radius, self.targets, rtol=1e-8, atol=0).any()

    def at_order_zero(self) -> "Curve":
        """The inputs stopped for a better bound, so this one is undecided at the targets too."""
        assert self.zeroth is not None
        return replace(self, radius=self.zeroth, targets=())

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
    sigma: float | None = None  # the largest deviation
    noises: Mapping[str, Sequence[Noise]] = field(default_factory=dict)  # by classifier
    order: int | None = None
    stops_early: bool | None = False  # whether any classifier did, at any input
    targets: Mapping[str, Sequence[float]] = field(default_factory=dict)  # as they were given, by threat
    implied: Sequence[Curve] = ()  # against the full norms that it did not ask for
    coverage: Coverage | None = None
    data: str | None = None  # the data set's hash
    regimes: Columns = field(default_factory=dict)
    notes: Sequence[str] = ()
    alpha: float | None = None  # 0 if its certificates are exact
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
    def has_l1_noise(self) -> bool:
        """Whether some noise of the main classifier is for ℓ1, and so leaves little in other norms."""
        return any(noise.norm == "l1" for noise in self.noises.get(self.main, ()))

    @property
    def has_one_noise(self) -> bool:
        """If not, the members' gaps cannot be compared, and the regimes are by sets."""
        return all(len(own) == 1 for own in self.noises.values())

    @property
    def ensembles(self) -> list[str]:
        return [name for name in self.rows if name not in self.members]

    def curve(self, classifier: str, threat: str) -> Curve | None:
        return next((c for c in self.curves if (c.classifier, c.threat) == (classifier, threat)), None)

    def sigma_text(self, classifier: str = "") -> str:
        """The main classifier's by default: a number, a range over the coordinates, or each member's."""
        if not self.noises:
            return "" if self.sigma is None else f"{self.sigma:g}"
        return _one_or_each([_deviations(noise) for noise in self.noises[classifier or self.main]])

    def alpha_text(self) -> str:
        if self.alpha is None:
            return ""
        return EXACT if self.alpha == 0 else f"{self.alpha:g}"

    def noise_text(self, classifier: str = "") -> str:
        return _one_or_each([noise.name for noise in self.noises.get(classifier or self.main, ())])


def from_tables(name: str, tables: Tables, about: About) -> Source:
    """A certification's tables. Its curves are for the threats that it asked for."""
    method, voters = about.method, about.method.voters
    check_names(about.member_names, len(voters.members))
    renamed = dict(zip(voters.members, about.member_names or voters.members, strict=True))
    stored = split(tables.certificates, "classifier")
    rows = {renamed.get(key, key): own for key, own in stored.items()}
    places = {renamed.get(key, key): voters.names.index(key) for key in stored}
    curves = [curve for shown, k in places.items() for curve in _curves(shown, k, rows[shown], about)]
    wanted = [ball.name for ball in method.balls if ball.wanted]
    source = Source(
        name,
        rows,
        [curve for curve in curves if curve.threat in wanted],
        renamed.get(voters.main, voters.main),
        method.sigma,
        {shown: method.noises_of(k) for shown, k in places.items()},
        method.order,
        any(curve.is_lower_bound for curve in curves),
        about.decided_radii,
        [curve for curve in curves if curve.threat not in wanted],
        regimes=tables.regimes,
        alpha=0.0 if method.is_exact else method.alpha,
        settings=_settings(about),
        members=[shown for shown in renamed.values() if shown in rows],
        renamed=renamed,
    )
    if source.has_l1_noise:
        return replace(source, curves=sorted(source.curves, key=lambda curve: curve.norm != "l1"))
    return source


def comparable_in_l1(sources: Sequence[Source]) -> list[Source]:
    """Beside a run under a noise for ℓ1, every run has that threat, if only from its other radii."""
    if not any(source.has_l1_noise and source.curve(source.main, "l1") for source in sources):
        return list(sources)
    return [
        replace(source, curves=[*source.curves, *(c for c in source.implied if c.threat == "l1")])
        for source in sources
    ]


def _curves(name: str, classifier: int, rows: Columns, about: About) -> list[Curve]:
    method = about.method
    own_scales, factors = scales.scales(method, classifier), scales.from_zeroth(method, classifier)
    targets = scales.decided(method, classifier, about.decided_radii)
    stopped = bool((rows["samples"] < method.n).any())
    return [
        Curve(
            name,
            ball.name,
            rows[f"radius_{column_name(ball.name)}"],
            rows["correct"],
            float(own_scales[i]),
            ball.dimension,
            None if factors is None else rows["radius_zeroth"] * factors[i],
            stopped,
            targets[i],
        )
        for i, ball in enumerate(method.balls)
    ]


def _deviations(noise: Noise) -> str:
    if isinstance(noise, Gaussian) and noise.constants:
        return f"{min(noise.constants):g} to {noise.sigma:g}"
    return f"{noise.sigma:g}"


def _one_or_each(texts: Sequence[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)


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


def contests(sources: Sequence[Source]) -> list[list[Source]]:
    """Sources among which one may be called the best: same data, same α. Exact ones meet every α."""
    exact = [source for source in sources if source.alpha == 0]
    sampled = [source for source in sources if source.alpha != 0]
    found = groups(sampled, lambda first, second: first.alpha == second.alpha and same_data(first, second))
    for group in found:
        for source in exact:
            if all(same_data(source, other) for other in group):
                group.append(source)
    found += groups([source for source in exact if not any(source in group for group in found)], same_data)
    return [[source for source in sources if source in group] for group in found]


def _settings(about: About) -> dict[str, str]:
    method, voters = about.method, about.method.voters
    settings = {
        "n": ALL_PASSES if method.is_exact else f"{method.n:,}",
        "order": str(method.order),
        "precision": about.precision,
    }
    if not method.is_exact:
        settings["bound"] = "two-sided" if method.two_sided else "one-sided"
    if uneven := [each.constants for each in method.noises if isinstance(each, Gaussian) and each.constants]:
        settings["deviations' checksum"] = f"{zlib.crc32(np.array(uneven).tobytes()):08x}"
    if method.order:
        settings["estimator"] = method.estimator
    if voters.ensembles:
        settings["members"] = str(len(voters.members))
        is_even = len(set(voters.weights)) == 1
        settings["weights"] = "equal" if is_even else " ".join(f"{weight:.3g}" for weight in voters.weights)
    if voters.consensus:
        settings["consensus"] = str(voters.consensus)
    return settings
