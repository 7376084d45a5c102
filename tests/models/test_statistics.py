import numpy as np
import pytest
import torch
from torch import nn

from certens.errors import InputError
from certens.models import CifarResNet, Classifier, fingerprint, load_model, noise_warning
from certens.models.statistics import natural_images

CHECKPOINTS = ["member-0.pth.tar", "chenyaofo-resnet20.pt"]


@pytest.fixture(scope="module")
def photos(shared):
    return (
        torch.from_numpy(np.load(shared / "cifar10-test-2000.npz")["images"][:256]).permute(0, 3, 1, 2) / 255
    )


def trained(first_layer, normalization, images, sigma):
    """A small network whose first batch norm has seen noisy `images` through these filters."""
    torch.manual_seed(0)
    model = Classifier(CifarResNet(8), normalization)
    model.network.conv1.weight.data = first_layer
    model.network.bn1.momentum = 1.0
    with torch.no_grad():
        noisy = images + sigma * torch.randn_like(images)
        model.network.bn1(model.network.conv1((noisy - model.mean) / model.std))
    return model.eval()


def reloaded(model, folder, **options):
    torch.save(model.network.state_dict(), folder / "bare.pt")
    return load_model(folder / "bare.pt", **options)


def test_a_centre_only_copy_computes_what_the_original_does(shared, photos, tmp_path):
    checkpoint = torch.load(shared / "checkpoints" / "member-0.pth.tar", weights_only=True)
    checkpoint["state_dict"]["1.conv1.weight"] /= torch.tensor([0.2023, 0.1994, 0.2010]).view(3, 1, 1)
    torch.save(checkpoint, tmp_path / "copy.pth.tar")
    unhelpful = (
        torch.zeros(1, 3, 32, 32),
        torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
    )
    for images in (None, photos, photos[:1], *unhelpful):
        original = load_model(shared / "checkpoints" / "member-0.pth.tar", images=images)
        copy = load_model(tmp_path / "copy.pth.tar", images=images)
        assert (original.normalization.name, copy.normalization.name) == ("cifar10", "cifar10-center")
    torch.testing.assert_close(copy(photos[:16]), original(photos[:16]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("normalization", ["cifar10", "cifar10-center", "none"])
def test_the_normalisation_is_found_at_any_training_noise(shared, photos, tmp_path, name, normalization):
    filters = load_model(shared / "checkpoints" / name, normalize="none").network.conv1.weight.data
    for sigma in (0, 0.12, 0.5, 1):
        model = reloaded(trained(filters, normalization, photos, sigma), tmp_path)
        assert model.normalization.name == normalization, sigma


def test_the_users_images_settle_a_model_of_unusually_faint_data(tmp_path):
    filters = torch.randn(16, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    coarse = torch.rand(64, 3, 4, 4, generator=torch.Generator().manual_seed(1))
    faint = 0.37 + 0.2 * nn.functional.interpolate(coarse, 32, mode="bilinear")
    assert (
        reloaded(trained(filters, "cifar10", faint, 0), tmp_path, images=faint).normalization.name
        == "cifar10"
    )


def test_statistics_that_suit_two_normalisations_are_not_guessed_at(tmp_path):
    # Identical filters leave one equation for two unknowns, the scale and the noise.
    filters = torch.zeros(16, 3, 3, 3)
    filters[:, 0, 1, :2] = torch.tensor([1.0, -1.0])
    model = trained(filters, "cifar10", natural_images(32), 0.1)
    with pytest.raises(InputError, match=r"equally well.*--normalize"):
        reloaded(model, tmp_path)
    assert reloaded(model, tmp_path, normalize="cifar10").normalization.name == "cifar10"


def test_statistics_that_nothing_explains_get_the_usual_constants_and_a_caution(tmp_path):
    model = Classifier(CifarResNet(8), "none")
    model.network.bn1.running_var = torch.logspace(-3, 3, 16)
    loaded = reloaded(model, tmp_path)
    assert loaded.normalization.name == "cifar10"
    assert "does not confirm" in loaded.notes[1]


@pytest.mark.parametrize(
    ("name", "suits", "too_large", "evidence"),
    [
        ("member-0.pth.tar", 0.25, 1.0, r"about σ = 0.2"),
        ("akamaster-resnet20.th", 0.02, 0.25, "little or no noise"),
        ("chenyaofo-resnet20.pt", 0.02, 0.25, "little or no noise"),
    ],
)
def test_real_models_are_warned_of_only_far_above_their_noise(
    shared, photos, name, suits, too_large, evidence
):
    model = load_model(shared / "checkpoints" / name)
    for images in (photos, photos[:1]):
        assert noise_warning(model, images, suits) is None
        assert noise_warning(model, images, too_large) is not None
    assert evidence in noise_warning(model, photos, too_large)


@pytest.mark.parametrize("sigma", [0.12, 0.25, 0.5, 1.0])
def test_a_model_at_its_own_noise_gets_no_warning_and_is_left_as_it_was(sigma):
    images = natural_images(32).clamp(0, 1)
    filters = torch.randn(16, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    model = trained(filters, "cifar10-center", images, sigma).train()
    before, random_state = fingerprint(model), torch.get_rng_state()
    assert noise_warning(model, images, sigma) is None
    assert noise_warning(model, images, 4 * sigma) is not None
    assert fingerprint(model) == before
    assert torch.equal(random_state, torch.get_rng_state())
    assert model(images[:2]).shape == (2, 10)


def test_a_recorded_sigma_is_evidence_and_no_evidence_gives_no_warning():
    images, linear = torch.zeros(2, 3, 4, 4), nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    assert "σ = 0.12" in noise_warning(Classifier(linear, "none", sigma=0.12), images, 0.5)
    assert noise_warning(Classifier(linear, "none", sigma=0.5), images, 0.25) is None
    assert noise_warning(linear, images, 1.0) is None
    assert noise_warning(CifarResNet(8), images, 1.0) is None


@pytest.mark.parametrize("name", [*CHECKPOINTS, "akamaster-resnet20.th"])
def test_a_deviation_of_one_half_is_told_from_centre_only(shared, photos, tmp_path, name):
    model = load_model(shared / "checkpoints" / name)
    model.network.conv1.weight.data *= 0.5 / model.std
    for images in (None, photos[:13]):
        assert reloaded(model, tmp_path, images=images).normalization.name == "half"


def test_a_model_of_split_noise_is_not_taken_for_centre_only(shared, photos):
    for images in (None, photos[:13]):
        model = load_model(shared / "checkpoints" / "split-noise.pth.tar", images=images)
        assert model.normalization.name == "cifar10"


def test_a_greyscale_model_is_checked_against_the_users_images(tmp_path):
    digits = (natural_images(28)[:, :1] > 0.75).float()
    for name in ("mnist", "none"):
        torch.manual_seed(0)
        model = Classifier(CifarResNet(8, channels=1), name)
        for layer in model.modules():
            layer.momentum = 1.0
        model(digits + 0.25 * torch.randn_like(digits))
        assert reloaded(model, tmp_path, images=digits).normalization.name == name
