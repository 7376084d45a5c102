import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certens.cli import output
from certens.cli.flags import parse
from certens.cli.train import train
from certens.console import note
from certens.runs.settings import RunSettings
from certens.settings import setting
from certens.training.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class Options:
    """Draw colour images, train three tiny ResNets on them, and certify those. No download and no GPU."""

    out: str | None = setting(None, "where to write; else runs/demo")


@dataclass(frozen=True)
class Size:
    images: int = 3000
    epochs: int = 4
    validation: int = 40
    inputs: int = 32
    n: int = 10_000


SIZE = Size()


def main(arguments: Sequence[str]) -> None:
    out = _folder(parse(Options, "demo", arguments).out)
    from certens.runs.runner import certify_run
    from certens.training.shapes import SHAPES, SIDE, save

    training, test, run = out / "shapes-train.npz", out / "shapes-test.npz", out / "certified"
    note(f"1/3  Drawing {SIDE}×{SIDE} colour pictures ({', '.join(SHAPES)}) into {out}.")
    save(training, SIZE.images, seed=0)
    save(test, 200, seed=1)

    note("\n2/3  Training three tiny ResNets with Gaussian noise.")
    members = train(
        TrainSettings(
            data=str(training),
            out=str(out / "members"),
            sigma=0.25,
            members=3,
            architecture="cifar_resnet8",
            width=8,
            epochs=SIZE.epochs,
            batch_size=64,
            validation_size=SIZE.validation,
            radii=[0, 0.25],
            budget=200 * SIZE.validation,
            seed=0,
            device="cpu",
        )
    )

    note("\n3/3  Certifying them and their four ensembles, in one pass.")
    checkpoints = list(map(str, members))
    settings = RunSettings(
        checkpoints=checkpoints,
        data=str(test),
        out=str(run),
        limit=SIZE.inputs,
        n=SIZE.n,
        threats=["l2", "l1", "linf", "l2:red"],
        seed=0,
        device="cpu",
    )
    certify_run(settings)
    _show(run, out / "figures")
    note("\nTry next:")
    for command in (["verify", run], ["report", run]):
        note(f"  certens {shlex.join(map(str, command))}")


def _show(run: Path, figures: Path) -> None:
    from certens.reports.plots import classifier_files
    from certens.reports.reading import read_sources
    from certens.reports.tables import accuracy_table
    from certens.reports.view import View

    (source,) = read_sources([str(run)])
    print(
        f"\n{accuracy_table([source], View(classifiers=[*source.members, source.main], threats=['l2']))}",
        end="",
    )
    output.save(classifier_files(source), str(figures))


def _folder(asked: str | None) -> Path:
    if asked:
        return Path(asked).expanduser()
    parent = "runs" if os.path.lexists("runs") else "."
    if os.path.isdir(parent) and os.access(parent, os.W_OK):
        return Path("runs", "demo")
    return Path(tempfile.mkdtemp(prefix="certens-demo-"))
