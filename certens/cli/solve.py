from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from certens.cli.flags import parse
from certens.cli.output import save, show
from certens.errors import InputError
from certens.runs import sweep
from certens.runs.settings import StoredRun
from certens.settings import Settings, setting

_CHANGEABLE = ("alpha", "estimator", "order", "two_sided")


@dataclass(frozen=True, kw_only=True)
class Options(StoredRun):
    """Solve a run's stored tallies again, with no model. Keeping the best of several solves voids alpha."""

    out: str = setting("", "the new run's folder")
    alpha: float | None = setting(None, "else the run's")
    estimator: str | None = setting(None, "else the run's", "adaptive", "subgaussian")
    order: int | None = setting(None, "at most the one that was sampled; else the run's", 0, 1, 2)
    two_sided: bool | None = setting(
        None, "bound the runner-up too; else as the run does, or off with --order 0", opposite="one-sided"
    )
    what_if: Sequence[int] = setting((), "store nothing, and forecast the average radii at these values of n")
    plots: str = setting("", "with --what-if, a folder for the forecast's accuracy curves, as PNG and PDF")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.out) == bool(self.what_if):
            raise InputError("Give either --out RUN2 for new certificates, or --what-if N for a forecast.")
        if self.plots and not self.what_if:
            raise InputError(
                "--plots draws the forecast of --what-if N. For a run's plots, use certens report."
            )
        for n in self.what_if or [1]:  # `Settings` refuses a bad n or alpha
            Settings(n=n, **self.changes())

    def changes(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _CHANGEABLE}
        return {name: value for name, value in given.items() if value is not None}


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "solve", arguments, "run")
    sweep.refuse(options.run)
    from certens.reports.forecast import forecast
    from certens.runs import names, solving, tables
    from certens.runs.store import Run

    run = Run.with_records(options.run)
    spec = solving.changed(run, **options.changes())
    if not options.what_if:
        new = solving.solve_again(run, spec, options.out)
        tables.write(new)
        if member_names := names.read(run.folder):
            names.write(new.folder, member_names)
        show(options.out)
        return
    radii = solving.what_if(run, spec, options.what_if)
    print(forecast(spec, options.what_if, radii))
    if options.plots:
        from certens.reports.forecast_plot import forecast_files

        save(forecast_files(spec, options.what_if, radii), options.plots)
