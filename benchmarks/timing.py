"""Clocks, peak memory and the machine's own limits."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

_RSS_BYTES = 1 if sys.platform == "darwin" else 1024
# A small parent, as a child's peak memory starts from its parent's.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[2:]], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(status != 0)
"""


def timed(work):
    """Seconds, with whatever `work` has queued on a GPU."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def calls_a_second(work, seconds, device):
    once = timed(work) if device == "cpu" else min(timed(work), timed(work))
    calls = max(int(seconds / once), 1)
    return 1 / once if once > seconds else calls / timed(lambda: [work() for _ in range(calls)])


def cold(*arguments):
    """The seconds and peak gigabytes of a new Python with these arguments."""
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-c", _MEASURE, figures.name, *map(str, arguments)]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(f"{arguments} failed:\n{finished.stderr}")
        seconds, peak = map(float, figures.read().split())
    return seconds, peak * _RSS_BYTES / 1e9


def apart(function, device, *arguments):
    """`function(device, *arguments)` in a process of its own, which no other contender has warmed."""
    # A GPU's memory is counted on the GPU, so there the imports can be shared.
    context = multiprocessing.get_context("spawn" if device == "cpu" else "forkserver")
    context.set_forkserver_preload([function.__module__, "torchvision"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, device, *arguments).result()


def peak_gigabytes(device):
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "linux":  # where `ru_maxrss` starts from the parent's peak
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_BYTES / 1e9


def limits(device):
    """Floating-point operations a second in a large matrix product, and bytes a second in a large copy."""
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.float16)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    block = torch.ones(2, 2**26 if device == "cpu" else 2**29, device=device)
    products = [lambda: matrix @ matrix]
    if device == "cpu" and torch.backends.mkldnn.is_available():  # twice as fast on some processors
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix)
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, packed, None, "none", [], ""))
    product = min(map(timed, 15 * products))
    copy = min(timed(lambda: block[0].copy_(block[1])) for _ in range(15))
    return 2 * size**3 / product, block.nbytes / copy


def hardware(device):
    instructions = torch.backends.cpu.get_cpu_capability()
    cores = f"{torch.get_num_threads()} of {os.cpu_count()} CPU threads with {instructions}"
    return f"{cores if device == 'cpu' else torch.cuda.get_device_name(device)}, torch {torch.__version__}"
