"""What is decided on a GPU, with stand-ins for its streams, graphs and memory."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from certens.certification.job import Job
from certens.engine import choosing, devices, graphs
from certens.engine.forms import check
from certens.engine.member import Member
from certens.settings import Settings
from tests.engine.models import brightness, greys, tamper


@pytest.fixture
def cuda(monkeypatch):
    """As in torch, a capture whose end fails puts back neither the stream nor the generator."""
    state = SimpleNamespace(stream=None, made=[], captured_on=[], fails=False, mode=0, generator="own")

    class Stream:
        def __init__(self, device):
            state.made.append(self)

        def wait_stream(self, other):
            pass

    @contextmanager
    def on(stream):
        before, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def graph(_, stream, capture_error_mode):
        before, state.stream = state.stream, stream
        state.captured_on.append((stream, state.generator))
        yield
        if state.fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        state.stream = before

    state.stream = state.default = Stream(None)
    generator = SimpleNamespace(
        graphsafe_get_state=lambda: state.generator,
        clone_state=lambda: "spare",
        graphsafe_set_state=lambda value: setattr(state, "generator", value),
    )
    stand_ins = {
        "Stream": Stream,
        "stream": on,
        "graph": graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),  # an empty graph
        "current_stream": lambda: state.stream,
        "get_sync_debug_mode": lambda: state.mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "mode", mode),
        "default_generators": {None: generator},
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    graphs._stream.cache_clear()
    yield state
    graphs._stream.cache_clear()


def test_every_capture_on_a_device_uses_its_one_stream_and_a_spare_generator(cuda):
    for _ in range(3):
        graphs.Captured(torch.neg, torch.ones(2))
    assert len(cuda.made) == 2
    assert cuda.captured_on == [(cuda.made[1], "spare")] * 3


def test_a_failed_capture_is_told_and_leaves_the_stream_and_the_generator_as_they_were(cuda, capsys):
    cuda.fails = True
    with pytest.raises(RuntimeError, match="during capture"):
        graphs.Captured(torch.neg, torch.ones(2))
    assert (cuda.stream, cuda.generator, cuda.mode) == (cuda.default, "own", 0)
    assert "could not be captured" in capsys.readouterr().err


def test_a_model_that_waits_is_never_captured_and_no_other_thread_gets_an_error(cuda):
    def waiting(batch):
        assert cuda.mode != "error"
        if cuda.mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return batch

    with pytest.raises(ValueError, match="waits"):
        graphs.Captured(waiting, torch.ones(2))
    assert cuda.captured_on == []


def examined(**settings):
    job = Job([brightness()], greys(0.4, 0.6), Settings(sigma=0.25, n=100, device="cpu", **settings))
    job.prepare(1)
    return job._engine.runner.checkers[0].member, job._request


def test_an_empty_graph_fails_the_check_and_the_form_runs_without_it(cuda, monkeypatch):
    member, _ = examined()
    form = choosing.table.named("fused")
    built = form.build(member, torch.float32, member.probe.example)
    monkeypatch.setattr(Member, "device", torch.device("cuda", 0))
    checker = check.Checker(member, torch.float32)
    assert checker.passing(form, 16, built).call is built
    assert "scores stray" in checker.refused["fused in a CUDA graph"]


@pytest.mark.parametrize(
    ("fails", "form", "precision"),
    [(False, None, "float16"), (True, None, "float32"), (False, "plain", "float32")],
)
def test_the_default_precision_is_settled_on_a_full_batch(fails, form, precision, monkeypatch):
    member, request = examined(form=form)
    monkeypatch.setattr(choosing, "batch_range", lambda *_: (64, 64))
    for name in ("folded", "channels-last", "plain") if fails else ():
        tamper(monkeypatch, name, lambda scores, call: scores * torch.inf if len(scores) == 64 else scores)
    runner = choosing.first_runner([member], replace(request, device=torch.device("cuda", 0)), [], 1000, None)
    assert runner.precision == precision
    assert any("does not run as float16" in line for line in runner.refusals) == fails


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    def batches(free, cached):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 * 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: cached + 2**30)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2**30)
        return devices.batch_range(torch.device("cuda", 0), 4 * 64 * 112 * 112, 10**8, 1)  # a ResNet-50

    assert batches(2**28, 78 * 2**30) == batches(78 * 2**30, 2**28) == (128, 1024)


@pytest.mark.parametrize(("most", "form", "batch"), [(0, "folded", 64), (16, "fused", 16)])
def test_no_engine_means_no_memory_only_if_a_small_batch_has_one(most, form, batch, monkeypatch):
    def convolve(scores, call):
        if len(scores) > most:
            raise RuntimeError("FIND was unable to find an engine to execute this computation")
        return scores

    tamper(monkeypatch, "fused", convolve)
    job = Job([brightness()], greys(0.4), Settings(sigma=0.25, n=100, batch_size=64, device="cpu"))
    job.prepare(1)
    assert (job._engine.runner.forms, job._engine.runner.batch) == ((form,), batch)
