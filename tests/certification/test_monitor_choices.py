"""The monitor's standard errors, its memory of the best call, and its threats and noises."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from certens import InputError, Monitor, Threat
from certens.models import Classifier

SHAPE = (3, 2, 2)


def threshold(at=0.5):
    """Class 1 where the first green value is over `at`. Every distance to its boundary is |value − at|."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    model[1].weight.data = torch.zeros(2, 12)
    model[1].weight.data[1, 4] = 1
    model[1].bias.data = torch.tensor([at, 0.0])
    return model


def with_green(*values):
    x = torch.full((len(values), *SHAPE), 128 / 255)
    x[:, 1, 0, 0] = torch.tensor(values)
    return x, (x[:, 1, 0, 0] > 0.5).long()


# Each lies half a deviation of 0.02, or more than four, from every threshold below.
STEPS = with_green(0.01, 0.2, 0.3, 0.49, 0.61, 0.7, 0.8, 0.99)


def marks(at):
    """Which inputs the radii 0 and 0.02 hold for."""
    x, y = STEPS
    margins = (x[:, 1, 0, 0].numpy() - at) * (2 * y.numpy() - 1)
    return np.array([margins > 0, margins > 0.02], float)


def test_errors_and_gains_are_those_of_the_paired_inputs():
    model, best = threshold(), None
    monitor = Monitor(model, STEPS, 0.02, radii=[0, 0.02], prefix="")
    assert not monitor.is_best
    for call, (at, best_call) in enumerate([(0.9, 1), (0.6, 2), (0.1, 2), (0.6, 2), (0.5, 2), (0.4, 2)], 1):
        model[1].bias.data[0] = at
        found, own = monitor(), marks(at).mean(0)
        gains = own - (own if best is None else best)
        errors = [found["standard_error_at_0"], found["standard_error_at_0.02"]]
        assert errors == pytest.approx(stats.sem(marks(at), 1))
        assert [found["score"], found["score_standard_error"]] == pytest.approx([own.mean(), stats.sem(own)])
        assert [found["gain"], found["gain_standard_error"]] == pytest.approx(
            [gains.mean(), stats.sem(gains)]
        )
        assert (found["best_call"], monitor.is_best) == (best_call, best_call == call)
        best = own if best_call == call else best


def test_a_state_carries_the_best_call_to_a_monitor_of_the_same_settings_only():
    model = threshold()

    def new(**change):
        return Monitor(model, STEPS, 0.02, **{"best_by": "certified/average_radius_lower_bound"} | change)

    whole, resumed = new(), new()
    first = whole()
    state = json.loads(json.dumps(whole.state_dict()))
    resumed.load_state_dict(state)
    model[1].bias.data[0] = 0.9
    second = resumed()
    assert second == whole() and not resumed.is_best
    key = "certified/average_radius_lower_bound"
    assert second["certified/gain"] == pytest.approx(second[key] - first[key]) and second[key] < first[key]
    for change in ({"seed": 1}, {"size": 4}, {"best_by": None}):
        with pytest.raises(InputError, match="same settings"):
            new(**change).load_state_dict(state)
    with pytest.raises(InputError, match="not a monitor's state"):
        resumed.load_state_dict({"epoch": 1})


def test_each_threat_has_its_own_keys():
    """At the distance 0.2, votes give at most 0.2/√12 in ℓ∞ and 0.2 in blue. The gradient gives more."""
    blue = Threat("l2", mask=torch.tensor([0, 0, 1]).view(3, 1, 1), name="blue")
    radii = {"l2": [0.1], "linf": [0.06, 0.3], blue: [0.21]}
    found = Monitor(threshold(), with_green(0.3, 0.49, 0.51, 0.7), 0.25, radii=radii, prefix="")()
    accuracies = {key: value for key, value in found.items() if "accuracy" in key}
    assert accuracies == {
        "accuracy_at_0.1": 0.5,
        "linf_accuracy_at_0.06": 0.5,
        "linf_accuracy_at_0.3": 0,
        "l2_blue_accuracy_at_0.21": 0.5,
    }
    assert found["score"] == pytest.approx(np.mean(list(accuracies.values())))
    assert 0.03 <= found["linf_average_radius_lower_bound"] < 0.105


