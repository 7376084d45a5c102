import hashlib
import pickle
import tarfile
from urllib.error import URLError

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import extract_archive

from certens.data import open_dataset, to_float
from certens.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(4, 3, 5, 6), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 2])


@pytest.fixture
def opened(tmp_path):
    def save_and_open(images=IMAGES, labels=LABELS, **more):
        np.savez(tmp_path / "data.npz", images=images, labels=labels, **more)
        return open_dataset(tmp_path / "data.npz")

    return save_and_open


def test_only_uint8_is_scaled():
    pixels = np.array([255, 51, 0], np.uint8)
    for images in (pixels[::-1], torch.tensor([0, 51, 255], dtype=torch.uint8), np.array([0, 0.2, 1], ">f8")):
        torch.testing.assert_close(to_float(images).float(), torch.tensor([0, 0.2, 1]))
    assert to_float(pixels.astype(float)).tolist() == [255, 51, 0]
    with pytest.raises(InputError):
        to_float(np.array(["a"]))


@pytest.mark.parametrize("images", [IMAGES, IMAGES.transpose(0, 2, 3, 1), IMAGES / np.float32(255)])
@pytest.mark.parametrize("labels", [LABELS.astype(np.uint8), LABELS[:, None], LABELS.astype(float)])
def test_every_usual_layout_gives_the_same_images_and_labels(opened, images, labels):
    data = opened(images, labels)
    assert (len(data), data.shape, data.labels.dtype) == (4, (3, 5, 6), np.int64)
    assert data.labels.tolist() == [2, 0, 1, 2]
    torch.testing.assert_close(torch.stack(list(data.images([3, 0]))), torch.tensor(IMAGES[[3, 0]]) / 255)


@pytest.mark.parametrize(
    ("stored", "more", "shape"),
    [
        ((4, 7), {}, (7,)),
        ((4, 5, 6), {}, (1, 5, 6)),
        ((4, 5, 6, 1), {}, (1, 5, 6)),
        ((4, 8, 8, 13), {}, (13, 8, 8)),
        ((4, 3, 5, 1), {"layout": "NHWC"}, (1, 3, 5)),
        ((4, 3, 5, 1), {"layout": "NCHW"}, (3, 5, 1)),
    ],
)
def test_channels_are_found(opened, stored, more, shape):
    assert opened(np.zeros(stored), **more).shape == shape


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((4, 3, 5, 3))}, "first or last"),
        ({"images": np.zeros((0, 3, 5, 5))}, "at least one"),
        ({"images": IMAGES.astype(np.int64)}, "int64"),
        ({"images": IMAGES * np.array([1, 1, np.nan, 1]).reshape(4, 1, 1, 1)}, "Image 2 .* not finite"),
        ({"images": IMAGES * 1e300}, "not finite"),
        ({"images": np.array([None] * 4)}, "could run code"),
        ({"labels": LABELS[:3]}, "4 images"),
        ({"labels": np.eye(4)}, "one class number"),
        ({"labels": np.array([0, -1, 1, 1])}, "Label 1 .* -1"),
        ({"labels": np.array([0, 1, 0.5, 1])}, "Label 2 .* 0.5"),
        ({"labels": np.array(list("abcd"))}, "class numbers"),
    ],
)
def test_bad_arrays_are_explained(opened, arrays, message):
    with pytest.raises(InputError, match=message):
        opened(**arrays)


