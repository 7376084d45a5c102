"""Whatever is wrapped around a classifier, the certificate is about the module that was given."""

import copy
import functools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import certens
from certens.engine import agreement, audit
from certens.models import Classifier
from tests.engine.models import Threshold, brightness, greys


class Wrapper(nn.Module):
    def __init__(self, inner, before=None, after=None):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, x):
        scores = self.inner(self.before(x) if self.before else x)
        return self.after(scores) if self.after else scores


class Extractor(nn.Module):
    """Takes its scores from a hook that writes to this very object, which a copy's hook goes on doing."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.features = nn.Sequential(inner), {}
        self.inner.register_forward_hook(lambda layer, inputs, output: self.features.update(last=output))

    def forward(self, x):
        self.inner(x)
        return self.features["last"]


def moving(shift):
    """Ways to add `shift` to the input that a copy, a trace or an unwrapping would lose."""

    def hooked(wrapper):
        wrapper.register_forward_pre_hook(lambda layer, inputs: (inputs[0] + shift,))
        return wrapper

    class Parallel(nn.DataParallel):
        def forward(self, x):
            return super().forward(x + shift)

    class Listed(nn.ModuleList):
        def forward(self, x):
            return self[0](x + shift)

    class Called(Wrapper):
        def __call__(self, x):
            return super().__call__(x + shift)

    class OnlyInEvaluation(Wrapper):
        def train(self, mode=True):
            self.before = None if mode else lambda x: x + shift
            return super().train(mode)

    def patched(inner):
        wrapper = Wrapper(inner)
        wrapper.forward = lambda x: inner(x + shift)
        return wrapper

    return {
        "a hook": lambda inner: hooked(Wrapper(inner)),
        "a hook on DataParallel": lambda inner: hooked(nn.DataParallel(inner)),
        "a hook on a compiled model": lambda inner: hooked(torch.compile(inner, backend="eager")),
        "a DataParallel of one's own": Parallel,
        "a ModuleList of one's own": lambda inner: Listed([inner]),
        "__call__": Called,
        "train": OnlyInEvaluation,
        "a patched forward": patched,
        "a branch that no trace takes": lambda inner: Wrapper(
            inner, lambda x: x + shift if torch.is_tensor(x) else x
        ),
        "in place": lambda inner: Wrapper(inner, lambda x: x.add_(shift)),
    }


def locked(inner):
    wrapper = Wrapper(inner)
    wrapper.lock = threading.Lock()
    return wrapper


HARMLESS = {
    "an offset": lambda inner: Wrapper(inner, after=lambda scores: scores + 1000),
    "a mask": lambda inner: Wrapper(inner, after=lambda s: torch.cat([s, 0 * s[:, :1] - 1e9], 1)),
    "a scale": lambda inner: Wrapper(inner, after=lambda scores: scores * 30),
    "a feature hook": Extractor,
    "a lock": locked,
    "DataParallel": nn.DataParallel,
}
LEVELS = (0.3, 0.47, 0.56, 0.7)


def is_right(model, shift, dtype=torch.float32, **settings):
    """Each prediction is the true one, with most of its true radius and no more."""
    result = certens.certify(model, greys(*LEVELS).to(dtype), 0.4, n=1500, seed=0, order=0, **settings)
    margin = 4 * (torch.tensor(LEVELS) + shift - 0.5)
    radius, clear = result.radius["l2"], margin.abs() > 0.1
    right = (result.prediction == (margin > 0)) | (~clear & (result.prediction == -1))
    return (
        right.all() and (radius <= margin.abs()).all() and (radius >= margin.abs().clamp(max=0.7) - 0.2).all()
    )


def composed(seed):
    chance, model, total = random.Random(seed), brightness(), 0
    weights, inputs = (chance.choice([torch.float32, torch.float32, torch.float64]) for _ in range(2))
    for _ in range(chance.randint(2, 5)):
        if chance.random() < 0.5:
            shift = chance.choice([-0.15, -0.08, 0.1, 0.2])
            model, total = chance.choice(list(moving(shift).values()))(model), total + shift
        else:
            model = chance.choice(list(HARMLESS.values()))(model)
    return model.to(weights), total, inputs


@pytest.mark.parametrize("seed", range(60))
def test_any_composition_of_wrappers_gets_the_radii_of_its_own_classifier(seed):
    assert is_right(*composed(seed))


@pytest.mark.parametrize("name", moving(0))
def test_each_way_to_move_the_input_counts_behind_a_masked_class_and_an_offset(name):
    inner = HARMLESS["a mask"](HARMLESS["an offset"](brightness()))
    assert is_right(moving(-0.15)[name](inner), -0.15)


def test_the_property_fails_if_scores_are_compared_by_the_largest(monkeypatch):
    def by_the_largest(self, found, expected):
        return float((found - expected).abs().max() / expected.abs().max())

    monkeypatch.setattr(agreement.ScoreScale, "error", by_the_largest)
    model = moving(-0.15)["a branch that no trace takes"](HARMLESS["a mask"](brightness()))
    assert not is_right(model, -0.15)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.jit.trace(model, greys(0.5)),
        lambda model: torch.export.export(model, (greys(0.5),)).module(),
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: Wrapper(model, after=lambda scores: scores.squeeze().log_softmax(1)),
    ],
    ids=["scripted", "exported for one sample", "float16", "bfloat16", "squeezing"],
)
def test_models_in_other_guises(convert, dtype):
    assert is_right(convert(brightness()), 0, dtype)


def test_a_model_that_writes_to_itself_is_left_as_it_was():
    class Untidy(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.log, self.calls = brightness(), {"sizes": [0]}, 0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.calls, self.last = self.calls + 1, x
            self.log["sizes"].append(len(x))
            self.seen += len(x)
            self.inner[0].weight.data = self.inner[0].weight.data.clamp(max=0.25)
            self.inner[0].bias.data.clamp_(min=-2)
            return self.inner(x)

    model = Untidy()
    model.inner[0].weight.data *= 2
    model.inner[0].bias.data *= 2
    before, weight = copy.deepcopy(model.state_dict()), model.inner[0].weight.data_ptr()
    assert is_right(model, 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, model.log, hasattr(model, "last")) == (0, {"sizes": [0]}, False)
    assert model.inner[0].weight.data_ptr() == weight


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_model_that_mixes_its_batch_is_refused_unless_it_gets_single_samples(offset):
    model = Wrapper(Threshold(lambda x: x[:, 0] - x.mean()), after=lambda scores: scores + offset)
    x = torch.tensor([[2.0, 0], [-2, 0]])
    with pytest.raises(certens.InputError, match="others in its batch"):
        certens.certify(model, x, 0.25, n=100)
    assert certens.certify(model, x, 0.25, n=100, form="single").prediction.tolist() == [1, 0]


def drifting(after):
    calls = iter(range(10**9))
    return Threshold(lambda x: x[:, 0] + (next(calls) > after))


@pytest.mark.parametrize(
    "make",
    [
        lambda: drifting(5),
        lambda: drifting(40),
        lambda: Threshold(lambda x, own=np.random.default_rng(0): x[:, 0] + own.normal()),  # noqa: B008
    ],
    ids=["in the probe", "in the job", "a generator of its own"],
)
def test_a_model_that_depends_on_earlier_calls_is_refused(make):
    with pytest.raises(certens.InputError, match="from call to call"):
        certens.certify(make(), torch.zeros(1, 2), 1.0, n=2000, batch_size=16, form="plain")


SHARED_DRAWS = {
    "torch": lambda x: torch.rand(1) < 0.3,
    "numpy": lambda x: np.random.rand() < 0.3,  # noqa: NPY002
    "python": lambda x: random.random() < 0.3,
    "one row of many": lambda x: torch.rand(len(x))[0] < 0.3,
    "numpy by rows": lambda x: torch.from_numpy(np.random.rand(len(x)) < 0.3),  # noqa: NPY002
}


@pytest.mark.parametrize("name", SHARED_DRAWS)
def test_a_draw_that_a_batch_might_share_is_made_for_each_sample(name, capsys):
    """Class 1 has probability 0.7 everywhere."""
    model = Threshold(lambda x: 0 * x[:, 0] + 1 - 2.0 * SHARED_DRAWS[name](x))
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    first, again = (certens.certify(model, torch.zeros(4, 2), 1.0, n=500, seed=0, order=0) for _ in range(2))
    assert first.form == "single"
    assert (first.probability - 0.7).abs().max() < 0.07
    assert len(set(first.probability.tolist())) > 1
    assert torch.equal(first.counts, again.counts)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    assert "draws random numbers" in capsys.readouterr().err


def test_torchs_draws_for_each_row_run_in_batches_on_a_stream_that_advances():
    model = Threshold(lambda x: 0 * x[:, 0] + 1 - 2.0 * (torch.rand(len(x)) < 0.3))
    result = certens.certify(model, torch.zeros(1, 2), 1.0, n=4000, seed=0, batch_size=8)
    assert result.form == "plain"
    assert result.probability.item() == pytest.approx(0.7, abs=0.025)


@pytest.mark.parametrize("also_by_rows", [False, True])
def test_a_shared_draw_that_only_rare_samples_trigger_is_found_in_the_job(also_by_rows, monkeypatch):
    def value(x):
        lead = 0 * x[:, 0] + 1 + (0 * torch.rand(len(x)) if also_by_rows else 0)
        return lead - 2 * (random.random() < 0.5) if x.max() > 3 else lead

    monkeypatch.setattr(audit.Audit, "_check_samples", lambda *_: None)  # it takes no luck
    result = certens.certify(Threshold(value), torch.zeros(1, 1), 1.0, n=3000, seed=0, order=0)
    assert result.form == "single"
    assert result.probability > 1 - 3 * stats.norm.sf(3)


@pytest.mark.parametrize("wide", ["inputs", "weights", "integers"])
def test_float64_keeps_the_digits_of_the_inputs_and_of_the_noise(wide):
    edge = 2**30 if wide == "weights" else 1_700_000_001
    model = nn.Linear(1, 2).double()
    model.weight.data[:, 0], model.bias.data[:] = (
        torch.tensor([0, 1.0]),
        torch.tensor([0, -edge - 0.5], dtype=torch.float64),
    )
    x = torch.tensor([[edge]]).to(
        {"inputs": torch.float64, "weights": torch.float32, "integers": torch.int64}[wide]
    )
    if wide != "weights":
        model = Threshold(lambda x: x[:, 0] - edge - 0.5)
    result = certens.certify(model, x, 0.5, n=10_000, seed=0)
    assert (result.precision, result.prediction.item()) == ("float64", 0)
    assert 0.45 < result.radius["l2"] <= 0.5


def test_float64_inputs_may_run_in_float32_only_if_that_gives_the_same_scores():
    x = torch.tensor([[1.7e9]], dtype=torch.float64)
    with pytest.raises(certens.InputError, match=r"(?s)other scores in float32.*Use float64"):
        certens.certify(Threshold(lambda x: x[:, 0] - 1.7e9), x, 1.0, n=100, precision="float32")
    assert is_right(brightness(), 0, torch.float64, precision="float32")


@pytest.mark.parametrize(("size", "dtype"), [(1e5, torch.float32), (1e14, torch.float64)])
def test_noise_that_rounding_would_swallow_is_refused_at_any_input(size, dtype):
    x = torch.tensor([[0.0]] * 20 + [[size]], dtype=dtype)
    with pytest.raises(certens.InputError, match=r"Input 20 .* round away noise"):
        certens.certify(Threshold(lambda x: x[:, 0]), x, 0.1, n=100)


@pytest.mark.parametrize(
    "after",
    [
        lambda scores: {"logits": scores, "loss": None},
        lambda scores: (scores, scores[:, :, None, None]),
        lambda scores: SimpleNamespace(logits=scores),
        lambda scores: scores[:, 1],
    ],
    ids=["a dict", "a tuple", "an attribute", "one logit"],
)
def test_scores_may_come_in_other_containers(after):
    assert is_right(Wrapper(brightness(), after=after), 0)


def test_a_shared_denoiser_gets_sigma_and_runs_once_for_each_sample():
    seen = []

    class Brighten(nn.Module):
        def forward(self, images, sigma):
            seen.append(len(images))
            return images.add_(sigma / 4)

    denoiser = Brighten()
    members = [Classifier(brightness(), "none", denoiser=denoiser) for _ in range(3)]
    assert is_right(members, 0.1)
    assert 4 * 1600 <= sum(seen) < 1.1 * 4 * 1600
    assert certens.certify(members, greys(0.5), 0.4, n=100).form == "fused"
    assert all(member.denoiser is denoiser for member in members)


def test_a_model_that_rounds_by_itself_is_never_rewritten_into_one_that_does_not():
    """In bfloat16 its weights of 1.003 are 1, which takes 0.35 off the lead of 1.35."""

    class Halved(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(1, 2, 16)
            self.layer.weight.data = torch.tensor([1.003, -1, 0, 0]).repeat_interleave(128).view(2, 1, 16, 16)
            self.layer.bias.data = torch.tensor([1.0, 0])

        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.layer(x).flatten(1).float()

    result = certens.certify(Halved(), torch.full((1, 1, 16, 16), 0.9), 0.12, n=5000, seed=0, device="cpu")
    assert result.form == "plain"
    assert 0.04 < result.radius["l2"] < 1 / 16


def test_a_model_that_draws_is_still_refused_for_a_state():
    calls, kept = iter(range(10**9)), functools.cache(lambda: torch.randn(()))
    drifts = Threshold(lambda x: x[:, 0] + torch.randn(len(x)) + max(next(calls) - 60, 0))
    with pytest.raises(certens.InputError, match="from call to call"):
        certens.certify(drifts, torch.zeros(1, 2), 1.0, n=2000, batch_size=16)
    with pytest.raises(certens.InputError, match="at its first call, and keeps"):
        certens.certify(Threshold(lambda x: x[:, 0] + kept()), torch.zeros(1, 2), 1.0, n=100)


def test_a_gpus_dropout_has_a_row_for_each_sample():
    model = Threshold(lambda x: torch.native_dropout(x, 0.3, True)[0][:, 0] - 0.1)
    result = certens.certify(model, torch.full((1, 2), 9.0), 1.0, n=4000, seed=0)
    assert (result.form, result.probability.item()) == ("plain", pytest.approx(0.7, abs=0.025))


def test_a_model_that_takes_only_float32_gets_float64_inputs_rounded(capsys):
    weight = torch.full((16,), 0.25)
    assert is_right(Threshold(lambda x: x.flatten(1) @ weight - 2), 0, torch.float64)
    assert "rounded to float32" in capsys.readouterr().err


def test_a_model_that_calls_backward_adds_to_no_gradient():
    def purify(x):
        with torch.enable_grad():
            inner(x.detach().requires_grad_()).sum().backward()
        return x

    inner = brightness()
    inner[0].bias.grad = torch.ones(2)
    assert is_right(Wrapper(inner, purify), 0, form="plain")
    assert (inner[0].weight.grad, inner[0].bias.grad.tolist()) == (None, [1, 1])
