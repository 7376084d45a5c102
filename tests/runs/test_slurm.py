"""`certens submit` and scripts/certify.sbatch, against the daemons of .ci/with-slurm."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from certens.cluster import submissions
from certens.cluster.task import Task
from certens.runs.settings import ClusterSettings, RunSettings, minutes
from tests.runs.tiny import (
    ONE_BY_ONE,
    ROOT,
    SOURCES,
    assert_same_tables,
    certify,
    command,
    indices,
    refusal,
    stored,
    until,
)

pytestmark = pytest.mark.usefixtures("study")
HELD = f"{SOURCES.replace('linear', 'held')} {ONE_BY_ONE} --seed 0 --out run"
ANY_DEVICE = SOURCES.removesuffix("--device cpu")


def ask(text):
    return subprocess.run(shlex.split(text), capture_output=True, text=True, check=True).stdout


def queue(fields="%i"):
    time.sleep(0.1)
    return ask(f"squeue --noheader --array --format={fields}").splitlines()


@pytest.fixture
def slurm(monkeypatch):
    if "CERTENS_TEST_SLURM" not in os.environ:
        pytest.skip("needs the private Slurm of .ci/with-slurm")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield
    if jobs := queue():
        ask(f"scancel --quiet {' '.join(jobs)}")


def test_a_failed_job_is_named_with_its_log_and_only_its_share_is_queued_again(slurm, capsys):
    Path("broken").touch()
    sources = SOURCES.replace("linear", "fails_in_a_job")
    text = f"""submit {sources} --out "the user's run" --seed 0 --limit 6 --jobs 2 --wait"""
    assert command(text) == 1
    log = re.search(r"3 inputs undone\. Its log is (.*)", capsys.readouterr().err)[1]
    assert "a bad node" in Path(log).read_text()
    until(lambda: not queue())

    assert command(text) == 0
    out, err = capsys.readouterr()
    assert "Queued 3 inputs in 1 job" in err and "Certified accuracy on 6 inputs" in out
    assert len(stored("the user's run")) == 6
    certify("--limit 6", "whole")
    assert_same_tables("the user's run", "whole")

    assert command(text) == 0
    assert "nothing was queued" in capsys.readouterr().err and not queue()


def test_a_sweep_queues_a_run_for_each_sigma_and_ends_with_one_table(slurm, capsys):
    text = f"submit {SOURCES} --sigma 0.25 0.5 --out run --seed 0 --limit 2 --member-names a b"
    assert command(text) == command("status run") == 0
    assert capsys.readouterr().out.count(" of 2 inputs") == 2
    assert command(f"{text} --wait") == 0
    out, err = capsys.readouterr()
    assert "Queued" not in err and "| 0.25 | logits" in out and "| 0.5  | logits" in out and "less b" in out
    assert Path("run/envelope.png").exists()
    certify("--limit 2 --sigma 0.5", "whole")
    assert_same_tables("run/sigma-0.5", "whole")


def test_a_signalled_job_requeues_and_goes_on_where_it_was(slurm, capsys):
    Path("hold").touch()
    text = f"submit {HELD} --limit 4"
    assert command(text) == 0
    until(stored)
    (job,), first = queue(), stored()
    ask(f"scancel --signal=USR2 {job}")
    until(lambda: queue("%T") == ["PENDING"])
    Path("hold").unlink()

    assert command(f"{text} --wait") == 0
    assert "still queued or running" in capsys.readouterr().err
    assert "Restarts=1" in ask(f"scontrol show job {job}")
    assert stored()[:1] == first and len(stored()) == 4
    certify(f"{ONE_BY_ONE} --limit 4", "whole")
    assert_same_tables("run", "whole")


def test_the_plain_script_requeues_before_its_time_limit_and_finishes(slurm):
    Path("hold").touch()
    job = ask(f"sbatch --parsable --array=0-1 {ROOT}/scripts/certify.sbatch {HELD} --limit 6").strip()
    until(lambda: stored() and queue("%T") == ["RUNNING"] * 2)
    ask(f"scancel --batch --signal=USR1 {job}_1")
    until(lambda: sorted(queue("%i,%T")) == [f"{job}_0,RUNNING", f"{job}_1,PENDING"])
    Path("hold").unlink()
    until(lambda: not queue())
    certify(f"{ONE_BY_ONE} --limit 6", "whole")
    assert_same_tables("run", "whole")


def test_a_job_with_two_gpus_has_a_process_for_each(slurm):
    assert command(f"submit {SOURCES} --out run --limit 5 --seed 0 --partition gpu --gpus 2 --wait") == 0
    assert [record["idx"] for record in stored()] in ([0, 2, 4, 1, 3], [1, 3, 0, 2, 4])
    assert indices() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("option", ["gpus=2", "gres=gpu:2"])
def test_gpus_that_are_asked_of_sbatch_itself_get_a_process_each(slurm, option):
    assert command(f"submit {ANY_DEVICE} --out run --limit 4 --partition gpu --sbatch hold {option}") == 0
    (job,) = queue()
    assert "NumTasks=2 " in ask(f"scontrol show job {job}")


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("gpus=4", 4),
        ("gpus-per-node=a100:3", 3),
        ("gpus-per-task=1", 1),
        ("gres=gpu", 1),
        ("gres=gpu:a100", 1),
        ("gres=tmp:10,gpu:a100:2", 2),
        ("gres=tmp:10 qos=long", 0),
    ],
)
def test_gpus_are_counted_as_sbatch_counts_them(options, count):
    settings = ClusterSettings(checkpoints=["a.pt"], data="data.npz", out="run", sbatch=options.split())
    assert settings.gpus_in_options() == count


def test_int8_asks_for_no_gpu_even_on_a_partition_that_has_some(slurm):
    assert command(f"submit {ANY_DEVICE} --out run --partition gpu --precision int8 --sbatch hold") == 0
    (job,) = submissions.live_jobs(Path("run"))
    assert job.settings["device"] == "cpu" and "gpu" not in queue("%b")[0]


def test_a_preempted_job_keeps_its_inputs_and_is_waited_for(slurm, monkeypatch, capsys):
    text = f"submit {SOURCES} --out run --limit 2 --sbatch hold"
    command(text)
    states, real = iter(["PREEMPTED"] * 2 + ["PENDING", "CANCELLED"]), submissions.ask

    def preempted(*arguments):
        return [[name, job, next(states)] for name, job, _ in real(*arguments)]

    monkeypatch.setattr(submissions, "ask", preempted)
    assert command(f"{text} --wait") == 1
    assert "is CANCELLED" in capsys.readouterr().err and len(queue()) == 1


def test_submitting_again_leaves_queued_inputs_to_their_jobs(slurm, capsys):
    text = f"submit {SOURCES} --out run --sbatch hold"
    command(f"{text} --limit 6 --jobs 3")
    command(f"{text} --limit 6 --jobs 2")
    assert len(queue()) == 3
    ask(f"scancel {sorted(queue())[1]}")
    capsys.readouterr()
    command("status run")
    assert "2 pending" in capsys.readouterr().out
    command(f"{text} --limit 7 --jobs 3")
    shares = [json.loads(path.read_text())["shares"] for path in Path("run/slurm").glob("certens-*.json")]
    assert sorted(shares) == [[[0, 3], [1, 4], [2, 5]], [[6], [1, 4]]]
    assert len(queue()) == 4

    capsys.readouterr()
    assert "sigma=0.25 and not 0.5" in refusal(capsys, command(f"{text} --sigma 0.5"))
    assert "their own seed" in refusal(capsys, command(f"{text} --seed 1"))
    ask(f"scancel {' '.join({job.partition('_')[0] for job in queue()})}")
    assert command(f"{text} --sigma 0.5 --limit 1 --jobs 3") == 0
    assert len(queue()) == 1


def test_a_login_node_without_a_gpu_queues_gpu_jobs_and_fixes_nothing_of_theirs(slurm, capsys):
    text = f"submit {ANY_DEVICE} --out run --partition gpu --sbatch hold --limit 4"
    assert command(f"{text} --precision float16") == 0
    assert re.fullmatch(r"gres.gpu:1,1:00:00", *queue("%b,%l"))  # the partition allows an hour
    assert not Path("run/run.json").exists()

    # Stand in for the first job, which would start the run.
    certify("--limit 1", "on_cpu")
    manifest = json.loads(Path("on_cpu/run.json").read_text())
    manifest["settings"] |= {"device": "cuda", "precision": "float16"}
    Path("run/run.json").write_text(json.dumps(manifest))
    assert command(f"{text} --limit 5") == 0 and len(queue()) == 2
    capsys.readouterr()
    assert "device=cuda and not cpu" in refusal(capsys, command(f"{text} --gpus 0"))
    assert "precision=float16" in refusal(capsys, command(f"{text} --precision float32"))


def test_options_reach_slurm_from_a_config_file_and_text_stays_text(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    comment = """it's "$(touch made)"; `touch made` #1 \\"""
    config = {
        "partition": "main",
        "account": "lab",
        "time": 90,
        "cpus": 2,
        "sbatch": ["hold", f"comment={comment}"],
    }
    Path("cluster.yaml").write_text(json.dumps(config))
    assert command(f"submit {ANY_DEVICE} --out run --config cluster.yaml --account other") == 0
    assert queue("%P,%a,%l,%c,%k") == [f"main,other,1:30:00,2,{comment}"]
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--data missing.npz", "missing.npz"),
        ("--threats l3", "l3"),
        ("--n 5", "smallest n"),
        ("--partition nowhere", "nvalid partition"),
    ],
)
def test_a_mistake_is_found_before_anything_is_queued(slurm, capsys, flags, named):
    assert named in refusal(capsys, command(f"submit {SOURCES} --out run {flags}"))
    assert not queue() and not list(Path("run").rglob("*.json"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "no sbatch"),
        ("--jobs 0", "jobs"),
        ("--time soon", "HH:MM:SS"),
        ("--shard 0/2", "--jobs"),
        ("--out run%j", "without %"),
        ("--account 'a\nb'", "line breaks"),
        ("--sbatch 'a b=c'", "NAME=VALUE"),
        ("--sbatch array=1-4", "itself"),
        ("--sbatch gpus=2 --gpus 1", "Leave out one"),
        ("--sbatch gpus-per-task=2", "--gpus N"),
        ("--precision int8 --device cuda", "only on a CPU"),
    ],
)
def test_bad_cluster_settings_are_refused_without_a_cluster(monkeypatch, capsys, study, flags, named):
    monkeypatch.setenv("PATH", str(study))
    assert named in refusal(capsys, command(f"submit {SOURCES} --out run {flags}"))


def test_time_limits_are_read_as_sbatch_reads_them():
    forms = {"90": 90, "90:01": 91, "2:30:00": 150, "1-2": 1560, "1-2:30": 1590, "1-0:0:30": 1441, "2h": None}
    assert {form: minutes(form) for form in forms} == forms


def test_a_job_stops_requeueing_only_after_five_attempts_in_a_row_that_saved_nothing():
    task = Task(RunSettings(checkpoints=["a.pt"], data="data.npz", out="run"), [0], ".")
    for _ in range(3):
        for _ in range(4):
            task = task.checkpoint().function
        assert task.checkpoint() is None
        task._saved()
        task = task.checkpoint().function
