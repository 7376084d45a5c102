"""Sealed tables stand in for the records, and no others do."""

from pathlib import Path

import numpy as np
import pytest

from certens.runs import tables
from certens.runs.store import Run
from tests.runs.tiny import certify, command, contents, rewrite, stored

pytestmark = pytest.mark.usefixtures("study")


def report(capsys):
    capsys.readouterr()
    assert command("report run --format csv") == 0
    return capsys.readouterr().out


def from_the_records(capsys):
    Path("run/tables.seal").unlink()
    return report(capsys)


def edit_a_table():
    path = Path("run/certificates.csv")
    path.write_text(path.read_text().replace(",400,0.", ",400,9."))


def edit_a_record():
    rewrite([record | {"label": (record["label"] + 1) % 3} for record in stored()])


def lose_a_record():
    rewrite(stored()[1:])


@pytest.mark.parametrize(
    "flags", ["--threats l1 l2:red --consensus 1", "--radii 0.1", "--classifiers member1 --limit 1"]
)
def test_the_files_read_back_as_the_records_tabulate(monkeypatch, flags):
    certify(f"--limit 5 {flags}")
    expected = tables.tabulate(Run.open("run"))
    monkeypatch.setattr(Run, "records", None)
    for found, table in zip(
        vars(tables.read(Run.open("run"))).values(), vars(expected).values(), strict=True
    ):
        assert list(found) == list(table)
        for name, column in table.items():
            assert found[name].dtype.kind == column.dtype.kind
            if name.endswith(("gap", "probability")):
                assert found[name] == pytest.approx(column, abs=5e-9)
            else:
                assert np.array_equal(found[name], column)


def test_a_complete_run_is_reported_and_resumed_without_decoding_a_record(monkeypatch, capsys):
    certify("--limit 5")
    summary, before = capsys.readouterr().out, contents()
    with monkeypatch.context() as patch:
        patch.setattr(Run, "records", None)
        assert certify("--limit 5") == 0 and capsys.readouterr().out == summary
        found = report(capsys)
    assert contents() == before and found == from_the_records(capsys)


@pytest.mark.parametrize("edit", [edit_a_table, edit_a_record, lose_a_record])
def test_a_report_follows_the_records_after_any_edit(capsys, edit):
    certify("--limit 5")
    before = report(capsys)
    edit()
    after = report(capsys)
    assert after == from_the_records(capsys) and (after == before) == (edit is edit_a_table)


def test_a_name_of_any_length_reads_back_whole():
    name = "an_ensemble_with_a_long_name"
    assert tables._parsed(f"idx,classifier\n0,{name}\n".encode())["classifier"].tolist() == [name]


def test_the_same_command_mends_an_edited_table():
    certify("--limit 5")
    before = contents()
    edit_a_table()
    assert contents() != before
    assert certify("--limit 5") == 0 and contents() == before


def test_tables_get_no_seal_if_a_record_comes_while_they_are_made(monkeypatch):
    certify("--limit 3", "longer")
    certify("--limit 2")
    run, tabulate = Run.open("run"), tables.tabulate

    def overtaken(run):
        Path("run/tallies/late.jsonl").write_bytes(b"".join(Run.open("longer").lines()))
        return tabulate(run)

    run.discard_tables()
    monkeypatch.setattr(tables, "tabulate", overtaken)
    tables.write(run)
    assert not Path("run/tables.seal").exists()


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
