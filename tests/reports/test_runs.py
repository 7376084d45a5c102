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


def accuracy(rows, column, radius):
    return mean(row["correct"] == "1" and float(row[column]) >= float(radius) for row in rows)


def test_each_accuracy_is_a_count_of_the_rows_of_certificates_csv(ensemble, figures):
    found = figures(ensemble, "--radii", 0, 0.25, statistic=ACCURACY)
    kinds = {("l2", "0"), ("l2", "1"), ("l2:red", "1"), ("linf", "0"), ("linf", "1")}
    assert {(row["threat"], row["order"]) for row in found} == kinds
    assert len(found) == 7 * len(kinds) * 2
    for row in found:
        own, radius = (
            rows_of(ensemble / "certificates.csv", classifier=row["classifier"]),
            float(row["radius"]),
        )
        if row["order"] == "0":
            expected = accuracy(own, "radius_zeroth", radius * (48**0.5 if row["threat"] == "linf" else 1))
        else:
            expected = accuracy(own, f"radius_{row['threat'].replace(':', '_')}", radius)
        assert float(row["value"]) == pytest.approx(expected, abs=1e-6)


def test_linf_is_shown_at_the_radii_that_its_columns_name(ensemble, figures):
    which = {"statistic": ACCURACY, "threat": "linf", "classifier": "member0", "order": "1"}
    (scaled,) = figures(ensemble, "--radii", 0.25, **which)
    (given,) = figures(ensemble, "--linf-radii", 0.0001, **which)
    assert float(scaled["radius"]) == pytest.approx(0.25 / 48**0.5, rel=0.003)
    # Six correct images lie further than 0.25 from the boundary, and ten off it.
    assert [float(scaled["value"]), float(given["value"])] == pytest.approx([6 / 12, 10 / 12], abs=1e-6)


def test_the_study_counts_the_rows_of_regimes_csv(ensemble, figures):
    found = figures(ensemble, threat="")
    for name in ("logits", "softmax", "majority", "mixture"):
        own = rows_of(ensemble / "regimes.csv", ensemble=name)
        right = {row["idx"] for row in rows_of(ensemble / "certificates.csv", classifier=name, correct="1")}
        shown = {row["statistic"]: float(row["value"]) for row in found if row["classifier"] == name}
        expected = {
            "improvement": mean(row["regime"] == "improvement" and row["idx"] in right for row in own),
            "improvement but wrong": mean(
                r["regime"] == "improvement" and r["idx"] not in right for r in own
            ),
            "inconclusive": mean(row["regime"] == "inconclusive" for row in own),
            "reduction": mean(row["regime"] == "reduction" for row in own),
            "confirmed reduction": mean(r["regime"] == "reduction" and r["confirmed"] == "1" for r in own),
            "neither": mean(row["agreement"] == "neither" for row in own),
            "gap": mean(float(row["gap"]) for row in own),
            "best member's gap": mean(float(row["best_member_gap"]) for row in own),
            "worst member's gap": mean(float(row["worst_member_gap"]) for row in own),
        }
        assert {key: shown[key] for key in expected} == pytest.approx(expected, abs=2e-6)


def test_a_killed_run_is_reported_as_far_as_it_got(ensemble, figures, report, tmp_path):
    killed = shutil.copytree(ensemble, tmp_path / "killed", ignore=shutil.ignore_patterns("*.csv"))
    (tallies,) = killed.glob("tallies/*.jsonl")
    tallies.write_bytes(b"".join(tallies.read_bytes().splitlines(keepends=True)[:6])[:-20])
    assert {row["inputs"] for row in figures(killed)} == {"5 of 12"}
    assert "unfinished" in report(killed)
    assert "unfinished" not in report(ensemble)


def test_a_lone_table_gives_the_figures_of_its_run(ensemble, figures, tmp_path):
    lone = shutil.copy(ensemble / "certificates.csv", tmp_path)
    values = [
        [float(row["value"]) for row in figures(source, "--radii", 0.25, threat="l2")]
        for source in (lone, ensemble)
    ]
    assert values[0] == pytest.approx(values[1], abs=2e-6)


def test_a_run_that_stopped_early_is_exact_only_at_its_targets(make_run, figures, capsys, tmp_path):
    run = make_run("early", "--radii", "0.25", "--threats", "l2", "--one-sided")
    assert "≥" in capsys.readouterr().out
    bounds = [(row["radius"], row["bound"]) for row in figures(run, "--out", tmp_path)]
    assert bounds == [("0.25", ""), ("", "lower"), ("", "upper")]
    rows = figures(run, "--radii", 0, 0.25, 0.3, statistic=ACCURACY)
    assert [row["bound"] for row in rows] == ["lower", "", "lower"]
    assert figures(run / "certificates.csv", "--radii", 0, 0.25, 0.3, statistic=ACCURACY) == rows


