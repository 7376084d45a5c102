"""What goes to standard error, beside a command's results: notes and progress."""

import sys


def note(message: str) -> None:
    print(message, file=sys.stderr)


def redraw_seconds(*, in_a_log: float = 10) -> float:
    """How long a progress bar waits between updates. A terminal shows the last, but a job's log keeps all."""
    return 0.2 if sys.stderr and sys.stderr.isatty() else in_a_log
