import csv
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import certens
from certens.certification.job import Job
from certens.cli.flags import parse
from certens.runs.settings import RunSettings
from tests.runs.faults import faulty as faulty

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "scripts" / "certify.py"
HEADER = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"


@pytest.fixture
def script(lab, tmp_path):
    def run(*flags, data=lab / "data.npz"):
        arguments = [data, "report_models:exact", 0.25, tmp_path / "log", "--N", 1000, "--seed", 0, *flags]
        return runpy.run_path(str(SCRIPT))["main"](list(map(str, arguments)))

    return run


def rows_of(log):
    return list(csv.DictReader(log.read_text().splitlines(), delimiter="\t"))


def test_the_log_has_cohens_radii_rounded_down(script, lab, tmp_path):
    from report_models import exact

    assert script("--batch", 77, "--alpha", 0.01, "--N0", 50) == 0
    data, rows = np.load(lab / "data.npz"), rows_of(tmp_path / "log")
    assert (tmp_path / "log").read_text().startswith(HEADER)
    assert [int(row["idx"]) for row in rows] == list(range(12))
    counts = certens.certify(exact(), data["images"], sigma=0.25, n=1000, seed=0, order=0).counts
    for row, top, distance in zip(rows, counts.numpy().max(1), data["distances"], strict=True):
        cohen = max(0.25 * stats.norm.ppf(stats.beta.ppf(0.01, top, 1001 - top)), 0)
        assert cohen - 2e-8 <= float(row["radius"]) <= min(cohen, abs(distance))
    assert [rows[2][key] for key in ("predict", "correct")] == ["-1", "0"]
    assert [rows[9][key] for key in ("label", "predict", "correct")] == ["0", "1", "0"]


@pytest.mark.parametrize(("skip", "most", "indices"), [(3, 9, "036"), (3, 10, "0369"), (4, -1, "048")])
def test_max_is_an_exclusive_index(script, tmp_path, skip, most, indices):
    assert script("--skip", skip, "--max", most) == 0
    assert [row["idx"] for row in rows_of(tmp_path / "log")] == list(indices)


@pytest.mark.parametrize(
    "content",
    [HEADER + "0\t1\t1\t0.5\t1\t3\n", "0\t1\t1\t0.5\t1\t3", "\n" * 2000 + "x", "idx\tmine\n"],
    ids=range(4),
)
def test_a_log_with_rows_is_never_overwritten(script, tmp_path, content):
    (tmp_path / "log").write_text(content)
    assert script() == 2
    assert (tmp_path / "log").read_text() == content


def test_a_header_without_rows_is_replaced(script, tmp_path):
    (tmp_path / "log").write_text(HEADER)
    assert script("--max", 1) == 0
    assert len(rows_of(tmp_path / "log")) == 1


def test_each_row_is_on_disk_before_the_next_is_sampled(script, tmp_path, faulty):
    seen = []
    faulty.after_each = lambda: seen.append(len(rows_of(tmp_path / "log")))
    assert script("--max", 3) == 0 and seen == [1, 2, 3]


@pytest.mark.parametrize("has_safer_form", [True, False])
def test_the_rows_of_a_withdrawn_form_do_not_stand(script, tmp_path, faulty, has_safer_form):
    faulty.fails_after, faulty.has_safer_form = 2, has_safer_form
    assert script("--max", 3) == (0 if has_safer_form else 2)
    rows = rows_of(tmp_path / "log")
    assert [row["idx"] for row in rows] == (["0", "1", "2"] if has_safer_form else [])
    assert all(float(row["radius"]) < 1 for row in rows)


def test_of_two_jobs_on_one_log_the_slower_stops(script, tmp_path, monkeypatch, capsys):
    certify = Job.certify

    def overtaken(*arguments, **options):
        monkeypatch.setattr(Job, "certify", certify)
        assert script("--max", 2) == 0
        certify(*arguments, **options)

    monkeypatch.setattr(Job, "certify", overtaken)
    assert script() == 2 and "Another program" in capsys.readouterr().err
    assert [row["idx"] for row in rows_of(tmp_path / "log")] == ["0", "1"]


def test_labels_that_the_model_lacks_are_refused_before_a_log_is_made(script, lab, tmp_path, capsys):
    np.savez(tmp_path / "other.npz", images=np.load(lab / "data.npz")["images"], labels=np.arange(12))
    assert script(data=tmp_path / "other.npz") == 2
    assert "2 classes" in capsys.readouterr().err
    assert not (tmp_path / "log").exists()


def test_a_mistake_ends_the_real_script_with_status_2_and_one_line(tmp_path):
    done = subprocess.run(
        [sys.executable, SCRIPT, "cifar10", "m", "0", "log"], capture_output=True, cwd=tmp_path
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_config_loads_and_runs(config, lab, make_run):
    settings = parse(
        RunSettings, "certify", ["model", "--config", str(config), "--out", "run"], "checkpoints"
    )
    dataset, _, paper = config.stem.partition("-")
    if paper:
        inputs = {"cifar10": 10_000, "imagenet": 50_000}[dataset] // settings.skip
        assert (settings.data, settings.alpha) == (dataset, 0.001)
        assert inputs == (1000 if config.stem == "cifar10-ensemble" else 500)
        first_order = {"cifar10": 200_000, "imagenet": 1_250_000}[dataset]
        assert settings.n == (first_order if paper == "first-order" else 100_000)
    assert (make_run(config.stem, "--config", str(config), "--limit", "1") / "certificates.csv").exists()
