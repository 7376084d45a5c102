"""False certificates, counted on classifiers whose true radii are known.

    python benchmarks/coverage.py [--certificates 100000] [--alpha 0.2] [--n 1000] [--seed 0]

A certificate is one classifier at one input, with the radii of all its threats. It is false if its prediction
is wrong or any radius exceeds the true one. Every input is the origin, and each copy has noise of its own.
The exit status is 1 if a row has significantly more false certificates than alpha allows.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import bdtrc, chndtr, ndtr

import certens

SIGMA, DIMENSION = 0.5, 8
MASK = np.isin(np.arange(DIMENSION), [0, 1, 4])
BASIS = np.array([[2.0, 0, 1, 0, 0, 0, 0, 1], [1, 1, 0, 0, 1, 0, 0, 0]])
THREATS = {
    **{norm: norm for norm in ("l2", "l1", "linf")},
    **{f"{norm}:mask": certens.Threat(norm, mask=MASK) for norm in ("l2", "l1", "linf")},
    "l2:basis": certens.Threat("l2", basis=BASIS),
}
# Towards the nearest boundary of every shape, and away from it.
RAYS = {
    "l2:towards": np.array([3.0, 2, 1, 1, 1, 0, 0, 0]),
    "l2:away": np.array([-1.0, 0, 0, 0, 0, 0, 0, 0]),
}
THREATS |= {name: certens.Threat("l2", direction=v, name=name[3:]) for name, v in RAYS.items()}
CURVED = ("l1", "l2:mask", "l1:mask", "l2:basis")  # the threats that order 2 serves


@dataclass(frozen=True)
class Shape:
    """A classifier that sees two orthogonal unit directions, as `s` and `t` in units of σ.

    Each direction is spread evenly over `width` coordinates: 1 is an axis, and more a diagonal.
    """

    votes: tuple[Callable, ...]  # for each member, its class at (s, t); several members form a mixture
    lead: Callable  # in closed form: the smoothed probability of class 0 at (s, t), less its best rival's
    width: int = 1

    @property
    def plane(self):
        return np.kron(np.eye(2, DIMENSION // self.width), np.ones(self.width)) / math.sqrt(self.width)


def between(lower, upper, s):
    return ndtr(upper - s) - ndtr(lower - s)


def halfspace(width):
    return Shape((lambda s, t: s > 1,), lambda s, t: 2 * ndtr(1 - s) - 1, width)


def slab(width):
    return Shape((lambda s, t: (s < -1.8) | (s > 1.2),), lambda s, t: 2 * between(-1.8, 1.2, s) - 1, width)


SHAPES = {
    "halfspace, axis": halfspace(1),
    "halfspace, diagonal": halfspace(4),
    "slab, axis": slab(1),
    "slab, diagonal": slab(4),
    "box": Shape(
        (lambda s, t: (s < -2.2) | (s > 1.3) | (t < -2.5) | (t > 1.6),),
        lambda s, t: 2 * between(-2.2, 1.3, s) * between(-2.5, 1.6, t) - 1,
    ),
    "outside of a ball": Shape(
        (lambda s, t: (s - 3) ** 2 + (t - 1) ** 2 < 6.25,),
        lambda s, t: 1 - 2 * chndtr(6.25, 2, (s - 3) ** 2 + (t - 1) ** 2),
    ),
    "outside of a band": Shape(
        (lambda s, t: (s > 0.05) & (s < 1.6),), lambda s, t: 1 - 2 * between(0.05, 1.6, s)
    ),
    "mixture": Shape(
        (lambda s, t: s > 0.8, lambda s, t: 0.96 * s + 0.28 * t > 1.2),
        lambda s, t: ndtr(0.8 - s) + ndtr(1.2 - 0.96 * s - 0.28 * t) - 1,
    ),
    # Class 0 has 46%. Class 1 faces it, across a strip that four classes share too thinly to come first.
    "top class under half": Shape(
        (lambda s, t: (s > -0.1) * torch.where(s > 0.8, 1, 2 + (1000 * t).floor() % 4),),
        lambda s, t: ndtr(-0.1 - s) - ndtr(s - 0.8),
    ),
}


class Voter(torch.nn.Module):
    def __init__(self, vote, plane):
        super().__init__()
        self.vote, self.plane = vote, torch.tensor(plane.T / SIGMA, dtype=torch.float32)

    def forward(self, x):
        return torch.eye(6)[self.vote(*(x @ self.plane).unbind(1)).long()]


def true_radius(shape, threat):
    """The nearest loss of the lead, in the input's units, over rays through a plane that holds it.

    For the full space or a mask, the cheapest way to move `s` or `t` is to spread the move evenly.
    It is infinite along a ray that never loses the lead.
    """
    norm, _, subspace = threat.partition(":")
    if threat in RAYS:
        rays = RAYS[threat][None]
    else:
        span = {"": shape.plane, "mask": shape.plane * MASK, "basis": BASIS}[subspace]
        span = span / np.abs(span).max(1, keepdims=True)
        angles = np.linspace(0, 2 * math.pi, 720, endpoint=False)
        rays = np.column_stack([np.cos(angles), np.sin(angles)]) @ span
    rays = rays / np.linalg.norm(rays, {"l1": 1, "l2": 2, "linf": np.inf}[norm], axis=1, keepdims=True)
    s, t = shape.plane @ rays.T

    def lost(distance):
        return (shape.lead(distance * s, distance * t) <= 0).any()

    high = next((distance for distance in np.arange(0.1, 20, 0.1) if lost(distance)), math.inf)
    if high == math.inf:
        return high
    low = high - 0.1
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if lost(middle) else (middle, high)
    return SIGMA * high


def trial(name, copies, threats=tuple(THREATS), sigma=SIGMA, **settings):
    """By threat, each copy's radius as a share of the true one. A wrong prediction counts as infinite."""
    shape = SHAPES[name]
    result = certens.certify(
        [Voter(vote, shape.plane) for vote in shape.votes],
        torch.zeros(copies, DIMENSION),
        sigma,
        threats=[THREATS[threat] for threat in threats],
        classifiers=["mixture"] if len(shape.votes) > 1 else None,
        device="cpu",
        compile=False,
        **settings,
    )
    wrong = result.prediction.numpy() > 0
    return {t: np.where(wrong, np.inf, result.radius[t].numpy() / true_radius(shape, t)) for t in threats}


