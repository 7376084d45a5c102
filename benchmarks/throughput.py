"""Samples a second through `certens.certify`, beside the textbook loop and the toolbox.

Ours is one whole call, set-up and solving included. A peer's rate does not depend on the length of the job,
so it gets a warm-up and then about `--seconds`. The weights are random: speed does not depend on them.
"""

import importlib.util
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import certens
from benchmarks import textbook
from benchmarks.timing import apart, limits, peak_gigabytes, timed
from certens.engine.devices import keep_freed_memory
from certens.models import CifarResNet, Classifier

SIGMA = 0.25


@dataclass(frozen=True)
class Case:
    network: str
    inputs: int
    n: int = 100_000
    n0: int = 100
    members: int = 1

    @property
    def imagenet(self):
        return self.network in ("resnet18", "resnet50")

    @property
    def default_batch(self):
        return 400 if self.imagenet else textbook.DEFAULT_BATCH  # its authors use 400 on ImageNet

    def build(self, device):
        torch.manual_seed(0)
        members = [Classifier(_network(self.network), "cifar10").to(device) for _ in range(self.members)]
        images = torch.rand(self.inputs, 3, *[224 if self.imagenet else 32] * 2, device=device)
        for member in members:  # running statistics that keep the activations of random weights in range
            torch.optim.swa_utils.update_bn([images[:1] + SIGMA * torch.randn_like(images[[0] * 4])], member)
        return [member.eval() for member in members], images


# Each job takes about a minute on two cores, or ten seconds on a large GPU.
CASES = {
    "resnet20": {"cpu": Case("resnet20", 1), "cuda": Case("resnet20", 250)},
    "resnet110": {"cpu": Case("resnet110", 1, 15_000), "cuda": Case("resnet110", 60)},
    "resnet18": {"cpu": Case("resnet18", 1, 2_500), "cuda": Case("resnet18", 8)},
    "resnet50": {"cpu": Case("resnet50", 1, 1_000), "cuda": Case("resnet50", 3)},
    "mlp": {"cpu": Case("mlp", 5), "cuda": Case("mlp", 500)},
    "3-members": {"cpu": Case("resnet20", 1, 20_000, members=3), "cuda": Case("resnet20", 80, members=3)},
    "10-members": {"cpu": Case("resnet20", 1, 6_000, members=10), "cuda": Case("resnet20", 25, members=10)},
    "many-inputs": {"cpu": Case("resnet20", 2_000, 20, 10), "cuda": Case("resnet20", 10_000, 1_000)},
}


def _network(name):
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, 1024), nn.GELU(), nn.Linear(1024, 10))
    if name in ("resnet20", "resnet110"):
        return CifarResNet(int(name.removeprefix("resnet")))
    from torchvision import models

    return getattr(models, name)()


def ours(device, case):
    """The rate, the peak memory and the arithmetic of one sample."""
    (members, images), certify = case.build(device), certens.certify
    seconds = timed(lambda: certify(members, images, SIGMA, n=case.n, n0=case.n0, seed=0, device=device))
    rate, memory = case.inputs * (case.n + case.n0) / seconds, peak_gigabytes(device)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        members[0](images[:1])
    return rate, memory, counter.get_total_flops() * case.members


def loop(device, case, batches, seconds):
    """The loop's rate at the best of these batches. An ensemble takes it once a member and once for all."""
    members, images = case.build(device)
    if batches != [case.default_batch]:
        keep_freed_memory()  # as certens does: it doubles the loop's speed on a CPU
    models = members + [textbook.Averaged(members)] * (len(members) > 1)

    def rate(models, batch, seconds):
        def work():
            for model in models:
                if case.inputs > 1000:  # the cost of each input is the point
                    textbook.certify(model, images[0], SIGMA, case.n0, case.n, batch=batch)
                else:
                    textbook.votes_under_noise(model, images[0], SIGMA, batch, batch)

        return (case.n0 + case.n if case.inputs > 1000 else batch) * _calls_a_second(work, seconds, device)

    best = max(batches, key=lambda batch: rate(models[:1], batch, seconds / 5)) if batches[1:] else batches[0]
    return rate(models, best, seconds), best


def toolbox(device, case, n, seconds):
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    (model,), images = case.build(device)
    x, kind = images[:1].cpu().numpy(), "cpu" if device == "cpu" else "gpu"
    classes = 1000 if case.imagenet else 10
    smoothed = PyTorchRandomizedSmoothing(
        model, nn.CrossEntropyLoss(), x.shape[1:], classes, device_type=kind, sample_size=case.n0, scale=SIGMA
    )
    return (case.n0 + n) * _calls_a_second(lambda: smoothed.certify(x, n), seconds, device)


def _calls_a_second(work, seconds, device):
    once = timed(work) if device == "cpu" else min(timed(work), timed(work))
    calls = max(int(seconds / once), 1)
    return 1 / once if once > seconds else calls / timed(lambda: [work() for _ in range(calls)])


def row(name, options):
    device, seconds, on_cpu = options.device, options.seconds, options.device == "cpu"
    case = CASES[name]["cpu" if on_cpu else "cuda"]
    if on_cpu:
        batches = [1, 2, 4, 8, 16] if case.imagenet else [16, 32, 64, 128, 256, 512, 2000]
    else:
        batches = [100, 1000] if case.imagenet else [4000, 16000]
    has_toolbox = importlib.util.find_spec("art") and case.members == 1
    rounds = []
    for _ in range(options.rounds):  # in turn, as the machine's speed wanders
        limit, _ = apart(limits, device)
        usual, _ = apart(loop, device, case, [case.default_batch], seconds)
        tuned, *batches = apart(loop, device, case, batches, seconds)
        rate, memory, operations = apart(ours, device, case)
        n = min(case.n, 100 if case.imagenet else 2000)
        theirs = apart(toolbox, device, case, n, seconds) if has_toolbox else math.nan
        rounds.append((rate, rate / usual, rate / tuned, rate / theirs, rate * operations / limit, memory))
    rate, usual, tuned, theirs, share, memory = np.median(rounds, 0)
    best, batch = min((tuned, batches[0]), (usual, case.default_batch))
    ratios = f"{usual:.2f}× | {best:.2f}× at {batch:,} | {f'{theirs:.2f}×' if has_toolbox else ''}"
    return f"| {name} | {case.inputs:,} × {case.n:,} | {rate:,.0f} | {ratios} | {share:.0%} | {memory:.2f} |"


def table(names, options):
    limit, bandwidth = apart(limits, options.device)
    yield f"Matrix rate {limit / 1e9:,.0f} GFLOP/s, memory {bandwidth / 1e9:,.0f} GB/s\n"
    yield "| case | inputs × `n` | samples/s | loop | loop, best batch | toolbox | of the limit | peak GB |"
    yield "|---|--:|--:|--:|--:|--:|--:|--:|"
    for name in names:
        yield row(name, options)
