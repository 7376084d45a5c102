import copy
import platform
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import certens
from certens.certification.job import Job
from certens.engine.forms import packed
from certens.engine.forms.conv import folding
from certens.engine.forms.conv.cudnn import Cudnn
from certens.engine.forms.conv.int8 import Quantised
from certens.engine.forms.conv.onednn import Onednn
from certens.engine.forms.conv.winograd import Winograd
from certens.models import CifarResNet
from certens.settings import Settings
from tests.engine.models import rebuild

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


def written_through_a_view(self, x):
    y = self.conv(x)
    y.view(x.shape[0], -1).mul_(-1)
    return y


def pooled(pool):
    layers = nn.Conv2d(3, 5, 3, padding=1), pool, nn.Conv2d(5, 6, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 7), nn.Tanh(), nn.Linear(7, 3))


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
    "pools": (lambda: pooled(nn.MaxPool2d(2)), "fused"),
    "a pool that leaves a margin": (lambda: pooled(nn.MaxPool2d((3, 2))), "fused"),
    "a pool that overlaps": (lambda: pooled(nn.MaxPool2d(3, 2, 1)), "fused"),
    "a pool that rounds up": (lambda: pooled(nn.MaxPool2d(3, ceil_mode=True)), "fused"),
    "hooks": (hooked, "fused"),
    "a branch on the data": (lambda: Block(lambda s, x: s.conv(x) if x.sum() > -1e9 else x), "channels-last"),
    "a view": (lambda: Block(lambda s, x: s.conv(x).view(x.shape[0], -1)[:, :5, None, None]), "fused"),
    "a view that is written to": (lambda: Block(written_through_a_view), "plain"),
    "no convolution": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), "plain"),
}


def scores_of(model, examples=IMAGES, fresh=None, **settings):
    """The runner of a job with batches of 8, and its scores on inputs that it has not seen."""
    job = Job([model], examples, Settings(sigma=0.25, batch_size=8, n=100, **settings))
    job.prepare(1)
    if fresh is None:
        fresh = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    with job._engine.session(job.device):
        return job._engine.runner, fresh, job._engine.runner.scores([0], fresh)[0]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_takes_the_first_form_that_gives_its_own_scores_and_prints_nothing(name, capfd):
    build, form = MODELS[name]
    model = unsettled(build())
    runner, fresh, scores = scores_of(model)
    assert runner.forms == (form,)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(scores, model(fresh.clone()), rtol=1e-4, atol=1e-4 * float(scores.abs().max()))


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
    fused = Winograd(layer, x.shape, True, torch.float32)
    assert fused.tile == tile
    truth = (layer.double()(x.double()) + addend).relu()
    torch.testing.assert_close(fused(x, addend), truth.float(), rtol=0, atol=3e-5)


@pytest.mark.parametrize("rows", [1, 9, 20])
def test_winograd_tiles_take_any_batch_in_products_of_one_size(rows):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(rows, 128, 14, 14)
    fused = Winograd(layer, torch.Size([9, 128, 14, 14]), False, torch.float32)
    fused(torch.zeros(9, 128, 14, 14))
    assert fused.at_once == 41  # half of the 81 tiles
    torch.testing.assert_close(fused(x), layer.double()(x.double()).float(), rtol=0, atol=5e-5)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("call", ["plain", "with weights", "masked", "other keys"])
def test_packed_attention_gives_torchs_and_leaves_unusual_calls_to_it(call, bias):
    torch.manual_seed(0)
    attention, x = nn.MultiheadAttention(12, 3, bias=bias, batch_first=True).eval(), torch.randn(2, 5, 12)
    for weight in attention.parameters():
        weight.requires_grad_(False).normal_(std=0.3)
    keys = x.flip(0) if call == "other keys" else x
    options = {} if call == "with weights" else {"need_weights": False, "attn_mask": None}
    if call == "masked":
        options["attn_mask"] = torch.ones(5, 5).triu(1).bool()
    expected = attention(x, keys, keys, **options)
    packed.pack_linear_layers(attention, torch.float32, classes=10)
    if call == "plain":
        attention.in_proj_weight.zero_()  # which only torch's own forward reads
    torch.testing.assert_close(attention(x, keys, keys, **options), expected)


