import argparse
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

from certens.errors import InputError
from certens.models import CifarResNet, Classifier, Normalization, load_model
from certens.models.statistics import natural_images
from tests.models.zoo import FourStages, Wide, small_stem

CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
RAW, HALF = ((0.0,), (1.0,)), ((0.5,), (0.5,))
PICTURES = natural_images(32).clamp(0, 1).flip(3)


def normalised(images, constants):
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in constants)
    return (images - mean) / std


def calibrated(build, constants, sigma=0.25):
    """A random network whose batch norms have seen noisy pictures behind these constants."""
    torch.manual_seed(0)
    network = build()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, 0, 0.2)
    images = PICTURES[1::4]
    with torch.no_grad():
        network(normalised(images + sigma * torch.randn_like(images), constants))
    return network.eval()


def assert_computes(model, network, constants):
    with torch.no_grad():
        expected = network(normalised(PICTURES[:2], constants))
        torch.testing.assert_close(model(PICTURES[:2]), expected, atol=1e-4, rtol=0)


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **options):
        torch.save(content, tmp_path / "model.pt")
        return load_model(tmp_path / "model.pt", **options)

    return save_and_load


def as_kuangliu(network):
    return {"net": nn.DataParallel(network).state_dict(), "acc": 93.1, "epoch": 199}


