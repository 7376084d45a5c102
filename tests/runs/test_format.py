"""certens 0.1.0 wrote the runs in fixtures/. Never make them again: every release must read them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import certens
from tests.runs.tiny import ROOT, SOURCES, command, contents, refusal, stored, table

FIXTURES = Path(__file__).parent / "fixtures"
FLAGS = {
    "format1-order2": "--order 2 --threats l2 l1 linf l2:red --keep-gradients",
    "format1-stopped-early": "--radii 0.1 0.2",
}
pytestmark = pytest.mark.parametrize("name", FLAGS)


@pytest.fixture(autouse=True)
def run(name, study):
    shutil.copytree(FIXTURES / name, "run")


def extend(name, flags="", out="run", sources=SOURCES):
    same = f"--n 20000 --classifiers member0 member1 mixture {FLAGS[name]}"
    return command(f"certify {sources} {same} --out {out} --limit 4 {flags}")


def test_a_run_of_format_one_opens_with_the_certificates_of_its_table():
    result, rows = certens.load_run("run"), table()
    assert result.index.tolist() == [0, 1, 2] and result.seed == 0 and len(rows) == 9
    for row in rows:
        own, i = result.classifiers[row["classifier"]], int(row["idx"])
        assert own.prediction[i] == int(row["predict"]) and own.samples[i] == int(row["samples"])
        assert 0 <= own.radius["l1"][i] - float(row["radius_l1"]) < 1e-8


def test_a_run_of_format_one_verifies_and_is_left_as_it_was():
    before = contents()
    assert command("verify run") == command("status run") == command("report run") == 0
    assert contents() == before


def test_a_run_of_format_one_solves_to_radii_as_large_as_its_own():
    assert command("solve run --out again") == command("verify again") == 0
    for old, new in zip(table(), table("again"), strict=True):
        assert float(new["radius_l1"]) >= 0.99 * float(old["radius_l1"])


def test_a_run_of_format_one_grows_under_its_command_and_keeps_its_rows(name):
    rows, before = table(), contents()
    assert extend(name) == command("verify run") == 0
    assert table()[:9] == rows and len(table()) == 12
    assert all(path.read_bytes() == content for path, content in before.items() if path.suffix != ".csv")
    assert certens.load_run("run").index.tolist() == [0, 1, 2, 3]


def test_a_run_of_format_one_refuses_other_settings_and_once_it_has_grown_other_models(name, capsys):
    before = contents()
    assert "n0=100 and not 50" in refusal(capsys, extend(name, "--n0 50"))
    assert "tiny_models:held" in refusal(capsys, extend(name, sources=SOURCES.replace("linear", "held")))
    assert contents() == before
    assert extend(name, "--limit 3") == 0
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Flatten, "forward", lambda _, images: images.flatten(1).flip(1))
        assert "computed something else" in refusal(capsys, extend(name))


def test_the_docs_name_every_field_and_column():
    assert command("solve run --out again") == 0
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/runs.md").read_text()))
    manifest = json.loads(Path("again/run.json").read_text())
    names = {
        *manifest,
        *manifest["settings"],
        *manifest["origin"],
        *manifest["balls"][0],
        *stored("again")[0],
    }
    names |= {*table()[0], *table(name="regimes.csv")[0]}
    assert {name for name in names - documented if not name.startswith("compared_")} == set()
