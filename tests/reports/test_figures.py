"""The plots and the tables of Petrov et al., Appendix B, against the votes as they are stored."""

import numpy as np
import pytest
from scipy import stats

from certens import geometry
from certens.cli import main
from certens.reports import plots
from certens.reports.reading import read_sources, with_log_settings
from certens.reports.view import View
from tests.reports.parsing import rows_of
from tests.runs.tiny import stored

# Each member's scores are its own row, plus the noise of its own three coordinates.
MODELS = """
import torch

class Own(torch.nn.Module):
    def __init__(self, row):
        super().__init__()
        self.row = row

    def forward(self, x):
        return x[:, 0, self.row].clone()

def first():
    return Own(0)

def second():
    return Own(1)
"""
APART = [[0.7, 0.5, 0.0], [0.7, 0.0, 0.5]]  # one top class and two runners-up, so the mixture gains
OPPOSED = [[0.9, 0.1, 0.0], [0.1, 0.9, 0.0]]


@pytest.fixture(scope="module")
def run(lab):
    """A gain for the right class, a gain for a wrong one, and a certificate that the mixture destroys."""
    (lab / "own_models.py").write_text(MODELS)
    images = np.array([APART, APART, OPPOSED], np.float32)[:, None]
    np.savez(lab / "own.npz", images=images, labels=[0, 2, 1], layout="NCHW")
    flags = f"--data {lab}/own.npz --out {lab}/own --sigma 0.25 --n 4000 --order 0 --seed 0 --threats l2"
    assert main(["certify", "own_models:first", "own_models:second", *flags.split()]) == 0
    return lab / "own"


@pytest.fixture
def shares(run):
    """(inputs, members, classes)."""
    found = np.zeros((3, 2, 3))
    for record in stored(run):
        for j, (classes, votes) in enumerate(record["counts"][:2]):
            found[record["idx"], j, classes] = np.divide(votes, 4000)
    return found


def gap(shares):
    ranked = np.sort(shares)
    return ranked[..., -1] - ranked[..., -2]


def drawn(*paths, **choices):
    return dict(plots._figures(read_sources(list(map(str, paths))), View(**choices)))


def test_an_improvement_counts_only_where_the_prediction_is_right(run, figures, report):
    stored_labels = [row["regime"] for row in rows_of(run / "regimes.csv", ensemble="mixture")]
    assert stored_labels == ["improvement", "improvement", "reduction"]
    shown = {row["statistic"]: float(row["value"]) for row in figures(run, classifier="mixture", threat="")}
    for name in ("improvement", "confirmed improvement", "improvement but wrong", "reduction"):
        assert shown[name] == pytest.approx(1 / 3, abs=1e-6)
    assert "above every member's on 33%" in report(run, "--classifiers", "mixture")


def test_the_table_against_one_fixed_member_has_the_gaps_of_the_votes(run, shares, figures):
    rows = figures(run, "--all", classifier="mixture", against="member1", threat="")
    mixture, member = gap(shares.mean(1)), gap(shares[:, 1])
    expected = [mixture.mean(), member.mean(), 2 / 3, 1 / 3, 1 / 3]
    assert [float(row["value"]) for row in rows] == pytest.approx(expected, abs=2e-6)


def test_figure_b1_has_a_point_for_each_input_under_the_ceiling_of_proposition_3(run, shares):
    panels = drawn(run, baseline="member1")["gaps"].axes
    members = gap(shares)
    for axes, rival in zip(panels, (members.max(1), members.min(1), members[:, 1]), strict=True):
        agreed, opposed = (np.asarray(points.get_offsets()) for points in axes.collections[:2])
        assert len(agreed) == 2
        assert np.vstack([agreed, opposed]) == pytest.approx(np.c_[rival, gap(shares.mean(1))], abs=1e-7)
    (impossible,) = panels[0].collections[2].get_paths()
    for best in (0.01, 0.5, 0.9):
        ceiling = float(geometry.gap_ceiling(best, 3))
        assert impossible.contains_point((best, ceiling + 1e-3))
        assert not impossible.contains_point((best, ceiling - 1e-3))
    assert len(drawn(run, classifiers=["logits"])["gaps"].axes[0].collections) == 2  # it is not bound


def test_figure_b3_shows_the_votes_where_the_mixture_destroys_a_certificate(run, shares):
    (axes,) = drawn(run)["example"].axes
    assert "idx 2, label 1, reduction" in axes.get_title()
    classes = [int(text.get_text().split()[0]) for text in axes.get_xticklabels()]
    heights = np.array([[bar.get_height() for bar in bars] for bars in axes.containers])
    assert heights == pytest.approx(np.vstack([shares[2], shares[2].mean(0)])[:, classes])


def test_the_envelope_is_the_highest_accuracy_of_the_sweep_at_each_radius(sweep):
    *each, envelope = drawn(sweep, threats=["l2"])["envelope"].axes[0].lines
    runs = [rows_of(path, classifier="logits", correct="1") for path in sweep.glob("*/certificates.csv")]
    for radius, shown in list(zip(*envelope.get_data(), strict=True))[:-1]:
        counts = [sum(float(row["radius_l2"]) >= radius - 1e-9 for row in rows) for rows in runs]
        assert shown == pytest.approx(100 * max(counts) / 12)
    assert len(each) == 3 and envelope.get_ydata()[-1] == 0


def test_a_logs_radii_give_back_its_probabilities_if_its_sigma_is_known(tmp_path):
    radii = 0.5 * stats.norm.ppf([0.95, 0.95, 0.9995])
    text = "predict,radius,correct\n-1,0,0\n" + "".join(f"1,{radius},1\n" for radius in radii)
    for name in ("sigma_0.50", "plain", "sigma_0.12", "sigma_25"):
        (tmp_path / name).write_text(text)
        assert ("probability" in drawn(tmp_path / name)) == (name == "sigma_0.50")
    sources = with_log_settings(read_sources([str(tmp_path / "sigma_0.12")]), [0.5], None)
    right, _, abstains = dict(plots._figures(sources, View()))["probability"].axes[0].containers
    for probability, share in ((0.95, 50), (0.9995, 25)):
        odds = np.log10(probability / (1 - probability))
        assert min(right, key=lambda bar: abs(bar.get_center()[0] - odds)).get_height() == share
    assert sum(bar.get_height() for bar in abstains) == 25
