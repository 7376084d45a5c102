"""Each noise against closed forms, and its coverage at a large α."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import certens
from benchmarks.coverage import DIMENSION, SIGMA, THREATS, too_many
from certens.errors import InputError
from certens.maths import noises
from certens.maths.noises import Gaussian, Split, Uniform
from certens.models import Classifier
from tests.certification.test_coverage import ALPHA, break_gradient_bounds, covered, overspend, shares

WIDTH = math.sqrt(12)
DEVIATIONS = SIGMA * torch.tensor([1.0, 1, 1, 1, 2, 3, 2, 3])


class Rule(torch.nn.Module):
    def __init__(self, vote, classes=2):
        super().__init__()
        self.vote, self.classes = vote, classes

    def forward(self, x):
        return torch.eye(self.classes)[self.vote(x.flatten(1)).long()]


def beyond(edge):
    return Rule(lambda x: x[:, 0] > edge)


def false_share_is_allowed(radii, truth):
    return not too_many(int((radii > truth).sum()), len(radii), ALPHA)


@pytest.mark.parametrize("noise", [Gaussian(0.3), Uniform(0.3)], ids=str)
def test_sigma_is_the_standard_deviation(noise):
    samples = noise.sample(torch.full((200_000, 1), 0.7), torch.Generator().manual_seed(0))
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((0.7, 0.3), abs=0.003)


@pytest.mark.parametrize("sigma", [0.05, 0.25, 1.0])
def test_split_noise_gives_the_middle_of_the_piece_that_holds_the_value(sigma):
    random = np.random.default_rng(0)
    values, draws = random.uniform(-0.1, 1.1, 300), random.random(300)
    found = Split(sigma).apply(torch.from_numpy(values), torch.from_numpy(draws), None)
    for x, u, sample in zip(values.clip(1e-12, 1 - 1e-12), draws, found, strict=True):
        edges = sorted({0, 1, *(cut for k in range(20) if (cut := (u + k) * WIDTH * sigma) < 1)})
        piece = np.searchsorted(edges, x)
        assert float(sample) == pytest.approx((edges[piece - 1] + edges[piece]) / 2)


@pytest.mark.parametrize("noise", [Gaussian(0.5), Uniform(0.5)], ids=str)
def test_the_inverse_gives_the_probability_that_certifies_a_distance(noise):
    miss = stats.norm.sf([noise.probit_needed(1.2)])
    assert noise.distance(miss, miss, None) == pytest.approx(1.2)


def test_the_radius_with_caps_is_that_of_the_worst_shift():
    random, noise = np.random.default_rng(0), Split(0.8)
    for _ in range(20):
        x, miss = random.random(6), random.uniform(0, 0.4, 1)
        caps = np.maximum(x, 1 - x)
        radius = 0.8 * noise.distance(miss, miss / 3, noises.largest_caps(x, noise.caps_needed))[0]
        orders = random.permuted(np.tile(caps, (3000, 1)), axis=1)  # a concave function is least at a corner
        shifts = np.diff(np.minimum(orders.cumsum(1), radius), prepend=0)
        changed = 1 - (1 - shifts / (0.8 * WIDTH)).prod(1)
        assert changed.max() == pytest.approx((1 - 4 / 3 * miss[0]) / 2, abs=1e-9)


@pytest.mark.parametrize("settings", [{"order": 0}, {}, {"radii": [SIGMA]}], ids=str)
def test_uniform_noise_is_covered_and_tight_until_it_overspends(settings, monkeypatch):
    def found():
        return shares("halfspace, axis", 400, noise="uniform", **settings)

    honest = found()
    assert covered(honest)
    assert np.median(honest["l1"]) > 0.85
    overspend(monkeypatch, 4.5)
    assert not covered(found())


def test_split_noise_is_covered_and_tight_until_it_overspends(monkeypatch):
    # At 0 it misses only where nothing is cut, and every sample that a shift changes becomes a miss.
    model = Rule(lambda x: (x > 0.5).any(1) | (x == 0.5).all(1))
    stays = 1 - 1 / WIDTH
    truth = 1 + WIDTH * (1 - (0.5 + stays**8) / stays)

    def radii():
        result = certens.certify(model, torch.zeros(500, 8), 1.0, noise="split", n=1000, alpha=ALPHA, seed=0)
        return result.radius["l1"]

    honest = radii()
    assert false_share_is_allowed(honest, truth)
    assert honest.median() > 0.97 * truth > WIDTH / 2 * (1 - 2 * stays**8)  # more than without the caps
    overspend(monkeypatch, 3)
    assert not false_share_is_allowed(radii(), truth)


def test_a_mask_has_only_its_own_caps():
    x, masks = (
        torch.tensor([[0.0, 0.5, 0.5, 0.5, 0.5, 0.75]]),
        np.array([[0, 1, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1]]),
    )
    threats = ["l1", *(certens.Threat("l1", mask=mask, name=str(j)) for j, mask in enumerate(masks))]
    radius = certens.certify(beyond(9), x, 0.8, noise="split", threats=threats, n=10_000).radius
    assert radius["l1:0"] > radius["l1"] > 0.8 * WIDTH / 2
    assert radius["l1:1"] >= 0.75


def test_the_rival_is_covered_under_uniform_noise_until_it_overspends(monkeypatch):
    # Class 0 has 45%, and its rival 25% at the far end. Between them, classes share 30% thinly.
    model = Rule(
        lambda x: (x[:, 0] > -0.05) * torch.where(x[:, 0] > 0.25, 1, 2 + (1e3 * x[:, 1]).floor() % 4), 6
    )

    def radii():
        settings = {"noise": "uniform", "n": 1000, "alpha": ALPHA, "seed": 0}
        return certens.certify(model, torch.zeros(300, 2), 1 / WIDTH, **settings).radius["l1"]

    honest = radii()
    assert false_share_is_allowed(honest, 0.1)
    assert honest.median() > 0.07
    overspend(monkeypatch, 6)
    assert not false_share_is_allowed(radii(), 0.1)


@pytest.mark.parametrize(
    ("sigma", "noise"),
    [
        ([0.25, 0.25], ["gaussian"] * 2),
        ([0.25, 0.5], ["gaussian"] * 2),
        ([0.25, 0.5], ["gaussian", "uniform"]),
    ],
)
def test_a_mixture_is_covered_and_tight_until_it_overspends(sigma, noise, monkeypatch):
    edges, weights = [0.15, 0.5], [0.4, 0.6]
    laws = [
        stats.norm(0, s) if name == "gaussian" else stats.uniform(-s * WIDTH / 2, s * WIDTH)
        for s, name in zip(sigma, noise, strict=True)
    ]
    truth = optimize.brentq(
        lambda r: sum(w * law.cdf(e - r) for w, law, e in zip(weights, laws, edges, strict=True)) - 0.5, 0, 1
    )

    def found():
        settings = {"noise": noise, "weights": weights, "n": 2000, "alpha": ALPHA, "seed": 0, "order": 0}
        return certens.certify(list(map(beyond, edges)), torch.zeros(200, 1), sigma, **settings)

    mixture = found().classifiers["mixture"]
    assert false_share_is_allowed(mixture.radius["l2"], truth)
    assert mixture.radius["l2"].median() > 0.92 * truth
    if sigma[0] == sigma[1]:
        assert mixture.radius_zeroth.median() < 0.85 * truth  # from the pooled votes
    overspend(monkeypatch, 4.9 if sigma[0] != sigma[1] else 9.9)
    assert not false_share_is_allowed(found().classifiers["mixture"].radius["l2"], 0.99 * truth)


def test_a_mixture_is_bounded_for_its_own_class_and_not_for_each_members():
    members = [beyond(1.0), beyond(1.0), beyond(-1.0)]
    result = certens.certify(members, torch.zeros(1, 1), [0.2, 0.25, 0.2], n=5000, seed=0)
    assert (result.name, list(result.classifiers)) == (
        "mixture",
        ["member0", "member1", "member2", "mixture"],
    )
    assert [int(each.prediction) for each in result.classifiers.values()] == [0, 0, 1, 0]
    assert 0.66 < result.probability_lower < 2 / 3
    assert [each.sigma for each in result.members] == [0.2, 0.25, 0.2]


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("deviations", [DEVIATIONS, DEVIATIONS.flip(0) / 2])
def test_deviations_are_covered_at_every_order(order, deviations):
    """A halfspace has the same radii under any symmetric noise."""
    assert covered(shares("halfspace, diagonal", 15 if order == 2 else 200, sigma=deviations, order=order))


def test_deviations_are_not_covered_if_the_largest_or_a_broken_bound_stands_in(monkeypatch):
    honest = shares("halfspace, diagonal", 100, sigma=DEVIATIONS)
    assert np.median(honest["l2"]) > 0.9
    with monkeypatch.context() as broken:
        broken.setattr(Gaussian, "scale", lambda self, ball, space: ball.scale)
        assert not covered(shares("halfspace, diagonal", 100, sigma=DEVIATIONS))
    break_gradient_bounds(monkeypatch, "adaptive")
    assert not covered(shares("halfspace, diagonal", 100, sigma=DEVIATIONS))


def test_with_deviations_a_linear_classifier_bounds_every_radius_and_has_its_gradient():
    random = np.random.default_rng(0)
    for _ in range(6):
        normal, deviations = random.normal(size=DIMENSION), random.uniform(0.2, 1, DIMENSION)
        spread, weight = np.linalg.norm(normal * deviations), torch.tensor(normal, dtype=torch.float32)
        model = Rule(lambda x, weight=weight, spread=spread: x @ weight > spread)
        x, threats = torch.zeros(1, DIMENSION), list(THREATS.values())
        result = certens.certify(model, x, deviations, threats=threats, n=200_000, seed=0)
        for name, threat in THREATS.items():
            if getattr(threat, "direction", None) is not None:
                reach = max(normal @ threat.direction / np.linalg.norm(threat.direction), 1e-9)
            elif getattr(threat, "basis", None) is not None:
                reach = np.linalg.norm(normal @ np.linalg.qr(threat.basis.T)[0])
            else:
                dual = {"l1": np.inf, "l2": 2, "linf": 1}[name.partition(":")[0]]
                reach = np.linalg.norm(normal * getattr(threat, "mask", 1), dual)
            assert 0 < result.radius[name] <= spread / reach
        gradient = -stats.norm.pdf(1) * normal / spread
        assert result.gradient[0].numpy() == pytest.approx(gradient, abs=0.02)
        for name, order in {"l1": 1, "l2": 2, "linf": np.inf}.items():
            low, high = result.gradient_norm[name][0]
            assert low <= np.linalg.norm(gradient, order) <= high


def test_a_channel_has_the_radius_of_its_own_deviation_and_the_cube_that_of_the_ellipsoid():
    threats, x = ["l2", "linf", "l2:blue"], torch.zeros(1, 3, 2, 2)
    radius = certens.certify(
        beyond(99), x, torch.tensor([1.0, 2, 4]).view(3, 1, 1), threats=threats, order=0
    ).radius
    distance = stats.norm.ppf(0.001 ** (1 / 100_000))
    expected = {
        "l2": distance,
        "linf": distance / math.sqrt(4 * (1 + 1 / 4 + 1 / 16)),
        "l2:blue": 4 * distance,
    }
    assert {name: float(value) for name, value in radius.items()} == pytest.approx(expected)


@pytest.mark.parametrize("noise", ["uniform", "split", "split-exact"])
def test_predict_and_the_default_threat_follow_the_noise(noise):
    x = torch.tensor([[10], [245]], dtype=torch.uint8)
    assert certens.predict(beyond(0.5), x, 0.2, noise=noise, n=200, seed=0).tolist() == [0, 1]
    result = certens.certify(beyond(0.5), torch.cat([x, x], 1), 0.2, noise=noise, n=2000, labels=[0, 1])
    assert result.average_radius() == result.average_radius("l1") > result.average_radius("l2") > 0
    assert (result.noise, result.gradient, result.gradient_norm) == (noise, None, {})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"noise": "laplace"}, "Unknown noise"),
        ({"noise": "uniform", "order": 2}, "uniform noise has none"),
        ({"noise": "split", "keep_gradients": True}, "no gradient"),
        ({"noise": "split-exact"}, "8-bit inputs only"),
        ({"noise": "split-exact", "precision": "bfloat16"}, "the model's own"),
        ({"noise": "split-exact", "weights": [1 / math.pi, 1 - 1 / math.pi + 1e-6]}, "whole number of times"),
        ({"noise": "split-exact", "sigma": [0.5, 1]}, "the same passes"),
        ({"threats": ["l0"]}, "Only the noise split-exact"),
        ({"sigma": [0.5, 1], "classifiers": ["logits"]}, "never see the same sample"),
        ({"sigma": [0.5, 1], "consensus": 1}, "never see the same sample"),
        ({"sigma": [0.5, 1, 2]}, "3 for 2 members"),
        ({"sigma": torch.ones(5, 4)}, "for each input certifies nothing"),
        ({"sigma": torch.tensor([1.0, 0, 1, 1])}, "positive and finite"),
        ({"sigma": torch.arange(1.0, 5), "noise": "uniform"}, "Only Gaussian noise"),
        ({"member_sigma": [0.5, 1]}, "only one of them"),
        ({"sigma": [1, 2], "member_sigma": [0.5, 1]}, "only one of them"),
        ({"noise": ["split", "uniform"], "member_noise": ["split", "split"]}, "only one of them"),
        ({"sigma": "file.npy"}, "a number, a tensor"),
        ({"sigma": [1, None]}, "a number, a tensor"),
        ({"noise": []}, "0 for 2 members"),
    ],
)
def test_a_setting_that_does_not_suit_the_noise_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        certens.certify(
            [beyond(1), beyond(2)], torch.full((5, 4), 0.301), **{"sigma": 1.0, "n": 100} | settings
        )


def test_split_noise_refuses_inputs_that_it_would_clamp():
    with pytest.raises(InputError, match="would clamp"):
        certens.certify(beyond(1), torch.full((1, 4), -2.0), 1.0, noise="split", n=100)


def test_one_tensor_of_deviations_is_for_the_coordinates_and_never_for_the_members():
    members, x, deviations = [beyond(1), beyond(2)], torch.zeros(1, 2), torch.tensor([0.5, 1.0])
    by_name, as_sigma = (
        certens.certify(members, x, n=500, seed=0, **{k: deviations}) for k in ("deviations", "sigma")
    )
    assert by_name.name == "logits" and by_name.radius["linf"].equal(as_sigma.radius["linf"])


def test_the_noises_that_members_record_are_joined_or_asked_about():
    def trained(sigma, noise):
        return Classifier(beyond(2), "none", takes_images=False, sigma=sigma, noise=noise)

    x = torch.zeros(1, 1)
    assert certens.certify([trained(1, "split"), trained(1, "split-exact")], x, n=20).noise == "split"
    with pytest.raises(certens.InputError, match=r"(?s)σ = 0.5 and 1\..*--member-sigma"):
        certens.certify([trained(1, "split"), trained(0.5, "split")], x, n=20)
