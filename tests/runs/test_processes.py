"""Runs under real processes, signals and limits."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import certens
from certens.cluster.progress import Follower
from certens.runs import runner, tables
from certens.runs.predictions import Predictions
from tests.runs.tiny import (
    ONE_BY_ONE,
    SOURCES,
    assert_same_tables,
    certify,
    command,
    forks,
    indices,
    make_study,
    spawn,
    stored,
    table,
    until,
)

pytestmark = pytest.mark.usefixtures("study")
PREDICT = f"predict {SOURCES} {ONE_BY_ONE}"

KILLED_WHILE_DRAWING = """
import io, os, signal, sys
from tqdm import tqdm
from certens.console import progress_bar

class Deadly(io.StringIO):
    def write(self, text):
        os.kill(os.getpid(), signal.SIGKILL)

def draw(bar, file):
    if not (child := os.fork()):
        signal.alarm(30)
        bar(total=1, file=file).close()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

tqdm.monitor_interval = 0
for bar in (tqdm, progress_bar):  # the locks are made before the forks, and so are inherited
    bar(total=1, file=io.StringIO()).close()
print(draw(progress_bar, Deadly()), draw(progress_bar, io.StringIO()), draw(tqdm, io.StringIO()))
"""


def finish(process):
    process.join(120)
    return process.exitcode


def test_fifty_kills_lose_double_and_change_no_input():
    make_study(300)
    chance, follower, kills, seen = random.Random(0), Follower(Path("run")), 0, {}
    while kills < 50:
        # Each attempt asks for two more inputs, so that kills also fall while the tables are written.
        done = len(follower.done())
        process = spawn(f"certify {SOURCES} {ONE_BY_ONE} --seed 7 --out run --limit {done + 2}")
        if chance.random() < 0.7:
            until(lambda: len(follower.done()) > done or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.06))
        process.kill()
        assert finish(process) in (0, -signal.SIGKILL)
        kills += process.exitcode != 0
        now = {record["idx"]: record for record in stored()}
        assert seen.items() <= now.items()
        seen = now
        if Path("run/certificates.csv").exists():
            assert indices() == sorted(seen)
    limit = len(seen) + 2
    assert limit > 25
    assert certify(f"{ONE_BY_ONE} --limit {limit}", seed=None) == command("verify run") == 0
    assert sorted(record["idx"] for record in stored()) == list(range(limit))
    certify(f"{ONE_BY_ONE} --limit {limit}", "whole", seed=7)
    assert_same_tables("run", "whole")


def test_shards_that_start_at_once_with_no_seed_agree_on_one():
    barrier = forks().Barrier(6)
    shards = [
        spawn(f"certify {SOURCES} --out run --limit 12 --shard {i}/6", f"log{i}", barrier) for i in range(6)
    ]
    assert [finish(shard) for shard in shards] == [0] * 6
    certify("--limit 12", "whole", seed=certens.load_run("run").seed)
    assert_same_tables("run", "whole")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_in_the_middle_of_an_input_and_leaves_its_tables(stop):
    Path("hold").touch()
    text = f"certify {SOURCES.replace('linear', 'held')} {ONE_BY_ONE} --out run --limit 4"
    process = spawn(text)
    until(stored)
    time.sleep(0.2)
    os.kill(process.pid, stop)
    assert finish(process) == 128 + stop
    assert "stopped" in Path("log").read_text() and "Traceback" not in Path("log").read_text()
    assert indices() == [0]
    Path("hold").unlink()
    assert command(text) == 0 and indices() == [0, 1, 2, 3]


def test_a_large_run_stops_without_reading_its_records(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    certify("--limit 2")
    monkeypatch.setattr(runner, "_QUICK_TABLES", 100)
    monkeypatch.setattr(runner.Certifying, "_sample", interrupt)
    monkeypatch.setattr(tables, "tabulate", None)
    assert certify("--limit 4") == 128 + signal.SIGINT


@pytest.mark.parametrize("room", [1000, 20_000])  # run.json does not fit; the third record does not
def test_a_full_disk_is_named_and_loses_only_what_was_in_flight(room):
    assert (
        finish(spawn(f"certify {SOURCES} {ONE_BY_ONE} --seed 0 --out run --limit 8", largest_file=room)) == 2
    )
    assert "certens: Cannot write run/" in Path("log").read_text()
    assert bool(stored()) == (room > 1000) and not list(Path("run").glob(".*"))
    assert certify(f"{ONE_BY_ONE} --limit 8") == command("verify run") == 0
    assert len(stored()) == 8
    certify(f"{ONE_BY_ONE} --limit 8", "whole")
    assert_same_tables("run", "whole")


def test_two_ranks_of_torchrun_give_the_certificates_of_one_process():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    text = f"-m torch.distributed.run {launch} -m -- certens certify {SOURCES} --out run --limit 6 --seed 0"
    ended = subprocess.run([sys.executable, *text.split()], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    assert len(list(Path("run/tallies").iterdir())) == 2 and len(stored()) == 6
    certify("--limit 6", "whole")
    assert_same_tables("run", "whole")


def test_a_process_killed_while_it_draws_our_bar_stalls_no_bar_of_its_siblings():
    ended = subprocess.run([sys.executable, "-c", KILLED_WHILE_DRAWING], capture_output=True, text=True)
    assert ended.stdout.split() == [str(-signal.SIGKILL), "0", "0"], ended.stderr


def assert_predictions_are_whole(limit):
    assert command(f"{PREDICT} --out a.csv --limit {limit}") == 0
    seed = Predictions.open("a.csv.run").spec.settings.seed
    command(f"{PREDICT} --out whole.csv --limit {limit} --seed {seed}")
    assert table(".", "a.csv") == table(".", "whole.csv") and len(table(".", "a.csv")) == limit


def test_kills_lose_and_double_no_prediction():
    chance, seen = random.Random(0), []
    for _ in range(12):
        process = spawn(f"{PREDICT} --out a.csv --limit {len(seen) + 2}")
        until(lambda: len(stored("a.csv.run")) > len(seen) or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.01))
        process.kill()
        assert finish(process) in (0, -signal.SIGKILL)
        assert stored("a.csv.run")[: len(seen)] == seen
        seen = stored("a.csv.run")
        if Path("a.csv").exists():
            assert len(table(".", "a.csv")) == len(seen)
    assert_predictions_are_whole(26)
    assert sorted(record["idx"] for record in stored("a.csv.run")) == list(range(26))


@pytest.mark.parametrize("shards", [["0/2", "1/2"], ["0/1", "0/1"]])
def test_two_processes_share_one_file_of_predictions(shards):
    barrier = forks().Barrier(2)
    started = [
        spawn(f"{PREDICT} --out a.csv --limit 8 --shard {shard}", f"log{i}", barrier)
        for i, shard in enumerate(shards)
    ]
    assert [finish(process) for process in started] == [0, 0]
    shared = table(".", "a.csv")
    assert_predictions_are_whole(8)
    assert table(".", "a.csv") == shared


def test_a_full_disk_loses_no_prediction():
    command(f"{PREDICT} --out a.csv --limit 1")
    assert finish(spawn(f"{PREDICT} --out a.csv --limit 20", largest_file=1500)) == 2
    assert "certens: Cannot write a.csv.run/tallies" in Path("log").read_text()
    assert 2 < len(stored("a.csv.run")) < 20
    assert_predictions_are_whole(20)
    assert len(stored("a.csv.run")) == 20
