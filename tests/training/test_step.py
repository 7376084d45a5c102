"""The step that a GPU takes, run on the CPU, which has the same fused optimiser and loss scaler."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from certens.models import Classifier
from certens.training import learner
from certens.training.settings import LOSSES, TrainSettings

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 1, 0])


@pytest.fixture
def new_learner(monkeypatch):
    def make(*, fused, scale=2.0**8, resnet=False, **options):
        monkeypatch.setattr(learner, "_FUSED_DEVICES", ("cpu",) if fused else ())
        options |= {"architecture": "cifar_resnet8", "normalize": "cifar10", "precision": "float16"}
        settings = TrainSettings(data="unused", out="unused", sigma=0.25, seed=0, **options)
        torch.manual_seed(0)
        small = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 2))
        model = learner.new_model(settings, 3, 2, 0) if resnet else Classifier(small, "cifar10")
        made = learner.Learner(model, settings, 0, torch.device("cpu"))
        made._scaler.load_state_dict(made._scaler.state_dict() | {"scale": scale})
        return made

    return make


def take_steps(student, seeds):
    for seed in seeds:
        student.step(IMAGES, LABELS, torch.Generator().manual_seed(seed))


def weights(student):
    return torch.cat([weight.detach().flatten() for weight in student.model.parameters()])


def checkpoint(student):
    return copy.deepcopy(student.state() | {"state_dict": student.model.network.state_dict()})


@pytest.mark.parametrize("loss", LOSSES)
def test_a_fused_step_reads_no_value_from_the_device(loss, new_learner):
    """A fake tensor has no values, so whatever would wait for one raises."""
    fused, unfused = (new_learner(fused=each, resnet=True, loss=loss) for each in (True, False))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        images, labels = mode.from_tensor(IMAGES), mode.from_tensor(LABELS)
        assert fused.step(images, labels, torch.Generator()).shape == ()
        with pytest.raises(DataDependentOutputException):
            unfused.step(images, labels, torch.Generator())


@pytest.mark.parametrize("overflow", [False, True])
def test_fused_steps_are_those_of_plain_sgd_even_if_the_first_overflows(overflow, new_learner, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    moves = []
    for fused in (True, False):
        student = new_learner(fused=fused)
        start = weights(student)
        if overflow:
            student.step(IMAGES * torch.inf, LABELS, torch.Generator())
            assert torch.equal(weights(student), start)
        take_steps(student, range(3))
        moves.append(weights(student) - start)
    assert moves[1].norm() > 1e-3
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm()


@pytest.mark.parametrize("before", [0, 2])
def test_a_checkpoint_of_foreach_sgd_resumes_fused_with_its_momentum(before, new_learner):
    plain, resumed = new_learner(fused=False), new_learner(fused=True)
    take_steps(plain, range(before))
    saved, start = checkpoint(plain), weights(plain)
    saved["optimizer"]["param_groups"][0].update(foreach=True, fused=None)
    for state in saved["optimizer"]["state"].values():
        state["momentum_buffer"] = state["momentum_buffer"].contiguous()
    resumed.restore(saved)
    for student in (plain, resumed):
        take_steps(student, [7, 8])
    assert resumed.state()["optimizer"]["param_groups"][0]["fused"]
    assert (weights(resumed) - weights(plain)).norm() < 1e-3 * (weights(plain) - start).norm()


def test_a_fused_training_resumes_to_identical_weights(new_learner):
    whole, resumed = new_learner(fused=True), new_learner(fused=True)
    take_steps(whole, range(2))
    resumed.restore(checkpoint(whole))
    for student in (whole, resumed):
        take_steps(student, [7, 8])
    assert torch.equal(weights(resumed), weights(whole))
