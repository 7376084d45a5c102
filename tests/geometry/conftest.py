import math

import numpy as np
import pytest

from certens import geometry as g


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def random_set(rng):
    """Makes a set of any kind: a primitive, or a sum, difference or hull of them."""

    def make(dimension, depth=2):
        kind = rng.integers(9 if depth else 5)
        if kind < 2:
            return g.Polytope(rng.normal(size=(rng.integers(1, 5), dimension)))
        if kind == 2:
            return g.Ball(rng.choice([1, 1.5, 2, 4, math.inf]), rng.uniform(0.1, 1), dimension)
        matrix = rng.normal(size=(dimension, dimension))
        if kind == 3:
            return g.Ellipsoid(matrix @ matrix.T + 0.1 * np.eye(dimension))
        if kind == 4:
            return g.CrossPolytope(matrix)
        first, second = make(dimension, depth - 1), make(dimension, depth - 1)
        return [first + second, first - second, rng.normal() * first, g.hull([first, second])][kind - 5]

    return make


@pytest.fixture
def sphere(rng):
    """Makes many unit directions, with the axes and the diagonals of a cube among them."""

    def make(dimension, count=2000):
        points = np.concatenate([rng.normal(size=(count, dimension)), rng.integers(-1, 2, (200, dimension))])
        points = points[points.any(1)]
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    return make
