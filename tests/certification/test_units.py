import pytest
import torch
from torch import nn

from certens.certification.units import check_values, units_warning
from certens.errors import InputError
from certens.models import Classifier

IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
PLAIN = [nn.Flatten()]


def test_only_a_model_of_images_needs_the_unit_range():
    check_values(IMAGES - 0.5, range(4), [*PLAIN, Classifier(nn.Flatten(), "none", takes_images=False)])
    with pytest.raises(InputError, match=r"Input 5 .* wrong units"):
        check_values(IMAGES - 0.5, range(5, 9), [*PLAIN, Classifier(nn.Flatten(), "none")])


@pytest.mark.parametrize(
    ("batch", "factor"),
    [((IMAGES - 0.45) / 0.25, "about 4"), (2 * IMAGES - 1, "about 2"), (255 * IMAGES, "255")],
)
def test_images_in_other_units_get_a_warning_of_what_the_radii_mean(batch, factor):
    assert f"{factor} times smaller" in units_warning(batch, PLAIN)


def test_pixels_features_and_unbounded_signals_get_no_warning():
    signal = torch.randn(IMAGES.shape, generator=torch.Generator().manual_seed(0))
    for batch in (IMAGES, IMAGES - 0.03, (255 * IMAGES).byte(), IMAGES.flatten(1) - 0.5, signal):
        assert units_warning(batch, PLAIN) is None
