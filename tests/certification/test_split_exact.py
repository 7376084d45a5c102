"""`split-exact` against a search of every 8-bit input with two coordinates."""

import numpy as np
import pytest
import torch
from torch import nn

import certens
from certens.errors import InputError
from certens.maths import exact

GRID = np.stack(np.meshgrid(np.arange(256), np.arange(256), indexing="ij"), -1)


class Table(nn.Module):
    """Random classes on a coarse board. No sample lies on an edge between its squares."""

    def __init__(self, seed, side):
        super().__init__()
        self.side, self.classes = (
            side,
            torch.from_numpy(np.random.default_rng(seed).integers(3, size=(side, side))),
        )

    def forward(self, x):
        square = ((x.clamp(0, 1) * 1020).round().long() * self.side // 1021).unbind(1)
        return torch.eye(3)[self.classes[square]]


def answers_everywhere(members, whole_weights, passes):
    """From the definition, pass by pass."""
    offsets, votes = np.random.RandomState(0).randint(passes, size=2), np.zeros((256, 256, 3))
    for t in range(passes):
        middles = []
        for offset in offsets:
            cuts = np.arange((offset + t) % passes + 0.5, 255, passes)
            edges = np.concatenate([[0], cuts, [255]])
            middles.append(((edges[:-1] + edges[1:]) / 510)[np.searchsorted(cuts, np.arange(256))])
        samples = torch.cartesian_prod(*map(torch.from_numpy, middles))
        for member, weight in zip(members, whole_weights, strict=True):
            votes += weight * member(samples).numpy().reshape(256, 256, 3)
    return votes.argmax(-1)


def slack(seed, passes, whole_weights=(1,)):
    """By threat: how many steps there are from each radius to the nearest input with another answer."""
    members = [Table(seed + 100 * j, side=9) for j in range(len(whole_weights))]
    truth, x = (
        answers_everywhere(members, whole_weights, passes),
        np.random.default_rng(seed).integers(256, size=(150, 2)),
    )
    result = certens.certify(
        members,
        torch.from_numpy(x).byte(),
        (passes + 0.5) / 255 / 12**0.5,
        noise="split-exact",
        weights=np.divide(whole_weights, sum(whole_weights)),
        classifiers=["mixture"] if len(members) > 1 else None,
        threats=["l1", "l2", "linf", certens.Threat("l1", mask=[1, 0])],
    )
    assert result.prediction.tolist() == truth[x[:, 0], x[:, 1]].tolist()
    found = {name: [] for name in result.radius}
    for i, here in enumerate(x):
        steps = np.abs(GRID[truth != truth[tuple(here)]] - here)
        nearest = {
            "l0": (steps > 0).sum(1).min() / 255,
            "l1": steps.sum(1).min() / 255,
            "l2": np.sqrt((steps**2).sum(1).min()) / 255,
            "linf": steps.max(1).min() / 255,
            "l1:mask": steps[steps[:, 1] == 0, 0].min(initial=999) / 255,
        }
        for name, own in found.items():
            own.append(255 * nearest[name] - float(result.radius[name][i]) * (1 if name == "l0" else 255))
    return {name: np.round(own, 6) for name, own in found.items()}


@pytest.mark.parametrize(("passes", "weights"), [(20, (1,)), (41, (1,)), (30, (1, 2))])
def test_no_radius_reaches_another_answer_and_many_stop_one_step_short(passes, weights):
    found = slack(passes, passes, weights)
    assert all((own > 0).all() for own in found.values())
    assert (found["l1"] == 1).mean() > (0.3 if len(weights) == 1 else 0.03)


def test_without_the_tie_term_some_radii_are_false(monkeypatch):
    monkeypatch.setattr(exact, "_wins_a_tie", lambda classes, top: 0)
    assert (slack(20, 20)["l1"] <= 0).any()


def test_values_may_be_replaced_while_their_caps_fit():
    x = torch.tensor([[0, 255, 100, 128, 128], [128, 128, 127, 127, 127]], dtype=torch.uint8)
    constant = nn.Linear(5, 2)
    nn.init.zeros_(constant.weight)
    constant.bias.data = torch.tensor([1.0, 0])
    result = certens.certify(constant, x, 1.0, noise="split-exact")
    assert (result.samples.tolist(), result.alpha) == ([883, 883], 0)
    assert result.radius["l1"].tolist() == [441 / 255] * 2
    assert result.radius["l0"].tolist() == [1, 3]  # 255 + 255 and 4 × 128 are over 441


class RoundsByTheBatch(nn.Module):
    """Its first two classes tie on many samples, and its rounding depends on the size of the batch."""

    def forward(self, x):
        lead = (x[:, 0] - x[:, 1]) + 1e-7 * (len(x) % 3 - 0.5)
        return torch.stack([lead, 0 * lead, x[:, 2] - 0.8], 1)


def test_the_radii_are_the_same_for_any_batch_form_and_seed():
    x = torch.randint(256, (6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    members = [RoundsByTheBatch(), RoundsByTheBatch()]
    choices = [{"form": "single"}, {"batch_size": 32, "seed": 1}, {"batch_size": 33, "seed": 2}, {"n": 5}]
    first, *others = (certens.certify(members, x, 0.5, noise="split-exact", **each) for each in choices)
    for other in others:
        for name, own in other.classifiers.items():
            assert own.counts.equal(first.classifiers[name].counts)
            assert own.radius["l1"].equal(first.classifiers[name].radius["l1"])


def test_a_model_that_draws_is_refused():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    with pytest.raises(InputError, match="draws random numbers"):
        certens.predict(Noisy(), torch.zeros(1, 2), 1.0, noise="split-exact")


@pytest.mark.parametrize("form", [None, "single"])
def test_so_is_one_that_draws_only_on_rare_samples(form):
    class Rarely(nn.Module):
        def forward(self, x):
            scores = torch.cat([x, 1 - x], 1)
            return scores + torch.randn_like(scores) if (x < 0.002).any() else scores

    with pytest.raises(InputError, match="draws random numbers"):
        certens.certify(Rarely(), torch.zeros(1, 1), 1.0, noise="split-exact", form=form)


def test_one_coordinate_is_enough():
    result = certens.certify(nn.Linear(1, 2), torch.zeros(2, 1), 0.1, noise="split-exact")
    assert result.radius["l1"].equal(result.radius["linf"])