def test_bad_files_and_options_are_explained(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(InputError, match="does not exist"):
        open_dataset(path)
    np.savez(path, x=IMAGES, y=LABELS)
    with pytest.raises(InputError, match="but has x, y"):
        open_dataset(path)
    np.savez(path, images=IMAGES, labels=LABELS)
    with pytest.raises(InputError, match="no split 'train'"):
        open_dataset(path, split="train")
    assert open_dataset(path, default_split="train").split is None
    with pytest.raises(InputError, match="its own labels"):
        open_dataset(path, classes="classes.txt")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated"):
        open_dataset(path)


def test_labels_and_indices_out_of_range_are_refused(opened):
    opened().check_classes(3)
    with pytest.raises(InputError, match="from 0 to 2"):
        opened().check_classes(2)
    for index in (-1, 4):
        with pytest.raises(InputError, match="no image"):
            next(opened().images([index]))


def test_changing_an_image_does_not_change_the_data_set(opened):
    data = opened(np.ones((4, 3, 5, 6), np.float32))
    next(data.images([0])).zero_()
    assert next(data.images([0])).all()


def test_the_fingerprint_follows_content_and_labels_but_not_layout(opened):
    changed = IMAGES.copy()
    changed[3, 2, 4, 5] ^= 1
    assert opened().fingerprint() == opened(IMAGES.transpose(0, 2, 3, 1)).fingerprint()
    assert len({each.fingerprint() for each in (opened(), opened(changed), opened(labels=LABELS[::-1]))}) == 3


def test_float64_keeps_its_digits_and_the_fingerprint_of_its_float32_copy(opened):
    data = opened(IMAGES / 255)
    assert np.array_equal(next(data.images([1])).numpy(), IMAGES[1] / 255)
    assert data.fingerprint() == opened((IMAGES / 255).astype(np.float32)).fingerprint()
    assert data.fingerprint().startswith("f4099ed1155b2808409f0299")  # as stored runs hold it


@pytest.mark.parametrize("shape", [(4, 7), (4, 1, 160), (4, 2, 160), (4, 2, 40, 3), (4, 3, 2, 5, 5)])
def test_signed_inputs_of_any_shape_are_taken_as_they_are(opened, shape):
    inputs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert np.array_equal(torch.stack(list(opened(inputs).images(range(4)))), inputs)


def test_an_array_named_inputs_is_never_taken_for_images(tmp_path):
    np.savez(tmp_path / "spectra.npz", inputs=np.ones((4, 5, 6), np.float32), labels=LABELS)
    assert open_dataset(tmp_path / "spectra.npz").shape == (5, 6)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: (x, y),
        lambda x, y: {"images": x.permute(0, 2, 3, 1), "labels": y.tolist()},
        lambda x, y: {"data": x.numpy(), "targets": y[:, None]},
        lambda x, y: TensorDataset(x, y),
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
    ],
)
def test_a_pt_file_gives_the_data_of_its_npz(opened, tmp_path, pack):
    torch.save(pack(torch.tensor(IMAGES), torch.tensor(LABELS)), tmp_path / "data.pt")
    assert open_dataset(tmp_path / "data.pt").fingerprint() == opened().fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.ones(4, 3), "and their labels"),
        ({"weight": torch.ones(4)}, "and their labels"),
        (Subset(TensorDataset(torch.ones(4, 3)), [0]), "could run code"),
    ],
)
def test_a_pt_file_of_something_else_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "data.pt")
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / "data.pt")


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """A miniature of the CIFAR-10 archive, which the download unpacks. Returns its images."""
    images = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)
    files = {
        "train": {"data": images[:1].reshape(1, -1), "labels": [7]},
        "test": {"data": images[1:].reshape(2, -1), "labels": [3, 8]},
        "meta": {"label_names": list("0123456789")},
    }
    archive = tmp_path / CIFAR10.filename
    with tarfile.open(archive, "w:gz") as tar:
        for name, content in files.items():
            (tmp_path / name).write_bytes(pickle.dumps(content))
            tar.add(tmp_path / name, f"{CIFAR10.base_folder}/{name}")
    md5 = {name: hashlib.md5((tmp_path / name).read_bytes()).hexdigest() for name in (*files, archive.name)}
    monkeypatch.setattr(CIFAR10, "download", lambda self: extract_archive(archive, self.root))
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5[archive.name])
    monkeypatch.setattr(CIFAR10, "train_list", [["train", md5["train"]]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test", md5["test"]]])
    monkeypatch.setattr(CIFAR10, "meta", {"filename": "meta", "key": "label_names", "md5": md5["meta"]})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CIFAR10_DIR", raising=False)
    return images


def test_cifar10_is_fetched_once_into_the_cache(cifar, tmp_path, capsys):
    data = open_dataset("cifar10")
    assert data.labels.tolist() == [3, 8]
    torch.testing.assert_close(next(data.images([1])), torch.tensor(cifar[2]) / 255)
    assert not capsys.readouterr().out

    (tmp_path / CIFAR10.filename).unlink()
    assert open_dataset("cifar10", split="train").labels.tolist() == [7]
    (tmp_path / "cache" / "certens" / CIFAR10.base_folder / "test").write_bytes(b"tampered")
    with pytest.raises(InputError, match="damaged"):
        open_dataset("cifar10")


def test_without_a_network_cifar10_needs_its_archive_and_says_so(cifar, tmp_path, monkeypatch):
    def offline(self):
        raise URLError("no network")

    monkeypatch.setattr(CIFAR10, "download", offline)
    with pytest.raises(InputError, match=r"no network(?s:.*)CIFAR10_DIR"):
        open_dataset("cifar10")
    monkeypatch.setenv("CIFAR10_DIR", str(tmp_path))
    assert len(open_dataset("cifar10")) == 2
