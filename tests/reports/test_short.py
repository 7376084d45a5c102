import re
import shutil
import subprocess
from statistics import mean

import pytest

from certens.reports.short import About, short_table
from certens.runs import tables
from certens.runs.store import Run
from tests.reports.parsing import markdown_tables, rows_of

ODD_NAMES = ["a_b&c%", "$x^{", r"\input{y}#~"]


def first_table(text):
    return next(iter(markdown_tables(text).values()))


def test_three_members_at_three_sigmas_take_under_forty_lines_with_the_best_in_bold(sweep, report):
    assert len(report(sweep).splitlines()) < 40
    rows = first_table(report(sweep, "--threats", "l2", "--radii", 0, 0.35))
    assert [(row["σ"], row["classifier"]) for row in rows] == [(s, "logits") for s in ("0.12", "0.25", "0.5")]
    stored = [rows_of(sweep / f"sigma-{row['σ']}/certificates.csv", classifier="logits") for row in rows]
    radii = [[float(row["radius_l2"]) * int(row["correct"]) for row in own] for own in stored]
    expected = {
        "r = 0.35": [100 * mean(radius >= 0.35 for radius in own) for own in radii],
        "ACR": [mean(own) for own in radii],
    }
    for column, values in expected.items():
        shown = [float(row[column].strip("*")) for row in rows]
        assert shown == pytest.approx(values, abs=1e-4 if column == "ACR" else 0.05)
        assert [row[column].startswith("**") for row in rows] == [value == max(values) for value in values]


def test_a_run_at_a_larger_alpha_is_shown_as_such_and_never_wins(make_run, report, figures):
    flags = ["--order", "0", "--threats", "l2"]
    strict, loose = make_run("strict", *flags), make_run("loose", *flags, "--alpha", "0.2")
    small = make_run("small", *flags, "--n", "100", "--precision", "float64")
    text = report(strict, loose, small)
    rows = first_table(text)
    assert [(row["α"], row["n"], row["precision"]) for row in rows] == [
        ("0.001", "2,000", "float32"),
        ("0.2", "2,000", "float32"),
        ("0.001", "100", "float64"),
    ]
    assert float(rows[1]["ACR"]) > float(rows[0]["ACR"].strip("*"))
    assert [row["ACR"].startswith("**") for row in rows] == [True, False, False]
    best = [row for row in figures(strict, loose, small) if row["source"].startswith("best")]
    assert {(row["source"], row["alpha"]) for row in best} == {("best of 2", "0.001")}
    assert "loose" not in {row["best"] for row in best}
    assert "α = 0.2, n = 2,000" in report(loose)
    assert "neither is the better" in report(loose, "--baseline", strict)


def test_a_log_competes_with_a_run_only_once_its_alpha_is_given(ensemble, report, tmp_path):
    log = tmp_path / "log"
    log.write_text("idx,radius,correct\n" + "".join(f"{i},2,1\n" for i in range(12)))
    assert [row["α"] for row in first_table(report(ensemble, log, "--threats", "l2"))] == ["0.001", "?"]
    assert "**" not in report(ensemble, log)
    assert "**2.0000**" in report(ensemble, log, "--log-alpha", 0.001)
    assert "**" not in report(ensemble, log, "--log-alpha", 0.01)


def test_flags_choose_rows_and_members_go_by_either_name(ensemble, report):
    flags = ["--member-names", "a", "b", "c", "--classifiers", "mixture", "member0", "c"]
    tables = markdown_tables(report(ensemble, *flags, "--threats", "l2:red"))
    accuracy, helped = tables.values()
    assert [(row["classifier"], row["threat"]) for row in accuracy] == [
        (name, "l2:red") for name in ("mixture", "a", "c")
    ]
    assert list(helped[0])[-3:] == ["less a", "less b", "less c"]
    everything = report(ensemble, "--all")
    assert len({row["classifier"] for row in first_table(everything)}) == 7
    assert "between the members" in everything and "inconclusive" not in everything


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--classifiers member3", "member2, logits"),
        ("--threats l1", "l2, linf, l2:red"),
        ("--member-names a b", "one name for each"),
        ("--member-names a a b", "a name of its own"),
        ("--member-names a logits b", "a name of its own"),
        ("--baseline nothing", "none of ensemble, member0"),
        ("--baseline ensemble", "Nothing can be compared"),
        ("--log-alpha 0.1", "every source here is a run"),
    ],
)
def test_a_choice_that_the_sources_do_not_offer_is_refused(ensemble, refusal, flags, cause):
    assert cause in refusal("report", ensemble, *flags.split())


def test_the_table_by_class_counts_each_labels_rows(ensemble, figures):
    found = figures(ensemble, "--by-class", "--radii", 0.25, "--classifiers", "member1", "--threats", "l2")
    found = [row for row in found if row["class"] and row["radius"]]
    assert [row["class"] for row in found] == ["0", "1"]
    for row in found:
        own = rows_of(ensemble / "certificates.csv", classifier="member1", label=row["class"])
        share = mean(each["correct"] == "1" and float(each["radius_l2"]) >= 0.25 for each in own)
        assert (int(row["inputs"]), float(row["value"])) == (len(own), pytest.approx(share, abs=1e-6))


def test_tables_that_are_not_stored_give_the_tables_of_the_report(ensemble, report):
    run = Run.open(ensemble)
    about = About(run.spec.method, "float32")
    assert markdown_tables(short_table(tables.tabulate(run), about)) == markdown_tables(report(ensemble))


def test_every_latex_table_has_a_label_of_its_own(sweep, report):
    text = report(sweep, "--format", "latex", "--all", "--by-class", "--baseline", "mixture")
    labels = re.findall(r"\\label\{(tab:[a-z0-9-]+)\}", text)
    assert len(set(labels)) == text.count(r"\begin{table}") > 5
    short = report(sweep, "--format", "latex")
    assert r"\label{tab:certified-accuracy}" in short and r"\textbf{" in short and (text + short).isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX, with booktabs and adjustbox")
@pytest.mark.parametrize("flags", [[], ["--all", "--by-class", "--baseline", "mixture"]])
def test_the_latex_compiles(sweep, report, tmp_path, flags):
    body = report(sweep, "--format", "latex", "--member-names", *ODD_NAMES, *flags)
    (tmp_path / "paper.tex").write_text(
        "\\documentclass{article}\\usepackage{booktabs,adjustbox}\\begin{document}\n"
        f"{body}\\end{{document}}\n"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]
