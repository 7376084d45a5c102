from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from certens.cli.flags import parse
from certens.console import note
from certens.runs import sweep
from certens.runs.settings import StoredRun


@dataclass(frozen=True, kw_only=True)
class Options(StoredRun):
    """Say how much of a run is done, what is missing, and how long that will take."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "status", arguments, "run")
    folder = Path(options.run).expanduser()
    for each in sweep.folders(folder) or [folder]:
        if each != folder:
            print(f"run        {each}")
        _status(each)


def _status(folder: Path) -> None:
    from certens.cluster.progress import progress
    from certens.runs import tables
    from certens.runs.coverage import first_few

    found = progress(folder)
    missing, total = found.missing, found.done + len(found.missing)
    print(f"done       {found.done:,} of {total:,} inputs")
    print(f"missing    {len(missing):,}" + (f": idx {first_few(missing)}" if missing else ""))
    if found.jobs:
        states = Counter(job.state.lower() for job in found.jobs)
        unqueued = len(set(missing).difference(*(job.inputs for job in found.jobs)))
        rest = f"; {unqueued:,} inputs have no job, so submit again" if unqueued else ""
        print(f"jobs       {', '.join(f'{count} {state}' for state, count in states.items())}{rest}")
    print(f"time left  {_time_left(len(missing), found.seconds_each, found.working)}")
    if not (run := found.run):
        return
    for forms, count in found.forms.most_common():
        print(f"forms      {', '.join(forms or ['not recorded'])}: {count:,} inputs")
    for withdrawal in run.withdrawals():
        print(f"withdrawn  {withdrawal}")

    # A process can be killed between its last record and the tables.
    if found.done and (not missing or run.has_tables()) and not tables.are_whole(run, found.done):
        tables.write(run)
        note(f"Wrote the tables in {run.folder}, which did not match the records.")


def _time_left(missing: int, seconds_each: float | None, working: int) -> str:
    if not missing:
        return "none"
    if seconds_each is None:
        return "unknown until an input has finished"
    left = timedelta(seconds=round(missing * seconds_each / max(working, 1)))
    if working:
        return f"about {left} (processes that saved lately: {working})"
    return f"about {left} in one process, but none has saved lately; the same command resumes the run"
