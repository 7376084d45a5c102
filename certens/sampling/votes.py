"""One step: a batch of noisy inputs in, every classifier's votes out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certens.maths.panel import Panel


class Member(nn.Module):
    """A network that gets its own copy of each batch, in the layout and at the precision that it runs in."""

    def __init__(
        self, network: nn.Module, dtype: torch.dtype = torch.float32, channels_last: bool = False
    ) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def forward(self, noisy: Tensor) -> Tensor:
        own = noisy.clone(memory_format=self.layout)
        if self.dtype == torch.float32:
            return self.network(own)
        with torch.autocast(noisy.device.type, self.dtype, cache_enabled=False):
            return self.network(own)


class Step(nn.Module):
    """(batch, ...) noisy inputs and (batch,) uniform draws to (classifiers, batch) votes, and the scores.

    A sample with a score that is not finite votes for one class past the last. Nothing here waits for the
    device, unless members are skipped on a consensus: the host must then learn how many samples are left.
    """

    weights: Tensor
    ballots: Tensor
    thresholds: Tensor

    def __init__(self, members: Sequence[nn.Module], panel: Panel, device: torch.device) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.names, self.consensus = panel.names, panel.consensus
        self.always_run, self.run_on_dissent = panel.always_run, panel.run_on_dissent
        weights = torch.tensor(panel.weights, dtype=torch.float64, device=device)
        self.register_buffer("weights", weights.float().view(-1, 1, 1))
        self.register_buffer("ballots", (weights * 1e9).round().long().view(-1, 1, 1))  # ties are exact
        self.register_buffer("thresholds", weights.cumsum(0)[:-1].view(-1, 1))

    def forward(self, noisy: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        found = {j: self.members[j](noisy).float() for j in self.always_run}
        if self.run_on_dissent:
            found |= self._on_dissent(noisy, found)
        unused = found[self.always_run[0]]
        scores = torch.stack([found.get(j, unused) for j in range(len(self.members))])
        choices = scores.argmax(-1)
        votes = torch.stack([self._vote(name, scores, choices, draws) for name in self.names])
        return torch.where(scores.isfinite().all(-1).all(0), votes, scores.shape[-1]), scores

    def _vote(self, name: str, scores: Tensor, choices: Tensor, draws: Tensor) -> Tensor:
        if name == "logits":
            return (self.weights * scores).sum(0).argmax(-1)
        if name == "softmax":
            return (self.weights * scores.softmax(-1)).sum(0).argmax(-1)
        if name == "majority":  # a tie goes to the lowest class
            support = (self.ballots * (choices[:, None] == choices)).sum(0)
            return choices.gather(0, (support * scores.shape[-1] - choices).argmax(0, keepdim=True))[0]
        if name == "mixture":
            return choices.gather(0, (draws >= self.thresholds).sum(0, keepdim=True))[0]
        if name == "consensus":  # Horváth et al. 2022
            agreed = (choices[: self.consensus] == choices[0]).all(0)
            return torch.where(agreed, choices[0], self._vote("logits", scores, choices, draws))
        return choices[int(name.removeprefix("member"))]

    def _on_dissent(self, noisy: Tensor, found: dict[int, Tensor]) -> dict[int, Tensor]:
        choices = torch.stack([found[j].argmax(-1) for j in range(self.consensus or 0)])
        agreed = (choices == choices[0]).all(0)
        # Whole eighths of a batch, as the libraries prepare their kernels anew for each size.
        unit = max(len(noisy) // 8, 1)
        rows = agreed.byte().argsort(stable=True)[: -(-int((~agreed).sum()) // unit) * unit]
        if not len(rows):
            return {}
        return {
            j: found[0].index_copy(0, rows, self.members[j](noisy[rows]).float()) for j in self.run_on_dissent
        }
