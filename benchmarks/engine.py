"""What the engine's care costs, and what keeping one saves. Each part yields cases and their figures."""

import statistics
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

import certens
from benchmarks import textbook
from benchmarks.cases import CASES, SIGMA, Case
from benchmarks.timing import timed
from certens.engine import choosing
from certens.engine.audit import Audit
from certens.engine.devices import keep_freed_memory
from certens.engine.engine import Engine
from certens.sampling.sampler import Sampler


@contextmanager
def _clocked(*places):
    """The seconds of each call of these (owner, name) functions."""
    seconds = []

    def clock(function):
        def clocked(*arguments):
            start = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                seconds.append(time.perf_counter() - start)

        return clocked

    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(patch.object(owner, name, clock(getattr(owner, name))))
        yield seconds


def overheads(options):
    """Shares of one call's own time, which a noisy machine blurs far less than a difference of two calls."""
    kind = options.device.partition(":")[0]
    for case in (CASES["resnet20"][kind], Case("resnet20", 30 if kind == "cpu" else 10_000, 1000)):
        members, images = case.build(options.device)
        with (
            _clocked((Audit, "hold"), (Audit, "check")) as audits,
            _clocked((choosing, "race")) as race,
            _clocked((Engine, "_examined")) as examining,
        ):
            whole = timed(lambda: certens.certify(members, images, SIGMA, n=case.n, device=options.device))  # noqa: B023
        shares = (sum(seconds) / whole for seconds in (audits, race, examining))
        yield (
            f"ResNet-20, {case.inputs:,} × {case.n:,}",
            "audits {:.1%}, race {:.1%}, checks {:.1%}".format(*shares),
        )


def smooth(options):
    """`Smooth.predict` and the textbook loop take turns at the same images. Ours includes its set-up."""
    keep_freed_memory()
    for name, count in (("resnet20", 100), ("lenet", 300), ("mlp", 300)):
        (model,), images = Case(name, count).build(options.device)

        def ours(model=model, images=images):
            smoothed = certens.Smooth(model, 10, SIGMA, device=options.device)
            return [smoothed.predict(x, 100, 0.001, 1000) for x in images]

        def theirs(model=model, images=images):
            return [textbook.predict(model, x, SIGMA, 100) for x in images]

        ratio = statistics.median(timed(theirs) / timed(ours) for _ in range(options.rounds))
        yield f"`Smooth.predict` at `n` = 100, {name}, {count} images", f"{ratio:.2f}× the loop"

    (model,), images = Case("resnet50", 1).build(options.device)
    smoothed = certens.Smooth(model, 1000, SIGMA, device=options.device)
    for call in ("first call", "second call", "call after the weights changed"):
        if "changed" in call:
            with torch.no_grad():
                model.network.fc.bias += 0.01
        with _clocked((Sampler, "run")) as sampling:
            whole = timed(lambda: smoothed.predict(images[0], 16, 0.01, 400))
        yield f"set-up of `Smooth`'s {call}, ResNet-50", f"{whole - sum(sampling):.2f} s"
