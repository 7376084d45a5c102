import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from scipy import stats

import certens
from certens.cli import politely
from certens.maths.threats import resolve
from certens.models import CifarResNet
from tests.runs.tiny import MEMBERS, SOURCES, certify, command, refusal, stored, table
from tests.runs.tiny import study as study

pytestmark = pytest.mark.usefixtures("study")


@pytest.fixture
def resnets(study):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for j in range(2):
            state = CifarResNet(depth=8, width=4, classes=3).state_dict()
            content = {"arch": "cifar_resnet8", "state_dict": {f"1.{k}": v for k, v in state.items()}}
            torch.save(content, f"member-{j}.pth.tar")
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=[0, 1, 2])
    return images


def assert_rows_are(result):
    rows = table()
    assert len(rows) == len(result.index) * len(result.classifiers)
    for row in rows:
        own, i = result.classifiers[row["classifier"]], int(row["idx"])
        assert (int(row["predict"]), int(row["samples"])) == (own.prediction[i], own.samples[i])
        for threat, radius in {"zeroth": own.radius_zeroth, **own.radius}.items():
            assert 0 <= radius[i] - float(row[f"radius_{threat.replace(':', '_')}"]) < 1e-8
    for row in table(name="regimes.csv"):
        assert row["regime"] == result.regime[row["ensemble"]][int(row["idx"])]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--threats l2 l1 linf l2:red --keep-gradients", {"threats": ["l2", "l1", "linf", "l2:red"]}),
        ("--radii 0.1 0.2 --weights 0.25 0.75", {"radii": [0.1, 0.2], "weights": [0.25, 0.75]}),
    ],
)
def test_the_command_gives_the_certificates_of_the_function(flags, settings):
    assert certify(f"--limit 6 {flags}", seed=7) == 0
    members, images = [certens.load_model(name) for name in MEMBERS.split()], np.load("data.npz")["images"]
    result = certens.certify(members, images[:6], 0.25, n=400, seed=7, device="cpu", **settings)
    assert result.radius["l2"].max() > 0.1
    assert_rows_are(result)
    loaded = certens.load_run("run")
    assert torch.equal(loaded.counts, result.counts) and torch.equal(loaded.radius["l1"], result.radius["l1"])
    assert loaded.gradient is result.gradient is None or torch.equal(loaded.gradient, result.gradient)


def test_resnet_checkpoints_give_the_certificates_of_the_function(resnets):
    files = ["member-0.pth.tar", "member-1.pth.tar"]
    flags = "--sigma 0.25 --n 100 --seed 1 --normalize cifar10 --device cpu"
    assert command(f"certify {' '.join(files)} --data images.npz --out run {flags}") == 0
    members = [certens.load_model(file, normalize="cifar10") for file in files]
    assert_rows_are(certens.certify(members, resnets, 0.25, n=100, seed=1, device="cpu"))


def test_the_files_have_their_columns_and_the_summary_goes_to_standard_output(capsys):
    certify("--skip 3 --limit 4 --threats l2 l1 linf l2:red")
    out, err = capsys.readouterr()
    assert "Certified accuracy on 4 inputs" in out and "between the members" in out
    assert "samples" in err and "samples" not in out
    first = "idx,label,classifier,predict,correct,samples,radius_zeroth,"
    first += "radius_l2,radius_l1,radius_linf,radius_l2_red"
    assert Path("run/certificates.csv").read_text().startswith(first)
    first = "idx,ensemble,regime,confirmed,agreement,gap,best_member_gap,worst_member_gap"
    assert Path("run/regimes.csv").read_text().startswith(first)
    names, labels = (
        ["member0", "member1", "logits", "softmax", "majority", "mixture"],
        np.load("data.npz")["labels"],
    )
    assert [(row["idx"], row["classifier"]) for row in table()] == [
        (i, name) for i in "0369" for name in names
    ]
    for row in table():
        assert int(row["label"]) == labels[int(row["idx"])]
        assert row["correct"] == str(int(row["predict"] == row["label"]))


