"""The race, on a clock that only the models move."""

from types import SimpleNamespace

import pytest
import torch

import certens
from certens.certification.job import Job
from certens.engine import race
from certens.engine.forms import table
from certens.settings import Settings
from tests.engine.models import brightness, greys, rebuild


@pytest.fixture
def machine(monkeypatch):
    """A sample takes `cost(form, batch)` microseconds. The race starts from batches of 64."""
    state = SimpleNamespace(now=0.0, cost=lambda form, batch: 1, built=[])
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr("certens.engine.choosing.batch_range", lambda *_: (64, 512))

    def slowed(name, build):
        def timed(*arguments):
            call = build(*arguments)
            state.built.append(name)

            def run(batch):
                state.now += 1e-6 * len(batch) * state.cost(name, len(batch))
                return call(batch)

            return run

        return timed

    plain = table.named("plain").build
    for form in table.FORMS:
        rebuild(
            monkeypatch,
            form.name,
            slowed(form.name, plain if form.build_seconds else form.build),
        )
    return state


def winner(samples, members=1, **settings):
    job = Job([brightness() for _ in range(members)], greys(0.4), Settings(sigma=0.25, n=900, **settings))
    job.prepare(samples // 1000)
    return job._engine.runner


@pytest.mark.parametrize("fastest", ["fused", "folded", "channels-last", "plain"])
def test_the_fastest_form_wins(machine, fastest):
    machine.cost = lambda form, batch: 1 if form == fastest else 1.2
    assert winner(10**6).forms == (fastest,)


@pytest.mark.parametrize(
    ("best", "limit", "found"), [(16, None, 16), (256, None, 256), (4096, None, 512), (256, 128, 128)]
)
def test_the_fastest_batch_within_the_limits_wins(machine, best, limit, found):
    machine.cost = lambda form, batch: batch / best + best / batch
    assert winner(10**6, batch_size=limit).batch == found


@pytest.mark.parametrize("samples", [20_000, 50_000, 200_000])
def test_a_race_takes_a_small_share_of_the_job(machine, samples):
    machine.cost = lambda form, batch: 1 if form == "fused" else 1.3
    winner(samples)
    assert "plain" in machine.built
    assert machine.now < 0.03 * samples * 1e-6


def test_a_tiny_job_has_no_race(machine):
    winner(5000)
    assert machine.built == ["fused"]
    assert machine.now == pytest.approx(64e-6)


def test_only_a_long_job_tries_the_compiler_unless_it_is_asked_for(machine):
    machine.cost = lambda form, batch: 1000 if form == "compiled" else 2000
    assert winner(10**5).forms == winner(10**7, compile=False).forms == ("fused",)
    assert "compiled" not in machine.built
    assert winner(10**7).forms == winner(1000, compile=True).forms == ("compiled",)


def test_a_named_form_races_only_for_its_batch(machine):
    machine.cost = lambda form, batch: (2 if form == "folded" else 1) * (batch / 128 + 128 / batch)
    runner = winner(10**6, form="folded")
    assert (runner.forms, runner.batch, machine.built) == (("folded",), 128, ["folded"])


def test_members_of_one_architecture_race_once(machine):
    machine.cost = lambda form, batch: 1 if form == "channels-last" else 2
    assert winner(10**6, members=3).forms == ("channels-last",) * 3
    assert machine.built.count("folded") == 1


def test_a_challenger_that_runs_out_of_memory_only_loses(machine):
    def cost(form, batch):
        if batch > 128:
            raise torch.OutOfMemoryError
        return 1000 / batch

    machine.cost = cost
    assert winner(10**6).batch == 128


def test_a_seeded_result_does_not_depend_on_the_winner(machine):
    results = []
    for fastest, best in (("plain", 32), ("folded", 256)):
        machine.cost = lambda form, batch: (form != fastest) + batch / best + best / batch  # noqa: B023
        results.append(certens.certify(brightness(), greys(0.4, 0.55), 0.25, n=80_000, seed=0))
    assert [result.form for result in results] == ["plain", "folded"]
    assert (results[0].counts - results[1].counts).abs().max() <= 1
    torch.testing.assert_close(results[0].radius, results[1].radius, atol=1e-4, rtol=0)


def test_a_plain_model_whose_first_full_batch_does_not_fit_still_runs(machine):
    def cost(form, batch):
        if batch > 32:
            raise torch.OutOfMemoryError
        return 1

    machine.cost = cost
    assert certens.certify(brightness(), greys(0.4), 0.25, n=15_000, form="plain").samples.item() == 15_000