def false_certificates(shares):
    return int((np.max(list(shares.values()), axis=0) > 1).sum())


def too_many(false, copies, alpha):
    """Whether a failure rate of exactly alpha would give so many less than once in a thousand trials."""
    return false > 0 and bdtrc(false - 1, copies, alpha) < 1e-3


# Each row's share of the certificates, and its settings.
ROWS = {
    "order 0": (0.3, {"order": 0}),
    "order 0, two-sided": (0.15, {"order": 0, "two_sided": True}),
    "order 1, the default": (0.3, {}),
    "order 1, one-sided": (0.1, {"two_sided": False}),
    "order 1, sub-Gaussian": (0.1, {"estimator": "subgaussian"}),
    "order 1, stopping early": (0.04, {"order": 1, "radii": {"l2": [SIGMA], "l1": [SIGMA / 2]}}),
    "order 2": (0.01, {"order": 2}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--certificates", type=int, default=100_000)
    parser.add_argument("--alpha", type=float, default=0.2)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    print(f"alpha = {args.alpha:.1%}, n = {args.n:,}, {len(SHAPES)} classifiers, {len(THREATS)} threats\n")
    print(
        "| method | certificates | false | share | worst classifier | its share |\n|---|--:|--:|--:|---|--:|"
    )
    seeds, failed = np.random.default_rng(args.seed), False
    for row, (share, settings) in ROWS.items():
        copies = math.ceil(share * args.certificates / len(SHAPES))
        false = {
            name: false_certificates(
                trial(name, copies, n=args.n, alpha=args.alpha, seed=seeds.integers(2**32), **settings)
            )
            for name in SHAPES
        }
        worst, total, made = max(false, key=false.get), sum(false.values()), copies * len(SHAPES)
        print(
            f"| {row} | {made:,} | {total:,} | {total / made:.1%} | {worst} | {false[worst] / copies:.1%} |",
            flush=True,
        )
        failed |= too_many(false[worst], copies, args.alpha)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
