import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import certens
from certens.engine import engine
from certens.engine.audit import Audit
from tests.engine.models import brightness, greys

BRIGHT, EDGE = greys(0.6, 0.5)


@pytest.fixture
def examined(monkeypatch):
    calls, examine = [], engine.examine
    monkeypatch.setattr(engine, "examine", lambda *given, **more: calls.append(1) or examine(*given, **more))
    return calls


def test_smooth_is_the_method_of_cohen_et_al():
    smooth = certens.Smooth(brightness(), 2, 0.25)
    torch.manual_seed(0)
    found = smooth.certify(BRIGHT, 100, 2000, 0.01, 400)
    torch.manual_seed(0)
    seed = int(torch.randint(2**62, ()))
    hits = int(certens.certify(brightness(), BRIGHT[None], 0.25, n=2000, seed=seed).counts[0, 1])
    assert tuple(map(type, found)) == (int, float)
    assert found == (
        1,
        pytest.approx(0.25 * stats.norm.ppf(stats.beta.ppf(0.01, hits, 2001 - hits)), rel=1e-6),
    )


def test_smooth_abstains_on_a_tie():
    torch.manual_seed(0)
    smooth = certens.Smooth(base_classifier=brightness(), num_classes=2, sigma=0.25)
    assert smooth.certify(x=EDGE, n0=100, n=1000, alpha=0.001, batch_size=400) == (
        certens.Smooth.ABSTAIN,
        0.0,
    )
    assert [smooth.predict(x, n=200, alpha=0.001, batch_size=64) for x in (EDGE, BRIGHT, 1 - BRIGHT)] == [
        -1,
        1,
        0,
    ]


def test_each_call_has_new_noise_that_torchs_seed_repeats():
    smooth, radii = certens.Smooth(brightness(), 2, 0.5), []
    for _ in range(2):
        torch.manual_seed(1)
        radii.append([smooth.certify(BRIGHT, 10, 3000, 0.01, 1000)[1] for _ in range(3)])
    assert radii[0] == radii[1]
    assert len(set(radii[0])) == 3


def test_a_model_is_examined_once_while_it_stays_the_same(examined):
    smooth = certens.Smooth(brightness().train(), 2, 0.25)
    with torch.inference_mode():
        smooth.predict(BRIGHT, 100, 0.01, 100)
    for n in (50, 5000, 100):
        assert smooth.certify(1 - BRIGHT, 20, n, 0.01, 100)[0] == 0
    assert len(examined) == 1


def through_data(smooth):
    smooth.base_classifier[0].bias.data[1] -= 2


def new_data(smooth):
    smooth.base_classifier[0].bias.data = torch.tensor([0.0, -4])


def new_layer(smooth):
    smooth.base_classifier[0] = brightness()[0]
    through_data(smooth)


def new_model(smooth):
    smooth.base_classifier = brightness()
    through_data(smooth)


def new_hook(smooth):
    smooth.base_classifier[1].register_forward_hook(lambda layer, inputs, scores: -scores)


@pytest.mark.parametrize("change", [through_data, new_data, new_layer, new_model, new_hook])
def test_no_call_runs_on_a_stale_model(change, examined, capsys):
    smooth = certens.Smooth(brightness(), 2, 0.25)
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 1
    change(smooth)
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 0
    assert (len(examined), capsys.readouterr().err) == (2, "")  # and not by the luck of an audit


GATE = 9.0


def gated(read):
    """Class 1, unless the first pixel is over `read(model)`. A trace keeps that as a constant."""

    class Gated(nn.Sequential):
        gate = 9.0

        def forward(self, x):
            return super().forward(x) * (1 - 2 * (x[:, 0, 0, :1] > read(self)).float())

    model = Gated(*brightness())
    model.config, model.array = SimpleNamespace(inner=SimpleNamespace(gate=9.0)), np.array([9.0])
    return model


