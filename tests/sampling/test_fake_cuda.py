"""The CUDA loop with no GPU. Fake tensors raise on a device mismatch and on anything that would wait."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from certens.maths.panel import Panel
from certens.maths.tally import Features
from certens.maths.threats import Threat, resolve
from certens.models import CifarResNet, Classifier
from certens.sampling import folding
from certens.sampling.engine import Engine
from certens.sampling.fused import Fused
from certens.sampling.sampler import Plan, Sampler
from certens.sampling.votes import Member, Step

CUDA = torch.device("cuda", 0)


@pytest.fixture
def fake_sampler(monkeypatch):
    """The real sampler and step. Only the probe, which must read scores, and the generator are left out."""
    folded = [
        folding.fold(Classifier(CifarResNet(depth, width=4), "cifar10").eval(), torch.float16)
        for depth in (8, 14)
    ]
    mode, generator = FakeTensorMode(allow_non_fake_inputs=True), torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    balls = resolve(["l1:red", Threat("l2", basis=np.ones((1, 192)))], (3, 8, 8))
    with mode, torch.no_grad():
        for layer in (layer for network in folded for layer in network.modules()):
            for tensors in (layer._parameters, layer._buffers):
                tensors.update({name: t.to(CUDA) for name, t in tensors.items() if t is not None})
        engine = Engine.__new__(Engine)
        engine.panel, engine.device, engine.classes, engine.batch = (
            Panel.of([0.5, 0.5], 1, None),
            CUDA,
            10,
            256,
        )
        engine._call = Step([Member(network, torch.float16, True) for network in folded], engine.panel, CUDA)
        engine._paths = []
        engine.noisy = torch.zeros(256, 3, 8, 8, device=CUDA)
        engine.draws = torch.zeros(256, dtype=torch.float64, device=CUDA)
        yield Sampler(engine, Plan(0.25, 0, 100, (300,), True, Features.needed_by(balls, 192)))


def run_a_round(sampler):
    flights = sampler._admit([], enumerate(torch.zeros(2, 3, 8, 8)))
    flights[0].stage = 1  # one input's estimation sample shares a batch with the next one's pilot
    parts = [sampler._part(flight) for flight in flights]
    return parts, len(list(sampler._batches(parts)))


def test_a_round_stays_on_the_device_and_never_waits(fake_sampler):
    kinds = []
    for member in fake_sampler._engine._call.members:
        member.register_forward_hook(lambda _, inputs, scores: kinds.append((inputs[0].dtype, scores.dtype)))
    (estimation, pilot), batches = run_a_round(fake_sampler)
    assert batches == 2
    assert kinds == [(torch.float32, torch.float16)] * 4
    total = estimation.total
    assert {t.device for t in (total.counts, total.sums, total.moments, pilot.total.counts)} == {CUDA}
    assert (total.sums.shape, total.moments.shape) == ((2, 8, 192), (7, 65, 65))
    assert total.sums.dtype == total.moments.dtype == torch.float64


def test_cudnn_gets_each_argument_under_its_own_name(monkeypatch):
    """Fake tensors lack these two operators, so the CPU stands in for them with their formula."""

    def formula(schema, *values):
        given = dict(zip((argument.name for argument in schema.arguments), values, strict=True))
        layer = {name: given[name] for name in ("weight", "bias", "stride", "padding", "dilation", "groups")}
        used.add(schema.name)
        return (torch.conv2d(given["self"], **layer) + given.get("alpha", 0) * given.get("z", 0)).relu()

    monkeypatch.setattr(Fused, "_onednn", Fused._cudnn)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", lambda weight, *_: weight)
    torch.manual_seed(0)
    model, x, used = CifarResNet(14, width=4), torch.randn(5, 3, 8, 8), set()
    with torch.no_grad(), torch.library._scoped_library("aten", "IMPL") as library:
        model(x + 1)  # moves the running statistics, so that every layer has a bias
        for name in ("cudnn_convolution_relu", "cudnn_convolution_add_relu"):
            library.impl(name, partial(formula, getattr(torch.ops.aten, name).default._schema), "CPU")
        fused = folding.fuse(folding.fold(model.eval(), torch.float32), x, torch.float32)
        torch.testing.assert_close(fused(x), model(x))
    assert len(used) == 2


def test_a_wait_would_be_noticed(fake_sampler):
    fake_sampler._engine._call.register_forward_hook(lambda _, inputs, result: result[0].max().item())
    with pytest.raises(DataDependentOutputException):
        run_a_round(fake_sampler)


def test_a_tensor_left_on_the_host_would_be_noticed(fake_sampler):
    fake_sampler._engine._call.weights = torch.ones(2, 1, 1)
    with pytest.raises(RuntimeError, match="device"):
        run_a_round(fake_sampler)
