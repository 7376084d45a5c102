"""A tiny study in the working folder, and ways to run commands on it and to read what they wrote."""

import csv
import json
import multiprocessing
import os
import random
import secrets
import shlex
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from certens.cli import main
from certens.runs.lines import sealed

ROOT = Path(__file__).resolve().parents[2]
MEMBERS = "tiny_models:linear@a.pt tiny_models:linear@b.pt"
SOURCES = f"{MEMBERS} --data data.npz --sigma 0.25 --n 400 --device cpu"
# Batches this small finish one input at a time, as a real run does.
ONE_BY_ONE = "--batch-size 4 --n 256"

_FACTORIES = """
import os, time, torch

def linear(classes=3):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, classes))

def wide():
    return linear(4)

def not_finite():
    model = linear()
    torch.nn.init.constant_(model[1].bias, float("nan"))
    return model

def fails_in_a_job():
    assert not (os.environ.get("SLURM_ARRAY_TASK_ID") == "1" and os.path.exists("broken")), "a bad node"
    return linear()

def held():
    \"\"\"Waits, once an input is saved, for as long as the file `hold` exists.\"\"\"
    import glob
    def wait(*_):
        while os.path.exists("hold") and any(map(os.path.getsize, glob.glob("*run/tallies/*"))):
            time.sleep(0.05)
    model = linear()
    model.register_forward_pre_hook(wait)
    return model
"""


def make_study(inputs=40):
    """Two similar linear classifiers of 3×2×2 images, which the first one labels."""
    images = np.random.default_rng(0).integers(256, size=(inputs, 3, 2, 2), dtype=np.uint8)
    base = np.random.default_rng(1).normal(size=(2, 3, 12))
    for name, weight in {"a": base[0], "b": base[0] + 0.3 * base[1]}.items():
        weight = torch.tensor(weight, dtype=torch.float32)
        torch.save({"1.weight": weight, "1.bias": -weight.sum(1) / 2}, f"{name}.pt")
    labels = ((images.reshape(inputs, -1) / 255 - 0.5) @ base[0].T).argmax(1)
    np.savez("data.npz", images=images, labels=labels)
    Path("tiny_models.py").write_text(_FACTORIES)


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)  # so that no near tie is luck
    make_study()
    return tmp_path


def command(text):
    return main(shlex.split(text))


def certify(flags="", out="run", seed=0):
    seeded = "" if seed is None else f"--seed {seed}"
    return command(f"certify {SOURCES} --out {out} {seeded} {flags}")


def table(folder="run", name="certificates.csv"):
    with Path(folder, name).open(newline="") as file:
        return list(csv.DictReader(file))


def indices(folder="run"):
    return [int(row["idx"]) for row in table(folder) if row["classifier"] == "member0"]


def assert_same_tables(first, second):
    """Equal but for the order of floating-point sums, which moves a first-order radius a little."""
    for name in ("certificates.csv", "regimes.csv"):
        ours, theirs = table(first, name), table(second, name)
        assert len(ours) == len(theirs) > 0
        for row, other in zip(ours, theirs, strict=True):
            assert list(row) == list(other)
            for column, cell in row.items():
                if column.startswith("radius_l"):
                    assert float(cell) == pytest.approx(float(other[column]), abs=1e-5)
                else:
                    assert cell == other[column]


def stored(folder="run"):
    """Every whole line of records, read with nothing of ours."""
    files = sorted(Path(folder).glob("tallies/*.jsonl"))
    lines = [line for path in files for line in path.read_bytes().splitlines(keepends=True)]
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def rewrite(records, folder="run"):
    """Replace a run's records, with checksums that fit."""
    for path in Path(folder).glob("tallies/*"):
        path.unlink()
    lines = (sealed({name: value for name, value in each.items() if name != "crc"}) for each in records)
    Path(folder, "tallies", "edited.jsonl").write_bytes(b"".join(lines))


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(capsys, status):
    """The message of a command that must have ended as a user's mistake does."""
    out, err = capsys.readouterr()
    message = err[err.index("certens: ") :]
    assert (status, out) == (2, "")
    assert len(message.splitlines()) <= 2 and "Traceback" not in err
    return message


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def spawn(text, log="log", barrier=None, largest_file=None):
    """The command in a process of its own, forked from one that has imported everything."""
    context = forks()
    process = context.Process(
        target=_child, args=(os.getcwd(), text, log, barrier, largest_file), daemon=True
    )
    with pytest.MonkeyPatch.context() as patch:  # for the fork server, which the first call starts
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        process.start()
    return process


def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.runs.warm"])
    return context


def _child(folder, text, log, barrier, largest_file):
    import resource

    os.chdir(folder)
    secrets.randbits = random.Random(log).getrandbits  # a seed of its own, and the same one each time
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts out deaf to it
    with open(log, "w", buffering=1) as sys.stderr:
        sys.stdout = sys.stderr
        if largest_file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        if barrier:
            barrier.wait()
        status = command(text)
    os._exit(status)