def test_a_threat_without_radii_gets_the_balls_that_fit_in_the_usual_ones():
    found = Monitor(threshold(), with_green(9.0), 0.25, threats=["linf:green"], prefix="")()
    expected = {f"linf_green_accuracy_at_{radius}": 1 for radius in (0, 0.12, 0.24)}  # 0.25/√4, in two digits
    assert {key: value for key, value in found.items() if "accuracy" in key} == expected


def test_uniform_noise_certifies_the_l1_distance_to_a_threshold():
    found = Monitor(threshold(), with_green(0.39, 0.7, 0.1, 0.95), 0.25, noise="uniform", prefix="")()
    assert [found[f"accuracy_at_{radius}"] for radius in (0, 0.125, 0.25)] == [1, 0.75, 0.5]


def test_the_smallest_budget_is_that_of_the_noise():
    least = 32 + math.ceil(math.log(0.001) / math.log(0.5 + 0.4 / (2 * math.sqrt(3) * 0.25)))
    given = {"sigma": 0.25, "noise": "uniform", "radii": [0.4]}
    with pytest.raises(InputError, match=f"smallest that can is {least}"):
        Monitor(threshold(), with_green(9.0), budget=least - 1, **given)
    assert Monitor(threshold(), with_green(9.0), budget=least, **given)()["certified/accuracy_at_0.4"] == 1


@pytest.mark.parametrize("noise", ["split", "split-exact"])
def test_a_loaded_model_is_monitored_under_its_own_noise(noise):
    model = Classifier(threshold(0.5001), "none", sigma=0.25, noise=noise)
    seen = []
    model.network.register_forward_pre_hook(lambda _, batch: seen.append(batch[0].aminmax()))
    found = Monitor(model, with_green(0, 100 / 255, 1), prefix="")()
    assert [found[f"accuracy_at_{radius}"] for radius in (0, 0.25)] == [1, 2 / 3]
    assert seen[-1].min >= 0 and seen[-1].max <= 1
    assert (found["samples"] == 3 * math.floor(255 * 2 * math.sqrt(3) * 0.25)) == (noise == "split-exact")


def test_a_tolerance_brings_the_average_radius_near_the_true_one():
    given = threshold(), with_green(0.2, 0.3, 0.75, 0.85), 0.25
    rough, fine = (
        Monitor(*given, radii=[0], budget=80_000, tolerance=each, prefix="")() for each in (None, 0.01)
    )
    key = "average_radius_lower_bound"
    assert rough[key] < 0.2 and 0.25 < fine[key] < 0.275


def test_a_deviation_for_each_channel_and_a_noise_for_each_member():
    data = with_green(0.1, 0.45, 0.9)
    by_channel = Monitor(threshold(), data, torch.tensor([0.5, 0.1, 0.5]).view(3, 1, 1), prefix="")()
    by_member = Monitor([threshold(), threshold()], data, [0.1, 0.15], prefix="")()
    for found in (by_channel, by_member):
        assert [found[f"accuracy_at_{radius}"] for radius in (0, 0.1, 0.2)] == [1, 2 / 3, 2 / 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": "pink"}, "Unknown noise"),
        ({"noise": "uniform", "radii": [0.5]}, "more than any sample"),
        ({"noise": "split", "radii": [2]}, "more than any sample"),
        ({"noise": "uniform", "order": 1}, "Gaussian"),
        ({"noise": "split-exact", "size": 8, "budget": 1000}, "1,760"),
        ({"noise": "split-exact"}, "8-bit"),
        ({"radii": ["l3=1"]}, "l3"),
        ({"tolerance": 0}, "positive"),
        ({"best_by": "accuracy_at_1"}, "accuracy_at_0.5"),
    ],
)
def test_mistakes_are_named_when_the_monitor_is_made(change, message):
    with pytest.raises(InputError, match=message):
        Monitor(threshold(), STEPS, 0.25, **change)
