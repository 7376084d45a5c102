from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certens.cli.flags import parse
from certens.console import note
from certens.errors import InputError
from certens.settings import check_choices, setting
from certens.storage import OwnFiles


@dataclass(frozen=True, kw_only=True)
class Options:
    """Certified accuracy of runs and of other tools' logs, side by side, and whether ensembling helped."""

    sources: Sequence[str] = setting((), "run folders, certificates.csv files, or logs")
    radii: Sequence[float] = setting((), "the table's columns; else the runs' targets, or round steps")
    linf_radii: Sequence[float] = setting((), "those for linf; else --radii over the root of the dimension")
    format: str = setting("markdown", "of the tables", "markdown", "latex", "csv")
    out: str = setting("", "a folder for the tables and the plots, as PNG and PDF")
    names: Sequence[str] = setting((), "one for each source; else the ends of their paths")
    confidence: float = setting(0.95, "of the intervals for the sampling of test inputs; 0 leaves them out")

    def __post_init__(self) -> None:
        if not self.sources:
            raise InputError("Name a run's folder or a log, as in: certens report RUN --radii 0.25 0.5")
        check_choices(self)
        for radius in (*self.radii, *self.linf_radii):
            if not 0 <= radius < 1e15:
                raise InputError(f"A radius must be finite and at least 0, not {radius}.")
        if not 0 <= self.confidence < 1:
            raise InputError(f"confidence is at least 0 and under 1, such as 0.95, not {self.confidence}.")
        if (folder := Path(self.out).expanduser()).exists() and not folder.is_dir():
            raise InputError(f"{self.out} is a file, and --out is a folder for the tables and the plots.")


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "report", arguments, "sources")
    from certens.reports.formats import FORMATS
    from certens.reports.reading import read_sources
    from certens.reports.tables import report
    from certens.reports.view import View

    sources = read_sources(options.sources, options.names)
    text = report(
        sources, View(options.radii, options.linf_radii, confidence=options.confidence), options.format
    )
    _, suffix = FORMATS[options.format]
    print(text, end="")
    if options.out:
        from certens.reports.plots import plot_files

        files = {f"report.{suffix}": text.encode(), **plot_files(sources)}
        folder = Path(options.out).expanduser()
        _save(files, folder, [Path(source).expanduser() for source in options.sources])
        note(f"Wrote {', '.join(files)} in {folder}.")


def _save(files: dict[str, bytes], folder: Path, sources: list[Path]) -> None:
    """All of the files, or none if one would replace a file of the user's."""
    ours = OwnFiles(folder / ".certens")
    for path in (folder / name for name in files):
        if path.exists() and any(map(path.samefile, sources)):
            raise InputError(
                f"{path} is a source of this report, and is left as it is. Choose another --out."
            )
        ours.check(path)
    for name, content in files.items():
        ours.write(folder / name, content)
