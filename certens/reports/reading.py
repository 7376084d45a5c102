"""From the paths that a user names to sources: runs, sweeps, lone tables and other tools' logs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from certens import targets
from certens.errors import InputError
from certens.maths.arrays import Floats
from certens.reports.logs import read_log
from certens.reports.sources import (
    About,
    Columns,
    Curve,
    Source,
    comparable_in_l1,
    from_tables,
    same_data,
    split,
)
from certens.runs import names as stored_names
from certens.runs import sweep
from certens.runs.coverage import Coverage
from certens.runs.store import TABLES, Run
from certens.runs.tables import read

_SIGMA_IN_A_PATH = re.compile(r"sigma[-_=]?(\d+(?:\.\d+)?)", re.IGNORECASE)
# In units of σ: the largest radius of order 0 lies between these, from 100 samples to ten million.
_LARGEST_RADIUS = (1.0, 5.5)
_LEAST_KEPT = 0.75  # of zeroth order's ℓ2 radii, by a run that shares α between its looks and bounds
_GUESSED_SIGMA = "Its σ is taken from the file's name, and fits the largest radius. --log-sigma overrules it."


def read_sources(
    paths: Sequence[str], names: Sequence[str] = (), member_names: Sequence[str] = ()
) -> list[Source]:
    """Each run, run of a sweep, `certificates.csv` or log, called by `names` or by the end of its path."""
    if names and len(names) != len(paths):
        raise InputError(f"There are {len(paths)} runs and logs, and {len(names)} names. Give one for each.")
    printable = map(_printable, names or _names(paths))
    sources = [
        replace(source, is_named=bool(names))
        for path, name in zip(paths, printable, strict=True)
        for source in _read(Path(path).expanduser(), name, member_names)
    ]
    if member_names and not any(list(source.renamed.values()) == list(member_names) for source in sources):
        raise InputError(f"No run here has {len(member_names)} members. Give one name for each member.")
    return comparable_in_l1([_with_known_scale(source, sources) for source in sources])


def with_baseline(
    paths: Sequence[str], names: Sequence[str], baseline: str
) -> tuple[Sequence[str], Sequence[str], str]:
    """The paths, their names and the baseline's name. One that is given as a path joins the sources."""
    place = Path(baseline).expanduser()
    if not baseline or baseline in (names or _names(paths)) or not place.exists():
        return paths, names, baseline
    known = [Path(path).expanduser().resolve() for path in paths]
    if place.resolve() in known and len(names) in (0, len(paths)):
        return paths, names, _printable((names or _names(paths))[known.index(place.resolve())])
    paths = [*paths, baseline]
    name = _printable(_names(paths)[-1])
    return paths, [*names, name] if names else [], name


def with_log_settings(
    sources: Sequence[Source], sigmas: Sequence[float], alpha: float | None
) -> list[Source]:
    """The sources, with what the user says of those that do not record their settings."""
    logs = [source for source in sources if not source.run]
    if (sigmas or alpha) and not logs:
        raise InputError("--log-sigma and --log-alpha are for logs, and every source here is a run.")
    if len(sigmas) not in (0, 1, len(logs)):
        raise InputError(f"Give one --log-sigma for all the logs, or one for each of the {len(logs)}.")
    told = {}
    for j, log in enumerate(logs):
        told[log] = replace(log, alpha=alpha)
        if sigmas:
            notes = [line for line in log.notes if line != _GUESSED_SIGMA]
            told[log] = replace(told[log], sigma=sigmas[j % len(sigmas)], notes=notes)
    return [told.get(source, source) for source in sources]


def _read(path: Path, name: str, member_names: Sequence[str]) -> list[Source]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run's folder, a certificates.csv or a log.")
    if folders := sweep.folders(path):
        return _read_sweep(path, folders, name, member_names)
    if path.is_dir():
        return [_read_run(path, name, member_names)]
    if path.name == TABLES[0] and path.with_name("run.json").exists():
        return [_read_run(path.parent, name, member_names)]
    return [_read_file(path, name, member_names)]


def _read_sweep(path: Path, folders: list[Path], name: str, member_names: Sequence[str]) -> list[Source]:
    begun = [folder for folder in folders if (run := Run.find(folder)) and next(run.finished(), None)]
    if not begun:
        raise InputError(f"No run of the sweep in {path} has finished any input yet.")
    sources = [replace(_read_run(each, f"{name}/{each.name}", member_names), sweep=name) for each in begun]
    if waiting := [folder.name for folder in folders if folder not in begun]:
        left_out = f"Left out of its sweep, with no input finished yet: {', '.join(waiting)}."
        sources = [replace(source, notes=[*source.notes, left_out]) for source in sources]
    return sources


