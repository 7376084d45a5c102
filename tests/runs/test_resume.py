import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from certens.runs import tables
from certens.runs.store import Run
from tests.runs.tiny import (
    MEMBERS,
    SOURCES,
    assert_same_tables,
    certify,
    command,
    contents,
    indices,
    refusal,
    rewrite,
    stored,
)

pytestmark = pytest.mark.usefixtures("study")


def test_a_longer_limit_extends_a_run_with_the_runs_own_seed():
    assert certify("--limit 3", seed=7) == 0
    before = stored()
    assert certify("--limit 7", seed=None) == 0
    assert stored()[:3] == before and len(stored()) == 7
    certify("--limit 7", "whole", seed=7)
    assert_same_tables("run", "whole")


def test_a_shorter_limit_or_another_skip_keeps_every_row():
    certify("--limit 5")
    certify("--limit 2")
    assert indices() == [0, 1, 2, 3, 4]
    certify("--skip 4 --limit 3")
    assert indices() == [0, 1, 2, 3, 4, 8]


def test_a_limit_beyond_the_data_takes_all_of_it_and_completes(capsys):
    assert certify("--skip 15 --limit 1000") == 0
    assert "only 3 inputs" in capsys.readouterr().err
    assert indices() == [0, 15, 30]
    assert Run.open("run").requests() == [range(0, 45, 15)]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--sigma 0.5", "sigma=0.25 and not 0.5"),
        ("--n 500", "n=400 and not 500"),
        ("--alpha 0.01", "alpha=0.001 and not 0.01"),
        ("--seed 1", "seed=0 and not 1"),
        ("--precision bfloat16", "precision=float32 and not bfloat16"),
        ("--threats l2 l2:red", "threats="),
        ("--weights 0.2 0.8", "weights="),
        ("--data other.npz", "other data"),
    ],
)
def test_other_settings_are_refused_by_name_and_change_nothing(capsys, flags, named):
    certify("--limit 1")
    data = dict(np.load("data.npz"))
    data["images"][-1, 0, 0, 0] ^= 1
    np.savez("other.npz", **data)
    before, _ = contents(), capsys.readouterr()
    assert named in refusal(capsys, certify(f"--limit 2 {flags}"))
    assert contents() == before


def test_checkpoints_and_masks_are_known_by_content_and_not_by_name(capsys):
    np.save("eyes.npy", np.eye(2))
    flags = "--out run --threats l2:mask=eyes.npy"
    command(f"certify {SOURCES} {flags} --limit 1")
    shutil.copy("a.pt", "moved.pt")
    assert command(f"certify {SOURCES.replace('a.pt', 'moved.pt')} {flags} --limit 2") == 0
    np.save("eyes.npy", 1 - np.eye(2))
    capsys.readouterr()
    assert "other subspaces" in refusal(capsys, command(f"certify {SOURCES} {flags}"))
    shutil.copy("b.pt", "a.pt")
    assert "other checkpoints" in refusal(capsys, command(f"certify {SOURCES} {flags}"))


def test_a_record_torn_at_any_byte_costs_that_input_alone():
    certify("--limit 2 --order 0", "whole")
    shutil.copytree("whole", "run")
    run = Run.open("run")
    (path,) = run.files()
    first, second = path.read_bytes().splitlines(keepends=True)
    for kept in reversed(range(len(second) - 1)):
        os.truncate(path, len(first) + kept)
        assert run.done() == {0}
    path.write_bytes(first + second[:100] + bytes(300))  # as after a power cut
    assert certify("--limit 2 --order 0") == command("verify run") == 0
    assert_same_tables("run", "whole")


