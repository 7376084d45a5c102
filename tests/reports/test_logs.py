import csv
import io
import re
from itertools import accumulate

import pytest
from scipy import stats

from certens.reports.logs import read_log
from tests.reports.parsing import markdown_tables, rows_of

ACCURACY = "certified accuracy"
LOG = (
    "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"
    "0\t3\t3\t0.5\t1\t0:00:13.736080\n"
    "1000\t7\t-1\t0.0\t0\t15.4\n"
    "2000\t4\t2\t0.9\t0\t15.4\n"
    "3000\t1\t1\t7.5e-02\t1\t15.4\n"
    "4000\t5\t5\t1.25\t1\t15.4\n"
)
COHEN = {
    "0.12": [0.59, 0, 0, 0, 0, 0],
    "0.25": [0.60, 0.43, 0.27, 0, 0, 0],
    "0.50": [0.55, 0.41, 0.32, 0.23, 0.15, 0.09],
    "1.00": [0.39, 0.34, 0.28, 0.22, 0.17, 0.14],
}


def quoted(text):
    return re.sub(r"[^\t\n]+", r'"\g<0>"', text)


def running_total(text):
    header, *rows = (line.split("\t") for line in text.splitlines())
    for row, total in zip(rows, accumulate(int(row[4]) for row in rows), strict=True):
        row[4] = str(total)
    return "".join("\t".join(row) + "\n" for row in (header, *rows))


SAVED = {
    "running total": lambda text: running_total(text).encode(),
    "labels in brackets": lambda text: re.sub(r"(?m)^(\d+)\t(\d+)\t", r"\1\t[\2]\t", text).encode(),
    "padded tabs": lambda text: text.replace("\t", " \t ").encode(),
    "as written": str.encode,
    "csv with a mark": lambda text: text.replace("\t", ",").replace("\n", "\r\n").encode("utf-8-sig"),
    "german": lambda text: ("sep=;\nGröße\n" + text.replace("\t", ";").replace(".", ",")).encode("cp1252"),
    "quoted decimal commas": lambda text: quoted(text).replace(".", ",").replace("\t", ",").encode(),
    "unicode text": lambda text: text.encode("utf-16"),
    "old mac, blank rows": lambda text: text.replace("\n", "\t\r\t\t\t\r").upper().encode(),
    "aligned": lambda text: text.replace("\t", "   ").encode(),
    "truth values": lambda text: re.sub(r"\t1(\t[^\t\n]+\n)", r"\tTRUE\1", text).encode(),
    "thousands": lambda text: re.sub(r"(?m)^(\d)(\d{3})\t", r"\1.\2\t", text).encode(),
    "another column": lambda text: re.sub(r"(?m)^(\w+)\t", r"\1\tx\t", text).encode(),
}


