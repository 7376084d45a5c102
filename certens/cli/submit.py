from collections.abc import Sequence
from typing import TYPE_CHECKING

from certens.cli.certify import check_later_runs
from certens.cli.flags import parse_sweep
from certens.cli.output import show
from certens.console import note
from certens.errors import counted
from certens.runs import names
from certens.runs.settings import ClusterSettings

if TYPE_CHECKING:
    from certens.cluster.slurm import Queued


def main(arguments: Sequence[str]) -> int:
    out, runs = parse_sweep(ClusterSettings, "submit", arguments)
    from certens.cluster import slurm
    from certens.runs import tables
    from certens.runs.store import Run

    check_later_runs(runs)
    every = [_submit(settings) for settings in runs]
    unfinished = [queued for queued in every if queued.new or queued.earlier]
    if unfinished and not runs[0].wait:
        note(f"Follow them with certens status {out}.")
        return 0
    for queued in unfinished:
        try:
            failure = slurm.wait(queued)
        except KeyboardInterrupt:
            note("The jobs go on: scancel stops them.")
            raise
        if failure:
            note(f"certens: {failure}")
            return 1
    for queued in every:
        tables.write(Run.open(queued.folder))
    show(out)
    return 0


def _submit(settings: ClusterSettings) -> "Queued":
    from certens.cluster import slurm

    queued = slurm.submit(settings)
    if settings.member_names:
        names.write(queued.folder, settings.member_names)
    if queued.earlier:
        note(f"Jobs that are still queued or running keep their inputs: {len(queued.earlier)} of them.")
    if queued.new:
        inputs, array = sum(len(job.inputs) for job in queued.new), queued.new[0].id.partition("_")[0]
        jobs = counted(len(queued.new), "job")
        note(f"Queued {inputs:,} inputs in {jobs}, numbered {array}. Logs go to {queued.folder / 'slurm'}.")
    if not queued.new and not queued.earlier:
        note(f"Every input of {settings.out} is done, so nothing was queued.")
    return queued
