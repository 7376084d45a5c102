"""All that only a GPU can show, within ten minutes and with no network, into one file.

Each part is a process with its own time limit, so one that fails, hangs or breaks the device stops no other.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

NEEDS = ("torch", "torchvision", "numpy", "scipy", "tqdm", "pytest")
_SECONDS = 570
_PYTEST = ("-u", "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")


def _lines(module, call):
    return "-u", "-c", f"from benchmarks import {module}\nfor line in {module}.{call}: print(line)"


def parts(device):
    """Each part's arguments for Python and its most seconds, with the most telling first."""

    def throughput(*cases):
        return "-u", "-m", "benchmarks", *cases, "--device", device

    kernels = "tests/engine/test_triton.py", "tests/sampling/test_streams.py"
    return {
        "tests": ((*_PYTEST, "tests/gpu", "-k", "not compile"), 110),
        "forms of ResNet-20": (_lines("forms", f"rates({device!r}, 'resnet20')"), 50),
        "throughput of ResNet-20": (throughput("resnet20"), 60),
        "profile of long stages": (_lines("forms", f"profile({device!r}, 10, 100_000)"), 25),
        "tests of the kernels": ((*_PYTEST, *kernels, "-k", "not compile"), 60),
        "throughput of ResNet-110 and -50": (throughput("resnet110", "resnet50"), 120),
        "forms of ResNet-50": (_lines("forms", f"rates({device!r}, 'resnet50', ['float16'])"), 50),
        "profile of short stages": (_lines("forms", f"profile({device!r}, 1000, 1000)"), 25),
        "tuning of the Triton kernel": (_lines("forms", f"sweep({device!r})"), 120),
        "the compiler": (_lines("forms", f"rates({device!r}, 'resnet20', ['float16'], compiled=True)"), 90),
        "tests of the compiler": ((*_PYTEST, "tests/gpu", "-k", "compile"), 120),
    }


def run(parts, path, seconds=_SECONDS):
    """Returns how each part ended. The file grows as they run, so that a kill loses nothing."""
    deadline, endings = time.monotonic() + seconds, {}
    with path.open("a", buffering=1) as report:
        for name, (arguments, limit) in parts.items():
            print(f"\n## {name}\n", file=report)
            start = time.monotonic()
            ending = _run_one(arguments, min(limit, deadline - start), report)
            endings[name] = ending
            for file in (report, sys.stdout):
                print(f"{name}: {ending} after {time.monotonic() - start:.0f} s", file=file, flush=True)
    return endings


def _run_one(arguments, limit, report):
    if limit <= 0:
        return "left out for lack of time"
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=report, stderr=report, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(limit) else "done"
        except subprocess.TimeoutExpired:
            return "cut short"
        finally:
            if process.poll() is None:  # with its workers, which would disturb the next timing
                os.killpg(process.pid, 9)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORD", help="only the parts with one of these in their name"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"), help="the file to append to")
    options = parser.parse_args()
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and torch sees none.")
    chosen = {
        name: part
        for name, part in parts("cuda").items()
        if any(word in name for word in options.names or [""])
    }
    endings = run(chosen, options.out)
    print(f"It is all in {options.out}.")
    sys.exit("FAILED" in endings.values() or endings.get("tests", "done") != "done")


if __name__ == "__main__":
    main()
