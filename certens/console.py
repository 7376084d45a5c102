"""What goes to standard error, beside a command's results: notes and progress."""

import sys
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def note(message: str) -> None:
    print(message, file=sys.stderr)


def redraw_seconds(*, in_a_log: float = 10) -> float:
    """How long a progress bar waits between updates. A terminal shows the last, but a job's log keeps all."""
    return 0.2 if sys.stderr and sys.stderr.isatty() else in_a_log


def progress_bar(**options: Any) -> "tqdm":
    """A bar with these options of tqdm's."""
    chosen: dict[str, Any] = {"mininterval": redraw_seconds(), "smoothing": 0.05} | options
    return _bar_class()(**chosen)


@cache
def _bar_class() -> "type[tqdm]":
    """tqdm's own lock is shared by forks, so one that is killed while it draws stalls the others for good."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # no thread, which could hold the lock while the process forks

    Bar.set_lock(threading.RLock())
    return Bar
