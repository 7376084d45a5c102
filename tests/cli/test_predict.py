from pathlib import Path

import numpy as np
import pytest

import certens
from certens.runs import predictions
from tests.runs.tiny import MEMBERS, SOURCES, command, refusal, table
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


def test_finished_answers_are_never_overwritten(capsys):
    command(f"{PREDICT} --limit 2")
    before, _ = Path("answers/all.csv").read_text(), capsys.readouterr()
    assert "already has rows" in refusal(capsys, command(PREDICT))
    assert Path("answers/all.csv").read_text() == before


def test_an_interrupted_command_leaves_no_short_file_and_can_be_repeated(monkeypatch):
    def interrupted(*_, **__):
        yield 0, 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(predictions, "predictions", interrupted)
        assert command(PREDICT) == 130
    assert not Path("answers/all.csv").exists() and len(table("answers", "all.csv.partial")) == 1
    assert command(PREDICT) == 0 and len(table("answers", "all.csv")) == 40


@pytest.mark.parametrize(("flags", "named"), [("--n 5", "smallest n"), ("--out .", "is a folder")])
def test_bad_input_is_refused(capsys, flags, named):
    assert named in refusal(capsys, command(f"{PREDICT} {flags}"))
