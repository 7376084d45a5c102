"""From examined models to a runner: the precision, each member's form, and the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from certens.console import note
from certens.engine import needs
from certens.engine.devices import batch_range, is_out_of_memory, power_of_two
from certens.engine.faults import Fault
from certens.engine.forms import table
from certens.engine.forms.check import Checked, Checker
from certens.engine.forms.scoring import storage_dtype
from certens.engine.forms.table import Form
from certens.engine.member import Member
from certens.engine.race import race
from certens.engine.runner import Runner
from certens.errors import InputError
from certens.maths.noises import Noise
from certens.maths.voters import Voters

_AUDIT = "in an audit, "


@dataclass(frozen=True)
class Request:
    """All that decides how some models are run, but for their weights and the job's length."""

    voters: Voters
    noises: tuple[Noise, ...]
    device: torch.device
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the inputs and the noise
    precision: str | None
    form: str | None
    batch_size: int | None
    compile: bool | None


@dataclass(frozen=True)
class Hint:
    """The forms and the batch of the last runner. They are tried first, as new weights leave speeds alone."""

    forms: tuple[str, ...]
    batch: int


class _NoForm(InputError):
    """A member passes in no form at this precision."""


def first_runner(
    members: Sequence[Member], request: Request, faults: Sequence[Fault], samples: int, hint: Hint | None
) -> Runner:
    """Settle the precision, and give each member the first form that passes on a full batch."""
    if request.precision == "int8" and request.device.type != "cpu":
        raise InputError("int8 runs only on a CPU. Give the device cpu, or leave the precision out.")
    batch = hint.batch if hint else _usual_and_largest_batch(members, request, samples)[0]

    def at(precision: torch.dtype) -> Runner:
        checkers = [
            Checker(member, precision, whole_batches=j not in needs.run_on_dissent(request.voters))
            for j, member in enumerate(members)
        ]
        return refit(Runner(tuple(checkers), {}, batch), request, faults, hint)

    if request.precision is not None:
        return at(getattr(torch, request.precision))
    if request.device.type == "cuda" and request.dtype == torch.float32:
        as_given = request.form is not None and not table.named(request.form).rewrites
        if not (as_given or any(each.runs_as_it_is or each.unbatched for each in members)):
            try:
                return at(torch.float16)
            except _NoForm as error:
                reason = str(error).partition("\n")[0]
            runner = at(torch.float32)
            runner.checkers[0].refused["float16"] = reason
            return runner
    return at(request.dtype)


def refit(runner: Runner, request: Request, faults: Sequence[Fault], hint: Hint | None = None) -> Runner:
    """Fill in the members that have no form, at a smaller batch if memory is short. The precision stays."""
    while True:
        try:
            entries = {
                j: runner.entries.get(j) or _first_passing(runner, j, request, faults, hint)
                for j in (*needs.always_run(request.voters), *needs.run_on_dissent(request.voters))
            }
            return replace(runner, entries=entries)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        runner = halved(runner)  # outside the handler, whose traceback holds the batch