@pytest.fixture
def write(tmp_path):
    def run(content=LOG, name="log.tsv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return run


@pytest.mark.parametrize("saved", SAVED)
def test_the_published_logs_give_the_table_of_cohen_et_al(shared, write, figures, saved):
    texts = {sigma: (shared / "logs" / f"cohen-cifar10-sigma-{sigma}.tsv").read_text() for sigma in COHEN}
    logs = [write(SAVED[saved](text), sigma) for sigma, text in texts.items()]
    rows = figures(*logs, "--radii", 0.25, 0.5, 0.75, 1, 1.25, 1.5, statistic=ACCURACY)
    best = {"best of 4": [max(column) for column in zip(*COHEN.values(), strict=True)]}
    for name, expected in (COHEN | best).items():
        assert [round(float(row["value"]), 2) for row in rows if row["source"] == name] == expected


@pytest.mark.parametrize("saved", SAVED)
def test_abstentions_and_wrong_rows_stay_in_the_denominator(write, figures, saved):
    rows = figures(write(), write(SAVED[saved](LOG), "saved"), "--radii", 0, 0.5, 0.6, source="saved")
    assert [float(row["value"]) for row in rows] == [3 / 5, 2 / 5, 1 / 5, 0.365, 1 / 5]
    assert rows[0]["inputs"] == "5"  # no letter: it has the same inputs as the original


def test_the_intervals_are_those_of_clopper_pearson_and_student(write, figures, report):
    accuracy, average, _ = figures(write(), "--radii", 0.5, "--confidence", 0.9)
    exact = stats.binomtest(2, 5).proportion_ci(0.9)
    student = stats.ttest_1samp([0.5, 0, 0, 0.075, 1.25], 0).confidence_interval(0.9)
    assert [float(accuracy["low"]), float(accuracy["high"])] == pytest.approx(exact, abs=1e-6)
    assert [float(average["low"]), float(average["high"])] == pytest.approx([0, student.high], abs=1e-6)
    assert "40.0 ±41.1" in report(write(), "--radii", 0.5, "--confidence", 0.9)
    assert "±" not in report(write(), "--confidence", 0)


def test_the_average_radius_is_rounded_down(write, report):
    assert "0.9999 " in report(write("radius,correct\n0.999999,1\n"))


def test_an_appended_run_may_order_its_columns_otherwise(write, figures, report):
    log = write(LOG + "idx\tcorrect\tradius\tpredict\tlabel\n0\t1\t2\t3\t3\n")
    assert float(figures(log, "--radii", 1)[0]["value"]) == pytest.approx(2 / 6, abs=1e-6)
    assert "repeat an idx" in report(log)


@pytest.mark.parametrize(
    ("content", "correct"),
    [
        (2 * running_total(LOG), [1, 0, 0, 1, 1] * 2),
        (running_total(LOG.rsplit("3000", 1)[0]), [1, 0, 0]),
        ("radius,correct\n1,0\n1,1\n1,1\n1,2\nradius,correct\n1,1\n", [0, 1, 0, 1, 1]),
        ("radius,correct\n1,0\n1,1\n1,1\n", [0, 1, 1]),
    ],
    ids=["appended", "never past 1", "without labels", "no total"],
)
def test_a_running_total_gives_each_row_its_own_truth(write, content, correct):
    assert read_log(write(content)).columns["correct"].tolist() == correct


def test_a_column_linf_radius_names_its_threat(write):
    log = read_log(write(LOG.replace("radius", "linf_radius")))
    assert (log.threat, log.columns["radius"].tolist()) == ("linf", [0.5, 0, 0.9, 0.075, 1.25])


def test_a_log_of_linf_radii_is_reported_in_its_own_units_and_competes_with_no_l2(write, report, figures):
    linf = write("idx,linf_radius,correct\n0,0.004,1\n1,0.012,1\n2,0.03,0\n3,0.008,1\n", "cube")
    found = figures(linf, "--radii", 0.005, 0.01)
    assert {row["threat"] for row in found} == {"linf"}
    assert [float(row["value"]) for row in found[:3]] == [2 / 4, 1 / 4, 0.006]

    text = report(linf, write(), "--radii", 0.5)
    (l2,), (cube,) = markdown_tables(text).values()
    assert "against linf" in text and "**" not in text
    assert (l2["r = 0.5"], cube["r = 0.0025"], cube["r = 0.01"]) == ("40.0", "75.0", "25.0")
    assert figures(linf, write(), "--linf-radii", 0.008, source="cube")[0]["value"] == "0.5"


def test_a_log_of_linf_radii_shares_the_table_of_a_run_on_the_same_data(ensemble, write, report):
    rows = rows_of(ensemble / "certificates.csv", classifier="logits")
    lines = [f"{row['idx']},{row['radius_linf']},{row['correct']}\n" for row in rows]
    log = write("idx,linf_radius,correct\n" + "".join(lines))
    tables = markdown_tables(report(ensemble, "--baseline", log))
    ours, theirs = tables["Certified accuracy against linf on 12 inputs (%)"]
    assert [ours[key] for key in ours if key.startswith("r =")] == [theirs[k] for k in ours if "r =" in k]
    assert ours["ACR"] == theirs["ACR"] and "Gain over the baseline" not in tables
    assert tables["Gain over the baseline against linf"][0]["ACR"] == "0.00000 ±0.00000"


def test_a_torn_last_line_is_left_out_and_named(write, figures, report):
    log = write(LOG + "5000\t2\t2\t0.")
    assert figures(log)[0]["inputs"] == "5"
    assert "last line, 7, is cut short" in report(log)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LOG.replace("1.25", "Jan 25"), "line 6 has radius = 'Jan 25'"),
        (LOG.replace("1.25", "nan"), "line 6"),
        (LOG.replace("1.25", ""), "line 6"),
        (LOG.replace("1.25", "1,250"), "decimal points"),
        (LOG.replace("0.5", "378"), "lost its decimal point"),
        (LOG.replace("0.5", "-0.5"), "line 2"),
        (LOG.replace("\t", ",").replace("0.5", "0,5"), "line 2 has 7 cells"),
        (LOG.replace("7\t-1", "-1"), "line 3"),
        (LOG.replace("0.0\t0", "0.0\t1"), "predict = '-1'"),
        (LOG + "mean\t\t\t0.5\t0.6\t\n", "line 7"),
        (LOG.replace("time", "radius"), "twice"),
        (LOG.splitlines()[0], "no row"),
        (LOG.replace("1.25\t1", "1.25\t2"), "line 6 has correct = '2'"),
        (b"PK\x03\x04\xff\x00", "save it as CSV"),
    ],
    ids=range(14),
)
def test_a_log_that_cannot_be_trusted_is_refused_with_the_cause(write, refusal, content, cause):
    assert cause in refusal("report", write(content))


