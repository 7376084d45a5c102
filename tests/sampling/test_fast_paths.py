import copy
import platform

import pytest
import torch
from torch import nn
from torch.nn import functional

import certens
from certens.certification.job import Job
from certens.models import CifarResNet
from certens.sampling import fast_paths, folding
from certens.sampling.fused import Fused
from certens.sampling.quantising import Quantised
from certens.settings import Settings

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 processor")


def unsettled(model):
    """Batch norms far from the identity, so that folding them wrongly shows."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for value in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
                value.uniform_(0.5, 1.5)
    return model.eval()


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.other, self.body = (
            nn.Conv2d(3, 3, 3, padding=1),
            nn.BatchNorm2d(3),
            nn.Conv2d(3, 3, 1),
            body,
        )

    def forward(self, x):
        return self.body(self, x).mean((2, 3))


def aliased(self, x):
    y = self.other(x)
    z = y
    y += self.norm(self.conv(x))
    return z * y


def hooked():
    model = Block(lambda self, x: self.norm(self.conv(x)))
    model.conv.register_forward_hook(lambda _, inputs, output: output.tanh())
    model.register_forward_hook(lambda _, inputs, output: -output)
    return model


def torchvision_model(name):
    from torchvision import models

    return getattr(models, name)(num_classes=5)


MODELS = {
    "projection shortcuts": (lambda: CifarResNet(8, width=4), "fused"),
    "padding shortcuts": (lambda: CifarResNet(8, width=4, shortcut="padding"), "fused"),
    "resnet18": (lambda: torchvision_model("resnet18"), "fused"),
    "mobilenet": (lambda: torchvision_model("mobilenet_v3_small"), "fused"),
    "a shared convolution": (lambda: Block(lambda s, x: s.norm(s.conv(x)) + s.conv(x * x)), "fused"),
    "an output used twice": (lambda: Block(lambda s, x: s.norm(y := s.conv(x)) + y), "fused"),
    "a broadcast sum": (
        lambda: Block(lambda s, x: (s.conv(x) + x.mean((2, 3), keepdim=True)).relu()),
        "fused",
    ),
    "an addend used later": (lambda: Block(lambda s, x: s.conv(x * x) + (y := s.other(x)) + y * y), "fused"),
    "a sum in place": (lambda: Block(aliased), "fused"),
    "an input changed later": (lambda: Block(lambda s, x: s.other(x) + s.conv(x.relu_())), "fused"),
    "an addend changed later": (
        lambda: Block(lambda s, x: s.conv(x) + functional.relu(x, inplace=True)),
        "fused",
    ),
    "hooks": (hooked, "fused"),
    "a branch on the data": (lambda: Block(lambda s, x: s.conv(x) if x.sum() > -1e9 else x), "channels last"),
    "a view": (lambda: Block(lambda s, x: s.conv(x).view(x.shape[0], -1)[:, :5, None, None]), "plain"),
    "no convolution": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), "plain"),
}


def scores_of(model, **settings):
    with Job([model], IMAGES, Settings(sigma=0.25, **settings)).engine() as engine:
        engine.prepare(4)
        fresh = torch.randn_like(engine.noisy)
        return engine.description, fresh, engine._call(fresh, engine.draws)[1][0]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_takes_the_fastest_form_that_gives_its_own_scores(name):
    build, form = MODELS[name]
    model = unsettled(build())
    description, fresh, scores = scores_of(model)
    assert f"({form})" in description
    torch.testing.assert_close(scores, model(fresh), rtol=1e-4, atol=1e-4 * float(scores.abs().max()))


def test_a_resnet_is_left_with_no_separate_norm_sum_or_relu():
    fused = folding.fuse(
        folding.fold(unsettled(CifarResNet(14, width=4)), torch.float32), IMAGES, torch.float32
    )
    assert not any(word in fused.code for word in ("relu", "bn", "+", "iadd"))


@pytest.mark.parametrize(
    ("height", "width", "tile"), [(4, 4, 4), (7, 7, 4), (14, 14, 5), (9, 5, 5), (6, 11, 4)]
)
@pytest.mark.parametrize("bias", [False, True])
def test_winograd_tiles_give_the_convolution_of_float64(height, width, tile, bias):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(128, 130, 3, padding=1, bias=bias), torch.randn(3, 128, height, width)
    addend = torch.randn(3, 130, height, width)
    fused = Fused(layer, x.shape, True, torch.float32)
    assert fused.winograd.tile == tile
    truth = (layer.double()(x.double()) + addend).relu()
    torch.testing.assert_close(fused(x, addend), truth.float(), rtol=0, atol=3e-5)


def test_a_fast_path_that_changes_the_scores_is_not_used(monkeypatch):
    monkeypatch.setattr(folding, "fuse_conv_bn_eval", lambda convolution, norm: copy.deepcopy(convolution))
    assert "(channels last)" in scores_of(unsettled(CifarResNet(8, width=4)))[0]


def test_a_form_that_fails_only_on_a_full_batch_is_not_used(monkeypatch):
    forward = Fused.forward
    monkeypatch.setattr(
        Fused, "forward", lambda self, x, *rest: forward(self, x.flip(0) if len(x) == 8 else x, *rest)
    )
    model = unsettled(CifarResNet(8, width=4))
    description, fresh, scores = scores_of(model)
    assert "batches of 8 (folded)" in description
    torch.testing.assert_close(scores, model(fresh))


@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=x86)])
def test_a_nan_before_a_fused_relu_is_noticed(precision):
    torch.manual_seed(0)
    model = unsettled(Block(lambda s, x: s.conv(s.other((x + 1.5).sqrt())).relu()))
    images = torch.cat([IMAGES.repeat(4, 1, 1, 1), IMAGES[:1] - 1.5])  # the probe does not reach the last
    with pytest.raises(certens.InputError, match="not finite at input 16"):
        certens.certify(model, images, 0.1, n=20, precision=precision)


def test_a_compiled_step_gives_each_model_its_own_scores():
    model = unsettled(Block(lambda s, x: functional.gelu(s.norm(s.conv(x)))))
    for _ in range(2):
        description, fresh, scores = scores_of(model, compile=True)
        assert "compiled" in description
        torch.testing.assert_close(scores, model(fresh), rtol=0, atol=3e-6)
        model.norm.bias.data += 3e-5  # less than the probe would notice


@pytest.mark.parametrize("fault", ["no compiler", "wrong scores", "frozen input"])
def test_the_job_runs_without_a_compiler_that_fails(monkeypatch, fault):
    def compiled(step, noisy, draws):
        if fault == "no compiler":
            raise RuntimeError("No working C++ compiler found")
        result = step(noisy, draws)
        return (lambda *_: result) if fault == "frozen input" else lambda noisy, draws: step(-noisy, draws)

    monkeypatch.setattr(fast_paths, "compiled", compiled)
    model = unsettled(CifarResNet(8, width=4))
    description, fresh, scores = scores_of(model, compile=True)
    assert "compiled" not in description
    torch.testing.assert_close(scores, model(fresh))


def test_a_lower_precision_is_used_only_when_asked_for_and_is_recorded():
    model = unsettled(CifarResNet(8, width=4))
    assert certens.certify(model, IMAGES, 0.25, n=20).precision == "float32"
    assert certens.certify(model, IMAGES, 0.25, n=20, precision="bfloat16").precision == "bfloat16"
    _, fresh, scores = scores_of(model, precision="bfloat16")
    assert 1e-4 < (scores - model(fresh)).abs().max() / scores.abs().max() < 0.05


def test_a_model_that_overflows_the_precision_asked_for_is_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    model[1].weight.data *= 1e7
    with pytest.raises(certens.InputError, match=r"overflows.*float32"):
        certens.certify(model, IMAGES, 0.25, n=20, precision="float16")


@x86
@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][1] == "fused" and name != "hooks"])
def test_int8_keeps_close_to_the_scores_of_float32(name):
    torch.manual_seed(0)
    model = unsettled(MODELS[name][0]())
    with Job([model], IMAGES, Settings(sigma=0.25, precision="int8")).engine() as engine:
        engine.prepare(4)
        fresh = torch.rand_like(engine.noisy) + 0.25 * torch.randn_like(engine.noisy)
        scores = engine._call(fresh, engine.draws)[1][0]
    assert 1e-5 < (scores - model(fresh)).abs().max() / scores.abs().max() < 0.06


@x86
def test_the_int8_classifier_depends_neither_on_the_inputs_nor_on_the_batch():
    def scores(examples, batch):
        with Job([model], examples, Settings(sigma=0.25, precision="int8")).engine() as engine:
            return torch.cat([engine._members[0].module(part) for part in IMAGES.split(batch)])

    model = unsettled(CifarResNet(14, width=8))
    torch.testing.assert_close(scores(IMAGES, 4), scores(1 - IMAGES[:1] / 4, 1), rtol=1e-5, atol=0)


@x86
def test_an_int8_kernel_whose_results_depend_on_the_place_in_the_batch_is_refused(monkeypatch):
    def uneven(self, x, addend=None):
        result = forward(self, x, addend)
        result[20:] += 1
        return result

    forward = Quantised.forward
    monkeypatch.setattr(Quantised, "forward", uneven)
    with pytest.raises(certens.InputError, match="not repeatable"):
        certens.certify(unsettled(CifarResNet(8, width=4)), IMAGES, 0.25, n=20, precision="int8")


@pytest.mark.parametrize("name", ["no convolution", "a branch on the data", "hooks"])
def test_int8_is_refused_where_it_would_be_float32_by_another_name(name):
    with pytest.raises(certens.InputError, match="int8 is for convolutional networks"):
        certens.certify(MODELS[name][0](), IMAGES, 0.25, n=20, precision="int8")
