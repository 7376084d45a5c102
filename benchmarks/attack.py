"""A search for a perturbation, on the edge of a certified ball, that brings the top class under one half.

    python benchmarks/attack.py RUN CHECKPOINT DATA [--inputs 10] [--steps 8] [--step-samples 96] [--n 2500]

RUN was made from CHECKPOINT and DATA with --keep-gradients. Each input and threat is tried at two points:
along the worst direction of the stored gradient, and where projected gradient steps on the smoothed softmax
lead (Salman et al. 2019). Each is then sampled afresh. The exit status is 1 if one is significantly under ½.
"""

import argparse
import sys

import numpy as np
import torch
from scipy.special import bdtr

import certens
from certens.certification.job import Job
from certens.data import open_dataset
from certens.maths.threats import resolve
from certens.models import fingerprint
from certens.runs.loading import read_threat
from certens.runs.store import Run
from certens.settings import Settings

SEARCHES = ("stored gradient", "projected steps")
ORDER = {"l1": 1, "l2": 2, "linf": np.inf}
SIGNIFICANCE = 0.01  # for all the points together


def steepest(gradient, norm):
    """The point of the unit ball that goes furthest along `gradient`."""
    if norm == "l1":
        return np.sign(gradient) * (np.arange(len(gradient)) == np.abs(gradient).argmax())
    return np.sign(gradient) if norm == "linf" else gradient / np.linalg.norm(gradient)


def onto_edge(point, norm):
    """The nearest point of the unit ball, pushed outwards if it lies within."""
    if norm == "l1":  # Duchi et al. 2008
        ranked = np.sort(np.abs(point))[::-1]
        threshold = max(((ranked.cumsum() - 1) / np.arange(1, len(point) + 1)).max(), 0)
        point = np.sign(point) * np.maximum(np.abs(point) - threshold, 0)
    elif norm == "linf":
        point = point.clip(-1, 1)
    return point / np.linalg.norm(point, ORDER[norm])


def moved(x, space, coefficients):
    """`x` plus the vector that has these coefficients in the subspace."""
    if space.basis is not None:
        change = coefficients @ space.basis
    else:
        change = np.zeros(x.numel())
        change[slice(None) if space.coordinates is None else space.coordinates] = coefficients
    return x + torch.from_numpy(change).float().view_as(x)


def loss_gradient(model, x, top, sigma, samples):
    """Of −log of the smoothed softmax of class `top`, as a flat array."""
    x = x.clone().requires_grad_()
    scores = model(x + sigma * torch.randn(samples, *x.shape))
    (gradient,) = torch.autograd.grad(-scores.log_softmax(-1)[:, top].logsumexp(0), x)
    return gradient.flatten().double().numpy()


def search(model, x, top, gradient, ball, space, radius, sigma, args):
    """One point on the edge of the ball for each of SEARCHES."""
    if space.ray:  # its edge is one point
        return [moved(x, space, np.array([radius]))] * len(SEARCHES)
    point = first = steepest(-space.project(gradient.flatten().double().numpy()), ball.norm)
    for step in range(args.steps):
        here = moved(x, space, radius * point)
        uphill = space.project(loss_gradient(model, here, top, sigma, args.step_samples))
        point = onto_edge(point + 2 / (step + 1.5) * steepest(uphill, ball.norm), ball.norm)
    return [moved(x, space, radius * found) for found in (first, point)]


def fresh_hits(model, points, top, settings):
    # Not `certify`, which takes a point that has left [0, 1] for an image in the wrong units.
    job, hits = Job([model], torch.stack(points), settings), np.zeros(len(points), np.int64)
    job.prepare(len(points))
    for outcome in job.outcomes(lambda indices: points, range(len(points))):
        hits[outcome.summary.index] = outcome.summary.counts[:, 0, top]
    return hits


def report(hits, indices, threats, n):
    """Print the table of (inputs, threats, searches) hits, and return the corrected p-value of the fewest."""
    print("| threat | search | mean top-class share | lowest | at input | z against ½ | p |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for t, s in np.ndindex(hits.shape[1:]):
        own, fewest = hits[:, t, s], hits[:, t, s].min()
        print(
            f"| {threats[t]} | {SEARCHES[s]} | {own.mean() / n:.3f} | {fewest / n:.3f} "
            f"| {indices[own.argmin()]} | {(2 * fewest - n) / n**0.5:+.1f} | {bdtr(fewest, n, 0.5):.2g} |"
        )
    corrected = min(hits.size * bdtr(hits.min(), n, 0.5), 1)
    print(
        f"\n{hits.size} points at {len(indices)} inputs, {n:,} fresh samples each (standard error "
        f"{0.5 / n**0.5:.3f}). The lowest share is {hits.min() / n:.3f}: "
        f"{'' if corrected < SIGNIFICANCE else 'not '}significantly under ½ (Bonferroni p = {corrected:.2g})."
    )
    return corrected


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("run", "checkpoint", "data"):
        parser.add_argument(name)
    parser.add_argument("--inputs", type=int, default=10)
    parser.add_argument("--threats", nargs="+", help="as given to certify; else all of the run's")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--step-samples", type=int, default=96)
    parser.add_argument("--n", type=int, default=2500, help="fresh samples at each point")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    stored, result = vars(Run.open(args.run).spec.settings), certens.load_run(args.run)
    dataset = open_dataset(args.data)
    examples = torch.stack(list(dataset.images(range(min(13, len(dataset))))))
    model = certens.load_model(args.checkpoint, images=examples).eval().requires_grad_(False)
    if fingerprint(model) not in stored["checkpoints"] or dataset.fingerprint() != stored["data"]:
        parser.error("the run was made from another checkpoint or other data")
    member = stored["checkpoints"].index(fingerprint(model))
    if stored["normalize"][member] != model.normalization.name:
        parser.error("the run was made with another normalisation than the one detected")
    certified = result.classifiers[f"member{member}"]
    if certified.gradient is None or stored["two_sided"]:
        parser.error("the run must be made with --keep-gradients, and without --two-sided")
    rows = np.flatnonzero(certified.prediction.numpy() >= 0)[: args.inputs]
    if not len(rows):
        parser.error("the run abstains on every input")
    threats = [read_threat(threat) for threat in args.threats or stored["threats"]]
    balls = {ball: space for ball, space in resolve(threats, examples.shape[1:]).items() if ball.wanted}

    torch.manual_seed(args.seed)
    sigma, indices, hits = stored["sigma"], result.index[rows].tolist(), []
    sampling = {"sigma": sigma, "n": args.n, "n0": 1, "order": 0, "precision": stored["precision"]}
    for row, index, x in zip(rows, indices, dataset.images(indices), strict=True):
        top, points = int(certified.prediction[row]), []
        for ball, space in balls.items():
            radius = float(certified.radius[ball.name][row])
            points += search(model, x, top, certified.gradient[row], ball, space, radius, sigma, args)
        seed = int(torch.randint(2**32, 2**62, ()))
        hits.append(fresh_hits(model, points, top, Settings(seed=seed, **sampling)).reshape(len(balls), -1))
        print(f"input {index}: lowest share {hits[-1].min() / args.n:.3f}", file=sys.stderr)
    return int(report(np.stack(hits), indices, [ball.name for ball in balls], args.n) < SIGNIFICANCE)


if __name__ == "__main__":
    raise SystemExit(main())
