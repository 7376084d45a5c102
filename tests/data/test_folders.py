import itertools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from certens.data import open_dataset
from certens.errors import InputError

REFERENCE = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])


def draw(path, size=(32, 32), mode="RGB", **options):
    pixels = np.random.default_rng(list(path.name.encode())).integers(
        256, size=(*size[::-1], 3), dtype=np.uint8
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def assert_same_as_torchvision(data, root):
    reference = datasets.ImageFolder(root, REFERENCE)
    assert len(data) == len(reference)
    for index, image in enumerate(data.images(range(len(data)))):
        assert torch.equal(image, reference[index][0]), reference.samples[index]


@pytest.fixture
def pets(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "tiger/3.png"):
        draw(tmp_path / "pets" / name)
    return tmp_path / "pets"


def test_real_imagenet_files_get_the_reference_pixels_and_their_true_labels(shared):
    wnids = (shared / "imagenet-wnids.txt").read_text().split()
    data = open_dataset(shared / "imagenet", classes=shared / "imagenet-wnids.txt")
    data.check_classes(1000)
    assert [wnids[label] for label in data.labels] == sorted(p.name for p in (shared / "imagenet").iterdir())
    assert_same_as_torchvision(data, shared / "imagenet")


def test_odd_files_come_in_torchvisions_order_with_its_pixels(tmp_path):
    draw(tmp_path / "b" / "grey.JPEG", (301, 260), "L")
    draw(tmp_path / "b" / "cmyk.jpg", (257, 333), "CMYK")
    draw(tmp_path / "b" / "a" / "png.JPEG", (300, 300), "RGBA", format="PNG")
    draw(tmp_path / "a" / "tiny.png", (5, 7))
    draw(tmp_path / "a" / "Palette.png", (40, 30), "P")
    data = open_dataset(tmp_path)
    assert (data.shape, data.labels.tolist()) == ((3, 224, 224), [0, 0, 1, 1, 1])
    assert_same_as_torchvision(data, tmp_path)


def test_sixteen_bit_files_and_thin_strips_keep_their_brightness(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)).save(tmp_path / "a" / "deep.png")
    Image.new("L", (1, 60_000), 51).save(tmp_path / "a" / "strip.png")
    for image in open_dataset(tmp_path).images([0, 1]):
        torch.testing.assert_close(image, torch.full((3, 224, 224), 0.2))


def test_cifar_sized_images_are_left_exactly_as_they_are(pets):
    expected = draw(pets / "cat" / "0.png")
    draw(pets / "tiger" / "odd.png", (40, 33))
    first, last = open_dataset(pets).images([0, 4])
    assert torch.equal(first, expected)
    assert last.shape == (3, 32, 32)


def test_hidden_files_are_no_classes_and_an_empty_folder_keeps_its_label(pets):
    draw(pets / ".ipynb_checkpoints" / "1.png")
    (pets / "cat" / "._1.png").write_bytes(b"resource fork")
    (pets / "cat" / "loop").symlink_to(pets / "cat")
    (pets / "dog").mkdir()
    data = open_dataset(pets)
    data.check_classes(3)
    assert data.labels.tolist() == [0, 0, 2]


def test_some_of_the_classes_need_a_class_list(pets):
    with pytest.raises(InputError, match=r"2 class folders(?s:.*)class list"):
        open_dataset(pets).check_classes(4)
    (pets / "classes.txt").write_text("tiger\nant\ncat\nbee\n")
    data = open_dataset(pets)
    data.check_classes(4)
    assert data.labels.tolist() == [2, 2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "tiger shark\ntiger\ncat",
        "\ufefftiger shark\r\ntiger \r\n\r\ncat\r\n\r\n",
        '"tiger shark";"a fish"\n"tiger";"a cat"\n"cat";""\n;\n',
        "tiger shark,\ntiger, Panthera tigris\ncat\tFelis\n",
    ],
)
def test_a_class_list_reads_the_same_however_it_was_saved(pets, tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    data = open_dataset(pets, classes=tmp_path / "list")
    data.check_classes(3)
    assert data.labels.tolist() == [2, 2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name\nant\ntiger\ncat\n", "lists 4 classes.*no heading"),
        (b"ant\ntiger shark\ncat\n", "no line for the folder 'tiger'"),
        (b"cat\ntiger\ncat\n", "'cat' 2 times"),
        ("ant\ntiger\ncat\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_class_list_that_would_mislabel_is_refused(pets, tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_dataset(pets, classes=tmp_path / "list").check_classes(3)


def test_numbered_folders_that_sort_two_ways_need_a_class_list(tmp_path):
    for name in ("2", "10"):
        draw(tmp_path / name / "a.png")
    with pytest.raises(InputError, match="--classes"):
        open_dataset(tmp_path)
    (tmp_path / "classes.txt").write_text("\n".join(map(str, range(11))))
    assert open_dataset(tmp_path).labels.tolist() == [10, 2]


def test_a_folder_of_splits_gives_the_split_and_a_class_named_train_is_a_class(tmp_path):
    for name in ("train/car/1.png", "train/train/2.png", "val/car/3.png"):
        draw(tmp_path / name)
    assert len(open_dataset(tmp_path)) == 1
    assert len(open_dataset(tmp_path, split="train")) == len(open_dataset(tmp_path / "train")) == 2


def test_imagenet_is_found_through_its_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("IMAGENET_DIR", raising=False)
    with pytest.raises(InputError, match="Set IMAGENET_DIR"):
        open_dataset("imagenet")
    monkeypatch.setenv("IMAGENET_DIR", str(tmp_path))
    with pytest.raises(InputError, match="no val folder"):
        open_dataset("imagenet")
    draw(tmp_path / "val" / "1.JPEG")
    with pytest.raises(InputError, match=r"outside any class folder(?s:.*)Move each"):
        open_dataset("imagenet")
    (tmp_path / "val" / "n00000007").mkdir()
    (tmp_path / "val" / "1.JPEG").rename(tmp_path / "val" / "n00000007" / "1.JPEG")
    with pytest.raises(InputError, match="class list"):
        open_dataset("imagenet")
    (tmp_path / "LOC_synset_mapping.txt").write_text("".join(f"n{i:08} a thing, it\n" for i in range(1000)))
    data = open_dataset("imagenet")
    assert (data.labels.tolist(), data.shape) == ([7], (3, 224, 224))


def test_a_broken_file_names_itself_when_its_turn_comes(pets):
    broken = pets / "cat" / "2.png"
    broken.write_bytes(broken.read_bytes()[:500])
    images = open_dataset(pets).images(range(3))
    assert next(images).shape == (3, 32, 32)
    with pytest.raises(InputError, match=r"2\.png.*truncated"):
        next(images)


def test_decoding_runs_ahead_but_only_so_far(pets):
    asked = itertools.count()
    next(open_dataset(pets).images(index % 3 for index in asked))
    assert 8 < next(asked) < 100


def test_the_fingerprint_survives_a_copy_and_follows_content_and_labels(pets, tmp_path):
    copy = shutil.copytree(pets, tmp_path / "copy", copy_function=shutil.copy)
    original = open_dataset(pets).fingerprint()
    assert open_dataset(copy).fingerprint() == original

    (tmp_path / "list").write_text("tiger\ncat\n")
    assert open_dataset(pets, classes=tmp_path / "list").fingerprint() != original
    content = bytearray((copy / "cat" / "2.png").read_bytes())
    content[1000] ^= 1
    (copy / "cat" / "2.png").write_bytes(content)
    assert open_dataset(copy).fingerprint() != original
