"""The CUDA loop with no GPU. Fake tensors raise on a device mismatch and on anything that would wait."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo  # fake tensors import it, which fails once the generator is replaced
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from certens.certification.job import Job
from certens.engine import randomness
from certens.engine.audit import Audit
from certens.engine.forms.conv import folding
from certens.engine.forms.scoring import Scoring
from certens.maths.noises import Gaussian, Split, SplitExact, Uniform
from certens.maths.tally import Features
from certens.maths.threats import Threat, resolve
from certens.maths.voters import Voters
from certens.models import CifarResNet, Classifier
from certens.sampling import noise, votes
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Settings

CUDA = torch.device("cuda", 0)
GAUSSIAN = (Gaussian(0.25),)


@pytest.fixture
def fake_engine(monkeypatch):
    """The real runner. Only the checks, which must read scores, and the generators are left out."""
    members = [Classifier(CifarResNet(depth, width=4), "cifar10").eval() for depth in (8, 14)]
    job = Job(members, torch.rand(2, 3, 8, 8), Settings(sigma=0.25, consensus=1, batch_size=4, n=100))
    job.prepare(1)
    runner, folded = job._engine.runner, [folding.fold(member, torch.float16) for member in members]
    generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(randomness, "state", lambda device: ())
    monkeypatch.setattr(noise, "kernel_works", lambda device: False)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for layer in (layer for network in folded for layer in network.modules()):
            for tensors in (layer._parameters, layer._buffers):
                tensors.update({name: t.to(CUDA) for name, t in tensors.items() if t is not None})
        member = runner.checkers[0].member
        example = torch.zeros(2, 3, 8, 8, device=CUDA)
        runner.checkers[0].member = replace(member, probe=replace(member.probe, example=example))
        entries = {
            j: replace(entry, call=Scoring(folded[j], torch.float16, 10, torch.channels_last))
            for j, entry in runner.entries.items()
        }
        yield SimpleNamespace(
            runner=replace(runner, entries=entries, batch=256), voters=job.voters, folded=folded
        )


def a_round(engine, inputs=2, n=300, order=2, noises=GAUSSIAN, voters=None):
    """Every input but the last is past its pilot, so the two kinds of sample share a batch."""
    balls = resolve(["l1:red", Threat("l2", basis=np.ones((1, 192)))], (3, 8, 8))
    features = Features.spanning(list(balls.values())[3:], 192) if order == 2 else None
    sampler = Sampler(
        engine, voters or engine.voters, Plan(noises, 0, 4, (n,), order > 0, features), keep=None
    )
    with unset_fake_temporarily():  # the inputs come from the host
        active = sampler._admit([], enumerate(torch.zeros(inputs, 3, 8, 8)))
    for each in active[:-1]:
        each.stage = 1
    samples, total = sampler._lay_out(active)
    audit = Audit(engine.runner, len(samples), sampler._chance)
    return sampler._batches(samples, frozenset([0, 1]), total, audit, None), total


def test_a_round_stays_on_the_device_and_never_waits(fake_engine):
    kinds = []
    for network in fake_engine.folded:
        network.register_forward_hook(lambda _, inputs, scores: kinds.append((len(inputs[0]), scores.dtype)))
        network.get_submodule("rewritten__0_network_conv1").register_forward_hook(
            lambda _, inputs, output: kinds.append((len(inputs[0]), output.dtype))
        )
    batches, total = a_round(fake_engine)
    assert len(list(batches)) == 2
    assert kinds == [(256, torch.float16), (256, torch.float32)] * 4
    assert {t.device for t in (total.counts, total.sums, *total.moments.values())} == {CUDA}
    assert (total.sums.shape, total.moments[0].shape) == ((2, 8, 192), (7, 65, 65))
    assert total.sums.dtype == total.moments[0].dtype == torch.float64


@pytest.mark.parametrize("with_kernel", [False, True])
@pytest.mark.parametrize(
    "noises",
    [
        (Uniform(1.0),),
        (Split(1.0),),
        (SplitExact(1.0).for_inputs((3, 8, 8)),),
        (Gaussian(1.0).for_inputs((3, 8, 8), np.linspace(0.1, 1, 192)),),
        (Gaussian(0.5), Split(1.0)),
    ],
    ids=lambda noises: " and ".join(map(str, noises)),
)
def test_every_noise_stays_on_the_device(fake_engine, noises, with_kernel, monkeypatch):
    if with_kernel:
        kernel = pytest.importorskip("certens.sampling.noise_kernel", reason="needs Triton")
        monkeypatch.setattr(noise, "kernel_works", lambda device: True)
        monkeypatch.setattr(kernel, "fill", lambda *arguments, uniform: None)
    monkeypatch.setattr(votes, "settle_near_ties", lambda *arguments: None)  # which must wait
    voters = Voters.of([0.5, 0.5], None, None, one_noise=len(noises) == 1)
    batches, total = a_round(fake_engine, order=0, noises=noises, voters=voters)
    assert (len(list(batches)), total.counts.device) == (2, CUDA)


def test_the_hosts_work_for_a_batch_does_not_grow_with_its_inputs(fake_engine, monkeypatch):
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += func.namespace == "aten"
            return func(*args, **(kwargs or {}))

    launches = []
    kernel = pytest.importorskip("certens.sampling.noise_kernel", reason="needs Triton")
    monkeypatch.setattr(noise, "kernel_works", lambda device: True)
    monkeypatch.setattr(kernel, "fill", lambda *arguments, uniform: launches.append(1))
    calls = []
    for inputs, n in ((3, 100), (16, 14)):
        batches, _ = a_round(fake_engine, inputs, n, order=1)
        with Counting() as counting:
            assert len(list(batches)) == 1
        calls.append(counting.calls)
    assert len(launches) == 2
    assert abs(calls[0] - calls[1]) <= 2


def test_a_wait_would_be_noticed(fake_engine):
    fake_engine.folded[0].register_forward_hook(lambda _, inputs, scores: scores.max().item())
    with pytest.raises(DataDependentOutputException):
        list(a_round(fake_engine)[0])


def test_a_tensor_left_on_the_host_would_be_noticed(fake_engine):
    fake_engine.folded[0].register_forward_hook(lambda _, inputs, scores: scores * torch.ones(10))
    with pytest.raises(RuntimeError, match="device"):
        list(a_round(fake_engine)[0])
