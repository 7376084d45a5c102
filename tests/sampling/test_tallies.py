"""The sampler against a plain loop over the very inputs that a model was shown."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import certens
from certens.certification.job import Job
from certens.maths.tally import Features
from certens.sampling.sampler import Plan, Sampler
from certens.settings import Settings


def linear(seed, size=6, classes=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(size, classes))


def watched(model):
    """The model, and the batches that it is given. The reference's single samples are left out."""
    seen = []
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0].clone()) if len(x[0]) > 1 else None)
    return model, seen


def sample(members, inputs, n, seen=(), earlier_looks=(), **settings):
    job = Job(members, inputs, Settings(sigma=0.5, n=n, n0=30, seed=3, form="plain", **settings))
    features = Features.spanning(
        [s for ball, s in job.balls.items() if ball.uses_curvature], inputs[0].numel()
    )
    job.prepare(len(inputs))
    for batches in seen:
        batches.clear()
    found, plan = [], Plan(job.noises, 3, 30, (*earlier_looks, n), True, features)
    with job._engine.session(job.device):
        Sampler(job._engine, job.voters, plan, lambda tallies, forms: found.extend(tallies)).run(
            enumerate(inputs)
        )
    return found, features


@pytest.mark.parametrize("batch_size", [7, 64, 4096])
def test_counts_and_sums_are_those_of_a_plain_loop(batch_size):
    x, n, weights = torch.linspace(-1, 1, 6).view(1, 2, 3), 501, [0.2, 0.3, 0.5]
    first, seen = watched(linear(0))
    basis = certens.Threat("l2", basis=np.eye(6)[:2] + 1)
    members, chosen = [first, linear(1), linear(2)], {"weights": weights, "threats": ["l1:channel1", basis]}
    (tally,), features = sample(members, x, n, [seen], batch_size=batch_size, consensus=2, **chosen)

    noisy = torch.cat(seen)
    assert len(noisy) == 30 + n  # one forward pass a sample, for all eight classifiers
    scores = np.stack([linear(j)(noisy).detach().numpy() for j in range(3)])
    votes, shares = scores.argmax(-1), np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    logits = np.einsum("j,jnc->nc", weights, scores).argmax(-1)
    majority = [np.bincount(row, [2, 3, 5], 4).argmax() for row in votes.T]
    expected = dict(enumerate([*votes, logits, np.einsum("j,jnc->nc", weights, shares).argmax(-1), majority]))
    expected[7] = np.where(votes[0] == votes[1], votes[0], logits)

    w = ((noisy - x) / 0.5).flatten(1).double().numpy()[30:]
    for k, own in expected.items():
        pilot, rest = np.bincount(own[:30], minlength=4), np.array(own[30:])
        assert (tally.top[k], tally.pilot_rate[k]) == (pilot.argmax(), pilot.max() / 30)
        assert tally.counts[k].tolist() == np.bincount(rest, minlength=4).tolist()
        missed = w * (rest != tally.top[k])[:, None]
        np.testing.assert_allclose(tally.miss_sums[k], [missed[:250].sum(0), missed[250:].sum(0)], atol=1e-3)
        kept = np.hstack([missed[:, 3:], missed @ features.basis.T])
        np.testing.assert_allclose(np.triu(tally.moments[k]), np.triu(kept.T @ kept), atol=1e-3)
    np.testing.assert_allclose(tally.noise_sums[-1], [w[:250].sum(0), w[250:].sum(0)], atol=1e-3)


def test_tallies_add_across_looks_and_the_first_half_always_has_half():
    model, seen = watched(linear(0))
    (tally,), _ = sample([model], torch.zeros(1, 6), 101, [seen], earlier_looks=(20, 21, 50), batch_size=64)
    whole = sample([linear(0)], torch.zeros(1, 6), 101)[0][0]
    assert tally.counts.tolist() == whole.counts.tolist()
    np.testing.assert_allclose(tally.moments, whole.moments, atol=1e-4)
    np.testing.assert_allclose(tally.miss_sums.sum(1), whole.miss_sums.sum(1), atol=1e-4)
    w = torch.cat([seen[1], seen[2][:1], *seen[3:]]).double().numpy() / 0.5  # a lone sample has a filler row
    first = [*range(10), *range(21, 36), *range(50, 75)]
    np.testing.assert_allclose(
        tally.noise_sums[0], [w[first].sum(0), np.delete(w, first, 0).sum(0)], atol=1e-4
    )


def test_second_moments_of_many_coordinates_add_up_across_strips_and_flushes():
    model, seen = watched(linear(0, size=1100))
    x = torch.zeros(1, 1100)
    (tally,), _ = sample([model], x, 9000, [seen], threats=["l1"])
    noisy = torch.cat(seen)[30:]
    missed = (noisy / 0.5)[linear(0, size=1100)(noisy).argmax(-1) != tally.top[0]]
    np.testing.assert_allclose(np.triu(tally.moments[0]), (missed.T @ missed).triu(), atol=0.02)


class Always(nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, x):
        return torch.eye(4)[self.answer].expand(len(x), 4)


