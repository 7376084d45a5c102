import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from certens.cli.flags import parse
from certens.console import note
from certens.training.settings import TrainSettings

if TYPE_CHECKING:
    from certens.training.folder import Folder


def main(arguments: Sequence[str]) -> None:
    settings = parse(TrainSettings, "train", arguments)
    from certens.training import trainer

    trainer.train(settings, _print_row, partial(_say_what_is_next, members=range(settings.members)))


def train(settings: TrainSettings) -> list[Path]:
    from certens.training import trainer

    return trainer.train(settings, _print_row)


def _print_row(row: dict[str, float]) -> None:
    cells = {"member": f"{row['member']}", "epoch": f"{row['epoch']}", "loss": f"{row['loss']:.3f}"}
    for name, value in row.items():
        threat, is_accuracy, radius = name.partition("accuracy_at_")
        if is_accuracy:
            cells[f"{threat.removesuffix('_') or 'r'}={radius}"] = f"{value:.1%}"
    if (row["member"], row["epoch"]) == (0, 1):
        print(f"Certified accuracy on {row['inputs']} validation images\n")
        print("  ".join(name.rjust(6) for name in cells))
    print("  ".join(cell.rjust(max(len(name), 6)) for name, cell in cells.items()), flush=True)


def _say_what_is_next(folder: "Folder", members: range) -> None:
    if best := [str(folder.best(member)) for member in members if folder.best(member).exists()]:
        note(f"The best monitored epochs are in {', '.join(best)}.")
    last = shlex.join(str(folder.checkpoint(member)) for member in members)
    note(
        f"The curve is in {folder.curve}. To certify the last epochs on test images:\n"
        f"  certens certify {last} --data SOURCE --out RUN"
    )