def _read_run(folder: Path, name: str, member_names: Sequence[str]) -> Source:
    run = Run.with_records(folder)
    spec, settings = run.spec, run.spec.settings
    if len(member_names) != len(spec.voters.members):
        member_names = stored_names.read(folder)
    about = About(spec.method, str(settings.precision), spec.decided_radii, member_names)
    source = from_tables(name, read(run), about)
    coverage = Coverage(set(source.index.tolist()), run.requests())
    notes = [str(coverage)]
    notes += [f"An audit withdrew member{each.member} as {each.form}." for each in run.withdrawals()]
    tolerances = targets.by_threat(settings.tolerance, spec.method.noises[0].norm)
    more = {
        "n0": f"{settings.n0:,}",
        "tolerance": ", ".join(f"{threat} {min(own):g}" for threat, own in tolerances.items()) or "none",
        "drop wrong": "yes" if settings.drop_wrong else "no",
    }
    return replace(
        source,
        settings=source.settings if spec.method.is_exact else {**source.settings, **more},
        data=settings.data,
        coverage=coverage,
        notes=notes,
        run=run,
    )


def _read_file(path: Path, name: str, member_names: Sequence[str]) -> Source:
    log = read_log(path)
    columns = log.columns
    if "radius" in columns:
        curve = Curve("", log.threat, columns["radius"], columns["correct"])
        sigma = _sigma_in_name(path, curve)
        notes = [_GUESSED_SIGMA] if sigma else []
        source = Source(name, {"": columns}, [curve], sigma=sigma, notes=notes, members=[""])
    else:
        source = _lone_table(name, columns, member_names)
    notes = [*source.notes, *log.notes]
    if repeats := len(source) - len(set(source.index.tolist())):
        notes.append(f"{repeats:,} rows repeat an idx. Every row counts, so its intervals are too narrow.")
    return replace(source, notes=notes)


def _sigma_in_name(path: Path, curve: Curve) -> float | None:
    """The σ that a log's file is named after, if its largest radius bears that out."""
    found = _SIGMA_IN_A_PATH.search(path.name)
    if not found or curve.threat != "l2" or not (sigma := float(found[1])):
        return None
    least, most = _LARGEST_RADIUS
    return sigma if least <= curve.radius.max() / sigma <= most else None


def _lone_table(name: str, columns: Columns, member_names: Sequence[str]) -> Source:
    """A `certificates.csv` without its run: every column of radii as it stands, and no settings."""
    rows = split(columns, "classifier")
    members = [classifier for classifier in rows if classifier.startswith("member")]
    if len(member_names) != len(members):
        member_names = members
    renamed = dict(zip(members, member_names, strict=True))
    rows = {renamed.get(classifier, classifier): own for classifier, own in rows.items()}
    found = (re.fullmatch(r"radius_(l0|l1|l2|linf)(?:_(.+))?", column) for column in columns)
    threats = {":".join(filter(None, each.groups())): each[0] for each in found if each}
    caveat = (
        "A table alone does not say which inputs were asked for, or whether they stopped early, so its "
        "figures are marked as bounds. Its run's folder does say."
    )
    curves = [
        Curve(key, threat, own[column], own["correct"], zeroth=_zeroth(own, threat), is_lower_bound=True)
        for key, own in rows.items()
        for threat, column in threats.items()
    ]
    main = next((classifier for classifier in rows if classifier not in member_names), next(iter(rows)))
    return Source(
        name, rows, curves, main, stops_early=None, notes=[caveat], members=member_names, renamed=renamed
    )


def _zeroth(rows: Columns, threat: str) -> Floats | None:
    """Of a lone table. Its ℓ∞ radius needs the dimension, and under a noise for ℓ1 it is no ℓ2 radius."""
    if "radius_zeroth" not in rows or not threat.startswith(("l1", "l2")):
        return None
    is_l2 = rows["radius_l2"].sum() >= _LEAST_KEPT * rows["radius_zeroth"].sum()
    return rows["radius_zeroth"] if is_l2 else None


def _with_known_scale(source: Source, sources: Sequence[Source]) -> Source:
    """A file does not give the dimension, on which the scale of ℓ∞ depends. A run on the same data does."""
    if source.run:
        return source
    runs = [other for other in sources if other.run and same_data(source, other)]
    known = {curve.threat: curve for run in runs for curve in run.curves if curve.norm == "linf"}
    curves = [
        replace(curve, scale=like.scale, dimension=like.dimension)
        if (like := known.get(curve.threat))
        else curve
        for curve in source.curves
    ]
    return replace(source, curves=curves)


def _printable(name: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in name)


def _names(paths: Sequence[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart. `sigma_0.25` has no suffix to drop."""
    whole = [os.path.abspath(path) for path in paths]
    short = [re.sub(r"(?<=[^/])(/certificates)?\.(csv|tsv|txt|log)$", "", path) for path in whole]
    parts = [Path(path).parts for path in (short if len(set(short)) == len(set(whole)) else whole)]
    for length in range(1, max(map(len, parts)) + 1):
        ends = Counter(each[-length:] for each in set(parts))
        if max(ends.values()) == 1:
            break
    return [str(Path(*each[-length:])) for each in parts]
