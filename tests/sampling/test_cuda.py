"""What only a real GPU can show. `make gpu-check` runs these."""

import math

import pytest
import torch
from torch import nn

import certens
from certens.certification.job import Job
from certens.models import CifarResNet, Classifier
from certens.sampling.sampler import Sampler
from certens.settings import Settings
from certens.training import shapes
from certens.training.settings import TrainSettings
from certens.training.trainer import train

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def resnet(seed=0):
    torch.manual_seed(seed)
    model = Classifier(CifarResNet(8), "cifar10")
    with torch.no_grad():
        for _ in range(30):  # running statistics that spread the votes over the classes
            model(IMAGES[:1] + 0.25 * torch.randn(16, 3, 32, 32))
    return model.eval()


@pytest.mark.parametrize(("compile", "paths"), [(False, "fused, captured"), (True, "compiled, captured")])
def test_the_whole_ensemble_is_one_float16_graph(compile, paths):
    with Job([resnet(0), resnet(1)], IMAGES, Settings(sigma=0.25, compile=compile)).engine() as engine:
        engine.prepare(2000)
        assert engine.precision == "float16"
        assert paths in engine.description


def test_a_model_that_is_no_resnet_is_compiled():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 64), nn.GELU(), nn.Linear(64, 10))
    with Job([model], IMAGES, Settings(sigma=0.25, compile=True)).engine() as engine:
        engine.prepare(2000)
        assert "autocast, compiled, captured" in engine.description


@pytest.mark.parametrize(
    ("precision", "compile"), [("float16", False), ("float16", True), ("float32", False)]
)
def test_votes_and_gradients_agree_with_the_cpu(precision, compile):
    members, settings = [resnet(0), resnet(1)], {"sigma": 0.25, "n": 4000, "seed": 0}
    cpu = certens.certify(members, IMAGES[:1], device="cpu", **settings)
    gpu = certens.certify(members, IMAGES[:1], precision=precision, compile=compile, **settings)
    for name, found in gpu.classifiers.items():
        assert (found.counts - cpu.classifiers[name].counts).abs().max() < 5 * math.sqrt(4000 / 2)
        assert found.gradient.norm() == pytest.approx(cpu.classifiers[name].gradient.norm(), rel=0.2)


def test_a_linear_classifier_gets_nearly_its_true_radii_and_no_more():
    model = nn.Linear(64, 2)
    model.weight.data = torch.stack([torch.ones(64) / 8, torch.zeros(64)])
    model.bias.data = torch.tensor([1.0, 0.0])
    result = certens.certify(model, torch.zeros(2, 64), 1.0, seed=0, order=2)
    assert ((result.radius["l2"] > 0.97) & (result.radius["l2"] <= 1)).all()
    assert ((result.radius["l1"] > 1.5) & (result.radius["l1"] <= 8)).all()


def test_nothing_waits_inside_a_round(monkeypatch):
    batches = Sampler._batches

    def strict(self, parts):
        steps = batches(self, parts)
        while True:
            torch.cuda.set_sync_debug_mode("error")
            try:
                if next(steps, "end") == "end":
                    return
            finally:
                torch.cuda.set_sync_debug_mode("default")
            yield

    monkeypatch.setattr(Sampler, "_batches", strict)
    result = certens.certify([resnet(0), resnet(1)], IMAGES, 0.25, n=20_000, order=2, threats=["l1:patch8"])
    assert result.samples.tolist() == [20_000] * 3


def test_the_noise_does_not_depend_on_the_batch():
    model = nn.Linear(100, 2)
    small, large = (
        certens.certify(model, torch.zeros(2, 100), 1.0, seed=0, precision="float32", batch_size=size)
        for size in (1000, 8192)
    )
    assert (small.counts - large.counts).abs().max() <= 1


def test_a_model_that_overflows_moves_to_float32():
    model = nn.Linear(10, 2)
    model.weight.data *= 1e7
    assert certens.certify(model, torch.ones(1, 10), 1.0, n=1000).precision == "float32"


def test_an_overflow_between_fused_layers_is_noticed():
    images = torch.cat([IMAGES.repeat(5, 1, 1, 1), 3e4 * IMAGES[:1]])  # the probe does not reach the last
    with pytest.raises(certens.InputError, match="not finite at input 15"):
        certens.certify(CifarResNet(20).eval(), images, 0.25, n=100, seed=0)


def test_a_model_that_waits_runs_uncaptured():
    model = nn.Linear(10, 2)
    model.register_forward_hook(lambda _, inputs, scores: scores if scores.sum().item() < math.inf else None)
    assert certens.certify(model, torch.ones(1, 10), 1.0, n=1000).samples.item() == 1000


def test_the_batch_shrinks_to_the_memory_that_is_allowed():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        assert certens.certify(resnet(), IMAGES[:1], 0.25, n=50_000).samples.item() == 50_000
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_model_the_generator_and_the_flags_are_as_they_were():
    def state():
        cudnn = torch.backends.cudnn
        return torch.cuda.get_rng_state().tolist(), cudnn.benchmark, cudnn.allow_tf32, model.mean.device

    model = resnet()
    before = state()
    certens.certify(model, IMAGES, 0.25, n=1000)
    assert state() == before


def test_training_and_its_monitor_run_on_the_gpu(tmp_path):
    shapes.save(tmp_path / "shapes.npz", 3000, seed=0)
    files, rows = {"data": str(tmp_path / "shapes.npz"), "out": str(tmp_path / "out")}, []
    (path,) = train(
        TrainSettings(**files, sigma=0.25, architecture="cifar_resnet8", epochs=6, seed=0), rows.append
    )
    images, labels = shapes.draw(100, seed=1)
    answers = certens.predict(certens.load_model(path), images, n=1000)
    assert len(rows) == 6
    assert (answers.numpy() == labels).mean() > 0.5