FAMILIES = {
    "resnet12_3x3_no-pool": (lambda: FourStages([2, 1, 1, 1]), as_kuangliu, CIFAR),
    "resnet14_3x3_no-pool": (lambda: FourStages([1, 1, 1, 1], deep=True), as_kuangliu, CIFAR),
    "resnet10_3x3_no-pool": (lambda: small_stem(pool=False), nn.Module.state_dict, CIFAR),
    "resnet10_3x3_pool": (lambda: small_stem(pool=True), nn.Module.state_dict, HALF),
    "preact_resnet18_activated-shortcut": (
        lambda: FourStages([2] * 4, pre=True, base=16),
        as_kuangliu,
        CIFAR,
    ),
    "preact_resnet50_activated-shortcut": (
        lambda: FourStages([3, 4, 6, 3], deep=True, pre=True, base=16),
        as_kuangliu,
        CIFAR,
    ),
    "preact_resnet18_raw-shortcut": (
        lambda: FourStages([2] * 4, pre=True, final=True, raw=True, base=16),
        nn.Module.state_dict,
        CIFAR,
    ),
    "wrn-16-2": (lambda: Wide(16, 2, spare=True), nn.Module.state_dict, RAW),
    "wrn-10-1": (lambda: Wide(10, 1, bias=False), lambda net: {"state_dict": net.state_dict()}, CIFAR),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_computes_what_its_own_code_does_with_no_flags_and_traces(load, name):
    build, save, constants = FAMILIES[name]
    network = calibrated(build, constants)
    model = load(save(network))
    assert model.architecture == model.source == name
    assert_computes(model, network, constants)
    assert_computes(torch.fx.symbolic_trace(model), network, constants)
    assert ("sub_block1" in " ".join(model.notes)) == (name == "wrn-16-2")


def test_a_pool_that_no_statistics_show_is_asked_about(load):
    network = small_stem(pool=True).eval()
    with pytest.raises(InputError, match=r"--layout no-pool or --layout pool"):
        load(network.state_dict())
    assert_computes(load(network.state_dict(), layout="pool"), network, CIFAR)
    with pytest.raises(InputError, match="no layout 'raw-shortcut'"):
        load(network.state_dict(), layout="raw-shortcut")


@pytest.fixture
def network():
    torch.manual_seed(0)
    return CifarResNet(8, width=4).eval()


def test_a_lightning_checkpoint_loads_without_its_classes_or_their_code(tmp_path, network, monkeypatch):
    class AttributeDict(dict):
        pass

    class Schedule:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    module = ModuleType("absent_lightning")
    module.AttributeDict = AttributeDict
    AttributeDict.__module__, AttributeDict.__qualname__ = module.__name__, "AttributeDict"
    state = {f"model.{key}": value for key, value in network.state_dict().items()}
    settings = AttributeDict(
        optimizer=torch.optim.SGD, loss=nn.NLLLoss(), schedule=Schedule(), mean=0.4, std=0.3
    )
    content = {
        "pytorch-lightning_version": "2.4.0",
        "state_dict": state | {"loss.weight": torch.ones(10)},
        "hyper_parameters": settings,
        "callbacks": {"ModelCheckpoint{'monitor': 'acc'}": {"best_model_score": torch.tensor(0.9)}},
        "optimizer_states": [torch.optim.SGD(network.parameters()).state_dict()],
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(content, tmp_path / "epoch=9.ckpt")
    model = load_model(tmp_path / "epoch=9.ckpt")
    assert_computes(model, network, ((0.4,), (0.3,)))
    assert model.notes[-1] == "In the file, and not used: loss.weight."
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "entries",
    [
        {"mean": (0.4, 0.5, 0.6), "std": 0.3},
        {"mean": torch.tensor([0.4, 0.5, 0.6]), "std": torch.full((3, 1, 1), 0.3)},
        {"args": argparse.Namespace(data_mean=[0.4, 0.5, 0.6], data_std=[0.3] * 3, noise_std=0.25)},
        {"normalization": {"mean": [0.4, 0.5, 0.6], "std": [0.3]}},
    ],
)
def test_constants_that_the_file_stores_are_used(load, network, entries):
    assert_computes(load({"state_dict": network.state_dict(), **entries}), network, ((0.4, 0.5, 0.6), (0.3,)))


@pytest.mark.parametrize("applied", [((0.4,), (0.2,)), RAW])
def test_a_factory_gets_stored_constants_unless_its_statistics_are_of_raw_images(tmp_path, applied):
    network = calibrated(lambda: CifarResNet(8), applied, sigma=0.05)
    torch.save({"net": network.state_dict(), "mean": 0.4, "std": 0.2}, tmp_path / "w.pt")
    model = load_model(f"certens.models:CifarResNet(8)@{tmp_path}/w.pt", images=PICTURES)
    assert_computes(model, network, applied)


def test_a_classifier_that_resizes_traces_for_inputs_of_any_size(network):
    model = Classifier(network, "cifar10", size=16)
    traced = torch.fx.symbolic_trace(model)
    for images in (PICTURES[:2], PICTURES[:2, :, :16, :16]):
        assert torch.equal(traced(images), model(images))


def test_stored_constants_that_are_not_of_images_are_asked_about(load, network):
    with pytest.raises(InputError, match=r"mean 91\.2(?s:.*)--normalize"):
        load({"state_dict": network.state_dict(), "mean": 91.2, "std": 0.3})


def test_constants_keep_the_names_that_stored_runs_hold(load, network):
    state = {f"1.{key}": value for key, value in network.state_dict().items()}
    layer = {"0.mean": torch.tensor([0.5]), "0.std": torch.tensor([0.5])}
    assert load(state | layer).normalization.name == "custom"
    assert load({"net": state, "mean": CIFAR[0], "std": CIFAR[1]}).normalization.name == "cifar10"
    assert load({"net": state, "mean": [0] * 3, "std": [1] * 3}).normalization == Normalization.named("none")


@pytest.mark.parametrize("given", ["0.4,0.5,0.6/0.3", ((0.4, 0.5, 0.6), 0.3), "0.4, 0.5, 0.6 / .3, .3, .3"])
def test_a_normalisation_may_be_numbers_and_its_name_reads_back(load, network, given):
    model = load(network.state_dict(), normalize=given)
    assert_computes(model, network, ((0.4, 0.5, 0.6), (0.3,)))
    assert Normalization.named(model.normalization.name) == model.normalization


@pytest.mark.parametrize("given", ["0.5", "0.5/0", "0.4,0.5/0.1,0.2,0.3", "a/b", "nan/1"])
def test_numbers_that_are_no_normalisation_are_refused(given):
    with pytest.raises(InputError, match="normalisation"):
        Normalization.named(given)


def test_other_networks_in_the_file_are_named(load, network):
    other = nn.Conv2d(3, 3, 3).state_dict()
    model = load({"model": network.state_dict(), "denoiser": other, "extra": {"ema": other}})
    assert model.notes[-1] == "In the file, and not used: denoiser, extra.ema."