def test_a_form_that_changes_the_scores_is_refused_with_the_reason(monkeypatch):
    monkeypatch.setattr(folding, "fuse_conv_bn_eval", lambda convolution, norm: copy.deepcopy(convolution))
    model = unsettled(CifarResNet(8, width=4))
    result = certens.certify(model, IMAGES, 0.25, n=20)
    assert result.form == "channels-last"
    assert [line.partition(": its scores stray")[0] for line in result.refusals] == [
        "member0 does not run as fused",
        "member0 does not run as folded",
    ]
    with pytest.raises(certens.InputError, match="cannot run in the form fused: its scores stray"):
        certens.certify(model, IMAGES, 0.25, n=20, form="fused")


@pytest.mark.parametrize("form", ["fused", "folded", "channels-last", "packed", "plain", "single"])
def test_a_named_form_runs_and_gives_the_votes_of_a_plain_loop(form):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 9), nn.Linear(9, 3))
    seen = []
    watch = model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    certens.certify(model, IMAGES[:1], 1.0, n=300, seed=0, form="plain")
    watch.remove()
    noisy = next(batch for batch in reversed(seen) if len(batch) == 300)
    result = certens.certify(model, IMAGES[:1], 1.0, n=300, seed=0, form=form)
    assert result.form == form
    assert result.counts[0].tolist() == model(noisy).argmax(1).bincount(minlength=3).tolist()


@pytest.mark.parametrize(
    ("form", "message"),
    [("fast", "Unknown form 'fast'. Use one of .*plain"), ("triton", "not for this model")],
)
def test_a_form_that_cannot_run_here_is_refused(form, message):
    with pytest.raises(certens.InputError, match=message):
        certens.certify(CifarResNet(8, width=4), IMAGES, 0.25, n=20, form=form, device="cpu")


def test_plain_runs_the_users_own_layers_and_no_copy():
    model, callers = CifarResNet(8, width=4), set()
    model.conv1.register_forward_hook(lambda layer, inputs, output: callers.add(layer))
    certens.certify(model, IMAGES, 0.25, n=20, form="plain")
    assert callers == {model.conv1}


def test_cudnn_gets_each_argument_under_its_own_name_and_a_stem_of_eight_channels(monkeypatch):
    """Fake tensors lack these two operators, so the CPU stands in for them with their formula."""

    def formula(schema, *values):
        given = dict(zip((argument.name for argument in schema.arguments), values, strict=True))
        layer = {name: given[name] for name in ("weight", "bias", "stride", "padding", "dilation", "groups")}
        used.add((schema.name, given["self"].shape[1]))
        return (torch.conv2d(given["self"], **layer) + given.get("alpha", 0) * given.get("z", 0)).relu()

    monkeypatch.setattr(folding, "_library", lambda *_: Cudnn)
    torch.manual_seed(0)
    model, x, used = CifarResNet(14, width=4), torch.randn(5, 3, 8, 8), set()
    with torch.no_grad(), torch.library._scoped_library("aten", "IMPL") as library:
        model(x + 1)  # moves the running statistics, so that every layer has a bias
        for name in ("cudnn_convolution_relu", "cudnn_convolution_add_relu"):
            library.impl(name, partial(formula, getattr(torch.ops.aten, name).default._schema), "CPU")
        fused = folding.fuse(folding.fold(model.eval(), torch.float32), x, torch.float32)
        torch.testing.assert_close(fused(x), model(x))
        used.clear()
        halves = folding.fuse(folding.fold(copy.deepcopy(model), torch.float16), x, torch.float16)
        with torch.autocast("cpu", torch.float16):
            torch.testing.assert_close(halves(x).float(), model(x).float(), atol=0.02, rtol=0.01)
    assert len({name for name, _ in used}) == 2
    assert {channels for _, channels in used} == {8, 16}


def test_a_form_that_fails_only_on_a_full_batch_is_not_used(monkeypatch):
    forward = Onednn.forward
    monkeypatch.setattr(
        Onednn, "forward", lambda self, x, *rest: forward(self, x.flip(0) if len(x) == 8 else x, *rest)
    )
    model = unsettled(CifarResNet(8, width=4))
    runner, fresh, scores = scores_of(model)
    assert "batches of 8 (folded)" in runner.description
    torch.testing.assert_close(scores, model(fresh.clone()))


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
        runner, fresh, scores = scores_of(model, compile=True)
        assert runner.forms == ("compiled",)
        torch.testing.assert_close(scores, model(fresh.clone()), rtol=0, atol=3e-6)
        model.norm.bias.data += 3e-5  # less than the probe would notice


