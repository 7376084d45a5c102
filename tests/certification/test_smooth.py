import pytest
import torch
from scipy import stats
from torch import nn

import certens
from certens.engine import engine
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


def test_a_change_outside_the_model_is_caught_by_the_audit():
    shift = [0.0]

    class Shifted(nn.Sequential):
        def forward(self, x):
            return super().forward(x + shift[0])

    smooth = certens.Smooth(Shifted(*brightness()), 2, 0.25)
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 1
    shift[0] = -0.3
    assert smooth.predict(BRIGHT, 100, 0.01, 100) == 0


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
