import contextlib
import json
import shutil
from pathlib import Path

import pytest

from certens.maths import bounds
from certens.runs.store import Run
from tests.runs.tiny import certify, command, make_study, rewrite, stored

CLASSIFIERS, BALLS = ["member0", "member1", "mixture"], ["l2", "l1", "linf", "l2:red"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("verify")):
        make_study()
        certify(
            f"--limit 3 --n 20000 --order 2 --threats {' '.join(BALLS)} --classifiers {' '.join(CLASSIFIERS)}"
        )
    return folder / "run"


@pytest.fixture(autouse=True)
def run(original, tmp_path, monkeypatch):
    """A copy of the run, with no model or data near it."""
    shutil.copytree(original, tmp_path / "run")
    monkeypatch.chdir(tmp_path)


def faults(capsys):
    capsys.readouterr()
    assert command("verify run") == 1
    *lines, last = capsys.readouterr().out.splitlines()
    assert lines and last.startswith("FAILED")
    return lines


def assert_named(capsys, records, record, k):
    """Only the record itself is left to give the edit away."""
    rewrite(records)
    for path in Path("run").glob("*.csv"):
        path.unlink()
    Path("run/requests/9-every-1").touch()
    assert all(line.startswith(f"idx {record['idx']}, {CLASSIFIERS[k]}: ") for line in faults(capsys))


def test_an_untouched_run_passes_and_so_does_one_that_is_sealed_again(capsys):
    assert command("verify run") == 0
    assert "All 36 radii of 3 inputs" in capsys.readouterr().out
    rewrite(stored())
    assert command("verify run") == 0


@pytest.mark.parametrize(
    ("name", "column", "who"),
    [
        ("certificates.csv", "radius_l1", "member1"),
        ("certificates.csv", "predict", "member1"),
        ("certificates.csv", "samples", "member1"),
        ("regimes.csv", "gap", "mixture"),
    ],
)
def test_an_edited_cell_fails_with_its_row_and_column(capsys, name, column, who):
    rows = [line.split(",") for line in Path("run", name).read_text().splitlines()]
    row, place = next(row for row in rows if row[0] == "1" and who in row), rows[0].index(column)
    row[place] = f"{float(row[place]) + 1e-7:.8f}"
    Path("run", name).write_text("".join(",".join(row) + "\n" for row in rows))
    (fault,) = faults(capsys)
    assert fault.startswith(f"{name}, idx 1, {who}: {column}")


@pytest.mark.parametrize("edit", [lambda rows: rows[:-1], lambda rows: rows + rows[-1:]])
def test_a_missing_or_doubled_row_fails(capsys, edit):
    path = Path("run/certificates.csv")
    path.write_text("".join(edit(path.read_text().splitlines(keepends=True))))
    (fault,) = faults(capsys)
    assert "idx 2, mixture" in fault


def test_a_table_of_zeros_as_a_power_cut_leaves_it_fails_by_name(capsys):
    Path("run/certificates.csv").write_bytes(bytes(2**18))
    assert faults(capsys)[0].startswith("certificates.csv")


def test_an_input_that_is_saved_during_the_check_is_no_fault(monkeypatch):
    for path in Path("run").glob("*.csv"):
        path.unlink()
    (path,) = Path("run/tallies").iterdir()
    *earlier, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(earlier))
    lines = Run.lines

    def growing(run):
        yield from lines(run)
        path.write_bytes(b"".join([*earlier, last]))

    monkeypatch.setattr(Run, "lines", growing)
    assert command("verify run") == 0


def test_rows_without_any_record_fail(capsys):
    shutil.rmtree("run/tallies")
    assert "idx 0, member0: no record" in faults(capsys)[0]


def test_missing_tables_fail_until_status_has_written_them(capsys):
    Path("run/regimes.csv").unlink()
    assert "certens status" in faults(capsys)[0]
    assert command("status run") == command("verify run") == 0


def test_an_edit_that_leaves_the_checksum_behind_fails(capsys):
    (path,) = Path("run/tallies").iterdir()
    path.write_bytes(path.read_bytes().replace(b'{"idx":1,"label":', b'{"idx":1,"label":1'))
    assert faults(capsys)[0].startswith("idx 1: its record was changed")


