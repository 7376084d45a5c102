"""Open, resume and report a run of 50,000 inputs, 3 members and 1,000 classes, stored by 500 shards.

    python benchmarks/large_run.py [--inputs 12500 50000] [--voted 100]

The tallies are made up. Each classifier's votes fall on at most `--voted` classes (1000 fills them all). The
resume is the real command, on real models, with one input left to sample. Each step is a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

CLASSES, MEMBERS, EACH_SHARD, SAMPLES = 1000, 3, 100, 100_000
CERTIFY = [
    "certify",
    *(f"tiny:model@member{j}.pt" for j in range(MEMBERS)),
    *["--data", "data.npz", "--sigma", "0.5", "--seed", "0", "--out", "run", "--device", "cpu"],
    *["--compile", "false"],
]


def make(inputs: int, voted: int) -> None:
    """Write the models, the data and all of the run but its last input into the working folder."""
    import numpy as np
    import torch

    from certens.cli.flags import parse
    from certens.maths.certificates import solve
    from certens.maths.tally import Summary
    from certens.runs.records import Records
    from certens.runs.runner import attempt
    from certens.runs.settings import RunSettings

    random = np.random.default_rng(0)
    torch.manual_seed(0)
    Path("tiny.py").write_text(f"import torch\ndef model(): return torch.nn.Linear(4, {CLASSES})\n")
    for j in range(MEMBERS):
        torch.save(torch.nn.Linear(4, CLASSES).state_dict(), f"member{j}.pt")
    labels = random.integers(CLASSES, size=inputs)
    np.savez("data.npz", images=random.random((inputs, 4), np.float32), labels=labels)
    with attempt(parse(RunSettings, "certify", CERTIFY[1:], "checkpoints"), tell=False) as started:
        run = started.run
    classifiers, method = len(run.manifest.panel.names), run.manifest.method

    def tallies(index: np.ndarray) -> Summary:
        """A top class of any probability, and a tail that falls as 1 / rank."""
        shape = (len(index), classifiers)
        top = (random.random((len(index), 1)) + random.normal(0, 0.05, shape)).clip(0.1, 0.9)
        tail = 1 / np.arange(1, voted) / (1 / np.arange(1, voted)).sum()
        shares = np.concatenate([top[..., None], (1 - top[..., None]) * tail], -1)
        counts = np.zeros((*shape, CLASSES), np.int64)
        classes = (labels[index, None, None] + 7 * np.arange(voted)) % CLASSES
        np.put_along_axis(counts, classes, random.multinomial(SAMPLES - voted, shares) + 1, -1)
        gradient = random.uniform(0.1, 0.11, (*shape, 2, len(method.balls), 4)) * [0.1, 1, 0.6, 1.8]
        return Summary(index, counts.argmax(-1), top, counts, gradient)

    # Only the size of the witnesses matters here, so every shard stores those of the first.
    found, seconds = solve(tallies(np.arange(EACH_SHARD)), method), np.full(EACH_SHARD, 150.0)
    alone = tallies(np.arange(1))
    alone = Records(alone, solve(alone, method), labels[:1], seconds[:1])

    def saving() -> float:
        append, start = run.appender(), time.perf_counter()
        for _ in range(200):
            append(alone)
        taken = (time.perf_counter() - start) / 200
        run.files()[-1].unlink()
        return taken * 1000

    first, shards = saving(), inputs // EACH_SHARD
    for shard in range(shards):
        index = np.arange(shard, inputs - 1, shards)
        summary = tallies(index)
        predicted = np.where(found.prediction[: len(index)] < 0, -1, summary.top)
        run.appender()(Records(summary, replace(found, prediction=predicted), labels[index], seconds))
    size = sum(path.stat().st_size for path in run.files()) / 1e6
    print(f"{inputs:,} inputs, {shards} shards, {voted} classes with votes, {size:,.0f} MB")
    print(f"  saving an input: {first:.2f} ms at the start, {saving():.2f} ms at the end")


def measure(name: str, arguments: list[str], folder: str) -> None:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "certens", *arguments], cwd=folder, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    print(f"  {name:7}{wall:6.1f} s {cpu:6.1f} CPU-s {usage.ru_maxrss / 2**20:5.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", type=int, nargs="+", default=[12_500, 50_000], help="multiples of 100")
    parser.add_argument("--voted", type=int, default=100)
    parser.add_argument("--make", action="store_true", help="only write the run, into the working folder")
    options = parser.parse_args()
    if options.make:
        return make(options.inputs[0], options.voted)
    for inputs in options.inputs:
        with tempfile.TemporaryDirectory() as folder:
            # In a child, whose memory the others do not inherit.
            making = [f"--inputs={inputs}", f"--voted={options.voted}", "--make"]
            subprocess.run([sys.executable, Path(__file__).resolve(), *making], cwd=folder, check=True)
            measure("open", ["status", "run"], folder)
            measure("resume", CERTIFY, folder)
            measure("report", ["report", "run"], folder)


if __name__ == "__main__":
    main()
