import argparse
import shutil
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet

from certens.errors import InputError
from certens.models import CifarResNet, Classifier, Normalization, fingerprint, load_model, save_checkpoint
from certens.models.statistics import natural_images

CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return CifarResNet(8, classes=5, width=4).eval()


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **options):
        torch.save(content, tmp_path / "model.pt")
        return load_model(tmp_path / "model.pt", **options)

    return save_and_load


def prefixed(prefix, network):
    return {prefix + name: value for name, value in network.state_dict().items()}


def assert_computes(model, network, constants, size=16):
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor(constants).view(2, -1, 1, 1)
    torch.testing.assert_close(model(images), network.eval()((images - mean) / std))


@pytest.mark.parametrize(
    ("name", "correct", "normalization"),
    [("akamaster-resnet20.th", 182, "imagenet"), ("chenyaofo-resnet20.pt", 185, "cifar10")],
)
def test_public_checkpoints_reach_their_accuracy_with_no_flags(shared, name, correct, normalization):
    data = np.load(shared / "cifar10-test-2000.npz")
    model = load_model(shared / "checkpoints" / name)
    with torch.no_grad():
        scores = model(torch.from_numpy(data["images"][:200]).permute(0, 3, 1, 2) / 255)
    assert (scores.argmax(1).numpy() == data["labels"][:200]).sum() == correct
    assert model.normalization.name == normalization
    assert normalization in model.notes[1]


@pytest.mark.parametrize(("depth", "weights"), [(20, 269_722), (110, 1_727_962)])
def test_resnets_have_the_published_number_of_weights(depth, weights):
    with torch.device("meta"):
        assert sum(each.numel() for each in CifarResNet(depth, shortcut="padding").parameters()) == weights


@pytest.mark.parametrize("options", [{"depth": 18}, {"depth": 2}, {"shortcut": "A"}, {"width": 0}])
def test_impossible_resnets_are_refused(options):
    with pytest.raises(InputError):
        CifarResNet(**options)


@pytest.mark.parametrize("shortcut", ["projection", "padding"])
def test_the_tensors_decide_the_architecture_and_it_traces(load, shortcut):
    network = CifarResNet(14, classes=7, width=3, shortcut=shortcut)
    model = load({"arch": "cifar_resnet110", "state_dict": prefixed("1.", network)})
    assert model.architecture == "cifar_resnet14"
    assert_computes(torch.fx.symbolic_trace(model), network, CIFAR, size=9)


@pytest.mark.parametrize(
    ("name", "block", "options"),
    [
        ("resnet10", resnet.BasicBlock, {}),
        ("resnet14", resnet.Bottleneck, {}),
        ("resnext14_4x4d", resnet.Bottleneck, {"groups": 4, "width_per_group": 4}),
    ],
)
def test_torchvision_resnets_load_from_the_reference_format(load, name, block, options):
    network = resnet.ResNet(block, [1, 1, 1, 1], num_classes=6, **options)
    model = load({"arch": "resnet50", "state_dict": prefixed("1.module.", network)})
    assert model.architecture == name
    assert_computes(model, network, IMAGENET)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: prefixed("module._orig_mod.model.", net),
        lambda net: {"net": prefixed("module.1.", net), "acc": np.float64(0.9), "curve": np.ones(3)},
        lambda net: {"model": net.state_dict(), "args": argparse.Namespace(lr=0.1), "loss": torch.ones(())},
        lambda net: {
            "a": {"b": net.state_dict()},
            "c": {"param_groups": [], "state": {0: {"m": torch.ones(1)}}},
        },
        lambda net: prefixed("model.", net) | prefixed("attacker.model.", net),
        lambda net: {name: value for name, value in net.state_dict().items() if "tracked" not in name},
        lambda net: {name: value.double() for name, value in net.state_dict().items()},
    ],
)
def test_training_wrappers_make_no_difference(load, network, wrap):
    assert fingerprint(load(wrap(network))) == fingerprint(Classifier(network, "cifar10"))


