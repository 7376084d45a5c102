"""One step: a batch of noisy inputs in, every classifier's votes out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certens.engine.runner import Runner
from certens.maths.panel import Panel
from certens.sampling.ties import settle_near_ties


@dataclass(frozen=True)
class Ballot:
    votes: Tensor  # (voters, rows). Scores that are not finite vote for one class past the last.
    scores: dict[int, Tensor]  # (rows, classes), by member
    ran: dict[int, Tensor]  # (rows,), for the members that a consensus skips: where the scores are theirs


class Voting:
    """Only `members` run, and the votes of a classifier that needs another mean nothing.

    Nothing here waits for the device, unless members are skipped on a consensus or votes must be `exact`.
    The host must then learn which samples are left.
    """

    def __init__(self, runner: Runner, panel: Panel, members: frozenset[int], *, exact: bool = False) -> None:
        self._runner, self._panel, self._exact = runner, panel, exact
        self._run_on_dissent = [] if exact else [j for j in panel.run_on_dissent if j in members]
        self._always_run = sorted(members.difference(self._run_on_dissent))
        weights = torch.tensor(panel.weights, dtype=torch.float64, device=runner.example.device)
        self._weights = weights.view(-1, 1, 1).to(runner.example.dtype)
        self._support = (weights * 1e9).round().long().view(-1, 1, 1)  # ties are exact
        self._thresholds = weights.cumsum(0)[:-1].view(-1, 1)

    def __call__(self, noisy: Sequence[Tensor], draws: Tensor, rows: int) -> Ballot:
        """Of the first `rows` of the buffers. `noisy` has one for all members, or one for each."""
        run = self._runner.rows_to_run(rows)
        if len(noisy) == 1:
            whole = self._runner.scores(self._always_run, noisy[0][:run])
        else:
            whole = {j: self._runner.scores([j], noisy[j][:run])[j] for j in self._always_run}
        found, ran = {j: scores[:rows] for j, scores in whole.items()}, {}
        if self._run_on_dissent:
            ran = self._add_dissent(noisy[0][:rows], found)
        unused = found[self._always_run[0]]
        scores = torch.stack([found.get(j, unused) for j in range(len(self._panel.weights))])
        if self._exact:
            settle_near_ties(scores, self._always_run, noisy[0], self._runner, self._panel)
        choices = scores.argmax(-1)
        votes = torch.stack([self._vote(name, scores, choices, draws[:rows]) for name in self._panel.voters])
        return Ballot(torch.where(scores.isfinite().all(-1).all(0), votes, scores.shape[-1]), found, ran)

    def _vote(self, name: str, scores: Tensor, choices: Tensor, draws: Tensor) -> Tensor:
        if name == "logits":
            return (self._weights * scores).sum(0).argmax(-1)
        if name == "softmax":
            return (self._weights * scores.softmax(-1)).sum(0).argmax(-1)
        if name == "majority":  # a tie goes to the lowest class
            support = (self._support * (choices[:, None] == choices)).sum(0)
            return choices.gather(0, (support * scores.shape[-1] - choices).argmax(0, keepdim=True))[0]
        if name == "mixture":
            return choices.gather(0, (draws >= self._thresholds).sum(0, keepdim=True))[0]
        if name == "consensus":  # Horváth et al. 2022
            agreed = (choices[: self._panel.consensus] == choices[0]).all(0)
            return torch.where(agreed, choices[0], self._vote("logits", scores, choices, draws))
        return choices[int(name.removeprefix("member"))]

    def _add_dissent(self, noisy: Tensor, found: dict[int, Tensor]) -> dict[int, Tensor]:
        """Add the other members' scores to `found`, where the first ones disagree. Returns where that is."""
        choices = torch.stack([found[j].argmax(-1) for j in range(self._panel.consensus or 0)])
        agreed = (choices == choices[0]).all(0)
        # Whole eighths of a batch, as the libraries prepare their kernels anew for each size.
        unit = max(self._runner.batch // 8, 2)
        count = -(-int((~agreed).sum()) // unit) * unit
        if not count:
            return {}
        rows = agreed.byte().argsort(stable=True)[:count]
        for j, scores in self._runner.scores(self._run_on_dissent, noisy[rows]).items():
            found[j] = found[0].index_copy(0, rows, scores)
        return dict.fromkeys(self._run_on_dissent, ~agreed)
