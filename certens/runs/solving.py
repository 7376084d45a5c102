"""A run's tallies solved again, with no model: into a new run, or as a plan for a later one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from certens.errors import InputError
from certens.maths.arrays import Floats, Integers
from certens.maths.certificates import solve
from certens.maths.spending import check_can_certify
from certens.maths.stopping import Schedule
from certens.maths.tally import extrapolate
from certens.runs import records
from certens.runs.specification import RunSpecification
from certens.runs.store import Run
from certens.storage import whole_file


def changed(run: Run, **changes: Any) -> RunSpecification:
    """The run's specification with another `alpha`, `estimator`, `order` or `two_sided`."""
    sampled = run.spec.method.order
    order = changes.get("order", sampled)
    if order > sampled:
        raise InputError(
            f"The run in {run.folder} kept tallies of order {sampled} only. "
            f"Certify again with --order {order}."
        )
    if changes.get("order") == 0 and run.spec.method.shares == "pilot":  # as when certifying
        changes.setdefault("two_sided", False)
    return run.spec.changed(**changes, keep_gradients=run.spec.settings.keep_gradients and order > 0)


def solve_again(run: Run, spec: RunSpecification, out: str) -> Run:
    """A run in `out` with the same tallies. If a solve was cut short there, this finishes it."""
    if Path(out).expanduser().resolve() == run.folder.resolve():
        raise InputError(
            "A run is solved into another folder, so that it stays as it is. Choose another --out."
        )
    finished = run.done()  # before its requests are read, as a growing run makes those first
    new = Run.find(out) or Run.start(out, spec, run.manifest.origin)
    new.spec.check_same(spec, out)
    for withdrawal in run.withdrawals():
        if withdrawal not in new.withdrawals():
            new.withdraw(withdrawal)
    for request in run.requests():
        new.request(request)
    done = new.done()
    if done >= finished:
        return new
    append = new.appender()
    new.discard_tables()
    source = Run(run.folder, replace(run.manifest, spec=spec))  # reads only what the new order uses
    for part in source.records(skip=done):
        if spec.settings.keep_gradients:
            for index in part.summary.index:
                gradient = run.gradient_path(index).read_bytes()
                with whole_file(new.gradient_path(index)) as copy:
                    copy.write(gradient)
        fields = records.encode(part.summary, solve(part.summary, spec.method))
        append(zip(part.heads, fields, strict=True))
    return new


def what_if(run: Run, spec: RunSpecification, sizes: Sequence[int]) -> Floats:
    """(sizes, inputs, classifiers, zeroth order and then the balls): radii that such samples might give.

    They are 0 where the prediction is wrong. These are forecasts from the observed shares (Mohapatra et al.
    2020), and certify nothing.
    """
    if spec.method.is_exact:
        raise InputError("Under split-exact every pass is counted, so there is no other n to forecast.")
    methods = [replace(spec.method, schedule=Schedule.fixed(n)) for n in sizes]
    for method in methods:
        check_can_certify(method)
    parts = []
    for part in run.records():
        by_size = []
        for method in methods:
            found = solve(extrapolate(part.summary, method.n, method.mixture), method)
            radii = np.concatenate([found.zeroth[..., None], found.radius], -1)
            correct = found.prediction == part.label[:, None]
            by_size.append(np.where(correct[..., None], radii, 0))
        parts.append(np.stack(by_size))
    return np.concatenate(parts, 1)


def hits_and_misses(run: Run) -> Integers:
    """(inputs, members, 2): the votes for the label and against it, which are all that a mixture needs.

    Inputs that stopped early are scaled up to the whole sample.
    """
    n, voters = run.spec.method.n, run.spec.voters
    if len(voters.members) < 2 or not voters.has_every_member:
        raise InputError(
            f"The run in {run.folder} lacks the votes of two or more members, each by itself. "
            "Certify several checkpoints, without --classifiers."
        )
    parts = []
    for part in run.records(proofs=False):
        votes = extrapolate(part.summary, n, None).counts[:, : len(voters.members)]
        parts.append(votes[np.arange(len(votes)), :, part.label])
    hits = np.concatenate(parts)
    return np.stack([hits, n - hits], -1)