def test_the_mixture_draws_each_member_with_its_weight():
    members = [Always(j) for j in range(4)]
    result = certens.certify(members, torch.zeros(1, 2), 1.0, n=40_000, seed=0, weights=[0.1, 0.6, 0.3, 0])
    counts = result.ensembles["mixture"].counts[0]
    np.testing.assert_allclose(counts / 40_000, [0.1, 0.6, 0.3, 0], atol=0.01)
    assert counts[3] == 0


def test_a_tied_majority_goes_to_the_lowest_class():
    result = certens.certify([Always(3), Always(1), Always(2)], torch.zeros(1, 2), 1.0, n=50)
    assert result.ensembles["majority"].prediction.tolist() == [1]


def test_an_input_gets_the_same_tally_whatever_the_batch_and_its_neighbours():
    members, inputs = [linear(0), linear(1)], torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    together, _ = sample(members, inputs, 3000, batch_size=4096)
    others, _ = sample(members, torch.cat([inputs[:2] + 1, inputs[2:3]]), 3000, batch_size=100)
    assert together[2].counts.tolist() == others[2].counts.tolist()
    np.testing.assert_allclose(together[2].miss_sums, others[2].miss_sums, atol=1e-2)


def test_small_jobs_share_batches():
    model, seen = watched(linear(0))
    sample([model], torch.zeros(50, 6), 200, [seen], batch_size=256)
    assert sum(map(len, seen)) == 50 * 230
    assert len(seen) <= 50 * 230 // 256 + 2


def test_each_of_many_inputs_in_one_batch_gets_its_own_sums():
    model, seen = watched(linear(0))
    x = torch.randn(90, 6, generator=torch.Generator().manual_seed(0))
    tallies, _ = sample([model], x, 11, [seen], batch_size=4096, threats=["l1"])
    noisy = torch.cat(seen)[90 * 30 :].view(90, 11, 6)
    for tally, own, clean in zip(tallies, noisy, x, strict=True):
        missed = (own - clean) / 0.5 * (linear(0)(own).argmax(1) != tally.top[0])[:, None]
        np.testing.assert_allclose(
            tally.miss_sums[0], [missed[:5].sum(0).numpy(), missed[5:].sum(0).numpy()], atol=1e-4
        )
        np.testing.assert_allclose(np.triu(tally.moments[0]), (missed.T @ missed).triu(), atol=1e-4)


def test_a_consensus_skips_members_and_votes_as_if_it_had_not():
    torch.manual_seed(0)
    x, settings = torch.randn(4, 6), {"sigma": 0.3, "n": 2000, "seed": 0, "consensus": 2, "batch_size": 128}
    twin = linear(0)
    twin[1].weight.data += 0.03 * torch.randn(4, 6)
    last, seen = watched(linear(2))
    everyone = certens.certify([linear(0), twin, last], x, **settings)
    seen.clear()
    alone = certens.certify([linear(0), twin, last], x, classifiers=["consensus"], **settings)
    assert torch.equal(alone.counts, everyone.ensembles["consensus"].counts)
    assert not torch.equal(alone.counts, everyone.members[0].counts)
    assert sum(map(len, seen)) < 4 * 2000 / 3


def test_members_that_nobody_asked_about_are_not_run():
    unused, seen = watched(linear(1))
    result = certens.certify([linear(0), unused], torch.zeros(1, 6), 1.0, n=5000, classifiers=["member0"])
    assert list(result.classifiers) == ["member0"]
    assert sum(map(len, seen)) < 100  # the probe


def test_decided_inputs_leave_and_batches_stay_full():
    model, seen = watched(linear(0))
    x = 3 * torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    result = certens.certify(model, x, 0.5, n=20_000, seed=0, radii=[0.5], batch_size=64, form="plain")
    assert result.samples.sum() < 200 * 20_000 / 10
    race = 0.02 * 200 * 20_000 / 15
    assert sum(map(len, seen)) < result.samples.sum() + 200 * 100 + race
    assert Counter(map(len, seen)).most_common(1)[0][1] > 0.9 * len(seen)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("FIND was unable to find an engine to execute this")]
)
@pytest.mark.parametrize("fails_after", [0, 40])
def test_the_batch_shrinks_when_memory_runs_out_and_no_sample_counts_twice(fails_after, error):
    calls = []

    def cramped(_, inputs):
        calls.append(len(inputs[0]))
        if len(calls) > fails_after and len(inputs[0]) > 100:
            raise error

    model, x, settings = linear(0), torch.zeros(40, 6), {"n": 2000, "seed": 0, "batch_size": 512}
    expected = certens.certify(model, x, 1.0, **settings)
    model.register_forward_pre_hook(cramped)
    result = certens.certify(model, x, 1.0, **settings)
    assert max(calls) == 512
    assert torch.equal(result.counts, expected.counts)
    torch.testing.assert_close(result.gradient, expected.gradient, atol=1e-5, rtol=0)


def test_inputs_that_have_finished_come_out_before_a_bad_one_is_refused():
    def read(indices):
        yield from torch.zeros(2, 6)
        raise certens.InputError("The third image is broken.")

    job, kept = Job([linear(0)], torch.zeros(1, 6), Settings(sigma=0.5, n=200, batch_size=2)), []
    with pytest.raises(certens.InputError, match="third image"):
        job.certify(read, range(3), kept.append, pytest.fail)
    assert [outcome.summary.index.tolist() for outcome in kept] == [[0]]  # input 1 had only had its pilot
