"""Certify a checkpoint with the arguments and the log of Cohen et al.'s program (locuslab/smoothing)."""

import argparse
from collections.abc import Sequence

from certens.errors import InputError
from certens.runs.settings import RunSettings
from certens.settings import check_integer


def parse(arguments: Sequence[str]) -> RunSettings:
    parser = argparse.ArgumentParser(prog="certens reference", description=__doc__)
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="cifar10, imagenet, a folder of class folders, or an .npz")
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or package.module:function[@FILE]")
    add("sigma", metavar="SIGMA", type=float, help="deviation of the noise, for images in [0, 1]")
    add("outfile", metavar="OUTFILE", help="the log; one that has rows is never overwritten")
    add("--batch", type=int, help="the largest batch to use; else what suits the device")
    add("--skip", type=int, default=1, help="take every SKIP-th input")
    add("--max", type=int, default=-1, help="stop before this index of the data set")
    add("--split", help="such as train; else test, or val if there is no other")
    add("--N0", type=int, default=RunSettings.n0, help="pilot samples (default: %(default)s)")
    add("--N", type=int, default=RunSettings.n, help="samples for the estimate (default: %(default)s)")
    add("--alpha", type=float, default=RunSettings.alpha, help="chance of failure (default: %(default)s)")
    add("--seed", type=int, help="of the noise; else one is drawn and printed")
    add("--normalize", default="auto", help="such as cifar10-center or none; else it is detected")
    add("--classes", help="a file that lists all class folders' names in label order")
    add("--device", help="cpu, cuda or cuda:N; else a GPU if there is one")
    given = parser.parse_args(arguments)

    check_integer("--skip", given.skip, 1)
    if given.max == 0:
        raise InputError("--max 0 stops before the first input. Give a larger index, or -1 for all.")
    return RunSettings(
        checkpoints=[given.checkpoint],
        data=given.dataset,
        out=given.outfile,
        limit=len(range(0, given.max, given.skip)) or None,
        n0=given.N0,
        n=given.N,
        batch_size=given.batch,
        normalize=[given.normalize],
        noise="gaussian",
        order=0,
        threats=["l2"],
        **{k: vars(given)[k] for k in ("sigma", "skip", "split", "alpha", "seed", "classes", "device")},
    )


def main(arguments: Sequence[str]) -> None:
    settings = parse(arguments)
    from certens.runs.reference import certify_to_log

    certify_to_log(settings)
