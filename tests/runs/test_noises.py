"""Runs under every noise resume, verify, solve and report, and never go on under another."""

import json
from pathlib import Path

import numpy as np
import pytest

import certens
from tests.runs.tiny import MEMBERS, assert_same_tables, command, rewrite, stored, table

pytestmark = pytest.mark.usefixtures("study")

NOISES = {
    "uniform": "--sigma 0.25 --noise uniform",
    "split": "--sigma 0.5 --noise split --threats l1 l1:red linf --radii 0.1",
    "split-exact": "--sigma 0.25 --noise split-exact --weights 0.25 0.75 --threats l1 l2 linf:red",
    "channels": "--deviations channels.npy --order 2 --threats l1 linf l2:red",
    "members": "--member-sigma 0.1 0.25 --radii l1=0.1 --tolerance 0.05",
    "shapes": "--member-sigma 0.1 0.25 --member-noise gaussian split",
    "targets": "--sigma 0.25 --order 2 --radii 0.1 l1=0.2 l2:red=0.15",
}


def certify(flags, out="run"):
    np.save("channels.npy", np.array([0.1, 0.2, 0.3]).reshape(3, 1, 1))
    np.save("others.npy", np.array([0.1, 0.25, 0.3]).reshape(3, 1, 1))
    return command(f"certify {MEMBERS} --data data.npz --n 400 --device cpu --seed 0 --out {out} {flags}")


@pytest.mark.parametrize("name", NOISES)
def test_a_run_resumes_in_shards_and_is_verified_solved_and_reported(name):
    flags = NOISES[name]
    assert certify(f"{flags} --limit 4", "whole") == 0
    assert certify(f"{flags} --limit 4 --shard 1/2 --batch-size 7") == certify(f"{flags} --limit 4") == 0
    assert_same_tables("run", "whole")
    assert any(float(row["radius_l1"]) > 0 for row in table())
    assert command("solve run --alpha 0.01 --one-sided --out again") == 0
    assert [command(f"{each}") for each in ("verify run", "verify again", "report run --all")] == [0, 0, 0]
    result = certens.load_run("run")
    own = [float(row["radius_l1"]) for row in table() if row["classifier"] == result.name]
    assert result.radii_of("l1").tolist() == pytest.approx(own, abs=1e-8)


@pytest.mark.parametrize("name", NOISES)
def test_verify_notices_a_larger_radius_for_every_classifier(name, capsys):
    certify(f"{NOISES[name]} --limit 2")
    records = stored()
    for record in records:
        record["radius"] = [[l2, 1.001 * l1 + 1e-6, *rest] for l2, l1, *rest in record["radius"]]
    rewrite(records)
    capsys.readouterr()
    assert command("verify run") == 1
    text = "".join(capsys.readouterr())
    assert all(f"{who}: the l1 radius is not proved" in text for who in ("member0", "mixture"))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("--sigma 0.25", "--sigma 0.25 --noise uniform", "noise=gaussian and not uniform"),
        ("--deviations channels.npy", "--deviations others.npy", "other deviations"),
        ("--deviations channels.npy", "--sigma 0.3", "other deviations"),
        ("--member-sigma 0.1 0.2", "--member-sigma 0.2 0.1", "member_sigma"),
        ("--sigma 0.25 --radii 0.1", "--sigma 0.25 --radii 0.1 --order 0", "two_sided=True and not False"),
    ],
)
def test_a_run_never_goes_on_under_another_noise_or_method(first, second, cause, capsys):
    assert certify(f"{first} --limit 1") == 0
    assert certify(f"{second} --limit 2") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "field", "forged"),
    [
        ("members", "member_misses", lambda misses: [0, 0]),
        ("split-exact", "caps", lambda caps: [[1 / 255] * len(own) for own in caps]),
        ("split-exact", "counts", lambda counts: [*counts[:-1], [[0], [sum(counts[-1][1])]]]),
    ],
)
def test_verify_notices_a_tally_that_contradicts_itself(name, field, forged, capsys):
    certify(f"{NOISES[name]} --limit 4")
    rewrite([record | {field: forged(record[field])} for record in stored()])
    assert command("verify run") == 1
    assert "mixture: its counts are no sample" in capsys.readouterr().out


def test_split_exact_resumes_whatever_the_settings_that_it_does_not_use():
    assert certify("--sigma 0.25 --noise split-exact --limit 1") == 0
    assert certify("--sigma 0.25 --noise split-exact --limit 2 --seed 5 --alpha 0.1 --n 7 --radii 0.1") == 0


def test_a_run_keeps_its_sides_and_shares():
    assert (
        certify("--sigma 0.25 --limit 1 --one-sided --shares fixed") == certify("--sigma 0.25 --limit 2") == 0
    )
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["two_sided"], settings["shares"], len(stored())) == (False, "fixed", 2)
    assert command("verify run") == 0


def test_the_offsets_of_split_exact_are_stored():
    certify("--sigma 0.25 --noise split-exact --limit 1")
    (offsets,) = json.loads(Path("run/run.json").read_text())["constants"]
    assert offsets == np.random.RandomState(0).randint(220, size=12).tolist()


@pytest.mark.parametrize("radii", ["[0.1, l1=0.2]", "{l2: 0.1, l1: [0.2]}"])
def test_targets_in_a_config_file_are_those_of_the_flags(radii):
    Path("settings.yaml").write_text(f"radii: {radii}\ntolerance: 0.05\ntwo_sided: false\n")
    assert certify("--sigma 0.25 --limit 1 --radii l1=0.2 0.1 --tolerance 0.05 --one-sided") == 0
    assert certify("--sigma 0.25 --limit 2 --config settings.yaml") == 0


def test_predictions_are_stored_under_their_noise(capsys):
    predict = f"predict {MEMBERS} --data data.npz --sigma 0.25 --n 100 --limit 3 --out answers.csv"
    assert command(f"{predict} --noise split-exact") == 0
    assert command(f"{predict} --noise uniform") == 2
    assert "noise=split-exact and not uniform" in capsys.readouterr().err
