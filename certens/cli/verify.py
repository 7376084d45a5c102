from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certens.cli.flags import parse
from certens.runs import sweep
from certens.runs.settings import StoredRun

_SHOWN = 50


@dataclass(frozen=True, kw_only=True)
class Options(StoredRun):
    """Recompute a run's bounds from its tallies and check every radius. Exits with 1 if any row fails."""


def main(arguments: Sequence[str]) -> int:
    options = parse(Options, "verify", arguments, "run")
    folder = Path(options.run).expanduser()
    statuses = []
    for each in sweep.folders(folder) or [folder]:
        if each != folder:
            print(f"{each}:")
        statuses.append(_verify(each))
    return max(statuses)


def _verify(folder: Path) -> int:
    from certens.runs.store import Run
    from certens.runs.verifying import verify

    run = Run.open(folder)
    verdict = verify(run)
    if verdict.faults:
        print(*verdict.faults[:_SHOWN], sep="\n")
        outcome = f"FAILED: {len(verdict.faults):,} checks, over {verdict.inputs:,} inputs."
    else:
        outcome = f"All {verdict.radii:,} radii of {verdict.inputs:,} inputs are proved by their tallies."
    for withdrawal in run.withdrawals():
        print(f"Withdrawn, with every record that it touched: {withdrawal}")
    print(outcome if verdict.coverage is None else f"{outcome} {verdict.coverage}")
    return 1 if verdict.faults else 0