@pytest.mark.parametrize("again", [f"certify {SOURCES} --out run --limit 4 --shard 1/2", "status run"])
@pytest.mark.parametrize("left", [{}, {"certificates.csv": "whole", "regimes.csv": "short"}])
def test_tables_lost_to_a_kill_are_written_by_the_same_command_and_by_status(again, left):
    certify("--limit 2", "short")
    certify("--limit 4", "whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("*.csv"))
    for name, source in left.items():
        shutil.copy(Path(source, name), "run")
    assert command(again) == 0
    assert_same_tables("run", "whole")
    assert len(stored()) == 4


def test_three_shards_give_the_certificates_of_one_process(capsys):
    certify("--limit 8", "whole")
    for shard in (2, 0, 1):
        assert not Path("run/certificates.csv").exists()
        assert certify(f"--limit 8 --shard {shard}/3") == 0
    assert_same_tables("run", "whole")


def test_the_number_of_shards_may_change_and_no_input_counts_twice():
    certify("--limit 8", "whole")
    for shard in ("0/3", "1/2", "0/2"):
        certify(f"--limit 8 --shard {shard}")
    assert sorted(record["idx"] for record in stored()) == list(range(8))
    rewrite(stored() + stored()[:3])  # as when two attempts overlap
    certify("--limit 8")
    assert_same_tables("run", "whole")


def test_a_shard_with_nothing_to_do_succeeds_and_stores_nothing():
    assert certify("--limit 2 --shard 3/4") == 0
    assert not Run.open("run").files() and not Path("run/certificates.csv").exists()
    assert certify("--limit 2 --shard 0/4") == certify("--limit 2 --shard 1/4") == 0
    assert indices() == [0, 1]


def test_an_extended_run_has_no_tables_until_they_are_whole_again():
    certify("--limit 2")
    certify("--limit 6 --shard 0/2")
    assert not list(Path("run").glob("*.csv"))
    certify("--limit 6 --shard 1/2")
    assert indices() == list(range(6))


def test_a_slow_writer_of_shorter_tables_does_not_have_the_last_word(monkeypatch):
    tabulate = tables.tabulate

    def overtaken(run):
        short = tabulate(run)
        monkeypatch.setattr(tables, "tabulate", tabulate)
        certify("--limit 5")
        return short

    monkeypatch.setattr(tables, "tabulate", overtaken)
    certify("--limit 2")
    assert indices() == list(range(5))


def test_ranks_divide_a_shard_between_them(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        certify("--limit 12 --shard 1/3")
    assert [record["idx"] for record in stored()] == [1, 7, 4, 10]


def test_status_gives_what_is_done_what_is_missing_and_the_time_left(capsys):
    certify("--limit 6 --shard 0/3")
    rewrite([record | {"seconds": 900} for record in stored()])
    shutil.copy("run/tallies/edited.jsonl", "run/tallies/second.jsonl")
    capsys.readouterr()
    assert command("status run") == 0
    done, missing, left, forms = capsys.readouterr().out.splitlines()
    assert done.endswith("2 of 6 inputs") and missing.endswith("4: idx 1, 2, 4, 5")
    assert forms.endswith(f"{', '.join(stored()[0]['forms'])}: 2 inputs")
    assert "about 0:30:00" in left  # four inputs of 15 minutes, in two processes
    for path in Run.open("run").files():
        os.utime(path, (0, 0))
    command("status run")
    assert "about 1:00:00 in one process" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["status run", "verify run", "solve run --out new", f"certify {SOURCES} --out run"]
)
def test_a_run_from_a_newer_version_or_a_damaged_one_is_refused(capsys, text):
    certify("--limit 1")
    manifest, _ = json.loads(Path("run/run.json").read_text()), capsys.readouterr()
    Path("run/run.json").write_text(json.dumps({"format": 3}))
    assert "Upgrade certens" in refusal(capsys, command(text))
    del manifest["settings"]["seed"]
    Path("run/run.json").write_text(json.dumps(manifest))
    assert "damaged" in refusal(capsys, command(text))


@pytest.mark.parametrize("name", ["certificates.csv", "regimes.csv", "gradients/0.npy", "run.json"])
def test_a_folder_with_someone_elses_file_is_left_alone(capsys, name):
    path = Path("run", name)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "run.json" in refusal(capsys, command(f"certify {MEMBERS} --data data.npz --out run"))
    assert contents() == {path: b"mine"}
    assert "no run in" in refusal(capsys, command("status nowhere"))
