"""Time `certens.geometry`, and its best weights beside one SciPy linear program per input and class."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from certens import geometry
from certens.maths.regimes import gaps

PEER_INPUTS = 100


def timed(task: str, work: Callable[[], Any], target: str = "") -> tuple[Any, float]:
    """Run `work` once, and print its row of the table."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"| {task} | {wall:.3f} | {cpu:.3f} | {target} |", flush=True)
    return result, wall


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


def main() -> None:
    generator = np.random.default_rng(0)
    print("| task | seconds | CPU seconds | target |\n|---|---|---|---|")
    million = generator.dirichlet(np.ones(10), (1_000_000, 5))
    timed("regimes: 1,000,000 inputs, 5 members, 10 classes", lambda: geometry.regimes(million), "2 s")

    scores = million[:10_000]
    weights, ours = timed("best weights: 10,000 such inputs", lambda: geometry.best_weights(scores), "10 s")
    expected, theirs = timed(
        f"the same by `scipy.optimize.linprog`: {PEER_INPUTS} inputs",
        lambda: [best_gap_by_linprog(each) for each in scores[:PEER_INPUTS]],
    )
    wide = generator.dirichlet(np.ones(1000), (1000, 5))
    timed("best weights: 1,000 inputs, 5 members, 1,000 classes", lambda: geometry.best_weights(wide))

    logits, gradients = generator.standard_normal(1000), generator.standard_normal((1000, 3072))
    timed(
        "class-wise ℓ2 radius, sets included: 1,000 classes, 3,072 dimensions",
        lambda: geometry.certificate(logits, class_sets=[geometry.Polytope(g) for g in gradients]).radius(2),
        "1 s",
    )

    counts = generator.multinomial(10_000, generator.dirichlet([2.0] + [0.1] * 9, (10_000, 5)))
    labels = np.zeros(10_000, dtype=int)
    for name, radius in (("average radius", None), ("accuracy at 0.1", 0.1)):
        timed(
            f"one set of weights, {name}: 10,000 inputs, 5 members",
            lambda r=radius: geometry.choose_weights(counts, labels, sigma=0.25, alpha=0.001, radius=r),
        )

    reached = gaps(np.einsum("im,imc->ic", weights.numpy(), scores))[:PEER_INPUTS]
    print(
        f"\nPer input, best weights are {theirs / PEER_INPUTS / (ours / len(scores)):,.0f} times as fast as "
        f"linprog, and the gaps differ by at most {np.abs(reached - expected).max():.0e}."
    )


if __name__ == "__main__":
    main()
