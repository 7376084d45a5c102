import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import certens
from certens.reports import forecast_plot
from tests.runs.tiny import assert_same_tables, certify, command, contents, refusal, stored, table
from tests.runs.tiny import study as study

pytestmark = pytest.mark.usefixtures("study")


def radii(folder):
    return [float(row["radius_l1"]) for row in table(folder)]


@pytest.mark.parametrize("flags", ["", "--order 2 --classifiers member0", "--radii 0.1 0.2"])
def test_the_same_settings_reproduce_a_run_with_no_model_and_no_data(flags):
    certify(f"--limit 3 {flags}")
    for name in ("a.pt", "b.pt", "data.npz", "tiny_models.py"):
        Path(name).unlink()
    before = contents()
    assert command("solve run --out again") == command("verify again") == 0
    for name in ("certificates.csv", "regimes.csv", "run.json"):
        assert Path("again", name).read_bytes() == Path("run", name).read_bytes()
    assert contents() == before


@pytest.mark.parametrize("change", ["--alpha 0.05", "--estimator subgaussian", "--order 0", "--one-sided"])
def test_other_settings_give_what_certifying_afresh_with_the_same_seed_does(change):
    certify("--limit 5 --n 20000")
    assert command(f"solve run --out solved {change}") == command("verify solved") == 0
    certify(f"--limit 5 --n 20000 {change}", "fresh")
    assert_same_tables("solved", "fresh")
    assert radii("solved") != radii("run")


def test_a_run_solved_at_a_lower_order_can_be_extended():
    certify("--limit 2 --keep-gradients")
    command("solve run --out solved --order 0")
    assert certify("--limit 4 --order 0", "solved") == 0
    certify("--limit 4 --order 0", "fresh")
    assert_same_tables("solved", "fresh")


def test_solving_again_adds_the_inputs_that_the_run_has_gained_and_their_gradients():
    for limit in (2, 4):
        certify(f"--limit {limit} --keep-gradients")
        command("solve run --out solved --alpha 0.01")
        assert len(stored("solved")) == limit
    assert torch.equal(certens.load_run("solved").gradient, certens.load_run("run").gradient)


def test_a_run_that_stopped_early_keeps_its_schedule():
    certify("--limit 8 --radii 0.1 --n 4000 --order 0 --classifiers member0 logits")
    assert command("solve run --out solved --alpha 0.05") == 0
    schedule, kept = (json.loads(Path(f, "run.json").read_text())["schedule"] for f in ("run", "solved"))
    assert kept == schedule and any(int(row["samples"]) < 4000 for row in table("solved"))
    for row in table("solved"):
        n = int(row["samples"])
        hits, share = round(float(row["top_probability"]) * n), schedule["shares"][schedule["looks"].index(n)]
        radius = 0.25 * stats.norm.ppf(stats.beta.ppf(0.05 * share, hits, n - hits + 1))
        assert float(row["radius_l2"]) == pytest.approx(max(radius, 0), abs=2e-8)


def test_a_target_that_was_decided_for_another_alpha_is_marked_as_a_lower_bound(capsys):
    def marked(text):
        capsys.readouterr()
        assert command(text) == 0
        return bool(re.search(r"≥ ?\d+\.\d[% ]", capsys.readouterr().out))

    certify("--limit 4 --radii 0.1 --n 4000")
    assert not marked("report run --radii 0.1")
    assert marked("solve run --out strict --alpha 0.00001")
    assert marked("report strict --radii 0.1")
    assert marked("solve run --out other --one-sided")
    assert not marked("solve strict --out back --alpha 0.001")


def test_a_forecast_is_marked_as_one_stores_nothing_and_meets_the_run_at_its_own_n(capsys):
    certify("--limit 6 --classifiers member0")
    before, _ = contents("."), capsys.readouterr()
    assert command("solve run --what-if 400 40000") == 0
    out = capsys.readouterr().out
    same, larger = map(float, re.search(r"member0 +l1 +~(\S+) +~(\S+)", out).groups())
    average = sum(float(row["radius_l1"]) * int(row["correct"]) for row in table()) / 6
    assert "NOT CERTIFICATES" in out and larger > same == pytest.approx(average, abs=1e-4)
    assert contents(".") == before


def test_the_forecasts_curves_are_the_runs_at_its_own_n_and_cohens_at_another(monkeypatch):
    certify("--limit 6 --classifiers member0 --threats l1 --one-sided --shares fixed")
    drawn, as_files = {}, forecast_plot.as_files
    monkeypatch.setattr(forecast_plot, "as_files", lambda each: drawn.update(each) or as_files(drawn.items()))
    assert command("solve run --what-if 400 40000 --plots figures") == 0
    assert Path("figures/forecast.pdf").read_bytes().startswith(b"%PDF")
    assert "not certificates" in drawn["forecast"].get_suptitle()

    right = [row for row in table() if row["correct"] == "1"]
    hits = np.array([round(40_000 * float(row["top_probability"])) for row in right])
    cohen = 0.25 * stats.norm.ppf(stats.beta.ppf(0.001, hits, 40_001 - hits))
    same, _, _, larger_zeroth = drawn["forecast"].axes[0].lines
    assert same.get_xdata()[1:-1] == pytest.approx(
        sorted({float(row["radius_l1"]) for row in right}), abs=1e-4
    )
    assert same.get_ydata()[0] == pytest.approx(100 * len(right) / 6)
    assert len(right) > 1 and all(np.isclose(radius, larger_zeroth.get_xdata()).any() for radius in cohen)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run", "either --out"),
        ("run --out new --plots figures", "--what-if"),
        ("nowhere --out new", "no run in"),
        ("run --out run", "another folder"),
        ("run --out new --alpha 1", "alpha"),
        ("run --out new --alpha 1e-200", "smallest n"),
        ("run --out new --order 1", "order 0 only"),
        ("run --out other", "alpha=0.01 and not 0.001"),
    ],
)
def test_what_cannot_be_solved_is_refused(capsys, arguments, named):
    certify("--limit 1 --radii 0.1")
    command("solve run --out other --alpha 0.01")
    capsys.readouterr()
    assert named in refusal(capsys, command(f"solve {arguments}"))
    assert not Path("new").exists()
