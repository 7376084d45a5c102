"""Samples a second through `certens.certify`, beside the textbook loop, the toolbox and OpenVINO.

Ours is one whole call, set-up and solving included. A peer's rate does not depend on the length of the job,
so it gets a warm-up and then about `--seconds`.
"""

import importlib.util
import math
import time

import numpy as np
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import certens
from benchmarks import textbook
from benchmarks.cases import CASES, SIGMA, has_precision
from benchmarks.timing import apart, calls_a_second, limits, peak_gigabytes
from benchmarks.yardstick import openvino_rate
from certens.engine.devices import keep_freed_memory


def ours(device, case):
    """The rate, the peak memory, the arithmetic of one sample, and the form and precision that ran."""
    (members, images), certify = case.build(device), certens.certify
    start = time.perf_counter()
    found = certify(
        members, images, SIGMA, n=case.n, n0=case.n0, seed=0, device=device, precision=case.precision
    )
    rate, memory = case.inputs * (case.n + case.n0) / (time.perf_counter() - start), peak_gigabytes(device)
    with FlopCounterMode(display=False) as counter:  # with gradients on, a transformer takes no fused path
        members[0](images[:1])
    return rate, memory, counter.get_total_flops() * case.members, f"{found.form}, {found.precision}"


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

        return (case.n0 + case.n if case.inputs > 1000 else batch) * calls_a_second(work, seconds, device)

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
    return (case.n0 + n) * calls_a_second(lambda: smoothed.certify(x, n), seconds, device)


def row(name, options):
    device, seconds, on_cpu = options.device, options.seconds, options.device == "cpu"
    case = CASES[name]["cpu" if on_cpu else "cuda"]
    if on_cpu:
        batches = [1, 2, 4, 8, 16] if case.imagenet else [16, 32, 64, 128, 256, 512, 2000]
    else:
        batches = [100, 1000] if case.imagenet else [4000, 16000]
    alone = case.members == 1 and case.inputs < 1000
    has_toolbox = importlib.util.find_spec("art") and case.members == 1 and case.precision is None
    has_openvino = importlib.util.find_spec("openvino") and on_cpu and alone and case.precision != "int8"
    rounds, ran = [], {}
    for _ in range(options.rounds):  # in turn, as the machine's speed wanders
        limit, _ = apart(limits, device)
        usual, _ = apart(loop, device, case, [case.default_batch], seconds)
        tuned, *batches = apart(loop, device, case, batches, seconds)
        rate, memory, operations, form = apart(ours, device, case)
        ran[form] = None
        bare = apart(openvino_rate, device, case, seconds) if has_openvino else math.nan
        n = min(case.n, 100 if case.imagenet else 2000)
        theirs = apart(toolbox, device, case, n, seconds) if has_toolbox else math.nan
        ratios = (rate / peer for peer in (usual, tuned, theirs, bare))
        rounds.append((rate, *ratios, rate * operations / limit, memory))
    rate, usual, tuned, theirs, bare, share, memory = np.median(rounds, 0)
    best, batch = min((tuned, batches[0]), (usual, case.default_batch))
    cells = [name, f"{case.inputs:,} × {case.n:,}", " or ".join(ran), f"{rate:,.0f}", f"{usual:.2f}×"]
    cells += [
        f"{best:.2f}× at {batch:,}",
        *("" if math.isnan(each) else f"{each:.2f}×" for each in (theirs, bare)),
    ]
    return f"| {' | '.join(cells)} | {share:.0%} | {memory:.2f} |"


def table(names, options):
    limit, bandwidth = apart(limits, options.device)
    yield f"Matrix rate {limit / 1e9:,.0f} GFLOP/s, memory {bandwidth / 1e9:,.0f} GB/s\n"
    columns = "case | inputs × `n` | ran as | samples/s | loop | loop, best batch | toolbox | OpenVINO"
    yield f"| {columns} | of the limit | peak GB |"
    yield "|---|--:|---|--:|--:|--:|--:|--:|--:|--:|"
    for name in names:
        if has_precision(options.device, CASES[name]["cpu"].precision):
            yield row(name, options)
        else:
            yield f"| {name} | | this device lacks the precision |"
