import csv
import io

import numpy as np
import pytest
import torch

from certens.cli import main

FACTORIES = """
import torch

def linear(seed):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    weight = 1 + 0.5 * torch.randn(48, generator=torch.Generator().manual_seed(seed)) * (seed > 0)
    with torch.no_grad():
        model[1].weight.copy_(torch.stack([-weight, weight]))
        model[1].bias.copy_(torch.stack([weight.sum(), -weight.sum()]) / 2)
    return model

def exact():
    return linear(0)

def noisy():
    return linear(1)

def backwards():
    model = linear(0)
    with torch.no_grad():
        model[1].weight.neg_()
        model[1].bias.neg_()
    return model
"""


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Grey images at known distances from the boundary of `report_models:exact`. Image 9 is mislabelled."""
    folder = tmp_path_factory.mktemp("lab")
    (folder / "report_models.py").write_text(FACTORIES)
    distances = np.array([0.4, -0.3, 0.0, 0.15, -0.5, 0.35, -0.1, 0.6, -0.2, 0.3, 0.05, -0.45])
    labels = (distances > 0).astype(np.int64)
    labels[9] = 0
    images = np.broadcast_to((0.5 + distances / 48**0.5)[:, None, None, None], (12, 3, 4, 4))
    np.savez(folder / "data.npz", images=images.astype(np.float32), labels=labels, distances=distances)
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="session")
def make_run(lab):
    def make(name, *flags, models=("exact",)):
        members = [f"report_models:{model}" for model in models]
        usual = ["--data", str(lab / "data.npz"), "--sigma", "0.25", "--n", "2000", "--seed", "0"]
        assert main(["certify", *members, *usual, "--out", str(lab / name), *flags]) == 0
        return lab / name

    return make


@pytest.fixture(scope="session")
def ensemble(make_run):
    return make_run("ensemble", "--threats", "l2", "linf", "l2:red", models=("exact", "noisy", "backwards"))


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["report", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def figures(report):
    """The rows of a report in CSV that have the given cells."""

    def run(*arguments, **cells):
        rows = csv.DictReader(io.StringIO(report(*arguments, "--format", "csv")))
        return [row for row in rows if cells.items() <= row.items()]

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 2
        message = capsys.readouterr().err
        assert len(message.splitlines()) <= 2
        return message

    return run


@pytest.fixture(scope="session")
def sweep(make_run):
    return make_run("sweep", "--sigma", "0.12", "0.25", "0.5", models=("exact", "noisy", "backwards"))
