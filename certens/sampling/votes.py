"""One step: a batch of noisy inputs in, every classifier's votes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certens.engine import needs
from certens.engine.runner import Runner
from certens.maths.voters import Voters
from certens.sampling.ties import settle_near_ties


@dataclass(frozen=True)
class Ballot:
    votes: Tensor  # (`counted_names`, rows). Scores that are not finite vote for one class past the last.
    scores: dict[int, Tensor]  # (rows, classes), by member
    ran: dict[int, Tensor]  # (rows,), for the members that a consensus skips: where the scores are theirs


def counted_names(voters: Voters) -> tuple[str, ...]:
    """Whose votes are counted: the classifiers', and then every member's again if the mixture needs them."""
    return voters.names + voters.members if "mixture" in voters.names else voters.names


class Voting:
    """Only `members` run, and the votes of a classifier that needs another mean nothing.

    Nothing here waits for the device, unless members are skipped on a consensus or votes must be `exact`.
    The host must then learn which samples are left.
    """

    def __init__(
        self, runner: Runner, voters: Voters, members: frozenset[int], *, exact: bool = False
    ) -> None:
        self._runner, self._voters, self._exact = runner, voters, exact
        self._run_on_dissent = [] if exact else [j for j in needs.run_on_dissent(voters) if j in members]
        self._always_run = sorted(members.difference(self._run_on_dissent))
        weights = torch.tensor(voters.weights, dtype=torch.float64, device=runner.example.device)
        self._weights = weights.view(-1, 1, 1).to(runner.example.dtype)
        self._support = (weights * 1e9).round().long().view(-1, 1, 1)  # ties are exact
        self._thresholds = weights.cumsum(0)[:-1].view(-1, 1)

    def __call__(self, noisy: Sequence[Tensor], mixture_draws: Tensor, rows: int) -> Ballot:
        """Of the first `rows` of the buffers. `noisy` has one for all members, or one for each."""
        run = self._runner.rows_to_run(rows)
        if len(noisy) == 1:
            whole = self._runner.scores(self._always_run, noisy[0][:run])
        else:
            whole = {j: self._runner.scores([j], noisy[j][:run])[j] for j in self._always_run}
        found = {j: scores[:rows] for j, scores in whole.items()}
        ran = {}
        if self._run_on_dissent:
            ran = self._add_dissent(noisy[0][:rows], found)
        stand_in = found[self._always_run[0]]  # for the members that did not run
        scores = torch.stack([found.get(j, stand_in) for j in range(len(self._voters.weights))])
        if self._exact:
            settle_near_ties(scores, self._always_run, noisy[0], self._runner, self._voters)
        tops = scores.argmax(-1)
        mixture_draws = mixture_draws[:rows]
        votes = torch.stack(
            [self._vote(name, scores, tops, mixture_draws) for name in counted_names(self._voters)]
        )
        finite = scores.abs().amax((0, -1)).isfinite()  # several times faster than a test of every score
        return Ballot(torch.where(finite, votes, scores.shape[-1]), found, ran)

    def _vote(self, name: str, scores: Tensor, tops: Tensor, mixture_draws: Tensor) -> Tensor:
        """(rows,), from the (members, rows, classes) `scores` and each member's best class in `tops`."""
        if name == "logits":
            return (self._weights * scores).sum(0).argmax(-1)
        if name == "softmax":
            return (self._weights * scores.softmax(-1)).sum(0).argmax(-1)
        if name == "majority":  # a tie goes to the lowest class
            support = (self._support * (tops[:, None] == tops)).sum(0)
            return tops.gather(0, (support * scores.shape[-1] - tops).argmax(0, keepdim=True))[0]
        if name == "mixture":
            return tops.gather(0, (mixture_draws >= self._thresholds).sum(0, keepdim=True))[0]
        if name == "consensus":  # Horváth et al. 2022
            agreed = (tops[: self._voters.consensus] == tops[0]).all(0)
            return torch.where(agreed, tops[0], self._vote("logits", scores, tops, mixture_draws))
        return tops[int(name.removeprefix("member"))]

    def _add_dissent(self, noisy: Tensor, found: dict[int, Tensor]) -> dict[int, Tensor]:
        """Add the other members' scores to `found`, where the first ones disagree. Returns where that is."""
        tops = torch.stack([found[j].argmax(-1) for j in range(self._voters.consensus or 0)])
        agreed = (tops == tops[0]).all(0)
        # Whole eighths of a batch, as the libraries prepare their kernels anew for each size.
        unit = max(self._runner.batch // 8, 2)
        count = math.ceil(int((~agreed).sum()) / unit) * unit
        if not count:
            return {}
        rows = agreed.byte().argsort(stable=True)[:count]
        for j, scores in self._runner.scores(self._run_on_dissent, noisy[rows]).items():
            found[j] = found[0].index_copy(0, rows, scores)
        return dict.fromkeys(self._run_on_dissent, ~agreed)
