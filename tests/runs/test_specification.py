"""What counts as the same run."""

import json
import shutil
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import certens
from certens.data import folders
from certens.runs.attempt import Attempt
from certens.runs.predictions import Predictions
from certens.runs.probe import Scores
from certens.runs.settings import ClusterSettings, PredictSettings, RunSettings
from certens.runs.store import Run
from certens.settings import setting
from certens.storage.specification import as_stored, check_same, from_stored
from tests.runs.tiny import SOURCES, assert_same_tables, certify, command, contents, indices, refusal, stored

pytestmark = pytest.mark.usefixtures("study")

FREE = {"out", "skip", "limit", "shard", "batch_size", "form", "compile"}
FREE |= {"labels", "denoiser", "layout", "deviations"}  # what they load is compared instead
FREE |= {"member_names"}  # they only label the tables
SCALED = """
import torch
class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) * {scale} - 0.5)
def make():
    torch.manual_seed(0)
    return Scaled(12, 3)
also = make
"""


def unchecked(original, **changes):
    """A copy with these values, even if they make no sense together."""
    copy = object.__new__(type(original))
    vars(copy).update({field.name: getattr(original, field.name) for field in fields(original)} | changes)
    return copy


def edit_the_manifest(edit):
    manifest = json.loads(Path("run/run.json").read_text())
    edit(manifest)
    Path("run/run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("text", "store", "kind"),
    [("certify --out a.run", Run, RunSettings), ("predict --out a", Predictions, PredictSettings)],
)
def test_a_change_to_any_field_is_refused_by_name_unless_it_is_free(text, store, kind):
    assert command(text.replace("--out", f"{SOURCES} --limit 1 --out")) == 0
    spec = store.open("a.run").spec
    names = {field.name for field in fields(kind)}
    assert json.loads(Path("a.run/run.json").read_text())["settings"].keys() == names - FREE
    for name in names:
        changed = unchecked(spec.settings, **{name: "changed"})
        if name in FREE:
            check_same("It", spec.settings, changed)
            continue
        with pytest.raises(
            certens.InputError, match=rf"started with (other {name}\.|{name}=.* not changed\.)"
        ):
            check_same("It", spec.settings, changed)
    for name in {field.name for field in fields(spec)} - {"settings"}:
        with pytest.raises(certens.InputError, match=rf"started with [^,]*{name}"):
            check_same("It", spec, unchecked(spec, **{name: "changed"}))


def test_a_clusters_own_settings_are_all_free():
    given = {"checkpoints": ["a.pt"], "data": "data.npz", "out": "run"}
    assert as_stored(ClusterSettings(**given)) == as_stored(RunSettings(**given))


def test_a_setting_that_an_older_run_lacks_has_its_default_and_no_other_value():
    @dataclass(frozen=True, kw_only=True)
    class Later(RunSettings):
        colour: str = setting("white", "of the noise")

    @dataclass(frozen=True)
    class Specification:
        settings: Later

    older = as_stored(RunSettings(checkpoints=["a.pt"], data="data.npz", out="run"))
    found = from_stored(Specification, {"settings": older}, "run").settings
    with pytest.raises(certens.InputError, match="colour=white and not pink"):
        check_same("It", found, replace(found, colour="pink"))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda manifest: manifest["settings"].update(colour="pink"), "colour, which this certens does not"),
        (lambda manifest: manifest["balls"][1].update(tilt=1), "tilt, which"),
        (lambda manifest: manifest.update(extra=1), "extra, which"),
        (lambda manifest: manifest["settings"].update(n="many"), "damaged"),
        (lambda manifest: manifest["settings"].update(seed=7), "other settings"),
        (lambda manifest: manifest["settings"].pop("n0"), "other settings"),
        (lambda manifest: manifest["models"]["sources"].__setitem__(0, "mine"), "other settings"),
    ],
)
def test_an_edited_manifest_is_reported_by_no_command(capsys, edit, named):
    certify("--limit 1")
    edit_the_manifest(edit)
    before, _ = contents(), capsys.readouterr()
    for text in ("report run", "status run", "solve run --out new", f"certify {SOURCES} --out run"):
        assert named in refusal(capsys, command(text))
    assert command("verify run") != 0 and contents() == before


