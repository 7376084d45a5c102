import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certens.cli.flags import parse
from certens.cli.output import save
from certens.console import note
from certens.errors import InputError
from certens.settings import check_choices, setting


@dataclass(frozen=True, kw_only=True)
class Options:
    """Certified accuracy of runs and of other tools' logs, side by side, and whether ensembling helped."""

    sources: Sequence[str] = setting((), "folders of runs or sweeps, certificates.csv files, or logs")
    classifiers: Sequence[str] = setting((), "the rows, such as mixture or member0; else each main one")
    threats: Sequence[str] = setting((), "such as l2; else all, or l1 and l0 under a noise for l1")
    all: bool = setting(False, "every classifier, order 0, abstentions, intervals and the regimes")
    baseline: str = setting("", "a source's name or path, or a classifier: add paired differences from it")
    by_class: bool = setting(False, "add a table with a row for each label")
    radii: Sequence[float] = setting((), "the table's columns; else the runs' targets, or round steps")
    linf_radii: Sequence[float] = setting((), "those for linf; else --radii over the root of the dimension")
    format: str = setting("markdown", "of the tables", "markdown", "latex", "csv")
    out: str = setting("", "a folder for the tables and the plots, as PNG and PDF")
    names: Sequence[str] = setting((), "one for each source; else the ends of their paths")
    member_names: Sequence[str] = setting((), "one for each member; else those that certify was given")
    log_sigma: Sequence[float] = setting((), "the noise of the logs, one for all or for each")
    log_alpha: float | None = setting(None, "the alpha of the logs, so that they compete with runs")
    confidence: float | None = setting(
        None, "of the intervals for the test inputs; else 0.95, and none in the short table; 0 for none"
    )

    def __post_init__(self) -> None:
        if not self.sources:
            raise InputError("Name a run's folder or a log, as in: certens report RUN --radii 0.25 0.5")
        check_choices(self)
        if self.confidence and not 0 < self.confidence < 1:
            raise InputError(f"confidence is at least 0 and under 1, such as 0.95, not {self.confidence}.")
        if self.log_alpha is not None and not 0 < self.log_alpha < 1:
            raise InputError(f"--log-alpha is strictly between 0 and 1, not {self.log_alpha}.")
        for sigma in self.log_sigma:
            if not 0 < sigma < math.inf:
                raise InputError(f"--log-sigma must be positive and finite, not {sigma}.")
        if (folder := Path(self.out).expanduser()).exists() and not folder.is_dir():
            raise InputError(f"{self.out} is a file, and --out is a folder for the tables and the plots.")


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "report", arguments, "sources")
    from certens.reports import reading, tables
    from certens.reports.formats import FORMATS
    from certens.reports.view import View

    paths, names, baseline = reading.with_baseline(options.sources, options.names, options.baseline)
    view = View(
        radii=options.radii,
        linf_radii=options.linf_radii,
        classifiers=options.classifiers,
        threats=options.threats,
        is_full=options.all,
        member_gaps=options.all,
        by_class=options.by_class,
        baseline=baseline,
        confidence=options.confidence,
    )
    sources = reading.read_sources(paths, names, options.member_names)
    sources = reading.with_log_settings(sources, options.log_sigma, options.log_alpha)
    text = tables.report(sources, view, options.format)
    print(text, end="")
    for line in tables.notes(sources, view) if options.format == "csv" else ():
        note(line)
    if options.out:
        from certens.reports.plots import plot_files

        _, suffix = FORMATS[options.format]
        save({f"report.{suffix}": text.encode(), **plot_files(sources, view)}, options.out, paths)
