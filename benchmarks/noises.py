"""What the other noises and very many classes cost. Each part yields cases and their figures."""

import pickle
import statistics

import torch

import certens
from benchmarks.cases import Case
from benchmarks.timing import apart, peak_gigabytes, timed

PASSES = 883  # of split-exact at σ = 1, so that every noise takes as many samples
NOISES = {
    "gaussian": {"sigma": 1.0, "order": 0},
    "gaussian, by channel": {"sigma": torch.tensor([0.5, 1, 1]).view(3, 1, 1), "order": 0},
    **{name: {"sigma": 1.0, "noise": name} for name in ("uniform", "split", "split-exact")},
}


def noises(options):
    """Each beside Gaussian noise, in rounds that take turns."""
    seconds, peak = apart(_take_turns, options.device, options.rounds)
    for name in list(NOISES)[1:]:
        ratio = statistics.median(a / b for a, b in zip(seconds["gaussian"], seconds[name], strict=True))
        yield f"ResNet-20 under {name}", f"{ratio:.2f}× Gaussian's samples/s; {peak:.2f} GB for all"


def _take_turns(device, rounds):
    members, images = Case("resnet20", 8 if device == "cpu" else 2000).build(device)
    images, seconds = (255 * images).byte(), {name: [] for name in NOISES}
    for _ in range(rounds):
        for name, noise in NOISES.items():
            settings = {"n0": 1, "n": PASSES - 1, "precision": "float32", "device": device, **noise}
            seconds[name].append(timed(lambda: certens.certify(members, images, **settings)))  # noqa: B023
    return seconds, peak_gigabytes(device)


def classes(options):
    inputs = 500
    seconds, size, peak = apart(_many_classes, options.device, inputs)
    yield (
        f"three linear members with 21,841 classes, {inputs} × 100",
        f"{seconds:.1f} s, a result of {size / inputs / 1e3:.0f} kB an input, {peak:.2f} GB",
    )


def _many_classes(device, inputs):
    torch.manual_seed(0)
    members, x, found = [torch.nn.Linear(8, 21_841) for _ in range(3)], torch.randn(inputs, 8), []
    seconds = timed(lambda: found.append(certens.certify(members, x, 0.25, n0=10, n=100, device=device)))
    return seconds, len(pickle.dumps(found[0])), peak_gigabytes(device)
