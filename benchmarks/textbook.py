"""The baseline: CERTIFY and PREDICT of Cohen et al. 2019, as their paper gives them, in eager float32."""

import numpy as np
import torch
from scipy import stats
from torch import nn

DEFAULT_BATCH = 1000


class Averaged(nn.Module):
    """The `logits` ensemble, as a user of the loop would write it."""

    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        return sum(member(x) for member in self.members) / len(self.members)


@torch.no_grad()
def votes_under_noise(model, x, sigma, samples, batch):
    counts = 0
    for start in range(0, samples, batch):
        copies = x.repeat(min(batch, samples - start), *[1] * x.ndim)
        scores = model(copies + sigma * torch.randn_like(copies))
        counts += np.bincount(scores.argmax(1).cpu().numpy(), minlength=scores.shape[1])
    return counts


def certify(model, x, sigma, n0=100, n=100_000, alpha=0.001, batch=DEFAULT_BATCH):
    """The class and its ℓ2 radius, or −1 and 0."""
    top = int(votes_under_noise(model, x, sigma, n0, batch).argmax())
    hits = int(votes_under_noise(model, x, sigma, n, batch)[top])
    lower = stats.beta.ppf(alpha, hits, n - hits + 1) if hits else 0.0
    return (top, sigma * stats.norm.ppf(lower)) if lower > 0.5 else (-1, 0.0)


def predict(model, x, sigma, n, alpha=0.001, batch=DEFAULT_BATCH):
    """The class, or −1."""
    counts = votes_under_noise(model, x, sigma, n, batch)
    second, first = np.sort(counts)[-2:].tolist()
    return int(counts.argmax()) if stats.binomtest(first, first + second).pvalue <= alpha else -1
