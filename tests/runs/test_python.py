"""Python does what the command line does: data sets in, stored runs and tables out."""

import csv
import inspect
import json
import os
import pydoc
import random
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

import certens
from certens import InputError, Threat
from certens.cli import main
from certens.data import open_dataset
from certens.engine.audit import Audit
from certens.engine.faults import Caught, Fault
from certens.models import Classifier, Normalization
from certens.runs.lines import sealed
from certens.runs.store import Run
from certens.settings import Settings

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + 0.4 * X[:, 1] < 0).long()
QUICK = {"sigma": 0.5, "n": 500, "seed": 0}


def halfspace(tilt=0.0):
    """Class 0 where the first coordinate, plus `tilt` times the second, is positive."""
    layer = nn.Linear(4, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[1, tilt, 0, 0], [0, 0, 0, 0]]))
    return layer


class Items(Dataset):
    def __init__(self, make=lambda index: (X[index], int(Y[index])), count=24):
        self.make, self.count, self.reads = make, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, order=lambda: range(24)):
        self.order = order

    def __iter__(self):
        return ((X[index % 24], Y[index % 24]) for index in self.order())


def changed_at(place, x=None, label=None):
    def make(index):
        if index != place:
            return X[index], Y[index]
        return X[index] if x is None else x, Y[index] if label is None else label

    return Items(make)


def figures(report):
    """The first word of each cell, which leaves out any interval."""
    return re.findall(r"\| +([^\s|-]+)", report)


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


PAIRS = TensorDataset(X, Y)
FORMS = {
    "tensors": lambda: (X, Y),
    "arrays": lambda: [X.numpy(), Y.numpy()],
    "a list of labels": lambda: (X, Y.tolist()),
    "data set": Items,
    "dicts": lambda: Items(lambda index: {"image": X[index], "label": Y[index]}),
    "list of pairs": lambda: list(zip(X, Y.tolist(), strict=True)),
    "list of batches": lambda: list(DataLoader(PAIRS, 5)),
    "shuffled": lambda: DataLoader(PAIRS, 5, shuffle=True, drop_last=True),
    "shuffled singly": lambda: DataLoader(PAIRS, None, shuffle=True),
    "shuffled batches": lambda: DataLoader(PAIRS, None, sampler=BatchSampler(RandomSampler(PAIRS), 5, False)),
    "stream": Stream,
    "loader of a stream": lambda: DataLoader(Stream(), 5),
}


@pytest.fixture(scope="module")
def expected():
    return certens.certify(halfspace(), X, labels=Y, **QUICK)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_certificates_of_the_tensor(form, expected):
    model, data = halfspace(), FORMS[form]()
    state = torch.get_rng_state()
    result = certens.certify(model, data, **QUICK)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(result.counts, expected.counts)
    assert torch.equal(result.labels, Y)
    assert result.gradient is None


def test_a_tensor_keeps_its_gradients_and_a_data_set_does_when_asked(expected, tmp_path):
    asked = certens.certify(halfspace(), PAIRS, keep_gradients=True, out=tmp_path, **QUICK)
    assert torch.equal(asked.gradient, expected.gradient)
    assert certens.certify(halfspace(), X, keep_gradients=False, **QUICK).gradient is None


def test_a_samplers_subset_is_taken_in_the_order_of_the_data_set():
    loader = DataLoader(PAIRS, 2, sampler=SubsetRandomSampler([9, 2, 17]))
    found, wanted = (certens.certify(halfspace(), data, **QUICK) for data in (loader, X[[2, 9, 17]]))
    assert torch.equal(found.counts, wanted.counts)


def test_skip_and_limit_keep_each_inputs_noise_and_read_little_else(expected):
    data = Items(lambda index: (X[index % 24], Y[index % 24]), count=10**6)
    result = certens.certify(halfspace(), data, skip=7, limit=4, **QUICK)
    assert result.index.tolist() == [0, 7, 14, 21]
    assert torch.equal(result.counts, expected.counts[::7])
    assert max(data.reads) == 21
    endless = certens.certify(halfspace(), Stream(lambda: range(10**9)), skip=7, limit=4, **QUICK)
    assert torch.equal(endless.counts, result.counts)


def test_predict_takes_the_same_data_with_or_without_labels(tmp_path):
    wanted = certens.predict(halfspace(), X, **QUICK)
    for data in ((X, Y), DataLoader(PAIRS, 5, shuffle=True), TensorDataset(X), DataLoader(X, 5), list(X)):
        assert torch.equal(certens.predict(halfspace(), data, **QUICK), wanted)
    assert torch.equal(certens.predict(halfspace(), PAIRS, skip=5, **QUICK), wanted[::5])
    for limit in (24, 3):
        stored = certens.predict(halfspace(), PAIRS, out=tmp_path / "p.csv", limit=limit, **QUICK)
        assert torch.equal(stored, wanted[:limit])
    assert [int(row["predict"]) for row in rows(tmp_path / "p.csv")] == wanted.tolist()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("form", ["shuffled", "stream"])
