from collections.abc import Sequence

from certens.cli.flags import parse
from certens.console import note
from certens.runs.settings import RunSettings


def main(arguments: Sequence[str]) -> None:
    certify(parse(RunSettings, "certify", arguments, "checkpoints"))


def certify(settings: RunSettings) -> None:
    from certens.reports.summary import summary
    from certens.runs.runner import certify_run

    run, tables = certify_run(settings)
    if tables is None:
        note(f"This shard is done. The last one to finish writes the tables in {run.folder}.")
        if run.withdrawals():
            note("An audit has withdrawn a form. Run the shards again that ended before it did.")
    else:
        print(summary(run.spec, tables))
        note(f"The certificates are in {run.folder / 'certificates.csv'}.")
