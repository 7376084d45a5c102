import numpy as np
import pytest
from scipy import optimize, stats


def _cells(edges):
    """The integrals of 1, s and s² − 1 against the normal density, over each cell."""
    edges = np.concatenate([[-40], edges, [40]])
    density = stats.norm.pdf(edges)
    return edges, np.diff(stats.norm.cdf(edges)), -np.diff(density), -np.diff(edges * density)


@pytest.fixture(scope="session")
def worst_miss():
    """The primal problem: the largest miss probability at distance `r`, as a linear program.

    Its classifiers are constant on the cells of a grid and meet the bounds exactly, so the result is
    attained, and lies a little under the true worst case. For a `ray`, `m·v` is exactly `−a`.
    """

    def solve(q, a, g, r, eta=None, ray=False):
        b = np.sqrt(max(g * g - a * a, 0))
        edges, mass, first, second = _cells(np.arange(-4, r + 4, 0.05 if b else 0.005))
        _, across_mass, across_first, _ = _cells(np.linspace(-3.5, 3.5, 36) if b else [])
        rows = [(mass, across_mass), (first, across_mass), (-first, across_mass), (-mass, across_first)]
        limits = [q, a, a, -b]
        if ray:
            limits[2] = -a
        if eta is not None:
            rows, limits = [*rows, (second, across_mass)], [*limits, eta]
        gain = np.kron(np.diff(stats.norm.cdf(edges - r)), across_mass)
        found = optimize.linprog(
            -1e3 * gain,
            A_ub=np.array([np.kron(*row) for row in rows]) * 1e3 / q,
            b_ub=np.array(limits) * 1e3 / q,
            bounds=(0, 1),
            method="highs",
            options={"presolve": False},
        )
        assert found.success
        return gain @ found.x

    return solve
