import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import certens
from certens.api import solved
from certens.models import CifarResNet, Classifier, Normalization

IMAGES = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def halfspace(offset=0.0):
    """Class 0 where the first coordinate exceeds the offset."""
    return Apply(lambda x: torch.stack([x.flatten(1)[:, 0] - offset, torch.zeros(len(x))], 1))


def resnet(seed=0):
    torch.manual_seed(seed)
    return Classifier(CifarResNet(8, width=4), "cifar10")


def test_a_result_has_the_documented_shapes_and_names():
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(192, 10))
    result = certens.certify([resnet(), mlp], IMAGES, sigma=0.25, n=200, threats=["l1", "l2:red"])
    assert list(result.ensembles) == list(result.regime) == ["logits", "softmax", "majority", "mixture"]
    assert torch.equal(result.counts, result.ensembles["logits"].counts)
    for found in (result, *result.members, *result.ensembles.values()):
        assert (found.prediction.dtype, found.prediction.shape) == (torch.int64, (3,))
        assert {name: (r.dtype, r.shape) for name, r in found.radius.items()} == dict.fromkeys(
            ["l1", "l2:red"], (torch.float64, (3,))
        )
        assert found.gradient.shape == IMAGES.shape
        assert found.samples.tolist() == [200] * 3


def test_the_gradient_and_its_intervals_are_those_of_a_halfspace():
    result = certens.certify(halfspace(), torch.tensor([[0.25, 0, 0, 0]]), 0.5, seed=0)
    true = stats.norm.pdf(0.5) / 0.5
    np.testing.assert_allclose(result.gradient[0], [true, 0, 0, 0], atol=0.015)
    assert result.probability_lower < stats.norm.cdf(0.5) < result.probability + 0.005
    for norm, ((low, high),) in result.gradient_norm.items():
        assert low < true < high, norm
    assert result.gradient_norm["l2"].diff() < 0.1


def test_a_tie_abstains_with_no_radius():
    result = certens.certify(halfspace(), torch.zeros(1, 2), 1.0, n=2000, seed=0)
    assert result.prediction.tolist() == [-1]
    assert all(radius.tolist() == [0] for radius in result.radius.values())


def test_an_ensemble_of_members_that_disagree_is_a_confirmed_reduction():
    result = certens.certify([halfspace(-1), halfspace(1)], torch.zeros(1, 2), 1.0, n=5000, seed=0)
    found = result.diagnosis["mixture"]
    assert (found.regime[0], found.confirmed[0], found.agreement[0]) == ("reduction", True, "neither")
    assert result.radius_comparison["mixture"]["l2"].tolist() == ["smaller"]


def test_an_ensemble_of_copies_is_neither_better_nor_worse_than_they_are():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    result = certens.certify([halfspace()] * 6, x, 1.0, n=2000, seed=0, shares="fixed")
    for name in result.ensembles:
        assert set(result.regime[name]) == {"inconclusive"}
        assert {label for labels in result.radius_comparison[name].values() for label in labels} == {
            "between"
        }


def test_a_drawn_seed_is_recorded_and_repeats_the_result():
    first, other = (certens.certify(halfspace(), IMAGES, 1.0, n=5000) for _ in range(2))
    assert first.seed != other.seed
    assert torch.equal(
        certens.certify(halfspace(), IMAGES, 1.0, n=5000, seed=first.seed).counts, first.counts
    )


def test_predict_abstains_exactly_when_the_binomial_test_does():
    x, settings = torch.linspace(-0.4, 0.4, 60)[:, None], {"sigma": 1.0, "n": 300, "seed": 0, "alpha": 0.01}
    counts = certens.certify(halfspace(), x, **settings).counts.tolist()
    expected = [int(b > a) if stats.binomtest(a, a + b).pvalue <= 0.01 else -1 for a, b in counts]
    assert certens.predict(halfspace(), x, **settings).tolist() == expected
    assert set(expected) == {-1, 0, 1}


def test_stopping_early_decides_each_radius_as_the_truth_does():
    x = torch.tensor([[0.1], [0.4], [0.7], [3.0]])
    result = certens.certify(halfspace(), x, 0.25, seed=0, radii=[0.25, 0.5])
    assert (result.radius["l2"][:, None] >= torch.tensor([0.25, 0.5])).sum(1).tolist() == [0, 1, 2, 2]
    assert (result.radius["l2"] <= x[:, 0]).all()
    assert result.samples.max() < 3000


def test_a_tolerance_gives_up_less_than_itself():
    x = torch.tensor([[0.1], [0.3], [0.5]])
    early, full = (certens.certify(halfspace(), x, 0.25, seed=0, order=0, tolerance=t) for t in (0.02, None))
    assert (full.radius["l2"] - early.radius["l2"]).max() < 0.02
    assert early.samples.sum() < full.samples.sum() / 2


def test_a_wrong_input_is_dropped_at_the_first_look():
    x, labels = torch.tensor([[0.5], [0.5]]), [0, 1]
    result = certens.certify(halfspace(), x, 0.25, seed=0, radii=[0.5], labels=labels, drop_wrong=True)
    assert result.samples[1] < 100 < 5000 < result.samples[0]