def test_order_zero_is_cohens_formula_on_the_stored_counts():
    command(
        "certify tiny_models:linear@a.pt --data data.npz --sigma 0.25 --n 400 --order 0 --seed 0 --out run"
    )
    for row, record in zip(table(), stored(), strict=True):
        hits = dict(zip(*record["counts"][0], strict=True))[record["top"][0]]
        radius = 0.25 * NormalDist().inv_cdf(stats.beta.ppf(0.001, hits, 401 - hits))
        assert float(row["radius_l2"]) == pytest.approx(max(radius, 0), abs=2e-8)
        assert (row["predict"] == "-1") == (radius <= 0)
    assert len(table()) == 40 and table(name="regimes.csv") == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("missing.pt --data data.npz --sigma 0.25", "missing.pt"),
        (f"{SOURCES} --data missing.npz", "missing.npz"),
        (f"{SOURCES} --threats l2:mask=missing.npy", "missing.npy"),
        (f"{SOURCES} --sigma 0", "sigma"),
        (f"{SOURCES} --sigma -1", "sigma"),
        (f"{SOURCES} --sigma nan", "sigma"),
        (f"{MEMBERS} --data data.npz", "sigma"),
        (f"{SOURCES} --alpha 0", "alpha"),
        (f"{SOURCES} --alpha 1", "alpha"),
        (f"{SOURCES} --n 5", "smallest n"),
        (f"{SOURCES} --threats l3", "l3"),
        (f"{SOURCES} --shard 3/3", "shard"),
        (f"{SOURCES} --limit 0", "limit"),
        (f"tiny_models:wide {SOURCES}", "classes"),
        (f"tiny_models:not_finite {SOURCES}", "not finite"),
        (f"{SOURCES} --data nan.npz", "not finite"),
        ("member-0.pth.tar --data bytes.npz --sigma 0.25", "wrong units"),
        ("member-0.pth.tar --data normalised.npz --sigma 0.25", "wrong units"),
    ],
)
def test_bad_input_is_refused_in_a_line_or_two_before_a_run_starts(resnets, capsys, arguments, named):
    np.savez("bytes.npz", images=resnets.astype(np.float32), labels=[0, 1, 2])
    np.savez("normalised.npz", images=(resnets / 255 - 0.5) / 0.2, labels=[0, 1, 2])
    np.savez("nan.npz", images=np.full((1, 3, 2, 2), np.nan), labels=[0])
    assert named in refusal(capsys, command(f"certify {arguments} --out run"))
    assert not Path("run").exists()


def test_an_out_that_is_a_file_is_refused(capsys):
    assert "is a file" in refusal(capsys, certify(out="data.npz"))


def test_a_real_process_ends_a_mistake_with_status_two_before_it_imports_torch():
    ended = subprocess.run(
        [sys.executable, "-m", "certens", "certify", *SOURCES.split(), "--out", "run", "--alpha", "2"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    lines = ended.stderr.splitlines()
    assert ended.returncode == 2 and not any(line.endswith(" torch") for line in lines)
    assert len([line for line in lines if not line.startswith("import time")]) == 1


def test_a_closed_pipe_ends_a_command_quietly_on_a_system_without_sigpipe(monkeypatch, capsys):
    def closed():
        raise BrokenPipeError

    monkeypatch.delattr(signal, "SIGPIPE", raising=False)
    assert politely(closed) == 141 and capsys.readouterr() == ("", "")


def test_nine_hundred_threats_are_set_up_in_under_five_seconds():
    threats = [f"l2:patch3@{top},{left}" for top in range(30) for left in range(30)]
    start = time.process_time()
    balls = list(resolve([*threats, "l1:patch4@0,0"], (3, 32, 32)))
    assert time.process_time() - start < 5
    inside = [ball.name for ball in balls if 903 in ball.inside]
    assert inside == ["l2:patch3@0,0", "l2:patch3@0,1", "l2:patch3@1,0", "l2:patch3@1,1", "l1:patch4@0,0"]