def test_a_gpu_file_in_the_old_format_loads_on_the_cpu(tmp_path, network, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(network.state_dict(), tmp_path / "old", _use_new_zipfile_serialization=False)
    assert b"cuda:3" in (tmp_path / "old").read_bytes()
    assert_computes(load_model(tmp_path / "old"), network, CIFAR)


def test_the_content_decides_the_format_and_not_the_name(tmp_path, network):
    save_file(network.state_dict(), tmp_path / "a.pth")
    torch.save(network.state_dict(), tmp_path / "b.safetensors")
    for name in ("a.pth", "b.safetensors"):
        assert_computes(load_model(tmp_path / name), network, CIFAR)


def test_loading_gives_evaluation_mode_and_draws_no_random_numbers(load, network):
    network.bn1.momentum = 1.0
    Classifier(network, "cifar10").train()(natural_images(32))
    before = torch.get_rng_state()
    model = load(network.state_dict(), images=torch.full((2, 3, 8, 8), 0.5))
    assert torch.equal(before, torch.get_rng_state())
    assert not any(each.training for each in model.modules())


def test_a_normalisation_layer_in_the_file_is_honoured(load, network):
    layer = {"0.means": torch.full((3,), 0.5), "0.sds": torch.full((1, 3, 1, 1), 0.25)}
    assert_computes(load(prefixed("1.", network) | layer), network, ((0.5,), (0.25,)))
    assert load(Classifier(network, "imagenet").state_dict()).normalization.name == "imagenet"


def test_the_callers_normalisation_beats_the_files(load, network):
    content = {"state_dict": network.state_dict(), "normalization": asdict(Normalization.named("none"))}
    assert_computes(load(content), network, ((0.0,), (1.0,)))
    assert_computes(load(content, normalize="imagenet-centre"), network, (IMAGENET[0], (1, 1, 1)))
    with pytest.raises(InputError, match="cifar10-center"):
        load(content, normalize="svhn")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"epoch": 3}, "no weights"),
        (lambda s: nn.Linear(2, 2).state_dict(), "factory"),
        (lambda s: {k: v for k, v in s.items() if k != "1.bn1.bias"}, "lacks bn1.bias"),
        (lambda s: s | {"1.layer1.0.se.weight": torch.ones(1)}, "no place for layer1.0.se.weight"),
        (lambda s: s | {"0.denoiser.weight": torch.ones(1)}, "0.denoiser.weight"),
        (lambda s: s | {"1.fc.bias": torch.ones(6)}, r"shape \(6,\), not \(5,\)"),
        (lambda s: s | {"1.fc.bias": torch.tensor([0, 1, torch.nan, 0, 0])}, "fc.bias is not finite"),
        (lambda s: s | {"1.fc.bias": torch.ones(5, dtype=torch.int8)}, "quantised"),
        (lambda s: s | {f"ema.{k}": v + 1 for k, v in s.items()}, "several networks"),
        (lambda s: {"teacher": s, "student": s}, "several sets of weights"),
    ],
)
def test_weights_that_are_not_exactly_one_resnet_are_refused(load, network, change, message):
    with pytest.raises(InputError, match=rf"model\.pt: (?s:.*){message}"):
        load(change(prefixed("1.", network)))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(2, 1, 8, 8), r"\(3, height, width\)"),
        (torch.zeros(2, 8, 8, 3), "channels first"),
        (torch.full((2, 3, 8, 8), 200.0), "wrong units"),
        (torch.full((2, 3, 8, 8), torch.nan), "not finite"),
        (torch.zeros(0, 3, 8, 8), "batch"),
    ],
)
def test_images_that_do_not_suit_the_network_are_refused(load, network, images, message):
    with pytest.raises(InputError, match=message):
        load(network.state_dict(), images=images)


def test_a_greyscale_network_gets_no_colour_constants(load):
    state = CifarResNet(8, width=4, channels=1).state_dict()
    assert load(state)(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    with pytest.raises(InputError, match="for 3 channels"):
        load(state, normalize="cifar10")


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    """A user's module, in the working folder."""
    (tmp_path / "my_zoo.py").write_text(
        "from torch import nn\n"
        "def small(): return nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.Dropout())\n"
        "def number(): return 3\n"
        "def sized(classes, bias=True): return nn.Sequential(nn.Flatten(), nn.Linear(768, classes, bias))\n"
        "def unsure(): return nn.Sequential(sized(1), nn.Sigmoid())\n"
    )
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_zoo", None)


def test_a_factory_takes_wrapped_weights_and_no_normalisation_unless_asked(zoo):
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 4))
    torch.save({"state_dict": prefixed("module.net.", network)}, "w@1.pt")
    before, path = torch.get_rng_state(), list(sys.path)
    assert_computes(load_model("my_zoo:small@w@1.pt"), network, ((0.0,), (1.0,)))
    assert_computes(load_model("my_zoo:small@w@1.pt", normalize="cifar10"), network, CIFAR)
    assert torch.equal(before, torch.get_rng_state())
    assert sys.path == path
    save_checkpoint("ours.pt", Classifier(network, "imagenet"), sigma=0.5, epoch=1)
    assert_computes(load_model("my_zoo:small@ours.pt"), network, IMAGENET)


def test_a_factory_takes_arguments_and_may_be_a_file_anywhere(zoo, tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 7, bias=False))
    torch.save(network.state_dict(), "w (1).pt")
    (tmp_path / "far away").mkdir()
    shutil.copy("my_zoo.py", "far away")
    for module in ("my_zoo", "my_zoo.py", tmp_path / "far away" / "my_zoo.py"):
        model = load_model(f"{module}:sized(7,bias = False)@w (1).pt")
        assert_computes(model, network, ((0.0,), (1.0,)))
        assert model.source == "my_zoo:sized(7, bias=False)"


def test_a_factory_with_one_output_gives_two_classes_unless_that_is_a_probability(zoo):
    images = torch.zeros(2, 768)
    assert load_model("my_zoo:sized(1)", images=images)(images).shape == (2, 2)
    with pytest.raises(InputError, match="may be a probability"):
        load_model("my_zoo:unsure", images=images)


def test_only_a_factory_that_is_normalised_needs_images_in_the_unit_range(zoo):
    signed = torch.full((2, 3, 16, 16), -3.0)
    assert not load_model("my_zoo:small", images=signed).takes_images
    with pytest.raises(InputError, match="wrong units"):
        load_model("my_zoo:small", normalize="half", images=signed)


def test_a_factory_without_normalisation_takes_inputs_of_any_shape(zoo):
    assert load_model("my_zoo:small")(torch.zeros(2, 768)).shape == (2, 4)
    with pytest.raises(InputError, match=r"cannot take inputs of shape \(3, 8, 8\)"):
        load_model("my_zoo:small", images=torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no_such_zoo:small", "No module named"),
        ("my_zoo:large", "no attribute"),
        ("my_zoo:number", "must return"),
        ("my_zoo:sized", "missing 1 required"),
        ("my_zoo:sized(classes=len('ab'))", "not Python literals"),
        ("absent.py:small", "No such file"),
        ("my_zoo:small@absent.pt", "No such file"),
        ("my_zoo:small@other.pt", "lacks 1.bias"),
    ],
)
def test_a_bad_factory_is_explained(zoo, source, message):
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    with pytest.raises(InputError, match=message):
        load_model(source)