def test_bytes_arrays_and_channels_last_give_the_same_certificates():
    model, pixels = resnet(), (IMAGES * 255).byte()
    expected = certens.certify(model, pixels / 255, 0.25, n=100, seed=0)
    assert torch.equal(certens.certify(model, pixels, 0.25, n=100, seed=0).gradient, expected.gradient)
    last = certens.certify(model, pixels.permute(0, 2, 3, 1).numpy(), 0.25, n=100, seed=0)
    assert torch.equal(last.gradient, expected.gradient.permute(0, 2, 3, 1))


@pytest.mark.parametrize("kind", ["mask", "channel mask", "basis", "flat basis"])
def test_a_threats_array_has_the_layout_of_the_inputs(kind):
    """The class depends on one value alone: the green of the pixel in row 0 and column 2."""
    model = Classifier(Apply(lambda x: torch.stack([x[:, 1, 0, 2] - 0.4, 0 * x[:, 0, 0, 0]], 1)), "none")
    model.normalization = Normalization("unit", (0, 0, 0), (1, 1, 1))
    marks = torch.zeros(4, 4, 3)
    marks[0, 2, 1] = 1
    arrays = {
        "mask": marks,
        "channel mask": marks[0, 2],
        "basis": marks[None],
        "flat basis": marks.view(1, -1),
    }
    threat = certens.Threat("l2", name="it", **{kind.split()[-1]: arrays[kind]})
    result = certens.certify(model, torch.full((1, 4, 4, 3), 0.5), 0.1, seed=0, threats=[threat])
    assert 0.09 < result.radius["l2:it"] <= 0.1
    assert result.gradient[0].argmax() == marks.argmax()


def test_the_network_sees_unclipped_noise_that_no_other_member_has_touched():
    vandal = Apply(lambda x: x.zero_()[:, :2])
    result = certens.certify([vandal, halfspace(1.0)], torch.zeros(1, 2), 1.0, n=20_000, seed=0)
    assert result.members[1].counts[0, 0] / 20_000 == pytest.approx(stats.norm.sf(1), abs=0.01)


def everything(model):
    flags = (
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.mkldnn.matmul.fp32_precision,
    )
    tensors = {name: (t.tolist(), t.stride(), t.dtype) for name, t in model.state_dict().items()}
    modes = [(type(module), module.training) for module in model.modules()]
    return flags, tensors, modes, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002


@pytest.mark.parametrize("kind", ["plain", "uncopyable", "weight norm", "parallel", "interrupted"])
def test_the_model_and_the_global_state_are_as_they_were(kind):
    model = nn.Sequential(resnet(), nn.Dropout(), nn.Linear(10, 3)).train()
    model[0].network.layer1.eval()
    if kind == "uncopyable":
        model.lock = threading.Lock()
    if kind == "weight norm":
        with pytest.warns(FutureWarning):
            nn.utils.weight_norm(model[2])
    if kind == "parallel":
        model = nn.DataParallel(model)
    before = everything(model)
    if kind == "interrupted":
        model.register_forward_hook(lambda _, inputs, scores: scores if len(scores) < 20 else sys.exit())
        with pytest.raises(SystemExit):
            certens.certify(model, IMAGES, 0.25, n=100)
        assert everything(model) == before
        return
    found = certens.certify(model, IMAGES, 0.25, n=100, seed=0)
    assert everything(model) == before
    assert torch.equal(found.counts, certens.certify(model.eval(), IMAGES, 0.25, n=100, seed=0).counts)


def test_the_callers_autocast_and_matmul_precision_do_not_reach_the_run():
    model = resnet()
    expected = certens.certify(model, IMAGES, 0.25, n=100, seed=0)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            found = certens.certify(model, IMAGES, 0.25, n=100, seed=0)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(found.gradient, expected.gradient)


