from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from certens.cli.flags import parse_sweep
from certens.cli.output import show
from certens.console import note
from certens.runs import names
from certens.runs.settings import RunSettings

if TYPE_CHECKING:
    from certens.runs.store import Store


def main(arguments: Sequence[str]) -> None:
    certify(*parse_sweep(RunSettings, "certify", arguments))


def certify(out: str, runs: Sequence[RunSettings]) -> None:
    """One run, or those of the sweep in `out`."""
    from certens.runs.runner import certify_run

    check_later_runs(runs)
    is_finished = False
    for settings in runs:
        if len(runs) > 1:
            note(f"σ = {settings.sigma:g}, into {settings.out}:")
        run, tables = certify_run(settings)
        if settings.member_names:
            names.write(run.folder, settings.member_names)
        is_finished = tables is not None
        del tables  # the report reads its own, and those of a large run are not small
        if not is_finished:
            note_shard_done(run, f"the tables in {run.folder}")
    if is_finished:
        show(out)


def note_shard_done(store: "Store[Any]", result: str) -> None:
    note(f"This shard is done. The last one to finish writes {result}.")
    if store.withdrawals():
        note("An audit has withdrawn a form. Run the shards again that ended before it did.")


def check_later_runs(runs: Sequence[RunSettings]) -> None:
    """So that a checkpoint that is missing for the last σ is found before the first takes hours."""
    from certens.runs.loading import load
    from certens.runs.store import Run

    for settings in runs[1:]:
        Run.find(settings.out)
        if settings.checkpoints != runs[0].checkpoints:
            load(settings, tell=False)
