import shutil
from pathlib import Path

import pytest

from certens.reports import plots
from tests.runs.tiny import assert_same_tables, certify, command, contents, refusal, stored
from tests.runs.tiny import study as study

pytestmark = pytest.mark.usefixtures("study")
SMALL = "--limit 2 --order 0 --threats l2"
EACH_ITS_OWN = "certify tiny_models:linear@noise_{sigma}.pt --data data.npz --n 400 --seed 0 --device cpu"


@pytest.fixture(autouse=True)
def quick_envelope(monkeypatch):
    monkeypatch.setattr(plots, "envelope_files", lambda sources: {"envelope.png": b"%d" % len(sources)})


def test_a_sweep_is_a_run_for_each_sigma_with_one_table_and_its_envelope(capsys):
    assert certify(f"{SMALL} --sigma 0.5 0.25 --member-names wide narrow") == 0
    out = capsys.readouterr().out
    assert out.index("| 0.25 | logits") < out.index("| 0.5  | logits") and "less narrow" in out
    assert command("report run") == 0 and capsys.readouterr().out == out
    assert Path("run/envelope.png").read_text() == "2"
    certify(f"{SMALL} --sigma 0.5", "alone")
    assert_same_tables("run/sigma-0.5", "alone")
    capsys.readouterr()
    assert command("verify run") == command("status run") == 0
    out = capsys.readouterr().out
    assert out.count("of 2 inputs are proved") == out.count("2 of 2 inputs") == 2
    for text in ("weights run", "solve run --what-if 1000"):
        assert "such as run/sigma-0.25" in refusal(capsys, command(text))


def test_a_sweep_resumes_under_another_spelling_and_a_single_sigma_joins_it():
    certify(f"{SMALL} --sigma 0.25 0.50")
    before = contents("run/sigma-0.50")
    assert certify(f"{SMALL} --sigma .5 0.25") == certify(f"{SMALL} --sigma 1") == 0
    assert sorted(path.name for path in Path("run").glob("sigma*")) == ["sigma-0.25", "sigma-0.50", "sigma-1"]
    assert contents("run/sigma-0.50") == before and Path("run/envelope.png").read_text() == "3"


def test_each_sigma_may_have_its_own_checkpoint_and_a_missing_one_is_found_first(capsys):
    shutil.copy("a.pt", "noise_0.25.pt")
    text = f"{EACH_ITS_OWN} {SMALL} --out run --sigma 0.25 0.50"
    assert "noise_0.50.pt" in refusal(capsys, command(text)) and not Path("run").exists()
    shutil.copy("b.pt", "noise_0.50.pt")
    assert (
        command(text)
        == command(f"{EACH_ITS_OWN.replace('noise_{sigma}', 'b')} {SMALL} --out b --sigma 0.5")
        == 0
    )
    assert [each["counts"] for each in stored("run/sigma-0.50")] == [each["counts"] for each in stored("b")]


def test_shards_share_a_sweep_and_the_last_prints_the_table(capsys):
    Path("sweep.yaml").write_text("sigma: [0.25, 0.5]")
    text = f"certify tiny_models:linear@a.pt --data data.npz --n 400 --out run --config sweep.yaml {SMALL}"
    assert command(f"{text} --shard 0/2") == 0 and not capsys.readouterr().out
    assert command(f"{text} --shard 1/2") == 0 and capsys.readouterr().out.count("| member0 ") == 2


def test_a_run_without_a_finished_input_is_left_out_and_named(capsys):
    certify(f"{SMALL} --sigma 0.25 0.5")
    shutil.rmtree("run/sigma-0.5/tallies")
    capsys.readouterr()
    assert command("report run") == 0 and "no input finished yet: sigma-0.5." in capsys.readouterr().out


def test_a_picture_of_the_users_is_left_alone(capsys):
    Path("run").mkdir()
    Path("run/envelope.png").write_text("mine")
    assert certify(f"{SMALL} --sigma 0.25 0.5") == 0
    assert "not drawn" in capsys.readouterr().err and Path("run/envelope.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--sigma 0.5 0.50", "twice"),
        ("--sigma 0.5 0", "positive"),
        ("--sigma 0.5 a.pt", "before the flags"),
        ("--member-names one", "one name for each"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(capsys, flags, named):
    assert named in refusal(capsys, certify(flags)) and not Path("run").exists()


def test_a_run_does_not_become_a_sweep(capsys):
    certify(SMALL)
    capsys.readouterr()
    assert "holds a single run" in refusal(capsys, certify(f"{SMALL} --sigma 0.25 0.5"))