def test_a_replay_after_an_audit_reads_the_same_inputs_again(form, stored, expected, monkeypatch, tmp_path):
    honest, caught = Audit.check, []

    def check(self):
        if not caught:
            caught.append(True)
            raise Caught(Fault(0, result_form, "it was made to fail"))
        honest(self)

    result_form = expected.form
    monkeypatch.setattr(Audit, "check", check)
    result = certens.certify(halfspace(), FORMS[form](), out=tmp_path if stored else None, **QUICK)
    assert result.form != result_form
    assert torch.equal(result.counts, expected.counts)


def test_wrong_inputs_of_a_data_set_are_dropped(tmp_path):
    data = TensorDataset(torch.tensor([[0.5, 0, 0, 0]] * 20), torch.arange(20) % 2)
    for out in (None, tmp_path):
        result = certens.certify(halfspace(), data, 0.25, seed=0, radii=[0.45], drop_wrong=True, out=out)
        assert result.samples[1::2].max() < 100 < result.samples[::2].min()


@pytest.mark.parametrize("form", ["arrays", "tensors", "data set"])
def test_channels_last_data_is_permuted_with_its_threats_and_gradients(form, tmp_path):
    torch.manual_seed(0)
    model = Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), Normalization("unit", (0, 0, 0), (1, 1, 1))
    )
    pixels, labels, v = (
        torch.randint(256, (2, 4, 4, 3), dtype=torch.uint8),
        torch.tensor([0, 1]),
        torch.randn(4, 4, 3),
    )
    first = certens.certify(
        model, pixels.permute(0, 3, 1, 2), threats=[Threat("l2", direction=v.permute(2, 0, 1))], **QUICK
    )
    data = {
        "arrays": (pixels.numpy(), labels),
        "tensors": (pixels, labels),
        "data set": TensorDataset(pixels, labels),
    }[form]
    last = certens.certify(
        model, data, threats=Threat("l2", direction=v), keep_gradients=True, out=tmp_path, **QUICK
    )
    assert torch.equal(last.gradient, first.gradient.permute(0, 2, 3, 1))
    assert torch.equal(last.radius["l2:ray"], first.radius["l2:ray"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: iter(PAIRS), "only once"),
        (lambda: Items(count=0), "empty"),
        (lambda: Items(lambda index: ("a.png", 0)), "is a str, not a tensor"),
        (lambda: Items(lambda index: (X[index] + torch.rand(4), 0)), "random transforms"),
        (lambda: Stream(lambda: random.sample(range(24), 24)), "shuffling"),
        (lambda: changed_at(20, x=torch.zeros(5)), r"Input 20 has the shape \(5,\)"),
        (lambda: changed_at(20, x=torch.full((4,), torch.nan)), "Input 20 .* not finite"),
        (lambda: changed_at(20, label=2), "Label 20 is 2, but the model's classes are 0 to 1"),
        (lambda: changed_at(20, label=-1), "Label 20 is -1"),
        (lambda: changed_at(20, label=[0, 1]), "class numbers"),
        (lambda: (X, Y[:5]), "24 integer labels"),
        (lambda: (X, Y + 1), "classes are 0 to 1"),
        (lambda: (X, Y - 1), "class numbers"),
    ],
)
def test_data_that_cannot_be_certified_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        certens.certify(halfspace(), data(), **QUICK)


def test_misused_keywords_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"'alhpa'\. Did you mean 'alpha'"):
        certens.certify(halfspace(), X, 0.5, alhpa=0.1)
    with pytest.raises(TypeError, match="'threats'"):
        certens.predict(halfspace(), X, 0.5, threats=["l2"])
    for data, keywords, message in [
        (X, {"out": tmp_path}, "label"),
        (PAIRS, {"out": ""}, "path"),
        (PAIRS, {"labels": Y}, "own labels"),
        (PAIRS, {"shard": "0/2"}, "out="),
        (PAIRS, {"keep_gradients": True, "order": 0}, "no gradient"),
    ]:
        with pytest.raises(InputError, match=message):
            certens.certify(halfspace(), data, **QUICK, **keywords)
    assert not list(tmp_path.iterdir())


def test_help_shows_every_setting_with_its_default():
    shown, parameters = pydoc.render_doc(certens.certify), inspect.signature(certens.certify).parameters
    for field in fields(Settings):
        assert parameters[field.name].default == field.default
        assert f"{field.name}: " in shown
    assert "settings" not in parameters
    assert "n0" not in inspect.signature(certens.predict).parameters


