import io

import pytest
from pytest import approx

from certens import geometry as g
from certens.errors import InputError
from certens.reports.sets import plot_certificates


def test_a_picture_shows_each_certificate_with_its_name_as_plain_text():
    square, points = g.CrossPolytope([1, 1]), g.linear_sets([[1, 0], [0, 0]])
    certificates = {
        r"$\broken$": g.certificate([1, 0], uniform_set=square),
        "_half plane": g.certificate([1, 0], class_sets=points),
        "tied": g.certificate([1, 1], uniform_set=square),
    }
    figure = plot_certificates(certificates, {"S": square, "point": points[0]})
    figure.savefig(io.BytesIO(), format="svg")
    axes = figure.axes[1]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(certificates)
    box, half_plane = (patch.get_path() for patch in axes.patches)
    assert list(box.get_extents().extents) == approx([-0.5, -0.5, 0.5, 0.5])
    assert half_plane.contains_points([[-0.9, 3], [3, -3], [-1.1, 0]]).tolist() == [True, True, False]


def test_only_two_dimensions_are_drawn():
    with pytest.raises(InputError, match="two dimensions"):
        plot_certificates({"ball": g.certificate([1, 0], uniform_set=g.Ball(2, 1, 3))})
