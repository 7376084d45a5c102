"""Each loss on the same data, network, schedule and seed, and its certified accuracy beside plain noise's.

    python -m benchmarks.losses TRAIN.npz TEST.npz --out FOLDER

One network is trained with plain noise, and every loss, plain noise too, goes on from it for as many epochs.
With --shared-epochs 0 each starts from random weights. The same command resumes.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import torch

import certens
from benchmarks.timing import hardware
from certens.data import open_dataset
from certens.reports.measures import mean_of
from certens.storage import whole_file
from certens.training.settings import LOSSES, TrainSettings
from certens.training.trainer import train


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("train", help="labelled images, as for certens train")
    add("test", help="other labelled images, to certify")
    add("--out", type=Path, required=True)
    add(
        "--losses",
        nargs="+",
        default=LOSSES,
        help="the first is the baseline; NAME:SETTING=NUMBER,... for others",
    )
    add("--sigma", type=float, default=0.25)
    add("--architecture", default="cifar_resnet8")
    add("--shared-epochs", type=int, default=20)
    add("--epochs", type=int, default=5)
    add("--learning-rate", type=float, default=0.02, help="after the shared epochs, whose peak is 0.1")
    add("--batch-size", type=int, default=64)
    add("--inputs", type=int, default=400, help="the first so many of the test images")
    add("--n", type=int, default=1000, help="the most samples for one of them")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def trained(settings):
    """The last checkpoint, and the seconds that its epochs took over all attempts: CPU time on a CPU."""
    path = Path(settings.out, "seconds.json")
    seconds = json.loads(path.read_text()) if path.exists() else {}
    clock = time.process_time if settings.device == "cpu" else time.perf_counter
    last = clock()

    def record(row):
        nonlocal last
        seconds.setdefault(str(row["epoch"]), clock() - last)
        with whole_file(path) as file:
            file.write(json.dumps(seconds).encode())
        last = clock()

    (checkpoint,) = train(settings, record)
    return checkpoint, sum(seconds.values())


def certified(checkpoint, radii, options):
    """For each radius, which inputs are correct and certified."""
    result = certens.certify(
        certens.load_model(checkpoint),
        open_dataset(options.test),
        out=checkpoint.with_name(f"certified-{options.n}"),
        limit=options.inputs,
        n=options.n,
        n0=32,
        threats=["l2"],
        radii=radii,
        order=0,
        drop_wrong=True,
        seed=options.seed,
        device=options.device,
    )
    return [(result.correct & (result.radius["l2"] >= radius)).double().numpy() for radius in radii]


def settings_of(loss):
    name, _, more = loss.partition(":")
    pairs = (pair.split("=") for pair in more.split(",") if pair)
    return {"loss": name} | {key: json.loads(value) for key, value in pairs}


def cell(marks, baseline):
    if marks is baseline:
        return f"{100 * marks.mean():.1f}"
    gain, (_, high) = mean_of(100 * (marks - baseline), 0.95)
    return f"{100 * marks.mean():.1f} ({gain:+.1f} ± {high - gain:.1f})"


def main():
    options = parse()
    radii = [0, options.sigma, 2 * options.sigma]
    common = TrainSettings(
        data=options.train,
        out=str(options.out / "shared"),
        sigma=options.sigma,
        architecture=options.architecture,
        batch_size=options.batch_size,
        seed=options.seed,
        device=options.device,
        # The last epoch counts, so the monitor gets next to nothing.
        validation=options.test,
        validation_size=1,
        radii=[0],
        budget=64,
    )
    print(hardware(options.device))
    if options.shared_epochs:
        start, seconds = trained(replace(common, epochs=options.shared_epochs))
        print(f"The {options.shared_epochs} shared epochs took {seconds:.0f} s.")
        common = replace(common, init=[str(start)], architecture=None, learning_rate=options.learning_rate)

    rows, baseline = [], None
    for loss in options.losses:
        folder = options.out / loss.replace(":", "-")
        checkpoint, seconds = trained(
            replace(common, out=str(folder), epochs=options.epochs, **settings_of(loss))
        )
        marks = certified(checkpoint, radii, options)
        baseline = baseline or marks
        rows.append(f"| `{loss}` | {' | '.join(map(cell, marks, baseline))} | {seconds:.0f} |")
    print(f"\nCertified accuracy (%), and its gain over {options.losses[0]} with the paired 95% interval:\n")
    print(f"| loss | {' | '.join(f'r = {radius:g}' for radius in radii)} | seconds |\n|---|--:|--:|--:|--:|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
