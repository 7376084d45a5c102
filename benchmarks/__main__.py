"""Every timing in the manual, beside the peers and the machine's limits. Run nothing else meanwhile."""

import argparse
import pkgutil

import torch

from benchmarks import throughput
from benchmarks.timing import hardware

# Each is imported when it is asked for, so that a part needs no package that only another uses.
WITH_A_CHECKPOINT = {
    name: f"interfaces:{name}" for name in ("commands", "orders", "stopping", "monitor", "precisions")
}
WITH_RANDOM_WEIGHTS = {"overheads": "engine:overheads", "smooth": "engine:smooth"}
WITH_RANDOM_WEIGHTS |= {"noises": "noises:noises", "classes": "noises:classes"}
WITHOUT_A_MODEL = {"large-run": "large_run:rows", "solver": "solver:rows", "geometry": "geometry:rows"}
OTHERS = WITH_A_CHECKPOINT | WITH_RANDOM_WEIGHTS | WITHOUT_A_MODEL
PARTS = [*throughput.CASES, *OTHERS]


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; else all that the files allow")
    add("--checkpoint", help=f"a trained CIFAR-10 model, for {', '.join(WITH_A_CHECKPOINT)}")
    add("--data", help="an .npz with 2,000 of its test images, for those too")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--seconds", type=float, help="for each timing of a peer; 8 on a CPU and 1 on a GPU")
    add("--rounds", type=int, default=1, help="time ours and the peers in turn this often, for the medians")
    options = parser.parse_args()
    possible = [
        part for part in PARTS if (options.checkpoint and options.data) or part not in WITH_A_CHECKPOINT
    ]
    for part in options.parts:
        if part not in possible:
            parser.error(
                f"{part} needs --checkpoint and --data" if part in PARTS else f"unknown part {part!r}"
            )
    options.parts = options.parts or possible
    options.seconds = options.seconds or (8 if options.device == "cpu" else 1)
    return options


def lines(options):
    yield hardware(options.device)
    if cases := [part for part in options.parts if part in throughput.CASES]:
        yield from throughput.table(cases, options)
    if rest := [part for part in options.parts if part not in throughput.CASES]:
        yield "\n| case | figure |\n|---|---|"
        for part in rest:
            measure = pkgutil.resolve_name(f"benchmarks.{OTHERS[part]}")
            rows = measure() if part in WITHOUT_A_MODEL else measure(options)
            yield from (f"| {case} | {figure} |" for case, figure in rows)


if __name__ == "__main__":
    for line in lines(parse()):
        print(line, flush=True)