def test_a_lone_table_is_marked_as_a_bound_even_if_every_input_stopped_at_one_look(
    make_run, figures, tmp_path
):
    run = make_run("one-look", "--radii", "0.1", "--limit", "1")
    lone = shutil.copy(run / "certificates.csv", tmp_path)
    assert {row["bound"] for row in figures(lone) if row["statistic"] != "abstained"} == {"lower"}


def test_certify_ends_with_the_short_table_and_linf_has_its_own_headings(make_run, report, capsys):
    run = make_run("single")
    text = capsys.readouterr().out
    assert text == report(run)
    (l2, l1), (linf,) = markdown_tables(report(run, "--radii", 0, 0.25)).values()
    assert [row["threat"] for row in (l2, l1, linf)] == ["l2", "l1", "linf"]
    # Ten correct images lie off the boundary, and six further than 0.25 from it: 0.036 in ℓ∞.
    assert [l2["r = 0"], l2["r = 0.25"]] == [linf["r = 0"], linf["r = 0.036"]] == ["83.3", "50.0"]


def test_every_plot_is_written_as_png_and_pdf(ensemble, report, tmp_path):
    text = report(ensemble, "--out", tmp_path, "--format", "latex")
    assert (tmp_path / "report.tex").read_text() == text
    assert text.isascii()
    for name in ("accuracy", "classifiers", "probability", "regimes", "gaps", "example"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_report_replaces_only_its_own_files_and_never_a_source(
    ensemble, report, refusal, tmp_path, monkeypatch
):
    monkeypatch.setattr(plots, "plot_files", lambda *_: {"accuracy.png": b"ours"})
    (tmp_path / "accuracy.png").write_text("mine")
    assert "accuracy.png was not written" in refusal("report", ensemble, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    (tmp_path / "accuracy.png").unlink()
    report(ensemble, "--out", tmp_path)
    assert report(ensemble, "--out", tmp_path, "--radii", 0.1) == (tmp_path / "report.md").read_text()
    (tmp_path / "report.md").write_text("edited")
    assert "has changed since" in refusal("report", ensemble, "--out", tmp_path)

    log = tmp_path / "report.csv"
    log.write_text("radius,correct\n0.5,1\n")
    assert "is a source" in refusal("report", log, "--format", "csv", "--out", tmp_path)
    assert log.read_text() == "radius,correct\n0.5,1\n"


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(ensemble, report, tmp_path, monkeypatch):
    shutil.copytree(ensemble, tmp_path / "home" / "run")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(plots, "plot_files", lambda *_: {})
    monkeypatch.chdir(tmp_path)
    assert report("~/run", "--out=~/paper") == (tmp_path / "home/paper/report.md").read_text()


def test_the_plots_show_the_rows_of_the_run(ensemble):
    drawn = dict(plots._figures(read_sources([str(ensemble)], ["_hidden"]), View()))
    own = rows_of(ensemble / "certificates.csv", classifier="logits")
    for line, column in zip(drawn["accuracy"].axes[0].lines, ("radius_l2", "radius_zeroth"), strict=True):
        radii, shares = line.get_data()
        assert shares[:-1] == pytest.approx([100 * accuracy(own, column, r - 1e-9) for r in radii[:-1]])
        assert shares[-1] == 0
    assert drawn["accuracy"].legends[0].get_texts()[0].get_text().startswith("_hidden")
    assert sum(bar.get_height() for bar in drawn["probability"].axes[0].patches) == pytest.approx(100)
    assert sum(len(points.get_offsets()) for points in drawn["regimes"].axes[0].collections) == 12


@pytest.mark.parametrize("flags", [[], ["--radius", "0.25"]])
def test_the_printed_weights_drop_a_harmful_member_and_serve_a_later_run(ensemble, make_run, capsys, flags):
    capsys.readouterr()
    assert main(["weights", str(ensemble), *flags]) == 0
    printed = capsys.readouterr()
    weights = np.array(printed.out.split(), float)
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    assert weights[2] < 0.05
    assert "later run on other inputs" in printed.err
    later = ["--weights", *printed.out.split(), "--limit", "1", "--order", "0"]
    make_run(f"later{len(flags)}", *later, models=("exact", "noisy", "backwards"))


def test_weights_need_several_members(make_run, refusal):
    assert "two or more members" in refusal("weights", make_run("one", "--limit", "1"))
