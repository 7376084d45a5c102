"""The commands that read a run, on one of 50,000 inputs, 3 members and 1,000 classes, stored by 500 shards.

The tallies are made up, but a classifier could have given them. The resume is the real command, on real
models, with one input left to sample. Each command starts cold.
"""

import tempfile
import time
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import cold
from certens.cli.flags import parse
from certens.maths.certificates import solve
from certens.maths.normal import largest_gradient
from certens.maths.tally import Summary
from certens.runs.lines import Head
from certens.runs.records import encode
from certens.runs.runner import Certifying
from certens.runs.settings import RunSettings

CLASSES, MEMBERS, EACH_SHARD, SAMPLES = 1000, 3, 100, 100_000
CERTIFY = [
    "certify",
    *(f"tiny:model@member{j}.pt" for j in range(MEMBERS)),
    *["--data", "data.npz", "--sigma", "0.5", "--seed", "0", "--out", "run", "--device", "cpu"],
    *["--compile", "false"],
]


def rows(inputs=50_000, solved=5_000, voted=100):
    """The sizes are multiples of 100. Each classifier's votes fall on `voted` classes."""

    def command(*arguments):
        return "{:.1f} s, {:.2f} GB".format(*cold("-m", "certens", *arguments))

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        size, saving = make(inputs, voted, inputs - 1)
        yield f"the records of {inputs:,} inputs", size
        yield "saving an input", saving
        yield "`status`", command("status", "run")
        yield "`report` while the run is unfinished", command("report", "run")
        yield "resuming it, with the tables", command(*CERTIFY)
        yield "`report` after that", command("report", "run")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make(solved, voted, solved)
        yield f"`solve` on {solved:,} such inputs", command("solve", "run", "--out", "solved")
        yield "`verify` on those", command("verify", "solved")


def make(inputs, voted, done):
    """Write the models, the data and the first `done` inputs of their run into the working folder."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    Path("tiny.py").write_text(f"import torch\ndef model(): return torch.nn.Linear(4, {CLASSES})\n")
    for j in range(MEMBERS):
        torch.save(torch.nn.Linear(4, CLASSES).state_dict(), f"member{j}.pt")
    labels = random.integers(CLASSES, size=inputs)
    np.savez("data.npz", images=random.random((inputs, 4), np.float32), labels=labels)
    settings = parse(RunSettings, "certify", CERTIFY[1:], "checkpoints")
    run = Certifying(settings, Path(settings.out), progress=False).store
    classifiers, method = len(run.spec.voters.names), run.spec.method

    def records(summary: Summary, found):
        rest = {"seconds": 150.0, "input": "0" * 16, "forms": ("plain",) * MEMBERS}
        heads = [Head(index, int(labels[index]), **rest) for index in summary.index.tolist()]
        return zip(heads, encode(summary, found), strict=True)

    def tallies(index: np.ndarray) -> Summary:
        """A top class of any probability, and a tail that falls as 1 / rank."""
        shape = (len(index), classifiers)
        top = (random.random((len(index), 1)) + random.normal(0, 0.05, shape)).clip(0.1, 0.9)
        tail = 1 / np.arange(1, voted) / (1 / np.arange(1, voted)).sum()
        shares = np.concatenate([top[..., None], (1 - top[..., None]) * tail], -1)
        counts = np.zeros((*shape, CLASSES), np.int64)
        classes = (labels[index, None, None] + 7 * np.arange(voted)) % CLASSES
        np.put_along_axis(counts, classes, random.multinomial(SAMPLES - voted, shares) + 1, -1)
        member_misses = (
            SAMPLES
            - np.take_along_axis(counts[:, :MEMBERS], counts[:, -1:].argmax(-1)[..., None], -1)[..., 0]
        )
        return Summary(index, counts.argmax(-1), top, counts, statistics(top), member_misses=member_misses)

    def statistics(top: np.ndarray) -> np.ndarray:
        """Those of a gradient in any direction, from 0.3 times to nearly the longest that `top` allows."""
        mean = random.normal(size=(*top.shape, 4))
        length = random.uniform(0.3, 0.95, top.shape) * largest_gradient(top)
        mean *= (length / np.linalg.norm(mean, axis=-1))[..., None]
        x, y = random.normal(mean, 0.5 / (SAMPLES / 2) ** 0.5, (2, *mean.shape))
        z = abs(x + y) / 2
        found = np.stack([(x * y).sum(-1), np.linalg.norm(x, axis=-1), z.max(-1), z.sum(-1)], -1)
        return np.tile(found[:, :, None, None], (2, len(method.balls), 1))

    # No command that is timed on this run checks a witness, so every shard stores those of the first.
    found = solve(tallies(np.arange(EACH_SHARD)), method)
    alone = tallies(np.arange(1))
    solved_alone = solve(alone, method)

    def saving() -> float:
        append, start = run.appender(), time.perf_counter()
        for _ in range(200):
            append(records(alone, solved_alone))
        taken = (time.perf_counter() - start) / 200
        run.files()[-1].unlink()
        return taken * 1000

    first, shards = saving(), inputs // EACH_SHARD
    for shard in range(shards):
        index = np.arange(shard, done, shards)
        summary = tallies(index)
        predicted = np.where(found.prediction[: len(index)] < 0, -1, summary.top)
        run.appender()(records(summary, replace(found, prediction=predicted)))
    size = f"{run.size() / 1e6:,.0f} MB in {shards} shards"
    return size, f"{first:.2f} ms at the start, {saving():.2f} ms at the end"
