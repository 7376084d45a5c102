"""Choosing how a job runs: its device, precision, batch and fast paths."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.sampling import fast_paths
from certens.sampling.fast_paths import Call, attempt
from certens.sampling.isolation import private_copy
from certens.sampling.noise import power_of_two
from certens.sampling.probe import agrees, examine
from certens.sampling.votes import Member, Panel, Step
from certens.settings import Sampling

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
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


class Engine:
    """Votes on whatever the sampler has written into `noisy` and `draws`. Use it inside `isolated`."""

    def __init__(self, models: Sequence[nn.Module], panel: Panel, probe: Tensor, settings: Sampling) -> None:
        """Check the models and settle the precision, on `probe`: a few noisy inputs on the device."""
        self.panel, self.device = panel, probe.device
        self._probe, self._compile = probe, settings.compile
        self._networks = [private_copy(model, self.device) for model in models]
        self._profiles = [
            examine(*member, probe) for member in zip(panel.members, self._networks, strict=True)
        ]
        classes = [profile.scores.shape[1] for profile in self._profiles]
        if len(set(classes)) > 1:
            raise InputError(
                f"The members have {classes} classes. An ensemble needs the same classes in each."
            )
        self.classes = classes[0]

        self.precision = settings.precision or ("float16" if self.device.type == "cuda" else "float32")
        members = self._members(fuse=True)
        if members is None and settings.precision is None:
            self.precision = "float32"
            members = self._members(fuse=True)
        if members is None:
            raise InputError(f"A model overflows or gives other scores in {self.precision}. Use float32.")
        self._forms = [form for form, _ in members]
        self._step = Step([member for _, member in members], panel, self.device)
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
        if self._paths or self.device.type == "cuda":  # these are prepared for one size of batch
            return self._call(self.noisy, self.draws)[0][:, :rows]
        return self._call(self.noisy[:rows], self.draws[:rows])[0]

    def shrink(self) -> None:
        """Halve the batch, after the device ran out of memory. The precision stays."""
        self._halve()
        self._prepare_what_fits()

    def _members(self, *, fuse: bool) -> list[tuple[str, Member]] | None:
        members, dtype = [], PRECISIONS[self.precision]
        for network, profile in zip(self._networks, self._profiles, strict=True):
            member = fast_paths.fastest_member(network, self._probe, profile.scores, dtype, fuse=fuse)
            if member is None:
                return None
            members.append(member)
        return members

    def _best_batch(self) -> int:
        activation = max(profile.largest_activation for profile in self._profiles)
        if self.device.type == "cuda":
            # Enough to fill a large card. A layer holds about eight such tensors, its workspace included.
            free, _ = torch.cuda.mem_get_info(self.device)
            return power_of_two(min(2**27 / activation, free / 2 / (8 * 4 * activation)))
        # 2 MiB of activations for each thread stay in the cache, unless the weights need a batch to repay
        # their own trip from memory.
        parameters = max(profile.parameters for profile in self._profiles)
        return power_of_two(max(2**19 * torch.get_num_threads(), parameters / 3) / activation)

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
        self._call: Call = self._step
        self._paths: list[str] = []
        if self.device.type == "cpu":
            # glibc hands large blocks back to the kernel, and faults them in again at the next layer, until
            # it has seen a larger one freed.
            torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self.noisy = self._probe[torch.arange(self.batch, device=self.device) % len(self._probe)]
        self.draws = torch.zeros(self.batch, dtype=torch.float64, device=self.device)
        if self.panel.run_on_dissent:
            return

        if self._worth_compiling():
            with attempt("compiled"):
                step = Step(
                    [member for _, member in self._members(fuse=False) or []], self.panel, self.device
                )
                call = fast_paths.compiled(step, self.noisy, self.draws)
                if self._compile or self._seconds(call) < self._seconds(self._call):
                    self._adopt("compiled", call)
        if self.device.type == "cuda":
            with attempt("captured"):
                self._adopt("captured", fast_paths.captured(self._call, self.noisy, self.draws))

    def _worth_compiling(self) -> bool:
        if self._compile is not None:
            return self._compile
        batches = self._samples / self.batch
        kind = "fused" if set(self._forms) == {"fused"} else self.device.type
        return batches > 500 and batches * self._seconds(self._call) > _REPAYS_COMPILING[kind]

    def _adopt(self, name: str, call: Call) -> None:
        # Other rows than it was built on: a path that had frozen its input must not pass.
        order = (torch.arange(self.batch, device=self.device) + len(self._paths) + 1) % len(self._probe)
        self.noisy.copy_(self._probe[order])
        scores, dtype = call(self.noisy, self.draws)[1], PRECISIONS[self.precision]
        if all(agrees(scores[j], self._profiles[j].scores[order], dtype) for j in self.panel.always_run):
            self._call = call
            self._paths.append(name)

    def _seconds(self, call: Call) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            call(self.noisy, self.draws)[0].cpu()
            times.append(time.perf_counter() - start)
        return min(times)
