"""What only a real GPU can show. `make gpu-check` runs these."""

import gc
import math

import pytest
import torch
from torch import nn

import certens
from certens.engine.forms.conv.cudnn import Cudnn
from certens.models import CifarResNet, Classifier
from certens.sampling import noise
from certens.sampling.sampler import Sampler
from certens.training import shapes
from certens.training.learner import Learner, new_model
from certens.training.settings import TrainSettings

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


@pytest.mark.parametrize("form", ["fused", "folded", "channels-last", "captured", "triton", "compiled"])
def test_each_form_passes_in_a_graph_and_has_the_votes_of_the_plain_model(form):
    members, settings = [resnet(0), resnet(1)], {"sigma": 0.25, "n": 4000, "seed": 0}
    plain, found = (certens.certify(members, IMAGES[:1], form=each, **settings) for each in ("plain", form))
    assert (plain.precision, found.precision, found.form, found.refusals) == ("float32", "float16", form, [])
    for name, own in found.classifiers.items():
        assert (own.counts - plain.classifiers[name].counts).abs().max() < 0.01 * 4000


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "float64"])
def test_votes_and_gradients_agree_with_the_cpu(precision):
    members, settings = [resnet(0), resnet(1)], {"sigma": 0.25, "n": 4000, "seed": 0}
    cpu = certens.certify(members, IMAGES[:1], device="cpu", **settings)
    gpu = certens.certify(members, IMAGES[:1], precision=precision, **settings)
    for name, found in gpu.classifiers.items():
        assert (found.counts - cpu.classifiers[name].counts).abs().max() < 5 * math.sqrt(4000 / 2)
        assert found.gradient.norm().item() == pytest.approx(
            cpu.classifiers[name].gradient.norm().item(), rel=0.2
        )


def test_the_noise_comes_from_the_kernel():
    assert noise.kernel_works(torch.device("cuda", 0))


def fused_layer():
    torch.manual_seed(0)
    layer = nn.Conv2d(16, 16, 3, padding=1).cuda()
    x = torch.randn(64, 16, 8, 8, device="cuda").half().contiguous(memory_format=torch.channels_last)
    return Cudnn(layer, x.shape, True, torch.float16), x


def test_cudnns_fused_operator_ignores_what_its_output_held():
    """It is given that memory as an addend, times 0."""
    layer, x = fused_layer()
    expected = layer(x)
    dirt = [torch.full_like(expected, math.nan) for _ in range(8)]
    del dirt
    assert expected.isfinite().all() and torch.equal(layer(x), expected)


def test_cudnns_relu_keeps_a_nan():
    layer, x = fused_layer()
    x[0, 0, 4, 4] = math.nan
    assert layer(x)[0].isnan().any() and layer(x, torch.zeros_like(x))[0].isnan().any()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_captures_its_own_graph():
    found = [certens.certify(resnet(), IMAGES, 0.25, n=4000, seed=0, device=f"cuda:{i}") for i in (0, 1)]
    assert found[1].refusals == []
    assert (found[0].counts - found[1].counts).abs().max() < 0.01 * 4000


def test_a_monitor_leaks_no_memory():
    model = resnet().cuda()
    monitor, held = certens.Monitor(model, (IMAGES, torch.arange(3)), 0.25), []
    for _ in range(20):
        model.network.fc.bias.data += 0.01
        monitor()
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] - held[4] < 2**25


def test_a_model_that_draws_for_each_row_runs_in_batches():
    model = nn.Linear(10, 2).cuda()
    model.register_forward_pre_hook(
        lambda _, inputs: torch.dropout(inputs[0], 0.1, True) + torch.randn_like(inputs[0])
    )
    result = certens.certify(model, torch.ones(1, 10), 1.0, n=10_000)
    assert (result.form, result.precision) == ("plain", "float32")


def test_a_linear_classifier_gets_nearly_its_true_radii_and_no_more():
    model = nn.Linear(64, 2)
    model.weight.data = torch.stack([torch.ones(64) / 8, torch.zeros(64)])
    model.bias.data = torch.tensor([1.0, 0.0])
    result = certens.certify(model, torch.zeros(2, 64), 1.0, seed=0, order=2)
    assert ((result.radius["l2"] > 0.97) & (result.radius["l2"] <= 1)).all()
    assert ((result.radius["l1"] > 1.5) & (result.radius["l1"] <= 8)).all()


def test_nothing_waits_inside_a_round(monkeypatch):
    batches = Sampler._batches

    def strict(self, *arguments):
        steps = batches(self, *arguments)
        yield next(steps)  # the first sets up the round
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
    model = nn.Sequential(nn.Linear(10, 8), nn.Linear(8, 2))
    model[0].weight.data *= 1e7
    assert certens.certify(model, torch.ones(1, 10), 1.0, n=1000).precision == "float32"


def test_an_overflow_between_fused_layers_is_noticed():
    images = torch.cat([IMAGES.repeat(5, 1, 1, 1), 7e3 * IMAGES[:1]])  # the probe does not reach the last
    model = CifarResNet(20).eval()
    model.conv1.weight.data *= 30
    with pytest.raises(certens.InputError, match="not finite at input 15"):
        certens.certify(model, images, 0.25, n=100, seed=0, precision="float16", form="fused")


def test_a_model_that_waits_runs_uncaptured():
    model = nn.Linear(10, 2)
    model.register_forward_hook(lambda _, inputs, scores: scores if scores.sum().item() < math.inf else None)
    result = certens.certify(model, torch.ones(1, 10), 1.0, n=1000)
    assert result.form == "plain" and "waits for the GPU" in result.refusals[0]


def test_the_batch_shrinks_to_the_memory_that_is_allowed():
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert certens.certify(resnet(), IMAGES[:1], 0.25, n=50_000).samples.item() == 50_000
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_compiler_takes_a_tenth_model():
    for classes in range(2, 12):
        assert (
            certens.certify(nn.Linear(16, classes), torch.ones(1, 16), 1.0, n=100, form="compiled").refusals
            == []
        )


def test_the_model_the_generator_and_the_flags_are_as_they_were():
    def state():
        cudnn = torch.backends.cudnn
        return torch.cuda.get_rng_state().tolist(), cudnn.benchmark, cudnn.allow_tf32, model.mean.device

    model = resnet()
    before = state()
    certens.certify(model, IMAGES, 0.25, n=1000)
    assert state() == before


def test_a_training_step_never_waits():
    chosen = {"architecture": "cifar_resnet8", "normalize": "cifar10", "precision": "float16", "seed": 0}
    settings, device = TrainSettings(data="none", out="none", sigma=0.25, **chosen), torch.device("cuda", 0)
    learner = Learner(new_model(settings, 3, 10, 0), settings, 0, device)
    batch = IMAGES.cuda(), torch.arange(3, device=device), torch.Generator(device)
    first = learner.step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = learner.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert first.isfinite() and second.isfinite()


def test_training_and_its_monitor_run_on_the_gpu(tmp_path):
    pytest.importorskip("msgspec", reason="a training stores its specification with it")
    from certens.training.trainer import train

    shapes.save(tmp_path / "shapes.npz", 3000, seed=0)
    files, rows = {"data": str(tmp_path / "shapes.npz"), "out": str(tmp_path / "out")}, []
    (path,) = train(
        TrainSettings(**files, sigma=0.25, architecture="cifar_resnet8", epochs=6, seed=0), rows.append
    )
    images, labels = shapes.draw(100, seed=1)
    answers = certens.predict(certens.load_model(path), images, n=1000)
    assert len(rows) == 6
    assert (answers.numpy() == labels).mean() > 0.5