def test_a_run_from_python_is_reported_verified_and_solved_by_the_commands(tmp_path, capsys):
    out, members = tmp_path / "run", [halfspace(), halfspace(0.8)]
    threats = ["l2", "l1", Threat("l2", direction=[1, 0, 0, 0], name="up")]
    settings = QUICK | {"n": np.int64(500), "weights": torch.tensor([0.5, 0.5]), "threats": threats}
    settings["member_names"] = ["upright", "tilted"]
    result = certens.certify(members, DataLoader(PAIRS, 5, shuffle=True), out=out, **settings)
    in_memory, loaded = certens.certify(members, PAIRS, **settings), certens.load_run(out)

    table = rows(out / "certificates.csv")
    for name, own in loaded.classifiers.items():
        right = [row for row in table if row["classifier"] == name and row["label"] == row["predict"]]
        assert own.correct.sum() == len(right)
        for threat, column in {"l1": "radius_l1", "l2:up": "radius_l2_up", "linf": "radius_linf"}.items():
            radii = np.array([float(row[column]) for row in right])
            assert own.accuracy(0.3, threat) == (radii >= 0.3).sum() / 24
            assert own.average_radius(threat) == pytest.approx(radii.sum() / 24, abs=1e-8)
    assert result.accuracy(0.5) == result.accuracy(0.5, "l2") < result.accuracy(0.5, threats[2])

    assert main(["report", str(out)]) == 0
    printed = capsys.readouterr().out
    assert result.table() == loaded.table() == in_memory.table() == result._repr_markdown_()
    assert "tilted" in printed
    assert figures(result.table()) == figures(printed)
    assert f"{100 * result.accuracy(0.25):.1f}" in figures(result.table(radii=[0.25]))
    assert "\\begin{tabular}" in result.table(format="latex", classifiers="mixture", radii=[0.25])

    assert main(["verify", str(out)]) == 0
    assert main(["solve", str(out), "--estimator", "subgaussian", "--out", str(tmp_path / "again")]) == 0
    assert main(["verify", str(tmp_path / "again")]) == 0
    direct = certens.certify(members, PAIRS, estimator="subgaussian", **settings)
    torch.testing.assert_close(certens.load_run(tmp_path / "again").radius, direct.radius)


def test_the_frame_is_the_runs_table(tmp_path, monkeypatch):
    pandas = pytest.importorskip("pandas")
    result = certens.certify([halfspace(), halfspace(1)], PAIRS, out=tmp_path, **QUICK)
    written = pandas.read_csv(tmp_path / "certificates.csv")
    pandas.testing.assert_frame_equal(result.to_frame(), written.astype({"correct": bool}), check_dtype=False)
    assert "label" not in certens.certify(halfspace(), X, **QUICK).to_frame()
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match=r"pip install 'certens\[pandas\]'"):
        result.to_frame()


def test_a_result_without_labels_says_so_and_every_repr_is_one_line(expected):
    result = certens.certify([halfspace(), halfspace(1)], X, **QUICK)
    assert result.labels is result.correct is result._repr_markdown_() is None
    for call in (result.accuracy, result.average_radius, result.table):
        with pytest.raises(InputError, match="no labels"):
            call()
    with pytest.raises(InputError, match="no threat 'l2:red'"):
        expected.accuracy(0.1, "l2:red")
    assert repr(result).startswith("Result(logits on 24 inputs, σ=0.5, α=0.001, ")
    assert all(len(repr(each)) < 130 and "\n" not in repr(each) for each in (result, *result.members))


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def test_a_run_refuses_another_model_other_data_and_other_settings(tmp_path):
    def go(model=None, data=PAIRS, direction=(1, 0, 0, 0), **more):
        threats = [Threat("l2", direction=direction)]
        return certens.certify(model or halfspace(), data, 0.5, n=500, threats=threats, out=tmp_path, **more)

    first = go()
    hooked, subclass = halfspace(), Negated(4, 2, bias=False)
    hooked.register_forward_hook(lambda module, inputs, scores: -scores)
    subclass.load_state_dict(halfspace().state_dict())
    for change, message in [
        ({"model": halfspace(0.1)}, "other checkpoints"),
        ({"model": hooked}, "computed something else"),
        ({"model": subclass}, "Negated"),
        ({"data": TensorDataset(X[:20], Y[:20])}, "other data"),
        *(({"data": changed_at(i, x=X[i] + 1e-3)}, "other data") for i in (0, 20)),
        *(({"data": changed_at(i, label=1 - Y[i])}, "other data") for i in (0, 20)),
        ({"direction": (-1, 0, 0, 0)}, "other subspaces"),
        ({"alpha": 0.01}, "alpha=0.001 and not 0.01"),
    ]:
        with pytest.raises(InputError, match=message):
            go(**change)
    again = go(nn.DataParallel(halfspace()), DataLoader(Items(), 7, shuffle=True), (2, 0, 0, 0))
    assert again.seed == first.seed
    assert len(list(Run.open(tmp_path).lines())) == 24


