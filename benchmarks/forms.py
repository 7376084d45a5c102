"""Each form by itself, a sweep of the Triton kernel's tuning, and a profile. Every line names what ran."""

import itertools

import torch

import certens
from benchmarks.cases import SIGMA, Case
from certens.certification.job import Job
from certens.engine.forms.table import FORMS
from certens.engine.race import pace
from certens.errors import first_line
from certens.settings import Settings

_SAMPLES = 20_000  # enough to fill the usual batch, and too few for a GPU's race


def rates(device, network, precisions=("float16", "float32"), compiled=False):
    members, images = Case(network, 1).build(device)
    for precision, form in itertools.product(precisions, FORMS):
        wanted = form.name != "single" and (form.name == "compiled") == compiled
        if wanted and (line := _rate(members, images, device, form.name, precision)):
            yield f"{network}: {line}"


def sweep(device):
    """One entry of the tuning at a time, and in it one number at a time, from the best so far."""
    from certens.engine.forms.conv import triton_stages

    members, images = Case("resnet20", 1).build(device)
    tuning, options = triton_stages.TUNING, [(2, 4, 8), (16, 32), (3, 6, 9), (256, 512, 1024)]
    best = _samples_a_second(members, images, device, "triton", "float16")[0]
    yield f"triton, float16, {tuning}: {best:,.0f} samples/s"
    for (place, values), chunks in itertools.product(enumerate(options), tuning):
        for value in set(values) - {tuning[chunks][place]}:
            before = tuning[chunks]
            tuning[chunks] = (*before[:place], value, *before[place + 1 :])
            try:
                rate = _samples_a_second(members, images, device, "triton", "float16")[0]
                yield f"triton, float16, {tuning}: {rate:,.0f} samples/s"
            except certens.InputError as error:
                rate = 0
                yield f"triton, float16, {tuning}: {first_line(error)}"
            if rate > best:
                best = rate
            else:
                tuning[chunks] = before


def profile(device, inputs, n):
    members, images = Case("resnet20", inputs).build(device)
    job = Job(members, images, Settings(sigma=SIGMA, n=n, seed=0, device=device))
    job.prepare(inputs)
    with torch.profiler.profile() as found:
        job.outcomes(lambda indices: images, range(inputs))
    yield f"resnet20, {inputs:,} × {n:,}: {job._engine.runner.description}"
    for column in ("self_device_time_total", "self_cpu_time_total"):
        yield found.key_averages().table(sort_by=column, row_limit=15, max_name_column_width=60)


def _rate(members, images, device, form, precision):
    try:
        rate, runner = _samples_a_second(members, images, device, form, precision)
    except certens.InputError as error:
        return None if "not for this model" in str(error) else f"{form}, {precision}: {first_line(error)}"
    return "; ".join([f"{runner.description}: {rate:,.0f} samples/s", *runner.refusals])


def _samples_a_second(members, images, device, form, precision):
    job = Job(
        members, images, Settings(sigma=SIGMA, n=_SAMPLES, device=device, form=form, precision=precision)
    )
    job.prepare(1)
    with job._engine.session(job.device):
        return 1 / min(pace(job._engine.runner, 0) for _ in range(5)), job._engine.runner
