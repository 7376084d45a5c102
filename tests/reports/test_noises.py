"""Reports of runs under other noises, and of runs that stopped early, against the rows of their CSV files."""

import shutil
from statistics import mean

import numpy as np
import pytest

from certens.cli import main
from certens.reports import plots
from certens.reports.reading import read_sources
from certens.reports.view import View
from tests.reports.parsing import markdown_tables, rows_of

ACCURACY = "certified accuracy"


@pytest.fixture(scope="module")
def eight_bits(lab):
    """The flag for the images rounded to 8 bits."""
    given = np.load(lab / "data.npz")
    np.savez(
        lab / "bytes.npz", images=(255 * given["images"]).round().astype(np.uint8), labels=given["labels"]
    )
    return "--data", str(lab / "bytes.npz")


@pytest.fixture(scope="module")
def gaussian(make_run, eight_bits):
    return make_run("gaussian", *eight_bits, "--threats", "l2", "--order", "0")


@pytest.fixture(scope="module")
def exact(make_run, eight_bits):
    return make_run("split-exact", *eight_bits, "--noise", "split-exact", "--sigma", "1")


@pytest.fixture(scope="module")
def uniform(make_run):
    return make_run("uniform", "--noise", "uniform")


@pytest.fixture(scope="module")
def mixed(lab, make_run):
    members = ["report_models:exact", "report_models:noisy"]
    noises = ["--member-sigma", "0.2", "0.5", "--member-noise", "gaussian", "uniform"]
    usual = ["--data", str(lab / "data.npz"), "--n", "2000", "--seed", "0", "--out", str(lab / "mixed")]
    assert main(["certify", *members, *noises, *usual]) == 0
    return lab / "mixed"


def credits(run, column, classifier="member0"):
    rows = rows_of(run / "certificates.csv", classifier=classifier)
    return [float(row[column]) * int(row["correct"]) for row in rows]


def drawn(*runs):
    return dict(plots._figures(read_sources(list(map(str, runs))), View()))


def test_an_exact_run_shows_l1_and_whole_counts_and_neither_alpha_nor_n(exact, report, figures):
    text = report(exact)
    (l1,), (l0,) = markdown_tables(text).values()
    assert (l1["threat"], l0["threat"]) == ("l1", "l0")
    assert "noise = split-exact, α = 0 (exact), n = all passes" in text
    assert [name for name in l0 if name.startswith("r = ")] == ["r = 0", "r = 1", "r = 2"]
    for count in (1, 2):
        share = mean(radius >= count for radius in credits(exact, "radius_l0"))
        assert float(l0[f"r = {count}"]) == pytest.approx(100 * share, abs=0.05)
    assert {(row["alpha"], row["n"], row["noise"]) for row in figures(exact)} == {("0", "", "split-exact")}
    assert "against l2" in report(exact, "--all")


def test_gaussian_and_split_runs_meet_in_l1_and_an_exact_one_competes_at_every_alpha(
    gaussian, exact, eight_bits, make_run, report
):
    loose = make_run("loose-gaussian", *eight_bits, "--threats", "l2", "--order", "0", "--alpha", "0.2")
    runs = gaussian, loose, exact
    rows = next(iter(markdown_tables(report(*runs)).values()))
    assert [(row["threat"], row["noise"]) for row in rows[:3]] == [
        ("l1", noise) for noise in ("gaussian", "gaussian", "split-exact")
    ]
    averages = [mean(credits(run, "radius_l1")) for run in runs]
    assert [float(row["ACR"].strip("*")) for row in rows[:3]] == pytest.approx(averages, abs=1e-4)
    assert averages[0] < averages[1] < averages[2]
    assert [row["ACR"].startswith("**") for row in rows[:3]] == [False, False, True]

    radii, best = drawn(gaussian, exact)["envelope"].axes[0].lines[-1].get_data()
    each = [np.array(credits(run, "radius_l1")) for run in (gaussian, exact)]
    assert best[1:] == pytest.approx([100 * max((own >= r).mean() for own in each) for r in radii[1:]])


def test_order_zero_under_uniform_noise_is_an_l1_radius(uniform, figures, tmp_path):
    rows = figures(uniform, statistic="average radius", order="0")
    zeroth = mean(credits(uniform, "radius_zeroth"))
    expected = {"l1": zeroth, "l2": zeroth / 48**0.5, "linf": zeroth / 48}
    assert {row["threat"]: float(row["value"]) for row in rows} == pytest.approx(expected, rel=1e-4)
    lone = shutil.copy(uniform / "certificates.csv", tmp_path)
    assert not figures(lone, order="0")


