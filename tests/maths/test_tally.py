import numpy as np
import pytest
import torch

import certens
from certens.certification.job import Job
from certens.settings import Settings


class Recorder(torch.nn.Module):
    """Three classes. It keeps every batch that it sees."""

    def __init__(self, seen):
        super().__init__()
        self.keep = lambda batch: seen.append(batch.clone())

    def forward(self, x):
        self.keep(x)
        return x[:, :3] + torch.tensor([1.0, 0, 0])


def test_a_summary_holds_the_statistics_of_the_samples_after_the_pilot():
    n, seen, mask = 1001, [], np.array([0, 1, 0, 1, 1, 0], dtype=bool)
    basis = np.random.default_rng(0).normal(size=(2, 6))
    threats = [certens.Threat("l1", mask=mask), certens.Threat("l2", basis=basis), "l1"]
    settings = Settings(sigma=1.0, n=n, seed=0, order=2, threats=threats, batch_size=64, compile=False)
    job = Job([Recorder(seen)], torch.zeros(1, 6), settings)
    job.prepare(1)
    (outcome,) = job.outcomes(lambda indices: torch.zeros(1, 6), [0])
    everything = torch.cat([batch for batch in seen if len(batch) > 1])[-n - 100 :].double().numpy()
    hits = (everything[:, :3] + [1, 0, 0]).argmax(1) == 0
    w, hit, summary = everything[100:], hits[100:], outcome.summary
    assert len(np.unique(everything, axis=0)) == n + 100
    assert (summary.pilot_rate.item(), summary.misses.item()) == (hits[:100].mean(), (~hit).sum())

    for estimator, centre in enumerate([hits[:100].mean(), 0.5]):
        z = w * (hit - centre)[:, None]
        for ball, part in [(0, z), (3, z[:, mask])]:
            x, y, mean = part[:500].mean(0), part[500:].mean(0), np.abs(part.mean(0))
            expected = [x @ y, np.linalg.norm(x), mean.max(), mean.sum()]
            assert summary.gradient[0, 0, estimator, ball] == pytest.approx(expected, abs=1e-6)

    h = (w[~hit].T @ w[~hit] - (~hit).sum() * np.eye(6)) / n
    for ball, block in [(1, h), (3, h[np.ix_(mask, mask)])]:
        expected = [block.diagonal().max(), np.abs(np.triu(block, 1)).max()]
        assert summary.curvature[0, 0, ball] == pytest.approx(expected, abs=1e-6)
    frame = np.linalg.qr(basis.T)[0]
    assert summary.curvature[0, 0, 4, 0] == pytest.approx(
        np.linalg.eigvalsh(frame.T @ h @ frame)[-1], abs=1e-6
    )
