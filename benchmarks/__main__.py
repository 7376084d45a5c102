"""Every timing in the manual, beside the peers and the machine's limits. Run nothing else meanwhile."""

import argparse

import torch

from benchmarks import geometry, interfaces, large_run, solver, throughput
from benchmarks.timing import hardware

WITH_A_CHECKPOINT = {
    "commands": interfaces.commands,
    "orders": interfaces.orders,
    "stopping": interfaces.stopping,
    "monitor": interfaces.monitor,
    "precisions": interfaces.precisions,
}
WITHOUT_A_MODEL = {"large-run": large_run.rows, "solver": solver.rows, "geometry": geometry.rows}
PARTS = [*throughput.CASES, *WITH_A_CHECKPOINT, *WITHOUT_A_MODEL]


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
            rows = WITH_A_CHECKPOINT[part](options) if part in WITH_A_CHECKPOINT else WITHOUT_A_MODEL[part]()
            yield from (f"| {case} | {figure} |" for case, figure in rows)


if __name__ == "__main__":
    for line in lines(parse()):
        print(line, flush=True)
