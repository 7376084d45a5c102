"""`certens.geometry`, and its best weights beside one SciPy linear program for each input and class."""

import numpy as np
from scipy import optimize

from benchmarks.timing import timed
from certens import geometry

PEER_INPUTS = 100


def best_gap_by_linprog(scores: np.ndarray) -> float:
    """The largest gap of (members, classes) scores: the best over top classes of max t, leads·w ≥ t."""
    members, classes = scores.shape
    results = [
        optimize.linprog(
            [0] * members + [-1],
            np.column_stack([(np.delete(scores, top, 1) - scores[:, [top]]).T, np.ones(classes - 1)]),
            np.zeros(classes - 1),
            [[1] * members + [0]],
            [1],
            bounds=[(0, None)] * members + [(None, None)],
        )
        for top in range(classes)
    ]
    return max(-result.fun for result in results)


def rows():
    generator = np.random.default_rng(0)
    million = generator.dirichlet(np.ones(10), (1_000_000, 5))
    seconds = timed(lambda: geometry.regimes(million))
    yield "regimes of a million inputs, with 5 members and 10 classes", f"{seconds:.1f} s"

    ours = timed(lambda: geometry.best_weights(million[:10_000]))
    theirs = timed(lambda: [best_gap_by_linprog(each) for each in million[:PEER_INPUTS]]) / PEER_INPUTS
    yield "the best weights for 10,000 such inputs", f"{ours:.2f} s, {theirs * 10_000 / ours:,.0f}× `linprog`"

    counts = generator.multinomial(10_000, generator.dirichlet([2.0] + [0.1] * 9, (10_000, 5)))
    seconds = timed(lambda: geometry.choose_weights(counts, np.zeros(10_000, int), sigma=0.25, alpha=0.001))
    yield "one set of weights for them all", f"{seconds:.1f} s"

    logits, gradients = generator.standard_normal(1000), generator.standard_normal((1000, 3072))
    seconds = timed(
        lambda: geometry.certificate(logits, class_sets=[geometry.Polytope(g) for g in gradients]).radius(2)
    )
    yield "a class-wise ℓ2 radius, with 1,000 classes and 3,072 dimensions", f"{seconds:.2f} s"
