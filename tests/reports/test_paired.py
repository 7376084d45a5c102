import numpy as np
import pytest
from scipy import stats

from tests.reports.parsing import markdown_tables, rows_of

ACR, ACCURACY = "difference in average radius", "difference in certified accuracy"


def credit(run, classifier):
    rows = rows_of(run / "certificates.csv", classifier=classifier)
    return np.array([float(row["radius_l2"]) * int(row["correct"]) for row in rows])


def assert_paired(row, first, second, level=0.95):
    first, second = np.asarray(first, float), np.asarray(second, float)
    expected = [(first - second).mean(), *stats.ttest_rel(first, second).confidence_interval(level)]
    assert [float(row[key]) for key in ("value", "low", "high")] == pytest.approx(expected, abs=2e-6)


def write_log(path, indices, radii, correct, labels=None):
    labels = [0] * len(indices) if labels is None else labels
    rows = zip(indices, labels, radii, correct, strict=True)
    path.write_text("idx,label,radius,correct\n" + "".join("{},{},{},{:d}\n".format(*row) for row in rows))
    return path


def test_an_ensemble_against_each_member_is_scipys_paired_test(ensemble, figures, report):
    found = figures(ensemble, "--radii", 0.25, classifier="logits", threat="l2")
    logits, verdicts = credit(ensemble, "logits"), {}
    for member in ("member0", "member1", "member2"):
        own = credit(ensemble, member)
        accuracy, average = (row for row in found if row["against"] == member)
        assert (accuracy["statistic"], average["statistic"]) == (ACCURACY, ACR)
        assert_paired(average, logits, own)
        test = stats.ttest_rel(logits, own)
        verdicts[member] = np.sign(test.statistic) if test.pvalue < 0.05 else 0
    assert_paired(accuracy, logits >= 0.25, own >= 0.25)
    assert verdicts == {"member0": -1, "member1": 0, "member2": 1}
    assert "is ahead of member2, and behind member0, and not clearly apart from member1" in report(ensemble)
    assert "member2 is behind logits" in report(ensemble, "--classifiers", "member2", "--baseline", "logits")


def test_the_reasons_count_the_rows_of_regimes_csv(ensemble, make_run, report):
    for run in (ensemble, make_run("agreeing", "--sigma", "0.1", "--n", "100", models=("exact", "noisy"))):
        own, text = rows_of(run / "regimes.csv", ensemble="logits"), report(run)
        unanimous = np.mean([float(row["best_member_gap"]) == 1 for row in own])
        same_two = np.mean([row["agreement"] == "same_top_two" for row in own])
        assert (f"unanimous on {unanimous:.0%}" in text) == (unanimous > 0) == (run != ensemble)
        assert f"On {same_two:.0%} the members share" in text


def test_logs_are_paired_by_index_on_the_inputs_that_they_share(figures, report, tmp_path):
    random = np.random.default_rng(0)
    radii, correct = random.uniform(0, 1, (2, 60)).round(3), random.random((2, 60)) < 0.7
    shuffled = random.permutation(np.arange(0, 60, 2))
    ours = write_log(tmp_path / "ours", range(50), radii[0, :50], correct[0, :50].tolist())
    theirs = write_log(tmp_path / "theirs", shuffled, radii[1, shuffled], correct[1, shuffled].tolist())
    shared = (radii * correct)[:, :50:2]
    for named in ([ours, "--baseline", theirs], [theirs, ours, "--baseline", "theirs"]):
        accuracy, average = figures(*named, "--radii", 0.5, "--confidence", 0.9, against="theirs")
        assert (average["source"], average["inputs"]) == ("ours", "25")
        assert_paired(average, *shared, level=0.9)
        assert_paired(accuracy, *(shared >= 0.5), level=0.9)
    assert "ours is not clearly apart from b" in report(
        ours, theirs, "--names", "ours", "b", "--baseline", theirs
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("radius,correct\n1,1\n1,1\n", "no column idx"),
        ("idx,radius,correct\n0,1,1\n0,1,1\n", "repeats an idx"),
        ("idx,radius,correct\n7,1,1\n", "share no idx"),
        ("idx,label,radius,correct\n0,5,1,1\n", "different labels"),
        ("idx,linf_radius,correct\n0,1,1\n", "Nothing can be compared"),
    ],
)
def test_a_baseline_that_cannot_be_paired_is_refused(refusal, tmp_path, content, cause):
    (tmp_path / "theirs").write_text(content)
    ours = write_log(tmp_path / "ours", [0, 1], [1, 1], [True, True])
    assert cause in refusal("report", ours, "--baseline", tmp_path / "theirs")


def test_a_sweep_as_the_baseline_meets_each_run_at_its_own_sigma(sweep, make_run, figures):
    single = make_run("one-member", "--sigma", "0.5", "--order", "0")
    (row,) = figures(single, "--baseline", sweep, source="one-member", statistic=ACR, threat="l2")
    assert row["against"] == "sweep/sigma-0.5, logits"
    assert_paired(row, credit(single, "member0"), credit(sweep / "sigma-0.5", "logits"))


def test_a_run_that_stopped_early_is_judged_at_its_target_and_never_by_its_average(make_run, report):
    run = make_run("early-pair", "--radii", "0.1", "--threats", "l2", models=("exact", "backwards"))
    text = report(run, "--classifiers", "majority")
    assert "The ensemble's accuracy (%) at 0.1 less each member's" in text and "≈" not in text
    rows = markdown_tables(report(run, "--all", "--classifiers", "majority"))["Did ensembling help?"]
    assert markdown_tables(text)["Did ensembling help?"][0]["less member1"] == rows[1]["r = 0.1"]
    for row in rows:
        assert row["ACR"].startswith("≈") and not row["r = 0.1"].startswith("≈")
    assert "in l2 accuracy (%) at 0.1." in text and "in l2 ACR" not in text
    assert "no verdict" in report(run, "--radii", 0.2)
