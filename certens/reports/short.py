"""The short table of one certification, which need not be stored."""

from collections.abc import Sequence

from certens.reports.sources import About, from_tables
from certens.reports.tables import report
from certens.reports.view import View
from certens.runs.tables import Tables

__all__ = ["About", "short_table"]


def short_table(
    tables: Tables,
    about: About,
    *,
    radii: Sequence[float] = (),
    classifiers: Sequence[str] = (),
    threats: Sequence[str] = (),
    all: bool = False,
    format: str = "markdown",
) -> str:
    """What `certens report` prints with the flags of these names. `format` is markdown, latex or csv."""
    view = View(radii=list(radii), classifiers=classifiers, threats=threats, is_full=all)
    return report([from_tables("result", tables, about)], view, format)