@pytest.mark.parametrize("ball", range(len(BALLS)))
def test_a_radius_raised_by_a_thousandth_fails_though_its_checksum_fits(capsys, ball):
    records = stored()
    record = max(records, key=lambda record: record["radius"][1][0])
    record["radius"][1][ball] *= 1.001
    assert_named(capsys, records, record, 1)


@pytest.mark.parametrize(
    ("edited", "to_top", "to_rival", "named"),
    [
        (2, 1, -1, 2),
        (2, -1, 1, 2),
        (1, 1, -1, 2),  # the mixture's record repeats each member's misses, and is found to differ
        (1, 1, 0, 1),
        (1, 0, -(10**6), 1),
    ],
)
def test_an_edited_count_fails_though_its_checksum_fits(capsys, edited, to_top, to_rival, named):
    records = stored()
    record = next(r for r in records if r["radius_zeroth"][edited] > 0 and len(r["counts"][edited][0]) > 1)
    voted, votes = record["counts"][edited]
    top = voted.index(record["top"][edited])
    votes[top] += to_top
    votes[top - 1] += to_rival
    assert_named(capsys, records, record, named)


def test_an_edited_prediction_fails_though_its_checksum_fits(capsys):
    records = stored()
    records[0]["predict"][1] = (records[0]["top"][1] + 1) % 3
    assert_named(capsys, records, records[0], 1)


@pytest.mark.parametrize(("size", "entry"), [(3, 0), (3, 1), (3, 2), (4, 0), (4, 1), (4, 2), (4, 3)])
def test_an_edited_slab_or_multiplier_fails_though_its_checksum_fits(capsys, size, entry):
    assert command("solve run --out first --order 1 --one-sided") == 0
    shutil.rmtree("run")
    Path("first").rename("run")
    records = stored()
    record, k, witness = next(
        (record, k, witness)
        for record in records
        for k, witnesses in enumerate(record["witnesses"])
        for witness, radius in zip(witnesses, record["radius"][k], strict=True)
        if len(witness) == size and radius == pytest.approx(0.25 * witness[0], rel=1e-12)
    )
    witness[entry] *= 1.5
    assert_named(capsys, records, record, k)


@pytest.mark.parametrize(
    "edit",
    [
        lambda march: march[3].pop(0),
        lambda march: march[3].clear(),
        lambda march: march.__setitem__(2, march[2] * 1.1),
        lambda march: march[3][0].__setitem__(1, march[3][0][1] + 10),
    ],
)
def test_an_edited_march_fails_though_its_checksum_fits(capsys, edit):
    records = stored()
    record, march = next((record, march) for record in records for march in record["marches"])
    edit(march)
    assert_named(capsys, records, record, march[0])


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["counts"][0][0].__setitem__(0, 99),
        lambda record: record["counts"][0][1].append(5),
        lambda record: record["witnesses"][0].__setitem__(0, [1.0]),
        lambda record: record["radius"].pop(),
        lambda record: record.pop("top"),
        lambda record: record.update(gradient=None),
    ],
)
@pytest.mark.parametrize("idx", [0, 2])
def test_a_record_of_the_wrong_shape_is_named(capsys, edit, idx):
    records = stored()
    edit(records[idx])
    rewrite(records)
    assert faults(capsys)[0].startswith(f"idx {idx}: its record")


def test_claiming_a_smaller_alpha_fails_even_if_the_records_are_bound_to_it(capsys):
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["settings"]["alpha"] /= 2
    Path("run/run.json").write_text(json.dumps(manifest))
    assert "other settings" in faults(capsys)[0]
    rewrite([record | {"specification": Run.open("run").manifest.digest} for record in stored()])
    assert any("not proved" in fault for fault in faults(capsys))


@pytest.mark.parametrize("field", ["samples", "moment"])
def test_a_solver_that_gives_the_moments_more_samples_or_alpha_than_their_look_has_is_found(
    field, capsys, monkeypatch
):
    honest = bounds._gradient_bounds

    def generous(seen, method, q, samples, delta):
        if field == "samples":
            return honest(seen, method, q, 4 * samples, delta)
        return honest(seen, method, q, samples, 100 * delta)

    monkeypatch.setattr(bounds, "_gradient_bounds", generous)
    assert command("solve run --out solved") == 0
    shutil.rmtree("run")
    shutil.move("solved", "run")
    assert any("l1" in line for line in faults(capsys))
