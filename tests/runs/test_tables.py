"""The tables follow the records, and nothing else."""

from pathlib import Path

import pytest

from tests.runs.tiny import certify, command, contents, rewrite, stored

pytestmark = pytest.mark.usefixtures("study")


def report(capsys):
    capsys.readouterr()
    assert command("report run --format csv") == 0
    return capsys.readouterr().out


def edit_a_table():
    path = Path("run/certificates.csv")
    path.write_text(path.read_text().replace(",400,0.", ",400,9."))


def edit_a_record():
    rewrite([record | {"label": (record["label"] + 1) % 3} for record in stored()])


def lose_a_record():
    rewrite(stored()[1:])


def test_a_complete_run_is_resumed_to_the_same_summary_and_files(capsys):
    certify("--limit 5")
    summary, before = capsys.readouterr().out, contents()
    assert certify("--limit 5") == 0 and capsys.readouterr().out == summary
    assert contents() == before


@pytest.mark.parametrize("edit", [edit_a_table, edit_a_record, lose_a_record])
def test_a_report_follows_the_records_after_any_edit(capsys, edit):
    certify("--limit 5")
    before = report(capsys)
    edit()
    assert (report(capsys) == before) == (edit is edit_a_table)


def test_the_same_command_mends_an_edited_table():
    certify("--limit 5")
    before = contents()
    edit_a_table()
    assert contents() != before
    assert certify("--limit 5") == 0 and contents() == before


def test_verify_and_report_say_which_inputs_a_run_covers(capsys):
    for flags in ("--limit 2", "--limit 4", "--skip 5 --limit 3"):
        certify(flags)
    for name in ("verify", "report"):
        capsys.readouterr()
        assert command(f"{name} run") == 0
        assert "It covers idx 0 to 3 and 0 to 10 in steps of 5." in capsys.readouterr().out


@pytest.mark.parametrize(("request_", "status"), [("12-every-1", 0), ("1-every-1", 1), ("nothing", 1)])
def test_a_selection_of_the_records_is_called_incomplete(capsys, request_, status):
    certify("--limit 12")
    rewrite([record for record in stored() if record["idx"] % 3 == 0])
    for path in Path("run").glob("*.csv"):
        path.unlink()
    Path("run/requests/12-every-1").rename(f"run/requests/{request_}")
    capsys.readouterr()
    assert command("verify run") == status and "incomplete" in capsys.readouterr().out
    assert command("report run") == 0 and "incomplete" in capsys.readouterr().out
    assert ("4, incomplete" if status else "4 of 12") in report(capsys)
    assert certify("--limit 12") == command("verify run") == 0
