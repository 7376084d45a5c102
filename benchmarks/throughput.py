"""Samples a second through `certens.certify`, beside the textbook loop and the toolbox, in one run.

    python -m benchmarks.throughput [CASE ...] [--device cuda] [--seconds S]

Each figure comes from a process of its own, so that no contender warms or fills the memory of another. Ours
is one whole call, set-up and solving included. The loop's rate does not depend on n, so it gets a warm-up and
then about `--seconds`. The weights are random: speed does not depend on them.
"""

import argparse
import importlib.util
import multiprocessing
import platform
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import certens
from benchmarks import textbook
from certens.models import CifarResNet, Classifier

SIGMA = 0.25


@dataclass(frozen=True)
class Case:
    network: str
    cpu_n: int
    gpu_n: int = 100_000
    members: int = 1
    inputs: int = 1
    settings: dict = field(default_factory=dict)

    @property
    def side(self):
        return 224 if self.network in ("resnet18", "resnet50") else 32

    def build(self, device):
        torch.manual_seed(0)
        members = [Classifier(_network(self.network), "cifar10").to(device) for _ in range(self.members)]
        images = torch.rand(self.inputs, 3, self.side, self.side, device=device)
        for member in members:  # running statistics that keep the activations of random weights in range
            torch.optim.swa_utils.update_bn([images[:1] + SIGMA * torch.randn_like(images[[0] * 4])], member)
        return [member.eval() for member in members], images


CASES = {
    "resnet20": Case("resnet20", 100_000),
    "resnet110": Case("resnet110", 10_000),
    "resnet18": Case("resnet18", 1_500),
    "resnet50": Case("resnet50", 700),
    "mlp": Case("mlp", 100_000),
    "3-members": Case("resnet20", 15_000, members=3),
    "10-members": Case("resnet20", 4_000, members=10),
    "2000-inputs": Case("resnet20", 20, 1_000, inputs=2_000, settings={"n0": 10}),
}
# On a GPU one input takes under a second, and a job of several is what users run.
GPU_CASES = {
    "resnet20": Case("resnet20", 0, inputs=20),
    "resnet20-compiled": Case("resnet20", 0, inputs=200, settings={"compile": True}),
    "resnet110": Case("resnet110", 0, inputs=5),
    "resnet50": Case("resnet50", 0),
}


def _network(name):
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, 1024), nn.GELU(), nn.Linear(1024, 10))
    if name in ("resnet20", "resnet110"):
        return CifarResNet(int(name.removeprefix("resnet")))
    from torchvision import models

    return getattr(models, name)()


def timed(work, device):
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_gigabytes(device):
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if platform.system() == "Darwin" else 1e6
    )


def ours(case, device):
    members, images = case.build(device)
    n, certify = case.cpu_n if device == "cpu" else case.gpu_n, certens.certify
    seconds = timed(
        lambda: certify(members, images, SIGMA, n=n, seed=0, device=device, **case.settings), device
    )
    rate, memory = case.inputs * (n + case.settings.get("n0", 100)) / seconds, peak_gigabytes(device)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        members[0](images[:1])
    return rate, memory, counter.get_total_flops() * case.members


def loop(case, device, batches, seconds):
    """The loop's rate at the best of these batches. An ensemble takes it once a member and once for all."""
    members, images = case.build(device)
    if batches[1:]:  # give the tuned loop the same warm allocator as ours: it doubles its speed on a CPU
        torch.empty(31 * 2**20, dtype=torch.uint8)
    models = members + [textbook.Averaged(members)] * (len(members) > 1)

    def rate(models, batch, seconds):
        def sample(n):
            return timed(
                lambda: [textbook.votes_under_noise(m, images[0], SIGMA, n, batch) for m in models], device
            )

        once = sample(batch) if device == "cpu" else min(sample(batch), sample(batch))
        n = batch * max(int(seconds / once), 1)
        return batch / once if once > seconds else n / sample(n)

    best = max(batches, key=lambda batch: rate(models[:1], batch, seconds / 5)) if batches[1:] else batches[0]
    return rate(models, best, seconds), best


def toolbox(case, device, n):
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    (model,), images = case.build(device)
    kind = "cpu" if device == "cpu" else "gpu"
    smoothed = PyTorchRandomizedSmoothing(
        model, nn.CrossEntropyLoss(), images.shape[1:], 10, device_type=kind, sample_size=100, scale=SIGMA
    )
    return (n + 100) / timed(lambda: smoothed.certify(images[:1].cpu().numpy(), n), device)


def machine(device):
    """Floating-point operations a second in a large matrix product, and bytes a second in a large copy."""
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.float16)
    matrix, block = torch.randn(size, size, device=device, dtype=dtype), torch.ones(2, 2**26, device=device)
    product = min(timed(lambda: matrix @ matrix, device) for _ in range(15))
    copy = min(timed(lambda: block[0].copy_(block[1]), device) for _ in range(15))
    return 2 * size**3 / product, block.nbytes / copy


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(name, case, device, seconds, limit):
    small, on_cpu = case.side == 32, device == "cpu"
    # The loop's default batch does not fit ImageNet in a small machine's memory. Its authors use 400 there.
    default = textbook.DEFAULT_BATCH if small else 400
    batches = {(True, True): (16, 32, 64, 128, 256), (False, True): (1, 2, 4, 8, 16)}.get(
        (small, on_cpu), (1000, 4000, 16000) if small else (100, 400)
    )
    usual, _ = apart(loop, case, device, (default,), seconds)
    best, batch = apart(loop, case, device, batches, seconds)
    rate, memory, operations = apart(ours, case, device)
    peer = "-"
    if importlib.util.find_spec("art") and small and case.members == case.inputs == 1:
        peer = f"{rate / apart(toolbox, case, device, min(int(best * seconds), 20_000)):.2f}×"
    ratios = f"{rate / usual:.2f}× ({usual:,.0f}) | {rate / best:.2f}× ({best:,.0f} at {batch})"
    return f"| {name} | {rate:,.0f} | {ratios} | {peer} | {rate * operations / limit:.0%} | {memory:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | GPU_CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, help="for each timing of a peer; 8 on a CPU and 2 on a GPU")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    cases = GPU_CASES | CASES if on_cpu else CASES | GPU_CASES

    limit, bandwidth = apart(machine, options.device)
    name = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name(options.device)
    print(f"{name}, torch {torch.__version__}: {limit / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s\n")
    print("| case | samples/s | loop | loop, best batch | toolbox | of the matrix rate | peak GB |")
    print("|---|---|---|---|---|---|---|")
    for name in options.cases or (CASES if on_cpu else GPU_CASES):
        print(
            row(name, cases[name], options.device, options.seconds or (8 if on_cpu else 2), limit), flush=True
        )


if __name__ == "__main__":
    main()