@pytest.mark.parametrize("fault", ["no compiler", "wrong scores", "frozen input"])
def test_the_job_runs_without_a_compiler_that_fails(monkeypatch, fault):
    def compiled(member, precision, example):
        if fault == "no compiler":
            raise RuntimeError("No working C++ compiler found")
        if fault == "wrong scores":
            return lambda batch: member.network(-batch)
        frozen = member.network(example[[0] * 8])
        return lambda batch: frozen

    rebuild(monkeypatch, "compiled", compiled)
    model = unsettled(CifarResNet(8, width=4))
    runner, fresh, scores = scores_of(model, compile=True)
    assert runner.forms == ("fused",)
    assert "compiled" in runner.refusals[0]
    torch.testing.assert_close(scores, model(fresh.clone()))


def test_the_compiler_takes_more_than_eight_models(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    for classes in range(2, 12):
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, classes))
        precision = "bfloat16" if classes == 2 else "float32"
        assert (
            certens.certify(model, IMAGES, 0.25, n=20, form="compiled", precision=precision).form
            == "compiled"
        )
    assert len(graphs) == 10


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_makes_no_ties_in_the_last_layer(precision):
    """Scores near 300 would be rounded to quarters in float16, and to even numbers in bfloat16."""
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.eye(2), torch.full((2,), 300.0)
    exact, half = (
        certens.certify(model, torch.zeros(1, 2), 0.1, n=2000, seed=0, precision=each)
        for each in ("float32", precision)
    )
    assert torch.equal(half.counts, exact.counts)


@pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs a processor with bfloat16"
)
@pytest.mark.parametrize("form", ["fused", "packed"])
def test_bfloat16_has_onednns_forms_where_the_processor_has_it(form):
    model = nn.Sequential(unsettled(CifarResNet(8, width=4)), nn.ReLU(), nn.Linear(10, 3))
    _, fresh, scores = scores_of(model, precision="bfloat16", form=form)
    assert 1e-5 < (scores - model(fresh)).abs().max() / scores.abs().max() < 0.05


def test_a_lower_precision_is_used_only_when_asked_for_and_is_recorded():
    model = unsettled(CifarResNet(8, width=4))
    assert certens.certify(model, IMAGES, 0.25, n=20).precision == "float32"
    assert certens.certify(model, IMAGES, 0.25, n=20, precision="bfloat16").precision == "bfloat16"
    _, fresh, scores = scores_of(model, precision="bfloat16")
    assert 1e-4 < (scores - model(fresh.clone())).abs().max() / scores.abs().max() < 0.05


def test_a_model_that_overflows_the_precision_asked_for_is_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Linear(8, 3))
    model[1].weight.data *= 1e7
    with pytest.raises(certens.InputError, match=r"(?s)overflows.*float32"):
        certens.certify(model, IMAGES, 0.25, n=20, precision="float16")


@x86
@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][1] == "fused" and name != "hooks"])
def test_int8_keeps_close_to_the_scores_of_float32(name):
    torch.manual_seed(0)
    model = unsettled(MODELS[name][0]())
    fresh = torch.rand(8, 3, 8, 8) + 0.25 * torch.randn(8, 3, 8, 8)
    *_, scores = scores_of(model, fresh=fresh, precision="int8")
    assert 1e-5 < (scores - model(fresh.clone())).abs().max() / scores.abs().max() < 0.06


@x86
@pytest.mark.parametrize("offsets", [[0, 0, 0, 0], [100, 100, 100, 100], [0, 0, 0, -1e4]])
def test_neither_an_offset_nor_a_masked_class_hides_that_int8_is_too_coarse(offsets):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    faint = 0.5 + 0.004 * torch.randn(5, 3, 8, 8)
    model[-1].weight.data *= 1000
    model[-1].bias.data += torch.tensor(offsets) - model(faint).mean(0).detach()
    with pytest.raises(certens.InputError, match="a quarter of the largest lead"):
        certens.certify(model, faint, 0.001, n=20, precision="int8")


def test_the_int8_classifier_depends_neither_on_the_inputs_nor_on_the_batch():
    def scores(examples, batch):
        return torch.cat(
            [scores_of(model, examples, part, precision="int8")[2] for part in IMAGES.split(batch)]
        )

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
    with pytest.raises(certens.InputError, match="cannot run in int8: its scores stray"):
        certens.certify(unsettled(CifarResNet(8, width=4)), IMAGES, 0.25, n=20, precision="int8")


@pytest.mark.parametrize("name", ["no convolution", "a branch on the data", "hooks"])
def test_int8_is_refused_where_it_would_be_float32_by_another_name(name):
    with pytest.raises(certens.InputError, match="int8 is for convolutional networks"):
        certens.certify(MODELS[name][0](), IMAGES, 0.25, n=20, precision="int8")
