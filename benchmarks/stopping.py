"""What stopping early saves and the rival's bound gains, from a real model's votes.

    python benchmarks/stopping.py VOTES.npz [--sigma 0.25] [--n 100000] [--repeats 10] [--order 0]

The file holds `labels` (inputs,) and class counts `sigma_0.25` (inputs, classes), whose frequencies are taken
as the true class probabilities. Each input draws a pilot, which picks its class, then one stream of votes.
The stopping rule and the fixed sample read the same stream, and both are charged for the pilot.
"""

import argparse
from dataclasses import replace

import numpy as np

from certens.certification.methods import choose_balls, choose_method
from certens.maths.bounds import bounds
from certens.maths.certificates import radii
from certens.maths.deciding import finished
from certens.maths.noises import Gaussian
from certens.maths.tally import Summary
from certens.maths.voters import Voters
from certens.settings import Settings

# Target radii and tolerance, in units of σ.
GOALS = [((1, 2, 3), None), ((2,), None), ((1,), None), ((3,), None), ((0,), None), ((), 0.08), ((), 0.2)]


def method_of(settings):
    """That of one model under Gaussian noise of deviation 1, and its goals."""
    noises = (Gaussian(1.0),)
    return choose_method(settings, noises, Voters.of([1.0], None, None), choose_balls(settings, noises, (4,)))


def piloted(votes, n0, rng):
    """The true probabilities, and a summary that has only a pilot."""
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    pilot = rng.multinomial(n0, probabilities)[:, None]
    return probabilities, Summary(np.arange(len(votes)), pilot.argmax(-1), pilot.max(-1) / n0, 0 * pilot)


def radius(summary, method, labels):
    """From the votes alone, at any order; −1 if the prediction is wrong or abstains."""
    found = radii(bounds(summary, method), None, method, order=0)[0][:, 0, 0]
    return np.where((summary.top[:, 0] == labels) & (found > 0), found, -1)


def simulate(votes, labels, settings, rng):
    """Per input: the samples spent, then the early and the fixed radius."""
    method, goals = method_of(settings)
    probabilities, whole = piloted(votes, settings.n0, rng)
    early, active = replace(whole, counts=whole.counts.copy()), np.arange(len(votes))
    for step in np.diff(method.schedule.looks, prepend=0):
        whole.counts[:, 0] += rng.multinomial(step, probabilities)
        early.counts[active] = whole.counts[active]
        if len(active):
            active = active[~finished(early[active], method, goals, np.ones((len(active), 1), bool))[:, 0]]
    fixed, _ = method_of(replace(settings, radii=None, tolerance=None, order=0, two_sided=method.two_sided))
    return settings.n0 + early.samples[:, 0], radius(early, method, labels), radius(whole, fixed, labels)


def gain_of_the_default(votes, labels, rng):
    """Its average radius over Cohen et al.'s on these very counts, with nothing from the gradient."""
    summary = replace(piloted(votes, 100, rng)[1], counts=votes[:, None].astype(np.int64))
    n = int(votes[0].sum())
    ours, theirs = (radius(summary, method_of(Settings(n=n, order=order))[0], labels) for order in (None, 0))
    return ours.clip(0).mean() / theirs.clip(0).mean() - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("votes")
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--n", type=int, default=100_000)
    parser.add_argument("--order", type=int, choices=[0], help="one-sided, as Cohen et al.")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sigma, rng = args.sigma, np.random.default_rng(args.seed)
    with np.load(args.votes) as file:
        for name in sorted(name for name in file if name.startswith("sigma")):
            print(f"{name}: the default gains {gain_of_the_default(file[name], file['labels'], rng):.2%}")
        votes = np.tile(file[f"sigma_{sigma:.2f}"], (args.repeats, 1))
        labels = np.tile(file["labels"], args.repeats)

    def cell(values, spec):
        return ", ".join(format(value, spec) for value in values)

    print("| goal | mean samples | times fewer | fixed sample | lost by stopping |\n|---|---|---|---|---|")
    for targets, tolerance in GOALS:
        settings = Settings(n=args.n, order=args.order, radii=targets, tolerance=tolerance)
        samples, early, fixed = simulate(votes, labels, settings, rng)
        if tolerance is None:
            goal = f"radii {cell(sigma * np.array(targets), 'g')}"
            before, after = (100 * (r[:, None] >= targets).mean(axis=0) for r in (fixed, early))
            result = f"accuracy {cell(before, '.2f')}% | {cell(before - after, '.2f')} points"
        else:
            goal = f"tolerance {sigma * tolerance:g}"
            before, after = (sigma * r.clip(min=0).mean() for r in (fixed, early))
            result = f"average radius {np.floor(before * 1e4) / 1e4:.4f} | {before - after:.4f}"
        fewer = (args.n + settings.n0) / samples.mean()
        print(f"| {goal} | {samples.mean():,.0f} | {fewer:.1f} | {result} |")


if __name__ == "__main__":
    main()
