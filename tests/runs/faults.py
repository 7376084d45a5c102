"""Jobs whose first member runs in a form that gives wrong votes, and an audit that finds out on cue."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from certens.certification.job import Job
from certens.certification.smoothing import Answers, Fault, Smoothing
from certens.errors import InputError

FAULT = Fault(0, "fused", "it differs from the model")


@dataclass
class Script:
    is_sound: bool = False  # the form is never chosen
    fails_after: int | None = None  # so many inputs of the next job
    has_safer_form: bool = True
    after_each: Callable[[], object] = lambda: None
    prepared: list = field(default_factory=list)  # each job's count, and what it was to avoid


def spoilt(found):
    if isinstance(found, Answers):
        return replace(found, prediction=np.full_like(found.prediction, -1))
    return replace(found, certificates=replace(found.certificates, radius=found.certificates.radius + 9))


@pytest.fixture
def faulty(monkeypatch):
    script, prepare = Script(), Smoothing.prepare

    def prepared(job, count, avoid=()):
        script.prepared.append((count, list(avoid)))
        job.is_faulty = not (script.is_sound or (FAULT in avoid and script.has_safer_form))
        prepare(job, count)

    def audited(sample):
        def run(job, read, indices, keep, withdraw, **options):
            def kept(found):
                forms = ("fused" if job.is_faulty else "plain", *["plain"] * (len(found.forms) - 1))
                keep(replace(spoilt(found) if job.is_faulty else found, forms=forms))
                script.after_each()

            for count, index in enumerate(indices):
                if job.is_faulty and count == script.fails_after:
                    script.fails_after, job.is_faulty = None, False
                    withdraw(FAULT)
                    if not script.has_safer_form:
                        raise InputError("No form agrees with the model.")
                    return run(job, read, indices, keep, withdraw, **options)
                sample(job, read, [index], kept, withdraw, **options)

        return run

    monkeypatch.setattr(Smoothing, "prepare", prepared)
    monkeypatch.setattr(Smoothing, "predict", audited(Smoothing.predict))
    monkeypatch.setattr(Job, "certify", audited(Job.certify))
    return script
