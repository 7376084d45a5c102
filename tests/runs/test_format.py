"""certens 0.1.0 wrote the runs in fixtures/. Never make them again: every release must read them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import certens
from tests.runs.tiny import ROOT, command, contents, stored, table

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.parametrize("name", ["format1-order2", "format1-stopped-early"])


@pytest.fixture(autouse=True)
def run(name, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / name, tmp_path / "run")
    monkeypatch.chdir(tmp_path)


def test_a_run_of_format_one_opens_with_the_certificates_of_its_table():
    result, rows = certens.load_run("run"), table()
    assert result.index.tolist() == [0, 1, 2] and result.seed == 0 and len(rows) == 9
    for row in rows:
        own, i = result.classifiers[row["classifier"]], int(row["idx"])
        assert own.prediction[i] == int(row["predict"]) and own.samples[i] == int(row["samples"])
        assert 0 <= own.radius["l1"][i] - float(row["radius_l1"]) < 1e-8


def test_a_run_of_format_one_verifies_and_is_left_as_it_was():
    before = contents()
    assert command("verify run") == command("status run") == 0
    assert contents() == before


def test_a_run_of_format_one_solves_to_radii_as_large_as_its_own():
    assert command("solve run --out again") == command("verify again") == 0
    for old, new in zip(table(), table("again"), strict=True):
        assert float(new["radius_l1"]) >= 0.99 * float(old["radius_l1"])


def test_the_docs_name_every_field_and_column():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/runs.md").read_text()))
    manifest = json.loads(Path("run/run.json").read_text())
    names = {*manifest, *manifest["settings"], *manifest["origin"], *manifest["balls"][0], *stored()[0]}
    names |= {*table()[0], *table(name="regimes.csv")[0]}
    assert {name for name in names - documented if not name.startswith("compared_")} == set()