@pytest.mark.parametrize("place", ["object", "array", "class", "closure", "global"])
def test_a_change_outside_the_layers_that_flips_few_votes_is_noticed(place, examined, monkeypatch):
    gate = 9.0
    reads = {
        "object": lambda model: model.config.inner.gate,
        "array": lambda model: float(model.array[0]),
        "class": lambda model: model.gate,
        "closure": lambda model: gate,
        "global": lambda model: GATE,
    }
    model = gated(reads[place])
    smooth, x = certens.Smooth(model, 2, 0.25), greys(1.0)[0]
    torch.manual_seed(0)
    assert min(smooth.certify(x, 20, 3000, 0.001, 1000)[1] for _ in range(2)) > 0.65
    assert len(examined) == 1
    match place:
        case "object":
            model.config.inner.gate = 1.6
        case "array":
            model.array[0] = 1.6
        case "class":
            type(model).gate = 1.6
        case "closure":
            gate = 1.6
        case "global":
            monkeypatch.setitem(globals(), "GATE", 1.6)
    monkeypatch.setattr(Audit, "check", lambda self: None)
    assert 0.5 < smooth.certify(x, 20, 3000, 0.001, 1000)[1] <= 0.6


def test_a_change_that_cannot_be_watched_is_left_to_the_audit(monkeypatch):
    monkeypatch.setattr(engine.Surroundings, "is_current", lambda self: True)
    model = gated(lambda model: model.gate)
    smooth = certens.Smooth(model, 2, 0.25)
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 1
    type(model).gate = -9
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 0


def test_a_model_that_was_refused_in_a_job_works_once_it_is_mended():
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.calls, self.drift = brightness(), 0, 1

        def forward(self, x):
            self.calls += 1
            return self.inner(x + self.drift * max(self.calls - 40, 0))

    smooth = certens.Smooth(Drifting(), 2, 0.25, form="plain")
    with pytest.raises(certens.InputError, match="from call to call"):
        smooth.predict(BRIGHT, 500, 0.01, 4)
    smooth.base_classifier.drift = 0
    assert smooth.predict(BRIGHT, 500, 0.01, 4) == 1


def test_sigma_may_change_between_calls():
    smooth = certens.Smooth(brightness(), 2, 0.25)
    torch.manual_seed(0)
    assert smooth.certify(BRIGHT, 20, 1000, 0.001, 100)[1] > 0.3
    smooth.sigma = 0.01
    assert smooth.certify(BRIGHT, 20, 1000, 0.001, 100)[1] == pytest.approx(
        0.01 * stats.norm.ppf(0.001**0.001)
    )


def test_too_few_classes_are_refused():
    with pytest.raises(certens.InputError, match="num_classes is 1, but the model has 2"):
        certens.Smooth(brightness(), 1, 0.25).predict(BRIGHT, 100, 0.01, 100)


def test_the_monitor_examines_only_weights_that_have_changed(examined):
    model = brightness()
    monitor = certens.Monitor(model, (greys(0.2, 0.8), torch.tensor([0, 1])), 0.25, radii=[0])
    assert monitor()["certified/accuracy_at_0"] == monitor()["certified/accuracy_at_0"] == 1
    model[0].bias.data[1] -= 10
    assert monitor()["certified/accuracy_at_0"] == 0.5
    assert len(examined) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda given: pickle.loads(pickle.dumps(given))])
def test_a_copy_made_after_a_call_certifies_its_own_weights(duplicate):
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2)), torch.zeros(1, 4, 4)
    model[2].bias.data = torch.tensor([99.0, 0])
    smooth, monitor = certens.Smooth(model, 2, 0.25), certens.Monitor(model, (x[None], [0]), sigma=0.25)
    assert smooth.predict(x, 20, 0.01, 20) == 0 and monitor()["certified/accuracy_at_0"] == 1
    other, other_monitor = duplicate((smooth, monitor))
    other.base_classifier[2].bias.data *= -1
    assert other.predict(x, 20, 0.01, 20) == 1 and other_monitor()["certified/accuracy_at_0"] == 0
    assert smooth.predict(x, 20, 0.01, 20) == 0


@pytest.mark.parametrize("sigma", [None, torch.ones(3, 1, 1)])
def test_smooth_takes_one_sigma(sigma):
    with pytest.raises(certens.InputError, match="one number"):
        certens.Smooth(brightness(), 2, sigma).predict(BRIGHT, 20, 0.01, 20)
