"""Samples saved by stopping early, simulated from a real model's votes.

    python benchmarks/stopping.py VOTES.npz [--sigma 0.25] [--n 100000] [--repeats 10]

The file holds `labels` (inputs,) and class counts `sigma_0.25` (inputs, classes), whose frequencies are taken
as the true class probabilities. Each input draws a pilot, which picks its class, then one stream of votes.
The stopping rule and the fixed sample read the same stream, and both are charged for the pilot.
"""

import argparse

import numpy as np

from certens.maths import binomial, normal, stopping

# Target radii and tolerance, in units of σ.
GOALS = [((1, 2, 3), None), ((2,), None), ((1,), None), ((3,), None), ((0,), None), ((), 0.08), ((), 0.2)]


def simulate(votes, labels, targets, tolerance, *, n, n0, alpha, rng):
    """Per input: the samples spent, then the early and the fixed radius (−1 if wrong or abstaining)."""
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    inputs = np.arange(len(votes))
    chosen = rng.multinomial(n0, probabilities).argmax(axis=1)
    schedule = stopping.plan(n, alpha, targets, tolerance)
    looks = np.array(schedule.looks)
    misses = rng.binomial(np.diff(looks, prepend=0)[:, None], 1 - probabilities[inputs, chosen]).cumsum(
        axis=0
    )

    stop, active = np.zeros(len(votes), dtype=int), inputs
    for j, look in enumerate(looks):
        stop[active] = j
        active = active[~stopping.finished(misses[j, active], look, schedule, alpha, targets, tolerance)]

    def radius(bound):
        return np.where((chosen == labels) & (bound < 0.5), -normal.quantile(bound), -1)

    samples = looks[stop]
    early = binomial.upper_bound(misses[stop, inputs], samples, alpha * schedule.share(samples))
    return n0 + samples, radius(early), radius(binomial.upper_bound(misses[-1], n, alpha))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("votes")
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--n", type=int, default=100_000)
    parser.add_argument("--n0", type=int, default=100)
    parser.add_argument("--alpha", type=float, default=0.001)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sigma, rng = args.sigma, np.random.default_rng(args.seed)
    with np.load(args.votes) as file:
        votes = np.tile(file[f"sigma_{sigma:.2f}"], (args.repeats, 1))
        labels = np.tile(file["labels"], args.repeats)

    def cell(values, spec):
        return ", ".join(format(value, spec) for value in values)

    print("| goal | mean samples | times fewer | fixed sample | lost by stopping |\n|---|---|---|---|---|")
    for targets, tolerance in GOALS:
        samples, early, fixed = simulate(
            votes, labels, targets, tolerance, n=args.n, n0=args.n0, alpha=args.alpha, rng=rng
        )
        if tolerance is None:
            goal = f"radii {cell(sigma * np.array(targets), 'g')}"
            before, after = (100 * (r[:, None] >= targets).mean(axis=0) for r in (fixed, early))
            result = f"accuracy {cell(before, '.2f')}% | {cell(before - after, '.2f')} points"
        else:
            goal = f"tolerance {sigma * tolerance:g}"
            before, after = (sigma * r.clip(min=0).mean() for r in (fixed, early))
            result = f"average radius {np.floor(before * 1e4) / 1e4:.4f} | {before - after:.4f}"
        print(f"| {goal} | {samples.mean():,.0f} | {(args.n + args.n0) / samples.mean():.1f} | {result} |")


if __name__ == "__main__":
    main()
