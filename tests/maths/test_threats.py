import itertools

import numpy as np
import pytest

from certens import InputError, Threat
from certens.maths.threats import containment, resolve

ORDER = {"l1": 1, "l2": 2, "linf": np.inf}


def frame(space, size):
    """Orthonormal rows that span the subspace."""
    return space.project(np.eye(size)).T


def test_containment_holds_at_every_corner_and_is_exact_among_the_full_norms():
    rng, shape = np.random.default_rng(0), (3, 1, 2)
    masks = {"one": np.eye(6)[0], "red": [1, 1, 0, 0, 0, 0], "odd": [0, 1, 0, 1, 0, 1], "most": [1] * 5 + [0]}
    threats = [Threat(norm, np.reshape(masks[name], shape), name=name) for name in masks for norm in ORDER]
    threats += [Threat("l2", basis=rng.normal(size=(2, 6))), Threat("l2", basis=np.ones((1, 6)), name="flat")]
    balls = resolve(threats, shape)
    factors = containment(tuple(balls))
    for (i, (ball, space)), (j, (outer, room)) in itertools.product(enumerate(balls.items()), repeat=2):
        corners = np.array([c for c in itertools.product([-1, 0, 1], repeat=ball.dimension) if any(c)])
        points = corners / np.linalg.norm(corners, ORDER[ball.norm], axis=1, keepdims=True) @ frame(space, 6)
        if factors[i, j]:
            assert room.project(points) @ frame(room, 6) == pytest.approx(points)
            reach = factors[i, j] * np.linalg.norm(points, ORDER[outer.norm], axis=1).max()
            assert reach <= 1 + 1e-12
            assert max(i, j) > 2 or reach == pytest.approx(1)
    assert (factors[:, :3] > 0).all()
    assert factors.diagonal() == pytest.approx(1)


@pytest.mark.parametrize(
    ("threat", "place"),
    [
        ("l2:green", np.s_[1]),
        ("l1:channel2", np.s_[2]),
        ("l2:patch2", np.s_[:, 1:3, 2:4]),
        ("linf:patch1x3@2,1", np.s_[:, 2:3, 1:4]),
    ],
)
def test_a_named_subspace_has_the_coordinates_that_its_name_says(threat, place):
    *_, (ball, space) = resolve([threat], (3, 4, 6)).items()
    assert space.coordinates.tolist() == np.arange(72).reshape(3, 4, 6)[place].ravel().tolist()
    assert (ball.name, ball.dimension) == (threat, len(space.coordinates))


def test_a_basis_keeps_its_span_whatever_the_lengths_of_its_vectors():
    vectors = [[1e200, 1e200, 0, 0], [2, 2, 0, 0], [0, 0, 0, 0], [0, 0, 1e-200, 0]]
    *_, space = resolve([Threat("l2", basis=vectors)], (4,)).values()
    projector = np.array([[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    assert space.basis.T @ space.basis == pytest.approx(projector)


def test_a_repeated_threat_counts_once():
    assert [ball.name for ball in resolve(["l2:red", "l1", "l2:red"], (3, 2)) if ball.wanted] == [
        "l1",
        "l2:red",
    ]


@pytest.mark.parametrize(
    "threats",
    [
        [],
        ["l3"],
        ["l2:"],
        ["l2:channel3"],
        ["l2:patch5"],
        ["l2:patch0"],
        ["l2:patch2@3,0"],
        [Threat("l2")],
        [Threat("l1", basis=np.ones((1, 48)))],
        [Threat("l2", basis=np.zeros((1, 48)))],
        [Threat("l2", basis=np.full((1, 48), np.nan))],
        [Threat("l2", mask=np.ones(5))],
        [Threat("l2", mask=np.full(4, 0.5))],
        [Threat("l2", mask=np.ones(4), name="red"), "l2:red"],
        ["l2:red", Threat("l2", mask=np.ones(4), name="red")],
    ],
)
def test_a_threat_with_no_single_meaning_is_refused(threats):
    with pytest.raises(InputError):
        resolve(threats, (3, 4, 4))