@pytest.mark.parametrize("data", [PAIRS, Stream()])
def test_shards_and_limits_add_up_to_the_whole_run(data, expected, tmp_path):
    half = certens.certify(halfspace(), data, out=tmp_path, limit=6, shard="1/2", **QUICK)
    assert half.index.tolist() == [1, 3, 5]
    assert "incomplete" in repr(half) and "3 of 6 inputs" in certens.load_run(tmp_path).table()
    assert torch.equal(certens.certify(halfspace(), data, out=tmp_path, **QUICK).counts, expected.counts)
    few = certens.certify(halfspace(), data, out=tmp_path, limit=2, **QUICK)
    assert few.index.tolist() == [0, 1] and "incomplete" not in repr(few)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_tensors_are_the_same_data_as_their_file(dtype, tmp_path):
    inputs = X.abs().to(dtype)
    np.savez(tmp_path / "data.npz", inputs=inputs.numpy(), labels=Y.numpy())
    certens.certify(halfspace(), (inputs, Y), out=tmp_path / "run", limit=1, **QUICK)
    assert (
        Run.open(tmp_path / "run").spec.settings.data
        == open_dataset(str(tmp_path / "data.npz")).fingerprint()
    )


def test_a_ray_from_a_file_is_stored_and_a_forged_one_fails_verification(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "ray_model.py").write_text(
        f"import torch\nfrom torch import nn\n{inspect.getsource(halfspace)}"
    )
    np.savez("data.npz", inputs=np.float32([[0.25, 0, 0, 0]]), labels=[0])
    np.save("up.npy", [1, 0, 0, 0])
    np.save("down.npy", [-1, 0, 0, 0])
    command = "certify ray_model:halfspace --data data.npz --normalize none --sigma 0.5 --seed 0 --out run"
    assert main([*command.split(), "--threats", "l2", "l2:direction=up.npy", "l2:direction=down.npy"]) == 0, (
        capsys.readouterr().err
    )
    (row,) = rows(tmp_path / "run/certificates.csv")
    assert (
        0.24
        < float(row["radius_l2"])
        <= float(row["radius_l2_down"])
        <= 0.25
        < 1
        < float(row["radius_l2_up"])
    )
    assert main(["verify", "run"]) == 0

    (path,) = Run.open("run").files()
    record = json.loads(path.read_bytes())
    del record["crc"]
    for field in (
        "radius",
        "witnesses",
    ):  # lend the long ray's radius and witness to the ball and the other ray
        record[field][0][0] = record[field][0][4] = record[field][0][3]
    path.write_bytes(sealed(record))
    capsys.readouterr()
    assert main(["verify", "run"]) == 1
    said = "".join(capsys.readouterr())
    assert "the l2 radius is not proved" in said and "the l2:down radius is not proved" in said


KILLED = """
import os, signal, sys, torch, certens

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        if index == 29 and "kill" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor([index / 20 - 1, 0, 0, 0]), int(index < 20)

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(Data(), batch_size=8, shuffle=True)
result = certens.certify(torch.nn.Linear(4, 2), loader, sigma=0.25, n=2000, batch_size=100, out="run")
"""


def test_a_killed_program_resumes_with_the_certificates_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(certens.__file__).parents[1])}
    killed = subprocess.run([sys.executable, "-c", KILLED, "kill"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    before = list(Run.open("run").lines())
    assert 0 < len(before) < 30
    monkeypatch.setattr(sys, "argv", [])
    resumed, unbroken = {}, {}
    exec(KILLED, resumed)
    exec(KILLED.replace('out="run"', f"seed={resumed['result'].seed}"), unbroken)
    after = list(Run.open("run").lines())
    assert after[: len(before)] == before and len(after) == 40
    assert torch.equal(resumed["result"].counts, unbroken["result"].counts)


def test_memory_does_not_grow_with_the_data_set(tmp_path):
    script = """
import resource, sys, torch, certens

class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000
    def __getitem__(self, index):
        return torch.full((3, 224, 224), index / 20_000), 0

class Corner(torch.nn.Module):
    def forward(self, x):
        return x[:, :2, 0, 0]

def peak(limit, **more):
    loader = torch.utils.data.DataLoader(Images(), 64)
    certens.certify(Corner(), loader, 0.25, n0=1, n=2, alpha=0.4, limit=limit, batch_size=2, **more)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

small = peak(100)
assert not {"matplotlib", "submitit", "jsonargparse", "msgspec", "pandas"} & set(sys.modules)
assert peak(400, out=sys.argv[1]) - small < 100, "the further inputs are 172 MiB, and so are their gradients"
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
