import shlex
from collections.abc import Sequence
from pathlib import Path

from certens.cli.flags import parse
from certens.console import note
from certens.training.settings import TrainSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse(TrainSettings, "train", arguments)
    checkpoints = train(settings)

    note(
        f"The curve is in {checkpoints[0].with_name('curve.csv')}. To certify on test images:\n"
        f"  certens certify {shlex.join(map(str, checkpoints))} --data SOURCE --out RUN"
    )


def train(settings: TrainSettings) -> list[Path]:
    from certens.training import trainer

    return trainer.train(settings, _print_row)


def _print_row(row: dict[str, float]) -> None:
    cells = {"member": f"{row['member']}", "epoch": f"{row['epoch']}", "loss": f"{row['loss']:.3f}"}
    for name, value in row.items():
        if name.startswith("accuracy_at_"):
            cells[name.replace("accuracy_at_", "r=")] = f"{value:.1%}"
    if (row["member"], row["epoch"]) == (0, 1):
        print(f"Certified accuracy on {row['inputs']} validation images\n")
        print("  ".join(name.rjust(6) for name in cells))
    print("  ".join(cell.rjust(max(len(name), 6)) for name, cell in cells.items()), flush=True)
