"""Choosing how a job runs: its device, precision, batch and fast paths."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.maths.panel import Panel
from certens.sampling import fast_paths
from certens.sampling.fast_paths import Call, attempt
from certens.sampling.forms import Formed, Original, forms_for, unsuited
from certens.sampling.isolation import private_copy
from certens.sampling.noise import power_of_two
from certens.sampling.probe import agrees, examine
from certens.sampling.votes import Step
from certens.settings import Sampling

# Jobs that would take longer than this many seconds are worth compiling. On a CPU the fused
# convolutions already give a ResNet nearly all that the compiler would.
_REPAYS_COMPILING = {"cuda": 120, "cpu": 300, "fused": 3600}
_LARGEST_BATCH = 2**14


def choose_device(asked: str | torch.device | None, models: Sequence[nn.Module]) -> torch.device:
    """The device asked for; else the GPU that a model is on; else any GPU; else the CPU."""
    if asked is None:
        held = (weight.device for model in models for weight in model.parameters() if weight.is_cuda)
        asked = next(held, "cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = str(asked).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdigit():
        raise InputError(f"Unknown device {asked!r}. Use cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {asked}: torch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def keep_freed_memory() -> None:
    """glibc hands large blocks back, and faults them in again at the next layer, until a larger is freed."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class Engine:
    """Votes on whatever the sampler has written into `noisy` and `draws`. Use it inside `isolated`."""

    def __init__(
        self, models: Sequence[nn.Module], panel: Panel, probe: Tensor, sigma: float, settings: Sampling
    ) -> None:
        """Check the models and settle the precision, on `probe`: a few noisy inputs on the device."""
        self.panel, self.device = panel, probe.device
        self._probe, self._compile = probe, settings.compile
        networks = [private_copy(model, self.device) for model in models]
        self._profiles = [examine(*member, probe) for member in zip(panel.members, networks, strict=True)]
        self._originals = [
            Original(network, probe, profile.scores, sigma)
            for network, profile in zip(networks, self._profiles, strict=True)
        ]
        classes = [profile.scores.shape[1] for profile in self._profiles]
        if len(set(classes)) > 1:
            raise InputError(
                f"The members have {classes} classes. An ensemble needs the same classes in each."
            )
        self.classes = classes[0]

        self.precision = settings.precision or ("float16" if self.device.type == "cuda" else "float32")
        if self.precision == "int8" and self.device.type != "cpu":
            raise InputError("int8 runs only on a CPU. Give the device cpu, or leave the precision out.")
        found = self._in_forms(forms_for(self.device, self._dtype))
        if found is None and settings.precision is None:
            self.precision = "float32"
            found = self._in_forms(forms_for(self.device, self._dtype))
        if found is None:
            raise unsuited(self._dtype)
        self._members = found
        self.batch = min(self._best_batch(), settings.batch_size or _LARGEST_BATCH, _LARGEST_BATCH)

    def prepare(self, samples: int) -> None:
        """Get ready for a job of about this many samples."""
        self._samples, self.batch = samples, min(self.batch, power_of_two(2 * samples))
        self._prepare_what_fits()

    @property
    def description(self) -> str:
        paths = ", ".join([*dict.fromkeys(self._forms), *self._paths])
        return f"{self.device}, {self.precision}, batches of {self.batch} ({paths})"

    def votes(self, rows: int) -> Tensor:
        """(classifiers, rows), for the first rows of the batch."""
        if self._paths or self.device.type == "cuda" or self.precision == "int8":  # for one size of batch
            return self._call(self.noisy, self.draws)[0][:, :rows]
        return self._call(self.noisy[:rows], self.draws[:rows])[0]

    def shrink(self) -> None:
        """Halve the batch, after the device ran out of memory. The precision stays."""
        self._halve()
        self._prepare_what_fits()

    @property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def _forms(self) -> list[str]:
        return [member.form for member in self._members]

    def _in_forms(self, forms: Sequence[str]) -> list[Formed] | None:
        """Each member in the first of these forms that gives its scores; None if a member has none."""
        found = [member for each in self._originals if (member := each.first_that_agrees(forms, self._dtype))]
        return found if len(found) == len(self._originals) else None

    def _step(self, members: list[Formed]) -> Step:
        return Step([member.module for member in members], self.panel, self.device)

    def _best_batch(self) -> int:
        activation = max(profile.largest_activation for profile in self._profiles)
        if self.device.type == "cuda":
            # Enough to fill a large card. A layer holds about eight such tensors, its workspace included.
            free, _ = torch.cuda.mem_get_info(self.device)
            return power_of_two(min(2**27 / activation, free / 2 / (8 * 4 * activation)))
        # 2 MiB of activations for each thread stay in the cache, unless the weights need a batch to repay
        # their own trip from memory. Past 30 MB, glibc would fault each tensor in afresh.
        parameters = max(profile.parameters for profile in self._profiles)
        return power_of_two(max(2**19 * torch.get_num_threads(), min(parameters, 30e6 / 4)) / activation)

    def _halve(self) -> None:
        if self.batch == 1:
            raise InputError(
                f"{self.device} has no memory left for even one sample. Free some, or use another."
            )
        self.batch //= 2

    def _prepare_what_fits(self) -> None:
        while True:
            try:
                return self._prepare()
            except torch.OutOfMemoryError:
                self._halve()

    def _prepare(self) -> None:
        self._call: Call = self._step(self._members)  # which frees an earlier graph
        self._paths: list[str] = []
        if self.device.type == "cpu":
            keep_freed_memory()
        self.noisy = self._probe[torch.arange(self.batch, device=self.device) % len(self._probe)]
        self.draws = torch.zeros(self.batch, dtype=torch.float64, device=self.device)
        pairs = zip(self._originals, self._members, strict=True)
        self._members = [each.confirmed(member, self.noisy, self._dtype) for each, member in pairs]
        self._call = self._step(self._members)
        if self.panel.run_on_dissent:
            return

        if self._worth_compiling():
            with attempt("compiled"):
                if found := self._in_forms(forms_for(self.device, self._dtype, fuse=False)):
                    call = fast_paths.compiled(self._step(found), self.noisy, self.draws)
                    if self._compile or self._seconds(call) < self._seconds(self._call):
                        self._adopt("compiled", call)
        if self.device.type == "cuda":
            with attempt("captured"):
                self._adopt("captured", fast_paths.captured(self._call, self.noisy, self.draws))

    def _worth_compiling(self) -> bool:
        if self.precision == "int8":
            return False
        if self._compile is not None:
            return self._compile
        batches = self._samples / self.batch
        kind = "fused" if self.device.type == "cpu" and set(self._forms) == {"fused"} else self.device.type
        return batches > 500 and batches * self._seconds(self._call) > _REPAYS_COMPILING[kind]

    def _adopt(self, name: str, call: Call) -> None:
        # Other rows than it was built on: a path that had frozen its input must not pass.
        order = (torch.arange(self.batch, device=self.device) + len(self._paths) + 1) % len(self._probe)
        self.noisy.copy_(self._probe[order])
        scores = call(self.noisy, self.draws)[1]
        if all(
            agrees(scores[j], self._profiles[j].scores[order], self._dtype) for j in self.panel.always_run
        ):
            self._call = call
            self._paths.append(name)

    def _seconds(self, call: Call) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            call(self.noisy, self.draws)[0].cpu()
            times.append(time.perf_counter() - start)
        return min(times)
