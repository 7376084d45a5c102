"""When an audit fails, nothing that the form touched counts, whoever saved it."""

import shutil
from pathlib import Path

import pytest

import certens
from certens.cluster.progress import Follower
from certens.runs import tables
from certens.runs.store import Run, Withdrawal
from tests.runs.faults import FAULT
from tests.runs.faults import faulty as faulty
from tests.runs.tiny import (
    SOURCES,
    assert_same_tables,
    certify,
    command,
    contents,
    indices,
    refusal,
    stored,
    table,
)

pytestmark = pytest.mark.usefixtures("study")
WITHDRAWAL = Withdrawal(**vars(FAULT))


def test_a_failed_audit_voids_earlier_attempts_and_ends_with_the_sound_run(faulty, capsys):
    certify("--limit 3", seed=None)
    wrong, seed = table(), certens.load_run("run").seed
    faulty.fails_after = 1
    assert certify("--limit 6", seed=None) == 0
    assert faulty.prepared == [(3, []), (3, []), (3, [FAULT])]
    assert [record["forms"][0] for record in stored()] == ["fused"] * 4 + ["plain"] * 6

    faulty.is_sound = True
    certify("--limit 6", "sound", seed=seed)
    assert_same_tables("run", "sound")
    assert table()[: len(wrong)] != wrong
    capsys.readouterr()
    assert command("status run") == command("verify run") == command("report run") == 0
    out = capsys.readouterr().out
    assert "plain, plain: 6 inputs" in out and out.count("member0 as fused") == 3
    assert certens.load_run("run").counts.equal(certens.load_run("sound").counts)
    assert certens.load_run("run").form == "plain"


def test_other_shards_inputs_are_missing_until_they_run_again_without_the_form(faulty, capsys):
    certify("--limit 6 --shard 0/2")
    follower = Follower(Path("run"))
    assert follower.done() == {0, 2, 4}
    faulty.fails_after = 1
    assert certify("--limit 6 --shard 1/2") == 0
    assert "Run the shards again" in capsys.readouterr().err
    assert certens.load_run("run").index.tolist() == sorted(follower.done()) == [1, 3, 5]
    assert command("status run") == command("verify run") == 0
    assert capsys.readouterr().out.count("idx 0, 2, 4") == 2 and not Run.open("run").has_tables()
    assert certify("--limit 6 --shard 0/2") == 0
    assert faulty.prepared[-1] == (3, [FAULT]) and indices() == list(range(6))


def test_a_process_stops_using_a_form_that_another_has_withdrawn(faulty):
    faulty.after_each = lambda: Run.open("run").withdraw(WITHDRAWAL)
    assert certify("--limit 4") == 0
    assert [record["forms"][0] for record in stored()] == ["fused"] + ["plain"] * 4
    assert indices() == [0, 1, 2, 3]


def test_a_withdrawal_outlives_a_job_that_finds_no_safer_form(faulty, capsys):
    certify("--limit 2")
    faulty.fails_after, faulty.has_safer_form = 1, False
    assert certify("--limit 4") == 2
    assert not Run.open("run").has_tables()
    capsys.readouterr()
    assert "withdrawn" in refusal(capsys, command("report run"))
    assert "No other form" in refusal(capsys, certify("--limit 4"))
    assert not Run.open("run").done()


def test_the_same_form_of_another_member_and_another_form_of_this_one_stand(faulty):
    certify("--limit 2")
    run = Run.open("run")
    run.withdraw(Withdrawal(1, "fused", "it differs"))
    run.withdraw(Withdrawal(0, "folded", "it differs"))
    assert run.done() == {0, 1}


@pytest.mark.parametrize(("failed", "standing"), [("plain", ["single"]), ("single", [])])
def test_a_model_that_fails_as_it_is_takes_its_faster_forms_with_it(failed, standing):
    withdrawal = Withdrawal(0, failed, "it mixes its batch")
    assert [form for form in ("fused", "plain", "single") if not withdrawal.voids([form])] == standing


def test_tables_that_a_withdrawal_overtakes_do_not_stay(faulty, monkeypatch):
    certify("--limit 2")
    Run.open("run").discard_tables()
    tabulate = tables.tabulate

    def overtaken(run):
        stale = tabulate(run)
        run.withdraw(WITHDRAWAL)
        return stale

    monkeypatch.setattr(tables, "tabulate", overtaken)
    tables.write(Run.open("run"))
    assert not Run.open("run").has_tables()


def test_sealed_tables_that_outlive_a_withdrawal_are_not_believed(faulty, capsys):
    certify("--limit 2")
    faulty.is_sound = True
    certify("--limit 3")
    before = contents()
    Run.open("run").withdraw(WITHDRAWAL)
    for path, content in before.items():
        path.write_bytes(content)
    assert command("report run") == 0 and "1 of 3" in capsys.readouterr().out
    assert command("verify run") == 1
    assert command("status run") == command("verify run") == 0 and indices() == [2]


def test_solving_again_hands_on_the_forms_and_their_withdrawal(faulty):
    certify("--limit 2")
    command("solve run --out solved")
    faulty.fails_after = 1
    certify("--limit 4")
    assert command("solve run --out solved") == command("verify solved") == 0
    assert_same_tables("solved", "run")


def test_records_that_name_no_form_are_void_after_any_withdrawal():
    shutil.copytree(Path(__file__).parent / "fixtures/format1-order2", "run")
    Run.open("run").withdraw(Withdrawal(1, "folded", "it differs"))
    assert not Run.open("run").done()


def test_withdrawn_predictions_do_not_stand(faulty):
    predict = f"predict {SOURCES} --seed 0"
    command(f"{predict} --limit 3 --out a.csv")
    wrong = table(".", "a.csv")
    faulty.fails_after, faulty.has_safer_form = 1, False
    assert command(f"{predict} --limit 6 --out a.csv") == 2 and not Path("a.csv").exists()
    faulty.has_safer_form = True
    assert command(f"{predict} --limit 6 --out a.csv") == 0
    faulty.is_sound = True
    command(f"{predict} --limit 6 --out sound.csv")
    assert table(".", "a.csv") == table(".", "sound.csv") and table(".", "a.csv")[:3] != wrong
