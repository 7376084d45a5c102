"""The `certens` command. Each subcommand is a module here with a `main(arguments)`.

They import torch only after their flags are checked, so that help and typing mistakes answer at once.
"""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

import certens
from certens.console import note
from certens.errors import InputError

_BROKEN_PIPE = 141  # as a shell reports SIGPIPE, which Windows lacks

COMMANDS = {
    "demo": "train three tiny ResNets and certify them, with no download",
    "certify": "certify checkpoints and their ensembles on a data set; run it again to resume",
    "predict": "the smoothed classifier's answers, without radii; run it again to resume",
    "solve": "solve a run's tallies again, or plan for a larger n",
    "verify": "check every radius of a run against its tallies",
    "report": "tables and plots from runs and other tools' logs",
    "weights": "choose the mixture's weights from a run on held-out inputs",
    "submit": "certify as a Slurm job array",
    "status": "how far a run has got",
    "train": "train ResNets for certified accuracy; run it again to resume",
    "reference": "certify with the arguments and the log of Cohen et al.'s program",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="certens",
        usage="certens COMMAND [ARGUMENT ...]",
        description=certens.__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:11}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see certens COMMAND --help")
    parser.add_argument("--version", action="version", version=f"certens {certens.__version__}")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    return politely(lambda: import_module(f"certens.cli.{command}").main(arguments[1:]))


def politely(command: Callable[[], int | None]) -> int:
    """Run a command for its exit status. A user's mistake, Ctrl-C and SIGTERM end it with no traceback."""
    stopped_by = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        return command() or 0
    except BrokenPipeError:  # the reader, `head` for one, has seen enough
        return _BROKEN_PIPE
    except (InputError, OSError) as error:
        note(f"certens: {error}")
        return 2
    except KeyboardInterrupt:
        note("certens: stopped. What was finished is saved.")
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, previous)
