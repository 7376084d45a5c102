"""The programs of docs/training.md, as they are printed there."""

import re
from pathlib import Path

import pytest
import torch

import certens

PAGE = Path(__file__).parents[2] / "docs/training.md"
PLAIN, LIGHTNING = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """Those that the plain loop leaves."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    found = {"__name__": "__main__"}
    exec(PLAIN, found)
    return found


def score(model, names):
    return certens.Monitor(model, names["validation"], sigma=0.1)()["certified/score"]


def test_the_plain_loop_keeps_the_weights_of_its_best_call(names):
    names["model"].load_state_dict(names["best"])
    again = names["monitor"]()
    assert again["certified/gain"] == again["certified/gain_standard_error"] == 0
    assert again["certified/accuracy_at_0"] > 0.8


@pytest.mark.filterwarnings("ignore:::lightning")  # its advice on workers, and its own deprecations
def test_lightning_keeps_the_epoch_that_the_monitor_calls_best_and_resumes_from_it(names):
    lightning = pytest.importorskip("lightning")
    exec(LIGHTNING, names)
    keeper = names["keeper"]
    saved, kept = (
        torch.load(keeper.best_model_path),
        names["Smoothed"].load_from_checkpoint(keeper.best_model_path),
    )
    assert score(kept.model, names) == pytest.approx(keeper.best_model_score.item())
    assert keeper.best_model_score > 0.5
    assert saved["monitor"]["best_call"] == saved["epoch"] + 1

    resumed, trainer = (
        names["Smoothed"](),
        lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False),
    )
    trainer.fit(resumed, names["training"], ckpt_path=keeper.best_model_path)
    assert resumed.monitor.state_dict()["calls"] == 4