def halved(runner: Runner) -> Runner:
    if runner.batch == 1:
        device = runner.example.device
        raise InputError(f"{device} has no memory left for even one sample. Free some, or use another.")
    return Runner(runner.checkers, {}, runner.batch // 2)


def fastest(runner: Runner, request: Request, faults: Sequence[Fault], samples: int, before: int) -> Runner:
    """Race for a job of this many samples. The runner was made for `before` of them, or is new at 0."""
    members = [checker.member for checker in runner.checkers]
    if any(member.reference.draws for member in members):  # its draws, and so its votes, follow the batch
        return runner
    usual, largest = _usual_and_largest_batch(members, request, samples)
    if before and usual > max(runner.batch, power_of_two(2 * before)):  # that job was too short to fill it
        runner = refit(Runner(runner.checkers, {}, usual), request, faults)
    forms = {j: _candidates(runner, j, request, faults) for j in runner.entries}
    if request.compile:  # it was asked for, so it need not win
        forms = {j: [] if runner.forms[j] == "compiled" else each for j, each in forms.items()}
    return race(runner, forms, largest, samples)


def _usual_and_largest_batch(members: Sequence[Member], request: Request, samples: int) -> tuple[int, int]:
    size = request.dtype.itemsize
    activation = size * max(member.largest_activation for member in members)
    parameters = size * max(sum(map(torch.numel, each.reference.model.parameters())) for each in members)
    limit = min(request.batch_size or 2 * samples, power_of_two(2 * samples))
    usual, largest = batch_range(request.device, activation, parameters, len(members))
    return min(usual, limit), min(largest, limit)


def _candidates(runner: Runner, j: int, request: Request, faults: Sequence[Fault]) -> list[Form]:
    """The forms that a member may take, in the order in which they are tried."""
    checker = runner.checkers[j]
    member, precision = checker.member, checker.precision
    failed = {fault.form for fault in faults if fault.member == j}
    forms = [form for form in table.FORMS if form.applies(member, precision)]
    # A lower precision that strays in a batch would stray on one sample too, only slowly.
    single_may_help = precision == storage_dtype(precision) or member.unbatched is not None
    last_resort = {"single"} if single_may_help else set()
    if member.unbatched is not None or failed & {"plain", "single"}:
        forms = [form for form in forms if form.name in last_resort]
    elif failed or member.runs_as_it_is:  # straight to the safest, as each step down costs a replay
        forms = [form for form in forms if form.name == "plain" or form.name in last_resort]
    elif request.form is None:
        forms = [form for form in forms if form.races or form.name in last_resort]
        if request.compile is False or j in needs.run_on_dissent(request.voters):
            forms = [form for form in forms if form.name != "compiled"]
        elif request.compile:
            forms.sort(key=lambda form: form.name != "compiled")
    if request.form is not None and not failed:
        safer = "single" if request.form == "plain" and member.unbatched else request.form
        forms = [form for form in forms if form.name == safer]
    return [form for form in forms if form.name not in failed]


def _first_passing(
    runner: Runner, j: int, request: Request, faults: Sequence[Fault], hint: Hint | None
) -> Checked:
    checker, forms = runner.checkers[j], _candidates(runner, j, request, faults)
    checker.refused |= {fault.form: _AUDIT + fault.reason for fault in faults if fault.member == j}
    if checker.member.unbatched is not None and request.form != "single":
        checker.refused["plain"] = checker.member.unbatched
    # A form that is slow to build must repay that in a race.
    wanted = (request.form, "compiled" if request.compile else None)
    forms = [form for form in forms if form.build_seconds == 0 or form.name in wanted]
    if hint and hint.forms[j] != "single":
        forms.sort(key=lambda form: form.name != hint.forms[j])
    for form in forms:
        if entry := checker.passing(form, runner.batch):
            checker.refused.pop(form.name, None)
            if form.name == "single" and request.form != "single" and "plain" in checker.refused:
                note(f"member{j} runs on one sample at a time, which is slow: {checker.refused['plain']}.")
            return entry
    raise _no_form(checker, runner.precision, request)


def _no_form(checker: Checker, precision: str, request: Request) -> _NoForm:
    name = checker.member.reference.name
    reasons = [reason for form, reason in checker.refused.items() if form != "float16"]
    audited = [reason for reason in reasons if reason.startswith(_AUDIT)]
    reasons = audited or reasons
    if precision == "int8" and request.form not in (None, "quantised"):
        return _NoForm(f"int8 has only the form quantised, and not {request.form}.\nLeave the form out.")
    if precision == "int8":
        cause = reasons[-1] if reasons else "it is not for this model or this processor"
        remedy = "int8 is for convolutional networks that torch.fx can trace, on an x86 CPU. Use float32."
        return _NoForm(f"{name} cannot run in int8: {cause}.\n{remedy}")
    if request.form is not None and not audited:
        cause = reasons[-1] if reasons else f"it is not for this model in {precision} on {request.device}"
        return _NoForm(f"{name} cannot run in the form {request.form}: {cause}.\nLeave the form out.")
    if checker.precision != request.dtype:
        exact = str(request.dtype).removeprefix("torch.")
        return _NoForm(f"{name} overflows or gives other scores in {precision}: {reasons[-1]}.\nUse {exact}.")
    return _NoForm(
        f"{name} cannot be certified on {request.device}, even one sample at a time: {reasons[-1]}.\n"
        "Make its scores depend on their own sample alone, and run it on the device that holds it."
    )