def test_the_origin_may_be_edited_and_a_record_of_another_run_does_not_count(capsys):
    certify("--limit 2")
    edit_the_manifest(lambda manifest: manifest["origin"].update(data="anonymous"))
    assert command("verify run") == 0
    certify("--limit 3", "other", seed=1)
    shutil.copytree("other/tallies", "run/tallies", dirs_exist_ok=True)
    assert command("verify run") == 1 and "other settings" in capsys.readouterr().out


def test_free_settings_may_change_and_so_may_a_split_that_changes_no_image():
    certify("--limit 1")
    assert certify("--limit 3 --batch-size 8 --compile false --form plain --split test") == 0
    assert indices() == [0, 1, 2]


@pytest.mark.parametrize("name", ["certify", "predict"])
def test_a_model_is_its_source_and_what_it_computes(monkeypatch, capsys, name):
    def attempt(scale, limit, factory="make"):
        Path("scaled.py").write_text(SCALED.format(scale=scale))
        sys.modules.pop("scaled", None)
        capsys.readouterr()
        return command(f"{name} scaled:{factory} --data data.npz --sigma 0.1 --n 50 --out a --limit {limit}")

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert attempt(1.0, 1) == attempt("0.3 / 0.3", 2) == 0
    assert "computed something else" in refusal(capsys, attempt(1.01, 3))
    assert "scaled:also" in refusal(capsys, attempt(1.0, 3, "also"))


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("mask", [0, -1e9, -np.inf])
@pytest.mark.parametrize("classes", [3, 1000])
def test_scores_agree_within_rounding_and_no_offset_or_masked_class_hides_a_change(offset, mask, classes):
    def scores(values):
        values = (values + offset).astype(np.float32)
        values[:, 0] += mask
        return Scores.of(values.astype(np.float64), np.finfo(np.float32).eps)

    exact, error = np.random.default_rng(0).normal(size=(2, 8, classes))
    assert scores(exact).agree(scores(exact + 1e-5 * error))
    assert scores(exact).agree(scores(exact + 3))
    assert not scores(exact).agree(scores(exact + 0.02 * error))
    assert not scores(exact).agree(scores(exact[:, ::-1]))


def test_a_changed_image_of_the_same_size_is_noticed_where_the_folders_hash_skips_it(monkeypatch, capsys):
    def save(index, level):
        Path(f"images/{'abc'[index // 3]}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (level,) * 3).save(f"images/{'abc'[index // 3]}/{index}.bmp")

    monkeypatch.setattr(folders, "_HASHED_BYTES", 1)
    for index in range(9):
        save(index, 20 * index)
    assert certify("--data images --limit 6") == 0
    save(5, 255)
    before, _ = contents(), capsys.readouterr()
    assert "image 5 of images has changed" in refusal(capsys, certify("--data images"))
    assert "image 5" in refusal(capsys, certify("--data images --shard 1/2"))
    assert contents() == before
    save(5, 100)
    shutil.move("images", "moved")
    assert certify("--data moved") == 0 and len(stored()) == 9


def test_a_shard_that_loses_the_race_to_start_takes_the_winners_seed(monkeypatch):
    prepare = Attempt._prepare

    def overtaken(attempt, store):
        monkeypatch.setattr(Attempt, "_prepare", prepare)
        certify("--limit 4 --shard 0/2", seed=7)
        return prepare(attempt, store)

    monkeypatch.setattr(Attempt, "_prepare", overtaken)
    assert certify("--limit 4 --shard 1/2", seed=None) == 0
    certify("--limit 4", "whole", seed=7)
    assert_same_tables("run", "whole")


def test_predictions_and_certificates_do_not_share_a_folder(capsys):
    command(f"predict {SOURCES} --limit 1 --out a.csv")
    capsys.readouterr()
    assert "from certens predict" in refusal(capsys, certify(out="a.csv.run"))
