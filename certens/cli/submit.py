from collections.abc import Sequence

from certens.cli.flags import parse
from certens.console import note
from certens.runs.settings import ClusterSettings


def main(arguments: Sequence[str]) -> int:
    settings = parse(ClusterSettings, "submit", arguments, "checkpoints")
    from certens.reports.summary import summary
    from certens.runs import slurm, tables
    from certens.runs.store import Run

    queued = slurm.submit(settings)
    if queued.earlier:
        note(f"Jobs that are still queued or running keep their inputs: {len(queued.earlier)} of them.")
    if queued.new:
        inputs, array = sum(len(job.inputs) for job in queued.new), queued.new[0].id.partition("_")[0]
        jobs = f"{len(queued.new)} job{'s' * (len(queued.new) > 1)}"
        note(f"Queued {inputs:,} inputs in {jobs}, numbered {array}. Logs go to {queued.folder / 'slurm'}.")
    if queued.new or queued.earlier:
        if not settings.wait:
            note(f"Follow them with certens status {settings.out}.")
            return 0
        try:
            failure = slurm.wait(queued)
        except KeyboardInterrupt:
            note("The jobs go on: scancel stops them.")
            raise
        if failure:
            note(f"certens: {failure}")
            return 1
    else:
        note("Every input is done, so nothing was queued.")
    run = Run.open(queued.folder)
    print(summary(run.spec, tables.write(run)))
    note(f"The certificates are in {run.folder / 'certificates.csv'}.")
    return 0