@pytest.mark.parametrize(
    "flags", ["--radii nan", "--radii=-1", "--format html", "--confidence 95", "--names a b", "missing.tsv"]
)
def test_a_mistaken_flag_is_refused(write, refusal, flags):
    assert refusal("report", write(), *flags.split())


def test_logs_of_other_inputs_are_marked_and_other_data_sets_have_no_common_best(write, figures, report):
    whole, part = write(), write(LOG.rsplit("4000", 1)[0], "part")
    foreign = write(LOG.replace("0\t3\t3", "0\t8\t8"), "foreign")
    inputs = {row["source"]: row["inputs"] for row in figures(whole, part, foreign)}
    assert inputs == {"log": "5 (A)", "part": "4 (B)", "foreign": "5 (C)", "best of 2": "different"}
    assert "different inputs" in report(whole, part)
    assert "different inputs" not in report(whole, write(name="copy"))


def test_logs_of_one_name_are_told_apart_by_their_folders(write, figures):
    rows = figures(write(name="a/sigma_0.25"), write(name="b/sigma_0.25"), statistic="abstained")
    assert [row["source"] for row in rows] == ["a/sigma_0.25", "b/sigma_0.25"]


def test_names_stay_text_in_every_format(write, report, tmp_path):
    log = write(name="=a|b_c&$\\x{$%<i>;@d\n.tsv")
    assert r"| =a\|b_c\&\$\\x{\$%\<i\>;@d? |" in report(log)
    escaped = r"=a\textbar{}b\_c\&\$\textbackslash{}x\{\$\%\textless{}i\textgreater{};@d? &"
    assert escaped in report(log, "--format", "latex")
    text = report(log, "--format", "csv", "--out", tmp_path / "out")  # as mathtext, the name would raise
    assert list(csv.reader(io.StringIO(text)))[1][0] == "'=a|b_c&$\\x{$%<i>;'@d?"
    assert (tmp_path / "out" / "report.csv").read_text() == text


def test_a_log_with_nothing_certified_is_reported_and_drawn(write, figures, tmp_path):
    rows = figures(write("predict,radius,correct\n-1,0,0\n"), "--out", tmp_path / "out")
    assert [float(row["value"]) for row in rows] == [0, 0, 1]
