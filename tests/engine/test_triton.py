"""The Triton kernel against the plain model in float64: on a GPU, or else in Triton's interpreter."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from certens.engine.forms.conv import folding
from certens.engine.forms.scoring import Scoring
from certens.models import CifarResNet, Classifier

stages = pytest.importorskip("certens.engine.forms.conv.triton_stages", reason="needs Triton")

GPU = torch.cuda.is_available()
DEVICE, DTYPE, ERROR = ("cuda", torch.float16, 3e-3) if GPU else ("cpu", torch.float32, 1e-5)


class Network(nn.Module):
    def __init__(self, body, inputs=16, outputs=16, **options):
        super().__init__()
        self.body, self.first = body, nn.Conv2d(inputs, outputs, **{"kernel_size": 3, "padding": 1} | options)
        self.a, self.b, self.c, self.d = (nn.Conv2d(outputs, outputs, 3, padding=1) for _ in range(4))

    def block(self, x):
        return (self.b(self.a(x).relu()) + x).relu()

    def forward(self, x):
        return self.body(self, x)


def features(depth, **options):
    """A ResNet without its pooling, which would hide a wrong pixel."""
    network = CifarResNet(depth, **options)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.bias.data.uniform_(-0.5, 0.5)
    return nn.Sequential(
        network.conv1, network.bn1, nn.ReLU(), network.layer1, network.layer2, network.layer3
    )


def alone(s, x):
    return s.first(x)


def flattened(s, x):
    return s.first(x).flatten(1)


def changed_within_a_block(s, x):
    y = s.first(x)
    middle = s.a(y).relu()
    y.mul_(2)
    return (s.b(middle) + y).relu()


def middle_used_later(s, x):
    middle = s.first(x).relu()
    return s.block((s.c(middle) + s.d(x)).relu()) * middle


# The model, the shape of its batch, and the number of layers in each call of the kernel.
CASES = {
    "ResNet-20": (lambda: features(20), (67, 3, 32, 32) if GPU else (3, 3, 8, 8), [1, 6, 1, 1, 5, 1, 1, 5]),
    "padding shortcuts": (lambda: features(14, shortcut="padding"), (2, 3, 8, 24), [1, 4, 1, 3, 1, 3]),
    "greyscale": (lambda: Network(alone, 1), (5, 1, 28, 28), [1]),
    "normalised": (lambda: Classifier(Network(flattened, 3), "cifar10"), (3, 3, 6, 10), [1]),
    "grey, normalised to colour": (lambda: Classifier(Network(flattened, 3), "cifar10"), (2, 1, 4, 4), [1]),
    "changed within a block": (lambda: Network(changed_within_a_block), (2, 16, 4, 4), [1, 1, 1]),
    "changing its input": (lambda: Network(lambda s, x: s.first(x.mul_(2)), 3), (2, 3, 4, 4), [1]),
    "no bias": (lambda: Network(alone, 32, 64, bias=False), (2, 32, 3, 6), [1]),
    "strided, two pixels a unit": (lambda: Network(alone, stride=2), (2, 16, 6, 12), [1]),
    "pointwise": (lambda: Network(alone, 16, 64, kernel_size=1, padding=0), (2, 16, 5, 2), [1]),
    "an input used later": (
        lambda: Network(lambda s, x: s.block(y := s.first(x)) * y),
        (2, 16, 4, 4),
        [1, 2],
    ),
    "a middle used later": (lambda: Network(middle_used_later), (2, 16, 4, 4), [1, 1, 3]),
    "its own addend": (lambda: Network(lambda s, x: s.c(y := s.first(x)) + y), (2, 16, 4, 4), [1, 1]),
    "a 5×5 layer": (
        lambda: Network(lambda s, x: s.block(s.first(x)), kernel_size=5, padding=2),
        (2, 16, 4, 4),
        [2],
    ),
}


@torch.no_grad()
def on_chip(model, x):
    fused = folding.fuse(folding.fold(copy.deepcopy(model).to(DEVICE), DTYPE), x.to(DEVICE), DTYPE)
    traced = stages.onto_chip(fused)
    flat = Scoring(
        lambda own: traced(own).flatten(1), DTYPE, 0, torch.channels_last, stages.only_reads_its_input(traced)
    )
    batch = x.to(DEVICE, copy=True)
    found = flat(batch).cpu().double()
    assert torch.equal(batch.cpu(), x)
    return found, [m for m in fused.children() if isinstance(m, stages.Stage)]


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_gives_every_pixel_of_the_plain_model(name):
    torch.manual_seed(0)
    build, shape, layers = CASES[name]
    model, x = build().eval(), torch.randn(shape)
    found, calls = on_chip(model, x)
    truth = model.double()(x.double()).flatten(1)
    assert [len(call.weights) for call in calls] == layers
    assert (found - truth).abs().max() < ERROR * truth.abs().max()


def test_a_classifiers_normalisation_costs_no_pass_of_its_own():
    model, x = Classifier(CifarResNet(8), "cifar10").eval().to(DEVICE), torch.rand(2, 3, 8, 8, device=DEVICE)
    with torch.no_grad():
        traced = stages.onto_chip(folding.fuse(folding.fold(model, DTYPE), x, DTYPE))
    assert stages.only_reads_its_input(traced)
    assert not any(node.target in folding.ARITHMETIC for node in traced.graph.nodes)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_reaches_the_output_of_its_own_image_alone():
    torch.manual_seed(0)
    model, x = features(8).eval(), torch.randn(3, 3, 8, 8)
    clean, _ = on_chip(model, x)
    x[1, :, 0, 0] = x[1, :, -1, -1] = math.inf
    found, _ = on_chip(model, x)
    assert found[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])


def test_a_model_with_no_narrow_layer_is_left_to_the_next_form():
    with pytest.raises(ValueError, match="no convolution suits"):
        on_chip(Network(alone, 16, 48), torch.randn(1, 16, 4, 4))


def test_the_kernels_compile_for_ampere_and_hopper():
    """In a process of its own, as this one may have told Triton to interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.compile_kernels"],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        f"sm_{target} {kernel}"
        for target in (80, 90)
        for kernel in ("convolve with mma", "normalise", "_fill")
    ]
