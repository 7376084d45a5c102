"""What users wait for: each order, early stopping, the monitor, the command line and the reference script.

    python -m benchmarks.interfaces CHECKPOINT DATA.npz [PART ...]

It takes a trained CIFAR-10 checkpoint, as these costs depend on how often the model misses.
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import torch

import certens
from benchmarks import textbook
from benchmarks.throughput import SIGMA, timed
from certens.data import open_dataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THREATS = ["l2", "l1", "linf", "l2:red"]


def load(options, inputs):
    dataset = open_dataset(options.data)
    images = torch.stack(list(dataset.images(range(inputs))))
    return certens.load_model(options.checkpoint).to(DEVICE), images, dataset.labels[:inputs]


def seconds(work):
    return timed(work, DEVICE)


def loop_seconds(model, images, samples):
    """What the loop takes for this many samples at its default batch, from 2,000 on each of three inputs."""
    taken = seconds(lambda: [textbook.certify(model, x.to(DEVICE), SIGMA, n=2000) for x in images[:3]])
    return taken / (3 * 2100) * samples


def orders(options):
    """The same input at each order in turn, twice; the faster time counts."""
    model, images, _ = load(options, 1)
    times = {order: [] for order in range(3)}
    for order in [0, 1, 2, 2, 1, 0]:
        settings = {"n": options.n, "seed": 0, "order": order, "threats": THREATS}
        times[order].append(seconds(lambda s=settings: certens.certify(model, images, SIGMA, **s)))
    zeroth, first, second = map(min, times.values())
    yield (
        f"order 1 with four threats, n={options.n:,}",
        f"{first / zeroth - 1:+.1%} on order 0 ({zeroth:.1f} s)",
    )
    yield "order 2", f"{second / first - 1:+.1%} on order 1"


def stopping(options):
    model, images, labels = load(options, 48)
    loop, radii, found = loop_seconds(model, images, 48 * 100_100), [0.25, 0.5, 0.75], []
    taken = seconds(lambda: found.append(certens.certify(model, images, SIGMA, seed=0, radii=radii)))
    correct = found[0].prediction.numpy() == labels
    table = ", ".join(f"{(correct & (found[0].radius['l2'].numpy() >= r)).mean():.1%}" for r in radii)
    yield f"48 inputs at three radii ({table})", f"{taken:.0f} s, {loop / taken:.0f}× sooner than the loop"


def monitor(options):
    model, images, labels = load(options, 500)
    watch, found = certens.Monitor(model, (images, torch.from_numpy(labels)), sigma=SIGMA), {}
    taken = seconds(lambda: found.update(watch()))
    samples = next(value for name, value in found.items() if name.endswith("samples"))
    yield "the monitor at its defaults", f"{taken:.1f} s, {samples / taken:,.0f} samples/s"


def commands(options):
    with tempfile.TemporaryDirectory() as folder:
        fresh = (f"{folder}/{number}" for number in count())
        script = str(Path(__file__).parents[1] / "scripts" / "certify.py")

        def cold(arguments, repeats):
            def run():
                subprocess.run([sys.executable, *map(str, arguments())], check=True, capture_output=True)

            return min(seconds(run) for _ in range(repeats))

        def command(inputs, n):
            files = [options.checkpoint, "--data", options.data, "--out", next(fresh)]
            return ["-m", "certens", "certify", *files, "--sigma", SIGMA, "--n", n, "--limit", inputs]

        def reference(inputs, n):
            return [script, options.data, options.checkpoint, SIGMA, next(fresh), "--N", n, "--max", inputs]

        def python(inputs, n):
            model = f"certens.load_model({options.checkpoint!r})"
            images = f"numpy.load({options.data!r})['images'][:{inputs}]"
            return ["-c", f"import certens, numpy; certens.certify({model}, {images}, {SIGMA}, n={n})"]

        yield "`certens --help`", f"{cold(lambda: ['-m', 'certens', '--help'], 5):.2f} s"
        yield "`certens certify --help`", f"{cold(lambda: ['-m', 'certens', 'certify', '--help'], 5):.2f} s"
        imports = cold(lambda: ["-c", "import torch, torchvision"], 3)
        yield "importing torch and torchvision", f"{imports:.1f} s"
        for name, make in (("Python", python), ("command", command), ("reference script", reference)):
            small, large = cold(lambda m=make: m(1, 1000), 3), cold(lambda m=make: m(200, 100), 1)
            yield (
                f"{name}, one input at n=1,000, cold",
                f"{small:.1f} s, {small - imports:+.1f} s on the imports",
            )
            yield f"{name}, 200 inputs at n=100, cold", f"{large:.1f} s, {200 * 200 / large:,.0f} samples/s"


PARTS = {part.__name__: part for part in (orders, stopping, monitor, commands)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--n", type=int, default=100_000, help="for timing the orders")
    options = parser.parse_args()
    print("| case | time |\n|---|---|")
    for name in options.parts or PARTS:
        for case, figure in PARTS[name](options):
            print(f"| {case} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