def test_deviations_by_channel_show_as_a_range_and_scale_order_zero(make_run, lab, figures, report):
    runs = []
    for name, deviations in {"blue": [0.1, 0.1, 0.4], "red": [0.4, 0.1, 0.1]}.items():
        np.save(lab / f"{name}.npy", np.reshape(deviations, (3, 1, 1)))
        given = ["--deviations", str(lab / f"{name}.npy"), "--data", str(lab / "data.npz"), "--n", "500"]
        runs.append(lab / f"wide-{name}")
        threats = ["--threats", "l2", "l2:blue"]
        assert main(["certify", "report_models:exact", *given, *threats, "--out", str(runs[-1])]) == 0
    rows = figures(runs[0], statistic="average radius", order="0")
    zeroth = mean(credits(runs[0], "radius_zeroth"))
    assert {row["threat"]: float(row["value"]) for row in rows} == pytest.approx(
        {"l2": zeroth, "l2:blue": 4 * zeroth}, rel=1e-4
    )
    first, second = next(iter(markdown_tables(report(*runs)).values()))[:2]
    assert first["σ"] == second["σ"] == "0.1 to 0.4"
    assert first["deviations' checksum"] != second["deviations' checksum"]


def test_members_show_their_own_noise_and_their_mixture_its_regime_by_sets(mixed, report, figures):
    rows = next(
        iter(markdown_tables(report(mixed, "--classifiers", "member0", "member1", "mixture")).values())
    )
    assert [(row["σ"], row["noise"]) for row in rows] == [
        ("0.2", "gaussian"),
        ("0.5", "uniform"),
        ("0.2 / 0.5", "gaussian / uniform"),
    ]
    text, stored = report(mixed, "--all"), [row["regime"] for row in rows_of(mixed / "regimes.csv")]
    assert "Regimes by sets" in text and "unanimous" not in text and "fixed member" not in text
    for regime in ("inconclusive", "incomparable", "reduction"):
        (row,) = figures(mixed, statistic=regime)
        assert float(row["value"]) == pytest.approx(stored.count(regime) / 12, abs=1e-6)
    assert set(drawn(mixed)) == {"accuracy", "probability", "classifiers"}


def test_a_forecast_gives_a_mixture_of_noises_no_order_zero(mixed, capsys):
    capsys.readouterr()
    assert main(["solve", str(mixed), "--what-if", "2000"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[4:]]
    found = {(row[0], row[1]): float(row[-1].strip("~")) for row in rows}
    assert ("mixture", "zeroth") not in found and ("member1", "zeroth") in found
    assert found["mixture", "l1"] == pytest.approx(mean(credits(mixed, "radius_l1", "mixture")), abs=1e-4)


def exact_radii(figures, run, *flags):
    """For each threat, the columns that are not marked as bounds."""
    found = {}
    for row in figures(run, *flags, statistic=ACCURACY, bound=""):
        found.setdefault(row["threat"], []).append(float(row["radius"]))
    return found


def test_each_threat_is_exact_at_its_own_targets_only(make_run, figures):
    run = make_run("threats-early", "--radii", "0.2", "l1=0.4", "linf=0.01", "--tolerance", "1", "l1=1")
    assert exact_radii(figures, run) == {"l2": [0.2], "l1": [0.4], "linf": [0.01]}
    panels = drawn(run)["accuracy"].axes
    dots = [[line.get_xdata().tolist() for line in axes.lines if line.get_marker() == "o"] for axes in panels]
    assert dots == [[[0.2]], [[0.4]], [[0.01]]]


def test_the_verdict_is_for_a_threat_that_has_a_target(make_run, report):
    run = make_run("l1-early", "--radii", "l1=0.25", "--limit", "4", models=("exact", "noisy"))
    assert "in l1 accuracy (%) at 0.25" in report(run)


def test_at_order_zero_a_target_decides_the_threats_that_keep_step_with_it(make_run, figures):
    run = make_run("zeroth-early", "--radii", "l1=0.25", "--order", "0")
    assert exact_radii(figures, run) == {"l2": [0.25], "l1": [0.25], "linf": [0.036]}  # 0.25 / √48
    flags = ["--noise", "split", "--threats", "l1", "l1:red", "linf", "--radii", "0.24", "--one-sided"]
    assert exact_radii(figures, make_run("split-early", *flags)) == {"l1": [0.24], "linf": [0.005]}


def test_a_classifier_whose_inputs_all_ran_to_n_is_no_lower_bound(make_run, figures):
    flags = ["--radii", "0.37", "--limit", "1", "--threats", "l2", "--one-sided"]
    run = make_run("some-early", *flags, models=("exact", "noisy", "backwards"))
    ran_to_n = {row["classifier"]: row["samples"] == "2000" for row in rows_of(run / "certificates.csv")}
    assert set(ran_to_n.values()) == {True, False}
    bounds = {row["classifier"]: row["bound"] for row in figures(run, statistic="average radius")}
    assert bounds == {name: "" if whole else "lower" for name, whole in ran_to_n.items()}
