from dataclasses import fields
from pathlib import Path

import pytest

from certens.cli import main
from certens.cli.flags import parse
from certens.cluster.settings import ClusterSettings
from certens.runs.settings import RunSettings
from tests.runs.tiny import assert_same_tables, certify, command, refusal
from tests.runs.tiny import study as study

CONFIG = """
checkpoints: [tiny_models:linear@a.pt, tiny_models:linear@b.pt]
data: data.npz
out: run
sigma: 0.5
n: 400
alpha: 1e-2
seed: 5
limit: 2
device: cpu
threats: [l1, "l2:red"]
two_sided: true
"""


@pytest.fixture(autouse=True)
def config(study):
    Path("run.yaml").write_text(CONFIG)


def settings(text, kind=RunSettings):
    return parse(kind, "certify", text.split(), "checkpoints")


def test_a_config_file_gives_the_run_that_its_flags_would():
    assert command("certify --config run.yaml --sigma 0.25") == 0
    certify("--alpha 0.01 --limit 2 --threats l1 l2:red --two-sided", "flags", seed=5)
    assert_same_tables("run", "flags")


@pytest.mark.parametrize("text", ["c.pt --seed 0 --threats l2 {}", "{} c.pt --seed 0 --threats l2"])
def test_flags_win_wherever_they_stand_and_the_rest_comes_from_the_file(text):
    found = settings(text.format("--config run.yaml"))
    assert (list(found.checkpoints), found.seed, list(found.threats)) == (["c.pt"], 0, ["l2"])
    assert (found.sigma, found.alpha, found.two_sided, found.n0) == (0.5, 0.01, True, 100)


@pytest.mark.parametrize(("written", "read"), [("12:00:00", "12:00:00"), ("90", "90"), ("1-0", "1-0")])
def test_a_second_file_adds_a_cluster_and_its_time_is_not_taken_for_a_number(written, read):
    Path("cluster.yaml").write_text(f"time: {written}\nn: 900")
    found = settings("--config run.yaml --config cluster.yaml", ClusterSettings)
    assert (str(found.time), found.n, found.sigma) == (read, 900, 0.5)
    assert str(settings(f"--config run.yaml --time {written}", ClusterSettings).time) == read


@pytest.mark.parametrize("written", ["12345", "012345", "2024_17", "12e3", "1.10", "2026-01-02"])
def test_a_name_that_looks_like_a_number_needs_no_quotes_and_keeps_its_spelling(written):
    Path("cluster.yaml").write_text(f"account: {written}\ncheckpoints: [{written}]")
    found = settings("--config run.yaml --config cluster.yaml", ClusterSettings)
    assert (found.account, list(found.checkpoints)) == (written, [written])


def test_numbers_truth_and_null_in_a_file_are_read_as_yaml_writes_them():
    Path("more.yaml").write_text(
        "n: 100_000\nweights: [.5, 0.05e+1]\ncompile: false\ndrop_wrong: no\nn0: null"
    )
    found = settings("--config run.yaml --config more.yaml")
    assert (found.n, found.weights, found.n0) == (100_000, [0.5, 0.5], 100)
    assert found.compile is found.drop_wrong is False


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("certify --config cohen", "cifar10-cohen"),
        ("certify --config missing.yaml", "missing.yaml"),
        ("certify --config run.yaml --config typo.yaml", "sigmaa"),
        ("certify --config run.yaml --config broken.yaml", "broken.yaml"),
        ("certify --config run.yaml --config quoted.yaml", "two_sided"),
        ("certify --config run.yaml --config twice.yaml", "Line 3 of the config file sets n a second time"),
        ("certify --config run.yaml --config commas.yaml", "Write 0.25"),
        ("certify --config run.yaml --config spaced.yaml", "Write 1.5"),
        ("certify --config run.yaml --sigmaa 1", "--sigmaa"),
        ("certify --config run.yaml --n many", "many"),
        ("certify --config run.yaml --n 1000.5", "1000.5"),
        ("certify --config run.yaml --estimator best", "adaptive"),
        ("certify a.pt --out run", "--data"),
        ("certify --data data.npz --out run", "checkpoints"),
        ("verify", "RUN"),
    ],
)
def test_a_mistake_in_a_flag_or_a_file_is_named(capsys, text, named):
    Path("typo.yaml").write_text("sigmaa: 1")
    Path("twice.yaml").write_text("n: 500\nseed: 1\nn: 900")
    Path("commas.yaml").write_text("radii: [0,25, 0,5]")
    Path("spaced.yaml").write_text("weights: [1,5, 2]")
    Path("quoted.yaml").write_text('two_sided: "false"')
    Path("broken.yaml").write_text("threats: [l1")
    assert named in refusal(capsys, command(text))


@pytest.mark.parametrize(
    ("text", "read"), [("[0.25,0.5]", [0.25, 0.5]), ("[1,3]", [1, 3]), ("[0, 1]", [0, 1])]
)
def test_a_list_without_decimal_commas_is_read(text, read):
    Path("more.yaml").write_text(f"weights: {text}")
    assert settings("--config run.yaml --config more.yaml").weights == read


@pytest.mark.parametrize(
    ("text", "second"),
    [("0.5 0.25", "0.5/0.25"), (".1 .2 .3 .4 .5 .6", ".1,.2,.3/.4,.5,.6"), ("none 0.5/0.25", "0.5/0.25")],
)
def test_normalize_takes_numbers(text, second):
    assert settings(f"--config run.yaml --normalize {text}").normalization_of(1) == second


def test_a_count_may_be_written_with_an_exponent():
    Path("large.yaml").write_text("n0: 1e3\nsigma: 1.0")
    found = parse(
        RunSettings,
        "certify",
        ["--config", "run.yaml", "--config", "large.yaml", "--n", "1e5"],
        "checkpoints",
    )
    assert [repr(value) for value in (found.n, found.n0, found.sigma)] == ["100000", "1000", "1.0"]


@pytest.mark.parametrize("name", ["imagenet-cohen", "imagenet-cohen.yaml", "configs/imagenet-cohen.yaml"])
def test_a_papers_config_is_found_by_name_outside_the_checkout(name):
    found = settings(f"a.pt --out run --config {name}")
    assert (found.data, found.skip, found.sigma) == ("imagenet", 100, 0.5)


def test_the_users_file_wins_over_a_config_of_that_name_but_a_folder_does_not():
    Path("quick.yaml").write_text("n: 77")
    Path("quick").mkdir()
    assert settings("--config run.yaml --config quick.yaml").n == 77
    assert settings("--config run.yaml --config quick").n == 1000


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["submit", "--help"])
    out = capsys.readouterr().out
    assert [f.name for f in fields(ClusterSettings) if f"--{f.name.replace('_', '-')}" not in out] == [
        "checkpoints"
    ]