def test_a_model_with_noise_of_its_own_for_each_sample_is_certified_with_it():
    model = nn.Sequential(Apply(lambda x: x + torch.randn_like(x)), halfspace())
    first, again = (certens.certify(model, torch.ones(1, 2), 1.0, n=20_000, seed=0) for _ in range(2))
    assert first.probability.item() == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.01)
    assert torch.equal(first.counts, again.counts)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten()), "running statistics"),
        (
            Apply(lambda x: functional.batch_norm(x, None, None, training=True).flatten(1)),
            "others in its batch",
        ),
        (Apply(lambda x: (x / x.abs().max()).flatten(1)), "others in its batch"),
        (Apply(lambda x: x.flatten(1) / 0), "not finite"),
        (Apply(lambda x: (x.flatten(1) + 0.95).log()), "not finite at input"),
        (Apply(lambda x: x.mean((1, 2, 3)).sigmoid()), "may be a probability"),
        (Apply(lambda x: x.mean(1)), r"shape \(2, 8, 8\)"),
        (Apply(lambda x: (x.flatten(1), x.flatten(1))), "2 tensors that could be"),
        (nn.Linear(5, 2), r"fails on inputs of shape \(3, 8, 8\)"),
        ([nn.Flatten(), resnet()], r"\[192, 10\] classes"),
        ("member.pth", "load_model"),
        ([], "nn.Module"),
    ],
)
def test_a_model_that_cannot_be_certified_is_refused(model, message):
    with pytest.raises(certens.InputError, match=message):
        certens.certify(model, IMAGES, 0.25, n=5000, seed=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": 0}, "sigma must be positive"),
        ({"sigma": float("nan")}, "sigma must be positive"),
        ({"sigma": None}, "Give sigma"),
        ({"alpha": 1}, "between 0 and 1"),
        ({"n": 5, "order": 0}, "smallest n that can is 10"),
        ({"n": 10}, "smallest n that can is 11"),
        ({"n": 10**9}, "n must be"),
        ({"n0": 0}, "n0 must be"),
        ({"seed": -1}, "seed must be"),
        ({"threats": ["l3"]}, "Unknown threat"),
        ({"threats": ["l2:patch9"]}, "does not fit"),
        ({"estimator": "exact"}, "Unknown estimator"),
        ({"order": 3}, "Unknown order"),
        ({"radii": 0.5}, "takes a list"),
        ({"radii": [-1]}, "radii"),
        ({"radii": [0.5], "drop_wrong": True}, "labels"),
        ({"weights": [0.5, 0.5]}, "each member: that is 1, not 2"),
        ({"classifiers": ["logits"]}, "classifiers here are member0"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"inputs": IMAGES * 255}, "wrong units"),
        ({"inputs": (IMAGES - 0.5) / 0.2}, "wrong units"),
        ({"inputs": IMAGES - 0.45}, "wrong units"),
        ({"inputs": IMAGES.index_fill(0, torch.tensor([2]), torch.nan)}, "Input 2 .* not finite"),
        ({"inputs": IMAGES[:0]}, "batch of one or more"),
        ({"inputs": torch.rand(1, 3, 224, 224), "order": 2}, r"(?s)150,528 coordinates.*patch87"),
    ],
)
def test_bad_settings_and_inputs_are_refused_with_the_cause(change, message):
    with pytest.raises(certens.InputError, match=message):
        certens.certify(**{"models": resnet(), "inputs": IMAGES, "sigma": 0.25} | change)


def test_a_patch_of_a_large_image_works_at_order_two():
    x = torch.full((1, 3, 224, 224), 0.25)
    result = certens.certify(halfspace(), x, 0.25, n=300, seed=0, order=2, threats=["l1:patch4", "l2:patch4"])
    assert all(radius > 0.1 for radius in result.radius.values())


def test_memory_does_not_grow_with_n_and_only_the_core_libraries_are_imported():
    script = """
import resource, sys, torch, certens
def peak(n):
    certens.certify(torch.nn.Linear(256, 2), torch.zeros(1, 256), 1.0, n=n, device="cpu")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
small = peak(20_000)
assert peak(500_000) - small < 100, "all of that noise is 488 MiB"
assert not {"matplotlib", "submitit", "jsonargparse", "safetensors"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_centre_only_copy_of_a_checkpoint_gets_the_same_certificates(shared, tmp_path):
    path = shared / "checkpoints" / "member-0.pth.tar"
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["state_dict"]["1.conv1.weight"] /= torch.tensor([0.2023, 0.1994, 0.2010]).view(3, 1, 1)
    torch.save(checkpoint, tmp_path / "centred.pth.tar")
    members = [certens.load_model(path), certens.load_model(tmp_path / "centred.pth.tar")]
    images = np.load(shared / "cifar10-test-2000.npz")["images"][:3]
    together = certens.certify(members, images, 0.25, n=200, seed=0, shares="fixed")
    alone = certens.certify(members[1], images, 0.25, n=200, seed=0, shares="fixed")
    assert together.members[0].prediction.tolist() == [3, 8, 8]
    for found in (alone, *together.classifiers.values()):
        assert torch.equal(found.counts, together.members[0].counts)
        torch.testing.assert_close(found.radius, together.members[0].radius, atol=1e-6, rtol=0)


def test_a_result_holds_only_the_classes_that_got_votes(monkeypatch):
    torch.manual_seed(0)
    members, x = [torch.nn.Linear(2, 21_841) for _ in range(2)], torch.randn(9, 2)
    whole = certens.certify(members, x, 0.1, n=100, seed=0, labels=[0] * 9)
    monkeypatch.setattr(solved, "_COUNTS_AT_ONCE", 4 * 6 * 21_841)
    in_parts = certens.certify(members, x, 0.1, n=100, seed=0, labels=[0] * 9)
    assert len(pickle.dumps(in_parts)) < 9 * 10_000
    assert in_parts.table(all=True) == whole.table(all=True)
    assert in_parts.probability_lower.equal(whole.probability_lower)
    for each in in_parts.classifiers.values():
        assert each.counts.shape == (9, 21_841) and each.counts.sum(1).tolist() == [100] * 9
        certified = each.prediction >= 0
        assert each.counts.argmax(1)[certified].equal(each.prediction[certified])
