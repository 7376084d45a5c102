import hashlib
import pickle
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torchvision import datasets
from torchvision.transforms.functional import to_tensor

from certens.data import open_dataset
from certens.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)
SETS = """
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

def sounds(length, split):
    waves = torch.arange(4.0 * length).view(4, 1, length) - 5
    return Subset(TensorDataset(waves, torch.arange(4)), [0, 1] if split == "train" else [3, 2])

def pictures(mode, size):
    return [{"image": Image.new(mode, size, "white"), "label": 1}]

def mixed(*modes):
    return [(Image.new(mode, (8, 8), "white"), 0) for mode in modes]

class Shaky:
    def __len__(self): return 2
    def __getitem__(self, index): return torch.rand(3), index

def ragged():
    return [(torch.ones(2), 0), (torch.ones(3), 1)]

def one_hot():
    return TensorDataset(torch.ones(2, 3), torch.eye(2))
"""


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("my_sets.py").write_text(SETS)
    yield
    sys.modules.pop("my_sets", None)


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def assert_same(data, reference):
    assert len(data) == len(reference) == 3
    for (image, label), (expected, truth) in zip(data, reference, strict=True):
        assert torch.equal(image, to_tensor(expected)) and label == truth


def write_mnist(data):
    raw = Path(data.raw_folder)
    raw.mkdir(parents=True)
    for prefix, channel in (("train", 0), ("t10k", 1)):
        images = struct.pack(">4i", 2051, 3, 28, 28) + PIXELS[:, channel, :28, :28].tobytes()
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 3) + bytes([7, channel, 2])
        )


def test_mnist_is_fetched_once_and_a_folder_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "download", write_mnist)
    assert_same(open_dataset("mnist"), datasets.MNIST("cache/certens", train=False))
    monkeypatch.delattr(datasets.MNIST, "download")
    data = open_dataset("MNIST", split="train")
    assert_same(data, datasets.MNIST("cache/certens"))
    assert data.split == "train"
    with pytest.raises(InputError, match="no split 'val'"):
        open_dataset("mnist", split="val")
    Path("mnist").mkdir()
    with pytest.raises(InputError, match="has no images"):
        open_dataset("mnist")
    assert open_dataset("torchvision:mnist").shape == (1, 28, 28)


def test_svhn_gives_the_digit_zero_its_label(tmp_path, monkeypatch):
    Path("SVHN").mkdir()
    savemat("SVHN/test_32x32.mat", {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.array([[10], [1], [9]])})
    monkeypatch.setitem(datasets.SVHN.split_list, "test", ["", "test_32x32.mat", md5("SVHN/test_32x32.mat")])
    monkeypatch.setenv("SVHN_DIR", "SVHN")
    assert_same(open_dataset("svhn"), datasets.SVHN("SVHN", "test"))
    assert open_dataset("svhn").labels.tolist() == [0, 1, 9]


def test_cifar100_has_the_fine_labels(tmp_path, monkeypatch):
    folder = Path("cifar-100-python")
    folder.mkdir()
    content = {"data": PIXELS.reshape(3, -1), "fine_labels": [99, 0, 40], "coarse_labels": [1, 2, 3]}
    (folder / "test").write_bytes(pickle.dumps(content))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": []}))
    monkeypatch.setattr(datasets.CIFAR100, "train_list", [])
    monkeypatch.setattr(datasets.CIFAR100, "test_list", [["test", md5(folder / "test")]])
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", md5(folder / "meta"))
    monkeypatch.setenv("CIFAR100_DIR", str(tmp_path / folder))
    assert_same(open_dataset("cifar-100"), datasets.CIFAR100(tmp_path, train=False))


def test_a_factorys_inputs_are_taken_as_they_are_and_it_gets_the_split_if_it_asks():
    test, train = open_dataset("my_sets.py:sounds(2)"), open_dataset("my_sets:sounds(2)", split="train")
    assert [(x.tolist(), label) for x, label in test] == [([[1, 2]], 3), ([[-1, 0]], 2)]
    assert (test.split, train.split, train.labels.tolist()) == ("test", "train", [0, 1])
    assert (
        open_dataset("my_sets:sounds(2, 'test')").fingerprint() == test.fingerprint() != train.fingerprint()
    )
    with pytest.raises(InputError, match="is the split test, and not train"):
        open_dataset("my_sets:sounds(2, 'test')", split="train")


@pytest.mark.parametrize(
    ("arguments", "shape"), [("'L', (28, 28)", (1, 28, 28)), ("'L', (300, 200)", (3, 224, 224))]
)
def test_a_factorys_pil_images_are_kept_if_small_and_else_cropped(arguments, shape):
    assert torch.equal(open_dataset(f"my_sets:pictures({arguments})")[0][0], torch.ones(shape))


@pytest.mark.parametrize("modes", [("L", "RGB"), ("RGB", "L")])
def test_a_factorys_grey_images_become_rgb_beside_coloured_ones(modes):
    data = open_dataset(f"my_sets:mixed{modes}")
    assert data.shape == (3, 8, 8)
    assert all(torch.equal(image, torch.ones(3, 8, 8)) for image, _ in data)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Shaky", "random transforms"), ("ragged", "differ in shape"), ("one_hot", "single numbers")],
)
def test_a_factory_without_fixed_labelled_inputs_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        open_dataset(f"my_sets:{name}")
