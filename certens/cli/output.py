"""What several commands end with: a table, and files in a folder."""

from collections.abc import Sequence
from pathlib import Path

from certens.console import note
from certens.errors import InputError
from certens.runs import sweep
from certens.storage import OwnFiles


def show(out: str) -> None:
    """Print the short table of a run or a sweep, and draw a sweep's envelope into its folder."""
    from certens.reports.reading import read_sources
    from certens.reports.tables import report
    from certens.reports.view import View

    folder, sources = Path(out).expanduser(), read_sources([out])
    print(report(sources, View()), end="")
    is_sweep = bool(sweep.folders(folder))
    tables = folder / "sigma-*" if is_sweep else folder
    note(f"The certificates are in {tables / 'certificates.csv'}. certens report --all shows more.")
    if is_sweep:
        from certens.reports.plots import envelope_files

        try:
            save(envelope_files(sources), out)
        except InputError as error:  # the work is done, so this is no reason to fail
            note(f"The envelope is not drawn: {str(error).splitlines()[0]}")


def save(files: dict[str, bytes], out: str, sources: Sequence[str] = ()) -> None:
    """All of the files, or none if one would replace a file of the user's."""
    folder = Path(out).expanduser()
    ours = OwnFiles(folder / ".certens")
    for path in (folder / name for name in files):
        if path.exists() and any(path.samefile(Path(source).expanduser()) for source in sources):
            raise InputError(
                f"{path} is a source of this report, and is left as it is. Choose another --out."
            )
        ours.check(path)
    for name, content in files.items():
        ours.write(folder / name, content)
    if files:
        shown = [name for name in files if not name.endswith(".pdf")]
        note(f"Wrote {', '.join(shown)} in {folder}, with a PDF beside each PNG.")
