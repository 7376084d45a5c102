"""Forms that pass their check and then go wrong."""

import pytest
import torch

import certens
from certens.certification.job import Job
from certens.certification.smoothing import Fault
from certens.engine import audit
from certens.settings import Settings
from tests.engine.models import Threshold, brightness, greys, tamper

IMAGES = greys(*[0.3, 0.45, 0.55, 0.7] * 3)
SETTINGS = {
    "sigma": 0.4,
    "n": 500,
    "seed": 0,
    "batch_size": 16,
}  # too short for a race, and one call to check


def frozen():
    held = []

    def change(scores, call):
        held.append(scores)
        return held[0][: len(scores)]

    return change


BREAKS = {
    "frozen": frozen,
    "shifted by a row": lambda: lambda scores, call: scores.roll(1, 0) if call else scores,
    "wrong from the 50th batch": lambda: lambda scores, call: scores.flip(1) if call >= 50 else scores,
    "slightly biased": lambda: lambda scores, call: scores + torch.tensor([0.02 * (call > 0), 0]),
}


@pytest.fixture(autouse=True)
def no_race(monkeypatch):
    monkeypatch.setattr("certens.engine.choosing.race", lambda runner, *_: runner)


@pytest.mark.parametrize("name", BREAKS)
@pytest.mark.parametrize("more", [{}, {"radii": [0.1, 0.5]}], ids=["fixed", "stopping early"])
def test_a_broken_form_is_caught_and_the_same_noise_is_replayed(name, more, monkeypatch, capsys):
    truth = certens.certify(brightness(), IMAGES, form="single", **SETTINGS, **more)
    tamper(monkeypatch, "fused", BREAKS[name]())
    result = certens.certify(brightness(), IMAGES, **SETTINGS, **more)
    assert result.form == "plain"
    assert result.refusals[0].startswith("member0 does not run as fused: in an audit")
    assert "An audit caught member0 in the form fused" in capsys.readouterr().err
    assert torch.equal(result.counts, truth.counts)
    torch.testing.assert_close(result.radius, truth.radius, atol=1e-5, rtol=0)
    assert result.prediction.tolist() == [0, 0, 1, 1] * 3
    assert (result.radius["l2"] <= 4 * (IMAGES.mean((1, 2, 3)) - 0.5).abs()).all()


@pytest.mark.parametrize("name", BREAKS)
def test_without_audits_each_break_would_change_the_counts(name, monkeypatch):
    truth = certens.certify(brightness(), IMAGES, **SETTINGS)
    monkeypatch.setattr(audit.Audit, "check", lambda self: None)
    tamper(monkeypatch, "fused", BREAKS[name]())
    assert not torch.equal(certens.certify(brightness(), IMAGES, **SETTINGS).counts, truth.counts)


def test_inputs_that_were_handed_over_are_withdrawn_before_any_is_replayed(monkeypatch):
    tamper(monkeypatch, "fused", lambda scores, call: scores.flip(1) if call >= 200 else scores)
    job, events = Job([brightness()], IMAGES, Settings(**SETTINGS)), []
    job.certify(lambda indices: IMAGES, range(12), events.append, events.append)
    (turn,) = (i for i, event in enumerate(events) if isinstance(event, Fault))
    assert (events[turn].member, events[turn].form) == (0, "fused")
    assert {event.forms for event in events[:turn]} == {("fused",)}
    assert {event.forms for event in events[turn + 1 :]} == {("plain",)}
    assert sorted(i for event in events[turn + 1 :] for i in event.summary.index) == list(range(12))


def test_a_form_that_failed_in_an_earlier_attempt_is_avoided():
    job = Job([brightness(), brightness()], IMAGES, Settings(**SETTINGS))
    job.prepare(1, avoid=[Fault(1, "fused", "it strayed")])
    assert job.outcomes(lambda indices: IMAGES[:1], [0])[0].forms == ("fused", "plain")


def test_predictions_are_audited_too(monkeypatch):
    tamper(monkeypatch, "fused", lambda scores, call: scores.flip(1) if call >= 200 else scores)
    assert certens.predict(brightness(), IMAGES, **SETTINGS).tolist() == [0, 0, 1, 1] * 3


def test_a_rare_false_miss_is_found_because_misses_are_sought_out(monkeypatch):
    """One sample in 256 is wrong, which two samples at random would meet in under 1% of rounds."""

    def change(scores, call):
        if call:
            scores[77:78] = scores[77:78].flip(1)
        return scores

    tamper(monkeypatch, "fused", change)
    result = certens.certify(brightness(), greys(1.0), 0.25, n=2048, seed=0, order=0, batch_size=256)
    assert (result.form, result.counts.tolist()) == ("plain", [[0, 2048]])


def test_a_member_that_a_consensus_skips_is_audited_where_it_runs(monkeypatch):
    members = [Threshold(lambda x: x.mean((1, 2, 3)) - 1, -9), Threshold(lambda x: x.mean((1, 2, 3)), -9)]
    members.append(torch.nn.Sequential(brightness(), torch.nn.ConstantPad1d((0, 1), -9)))
    settings = SETTINGS | {"consensus": 2, "classifiers": ["consensus"]}
    truth = certens.certify(members, IMAGES[:2], **settings)
    assert truth.form == "plain, fused"
    tamper(monkeypatch, "fused", lambda scores, call: -scores if call else scores)
    result = certens.certify(members, IMAGES[:2], **settings)
    assert result.form == "plain"
    assert torch.equal(result.counts, truth.counts)


def test_a_branch_on_the_whole_batch_that_the_probe_misses_ends_in_single_samples(capsys):
    """Alone, one sample in 740 is rescaled. In a batch, nearly all are."""
    model = Threshold(lambda x: (x / 255 if x.max() > 1 else x)[:, 0] - 0.5)
    result = certens.certify(model, torch.tensor([[0.7]]), 0.1, n=4000, seed=0, order=0)
    assert (result.form, result.prediction.item()) == ("single", 1)
    assert 0.17 < result.radius["l2"] <= 0.2
    assert "one sample at a time" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("precision", "forms", "message"),
    [
        ("float32", ["fused", "plain", "single"], "even one sample at a time: in an audit"),
        ("bfloat16", ["fused", "folded", "plain"], r"(?s)other scores in bfloat16: in an audit.*Use float32"),
        ("int8", ["quantised"], "cannot run in int8: in an audit"),
    ],
)
def test_a_job_stops_with_the_cause_if_no_form_agrees_and_never_changes_its_precision(
    precision, forms, message, monkeypatch
):
    for form in forms:
        only_batches = form == "quantised"  # as it is audited against itself
        tamper(
            monkeypatch,
            form,
            lambda scores, call, only=only_batches: -scores if call >= 50 and len(scores) > only else scores,
        )
    with pytest.raises(certens.InputError, match=message):
        certens.certify(brightness(), IMAGES, precision=precision, **SETTINGS)


def test_a_softmax_that_is_saturated_on_the_probe_raises_no_false_alarm_near_a_boundary():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    model[2].weight.data *= 20
    x = 4 * torch.randn(3000, 16)
    order = model(x).diff()[:, 0].abs().argsort()
    x = torch.cat([x[order[1500:1505]], x[order[:150]]])
    result = certens.certify(model.append(torch.nn.Softmax(1)), x, precision="float16", order=0, **SETTINGS)
    assert result.refusals == []
