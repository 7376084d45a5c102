import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import certens
from certens.models import fingerprint, read_checkpoint
from certens.training import processes


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("two-ranks"), Path(__file__).with_name("two_ranks.py")
    environment = {"PYTHONPATH": str(script.parents[2]), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, script], cwd=folder, env=os.environ | environment, check=True)
    return folder


@pytest.fixture
def scene(played, monkeypatch):
    """Both exit codes and both outputs."""
    monkeypatch.chdir(played)
    codes = json.loads(Path("codes.json").read_text())
    return lambda name: (codes[name], [Path(f"{name}-{r}.txt").read_text(encoding="utf-8") for r in (0, 1)])


def test_two_processes_are_killed_and_resume_to_the_weights_of_an_unbroken_training(scene):
    codes, (first, _) = scene("killed")
    assert codes == [-signal.SIGKILL] * 2
    assert first.splitlines()[-1].split()[:2] == ["0", "1"]
    assert scene("resumed")[0] == scene("unbroken")[0] == [0, 0]
    for name in ("member-0.pth.tar", "best-0.pth.tar"):
        assert fingerprint(certens.load_model(f"killed/{name}")) == fingerprint(
            certens.load_model(f"unbroken/{name}")
        )
    assert Path("killed/curve.csv").read_text() == Path("unbroken/curve.csv").read_text()


def test_the_ranks_share_each_batch_and_one_model_and_only_the_first_speaks(scene):
    _, (said, silence) = scene("unbroken")
    assert "2 processes" in said and silence == ""
    first, second = (json.loads(Path(f"steps-{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == len(second) == 3 * 48 // 16
    assert len({image for step in first[:3] + second[:3] for image in step["images"]}) == 48
    assert all(
        a["noise"] != b["noise"] and a["weights"] == b["weights"] for a, b in zip(first, second, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("diverged", "epoch 2: the loss was nan at step 2 of 3"),
        ("full", "No space left"),
        ("uneven", "multiple of 2"),
        ("unlike", "epochs=2 and not 3"),
    ],
)
def test_trouble_on_one_rank_stops_both_with_its_cause(name, message, scene):
    codes, outputs = scene(name)
    assert codes == [2, 2]
    assert all(message in output and "Traceback" not in output for output in outputs)
    assert read_checkpoint("diverged/member-0.pth.tar")["epoch"] == 1


def test_under_ddp_every_loss_gives_the_mean_of_the_ranks_own_gradients(scene):
    assert scene("loop")[0] == [0, 0]
    first, second = (torch.load(f"gradients-{rank}.pt") for rank in (0, 1))
    assert len(first) == 25
    for (name, wrapper), found in first.items():
        if wrapper != "none":
            torch.testing.assert_close(found, (first[name, "none"] + second[name, "none"]) / 2)
            assert torch.equal(found, second[name, wrapper]) and not found.allclose(first[name, "none"])


def test_each_process_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert processes._own_gpu(None, 1) == processes._own_gpu("cuda", 1) == torch.device("cuda", 1)
    for asked, rank, message in (("cuda:0", 1, "Every process"), (None, 2, "sees 2")):
        with pytest.raises(certens.InputError, match=message):
            processes._own_gpu(asked, rank)
