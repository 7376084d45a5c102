from pathlib import Path

import numpy as np
import pytest

import certens
from certens.runs.attempt import Attempt
from tests.runs.tiny import MEMBERS, SOURCES, command, contents, refusal, stored, table
from tests.runs.tiny import study as study

pytestmark = pytest.mark.usefixtures("study")
PREDICT = f"predict {SOURCES} --seed 3 --out answers/all.csv"


def test_the_command_gives_the_answers_of_the_function(capsys):
    assert command(f"{PREDICT} --n 30") == 0
    members, data = [certens.load_model(name) for name in MEMBERS.split()], np.load("data.npz")
    answers = certens.predict(members, data["images"], 0.25, n=30, seed=3, device="cpu").numpy()
    correct = answers == data["labels"]
    assert correct.any() and (answers == -1).any()
    rows = [list(map(int, row.values())) for row in table("answers", "all.csv")]
    assert rows == np.column_stack([range(40), data["labels"], answers, correct]).tolist()
    assert f"{correct.mean():.1%} correct" in capsys.readouterr().out


def test_a_longer_limit_adds_rows_and_other_settings_change_none(capsys):
    command(f"{PREDICT} --limit 2")
    rows, before, _ = table("answers", "all.csv"), contents("answers"), capsys.readouterr()
    assert "n=400 and not 500" in refusal(capsys, command(f"{PREDICT} --n 500"))
    assert contents("answers") == before
    assert command(f"{PREDICT.replace('--seed 3', '')} --limit 5") == 0
    assert "5 inputs" in capsys.readouterr().out
    assert table("answers", "all.csv")[:2] == rows and len(stored("answers/all.csv.run")) == 5


def test_an_interrupted_command_leaves_no_short_file_and_keeps_what_it_saved(monkeypatch):
    save = Attempt._save

    def interrupted(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Attempt, "_save", interrupted)
        assert command(f"{PREDICT} --batch-size 64") == 130
    saved = stored("answers/all.csv.run")
    assert not Path("answers/all.csv").exists() and 0 < len(saved) < 40
    assert command(PREDICT) == 0 and len(table("answers", "all.csv")) == 40
    assert stored("answers/all.csv.run")[: len(saved)] == saved and len(stored("answers/all.csv.run")) == 40


@pytest.mark.parametrize("out", ["mine.json", "data.npz", "link", "edited.csv"])
def test_a_file_that_it_did_not_write_is_left_alone(capsys, out):
    Path("mine.json").write_text("{}")
    Path("link").symlink_to("nowhere")
    command(f"{PREDICT} --limit 1 --out edited.csv")
    Path("edited.csv").write_text(Path("edited.csv").read_text() + "my remark")
    before, _ = contents("."), capsys.readouterr()
    assert "not written by certens" in refusal(capsys, command(f"{PREDICT} --out {out}"))
    assert contents(".") == before and Path("link").is_symlink()


@pytest.mark.parametrize(("flags", "named"), [("--n 5", "smallest n"), ("--out .", "is a folder")])
def test_bad_input_is_refused(capsys, flags, named):
    assert named in refusal(capsys, command(f"{PREDICT} {flags}"))
