"""What users wait for, with a trained CIFAR-10 checkpoint: these costs depend on how often a model misses.

Each part yields pairs of a case and its figure.
"""

import tempfile
import time
from itertools import count
from pathlib import Path

import torch

import certens
from benchmarks import textbook
from benchmarks.cases import SIGMA, has_precision
from benchmarks.timing import cold, timed
from certens.data import open_dataset

THREATS = ["l2", "l1", "linf", "l2:red"]


def _load(options, inputs):
    dataset = open_dataset(options.data)
    images = torch.stack(list(dataset.images(range(inputs))))
    return certens.load_model(options.checkpoint).to(options.device), images, dataset.labels[:inputs]


def orders(options):
    """The same job at each order in turn, twice; the faster time counts."""
    inputs, n = (1, 30_000) if options.device == "cpu" else (50, 100_000)
    model, images, _ = _load(options, inputs)

    def seconds(order, inputs=inputs):
        settings = {"n": n, "seed": 0, "order": order, "threats": THREATS, "device": options.device}
        return timed(lambda: certens.certify(model, images[:inputs], SIGMA, **settings))

    times = [seconds(order) for order in (0, 1, 1, 0)]
    zeroth, first = min(times[::3]), min(times[1:3])
    yield (
        f"order 1 with four threats, {inputs} × {n:,}",
        f"{first / zeroth - 1:+.1%} on order 0's {zeroth:.1f} s",
    )
    fewer = -(-inputs // 10)
    second = min(seconds(2, fewer) for _ in range(2))
    yield (
        f"order 2 with them, {fewer} × {n:,}",
        f"{second / fewer / (first / inputs):.2f}× order 1's time an input",
    )


def stopping(options):
    inputs, radii, found = 48 if options.device == "cpu" else 500, [0.25, 0.5, 0.75], []
    model, images, labels = _load(options, inputs)
    x, n = images[0].to(options.device), 2000 if options.device == "cpu" else 100_000
    loop = min(timed(lambda: textbook.certify(model, x, SIGMA, n=n)) for _ in range(2)) / (n + 100)
    settings = {"seed": 0, "radii": radii, "device": options.device}
    taken = timed(lambda: found.append(certens.certify(model, images, SIGMA, **settings)))
    table = _accuracy(found[0], labels, radii)
    sooner = loop * inputs * 100_100 / taken
    yield (
        f"{inputs} inputs, stopping at three radii ({table})",
        f"{taken:.1f} s, {sooner:.0f}× the loop's pace",
    )


def monitor(options):
    model, images, labels = _load(options, 500)
    watch, found = certens.Monitor(model, (images, torch.from_numpy(labels)), sigma=SIGMA), {}
    taken = min(timed(lambda: found.update(watch())) for _ in range(1 if options.device == "cpu" else 2))
    samples = next(value for name, value in found.items() if name.endswith("samples"))
    yield "the monitor at its defaults", f"{taken:.1f} s, {samples / taken:,.0f} samples/s"


def precisions(options):
    """The same noise at each precision, stopping early so that enough inputs fit in the time."""
    model, images, labels = _load(options, 1000)
    lower = ["int8" if options.device == "cpu" else "float16", "bfloat16"]
    lower = [precision for precision in lower if has_precision(options.device, precision)]
    radii, rates = [0, 0.25, 0.5], {}
    for precision in ["float32", *lower]:
        settings = {"n": 1000, "n0": 32, "radii": radii, "precision": precision, "device": options.device}
        start = time.perf_counter()
        found = certens.certify(model, images, SIGMA, seed=0, **settings)
        rates[precision] = int((found.samples + 32).sum()) / (time.perf_counter() - start)
        speed = f"{rates[precision]:,.0f} samples/s, {rates[precision] / rates['float32']:.2f}×"
        yield (
            f"{precision}, 1,000 inputs at the radii 0, 0.25, 0.5",
            f"{speed}; {_accuracy(found, labels, radii)}",
        )


def _accuracy(result, labels, radii):
    correct = result.prediction.numpy() == labels
    return ", ".join(f"{(correct & (result.radius['l2'].numpy() >= r)).mean():.1%}" for r in radii)


def commands(options):
    """From a cold start, through each interface."""
    checkpoint, data, on_cpu = options.checkpoint, options.data, options.device == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        fresh = (f"{folder}/{number}" for number in count())

        def python(inputs, n):
            arguments = (
                f"certens.load_model({checkpoint!r}), images, {SIGMA}, n={n}, device={options.device!r}"
            )
            images = f"numpy.load({data!r})['images'][:{inputs}].transpose(0, 3, 1, 2)"
            return "-c", f"import certens, numpy; images = {images}; certens.certify({arguments})"

        def command(inputs, n):
            files = checkpoint, "--data", data, "--out", next(fresh), "--device", options.device
            return "-m", "certens", "certify", *files, "--sigma", SIGMA, "--n", n, "--limit", inputs

        def script(inputs, n):
            path = Path(__file__).parents[1] / "scripts" / "certify.py"
            return path, data, checkpoint, SIGMA, next(fresh), "--N", n, "--max", inputs

        def best(arguments):
            return min(cold(*arguments()) for _ in range(3 if on_cpu else 1))

        yield "`certens --help`", f"{best(lambda: ('-m', 'certens', '--help'))[0]:.2f} s"
        yield "`certens certify --help`", f"{best(lambda: ('-m', 'certens', 'certify', '--help'))[0]:.2f} s"
        imports, _ = best(lambda: ("-c", "import torch, torchvision"))
        yield "importing torch and torchvision", f"{imports:.1f} s"
        inputs, n = (2000, 20) if on_cpu else (200, 100_000)
        for name, make in (
            ("Python", python),
            ("`certens certify`", command),
            ("`scripts/certify.py`", script),
        ):
            seconds, peak = best(lambda make=make: make(1, 1000))
            yield (
                f"{name}, 1 × 1,000",
                f"{seconds:.1f} s, {seconds - imports:+.1f} s on the imports, {peak:.2f} GB",
            )
            seconds, peak = cold(*make(inputs, n))
            rate = inputs * (n + 100) / seconds
            yield f"{name}, {inputs:,} × {n:,}", f"{seconds:.1f} s, {rate:,.0f} samples/s, {peak:.2f} GB"
