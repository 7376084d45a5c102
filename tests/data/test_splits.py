import numpy as np
import pytest
from PIL import Image

from certens.data import open_dataset
from certens.errors import InputError


@pytest.fixture
def tree(tmp_path):
    def write(files):
        """Grey images by path and level, and text files by path and content."""
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            else:
                Image.new("RGB", (8, 8), (content,) * 3).save(path, "PNG")
        return tmp_path

    return write


def read(root, **options):
    data = open_dataset(root, **options)
    return data.split, [(round(255 * image.mean().item()), label) for image, label in data]


def pets(**levels):
    return {f"{split}/{kind}/1.png": level for split, level in levels.items() for kind in ("cat", "dog")}


@pytest.mark.parametrize(
    ("levels", "options", "split"),
    [
        ({"train": 1, "val": 2, "test": 3}, {}, "test"),
        ({"train": 1, "val": 2, "test": 3}, {"split": "val"}, "val"),
        ({"train": 1, "valid": 2}, {}, "valid"),
        ({"seg_train": 1, "seg_test": 2, "extra": 3}, {"split": "train"}, "seg_train"),
        ({"Training": 1, "PublicTest": 2}, {"default_split": "train"}, "Training"),
        ({"test": 1, "holdout": 2}, {}, "test"),
        ({"fold1": 1, "fold2": 2}, {"split": "fold2"}, "fold2"),
    ],
)
def test_the_split_that_is_read_is_the_one_named(tree, levels, options, split):
    assert read(tree(pets(**levels)), **options) == (split, [(levels[split], 0), (levels[split], 1)])


@pytest.mark.parametrize("hidden", ["test/9.png", "test/images/9.png", "test/unknown/9.png"])
def test_a_test_split_without_labels_gives_way_to_validation(tree, hidden):
    assert read(tree(pets(train=1, val=2) | {hidden: 3}))[0] == "val"


@pytest.mark.parametrize(
    "files",
    [
        {"control/1.png": 1, "test/1.png": 2},
        {"control/images/1.png": 1, "test/images/1.png": 2},
        {"car/sedan/1.png": 1, "train/steam/1.png": 2},
        {"car/1.png": 1, "train/steam/1.png": 2},
    ],
)
def test_a_class_may_have_a_splits_name(tree, files):
    assert read(tree(files)) == (None, [(1, 0), (2, 1)])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (pets(train=1, val=2), {"split": "test"}, "no test split. It has train, val"),
        (pets(train=1), {}, "no test or val split"),
        (pets(test_a=1, test_b=2), {}, "test_a, test_b. Name one"),
        (pets(first=1, second=2), {}, "classes or splits"),
        (pets(val=1) | {"samples/1.png": 2}, {}, "classes or splits"),
        ({"train/1.png": 1, "test/1.png": 2}, {}, "classes or splits"),
        ({"cat/1.png": 1, "dog/1.png": 2}, {"split": "val"}, "no splits"),
        (pets(train=1) | {"test/1.png": 2}, {"split": "test"}, "--labels"),
    ],
)
def test_a_tree_that_could_be_misread_is_refused(tree, files, options, message):
    with pytest.raises(InputError, match=message):
        open_dataset(tree(files), **options)


def test_a_class_list_says_that_alike_folders_are_classes(tree):
    root = tree(pets(first=1, second=2) | {"classes.txt": "second\nfirst\n"})
    assert read(root) == (None, [(1, 1), (1, 1), (2, 0), (2, 0)])


def test_an_image_counts_whatever_its_name_and_a_note_says_that_indices_moved(tree):
    root = tree({"a/1.png": 1, "b/4.png": 4, "b/notes.txt": "no image"})
    before = open_dataset(root)
    assert not any("ImageFolder" in note for note in before.notes)
    fingerprint = before.fingerprint()
    after = open_dataset(tree({"a/2.jfif": 2, "a/3": 3}))
    assert read(root)[1] == [(1, 0), (2, 0), (3, 0), (4, 1)]
    assert "differ from ImageFolder's, which skips images for their extension: a/2.jfif" in after.notes[1]
    assert after.fingerprint() != fingerprint


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((8, 8), 0.6, np.float32),
        np.full((8, 8), 153, np.int32),
        np.dstack([np.zeros((8, 8, 3)), 255 * np.eye(8)]).astype(np.uint8),
    ],
)
def test_an_image_that_would_come_out_black_is_named(tree, pixels):
    root = tree({"a/1.png": 1})
    Image.fromarray(pixels).save(root / "a" / "2.tif")
    with pytest.raises(InputError, match=r"2\.tif.*8-bit PNG"):
        read(root)


@pytest.mark.parametrize(
    "text",
    [
        "cat,1\ndog,0\n",
        "cat,1.0E+00\ndog,0.0E+00\n",
        '"dog";"1"\n"cat";"2"\n',
        "cat\t1\tFelis\ndog\t0\tCanis\n",
    ],
)
def test_the_numbers_in_a_class_list_are_the_labels(tree, text):
    assert read(tree({"cat/1.png": 1, "dog/1.png": 2, "classes.txt": text}))[1] == [(1, 1), (2, 0)]


@pytest.mark.parametrize("text", ["cat,2\ndog,1\n", "cat,0\ndog,0\n", "name,label\ncat,1\ndog,0\n"])
def test_other_numbers_in_a_class_list_are_refused(tree, text):
    with pytest.raises(InputError, match=r"classes\.txt gives its classes numbers"):
        read(tree({"cat/1.png": 1, "dog/1.png": 2, "classes.txt": text}))


def test_tiny_imagenet_is_read_as_it_is_published(tree):
    notes = "val_0.JPEG\tn02\t0\t1\t2\t3\nval_1.JPEG\tn01\t0\t1\t2\t3\n"
    files = {"train/n01/images/1.JPEG": 5, "train/n02/images/1.JPEG": 6, "test/images/test_0.JPEG": 7}
    root = tree(
        files | {"val/images/val_0.JPEG": 1, "val/images/val_1.JPEG": 2, "val/val_annotations.txt": notes}
    )
    assert read(root) == ("val", [(2, 0), (1, 1)])
    assert read(root / "val" / "images")[1] == read(root / "val")[1] == [(2, 0), (1, 1)]
    assert read(root, split="train") == ("train", [(5, 0), (6, 1)])


def test_a_flat_imagenet_has_the_indices_of_the_sorted_one_and_may_be_partial(tree, monkeypatch):
    rows = [f"ILSVRC2012_val_{i:08},n{999 - i:08} 1 2 3 4 n00000000 5 6 7 8 " for i in range(1000)]
    files = {f"ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_{i:08}.JPEG": i for i in (3, 50, 200)}
    root = tree(files | {"LOC_val_solution.csv": "\n".join(["ImageId,PredictionString", *rows])})
    monkeypatch.setenv("IMAGENET_DIR", str(root / "ILSVRC/Data/CLS-LOC"))
    assert read("imagenet") == ("val", [(200, 799), (50, 949), (3, 996)])


@pytest.mark.parametrize(
    "text",
    [
        "a.png 7\nb.png 3\n",
        "My labels\n\nfile;label\nb;3\na;7\n",
        "label,width,path\n7,8,data/a.png\n3,8,data/b.png\n",
    ],
)
def test_a_label_file_may_be_named_and_hold_numbers(tree, text):
    root = tree({"flat/a.png": 1, "flat/b.png": 2, "labels.csv": text})
    assert read(root / "flat", labels=root / "labels.csv")[1] == [(2, 3), (1, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\n", r"no line for b\.png"),
        ("a.png,cat\nb.png,\n", r"no class for b\.png"),
        ("a.png,cat\nb.png,dog\na.png,dog\n", "cat and dog"),
        ("cat,a.png\ndog,b.png\n", "which column"),
        ("file,width,kind\na.png,8,cat\nb.png,8,dog\n", "which column"),
        ("a.png,1\nb.png,#N/A\n", "'#N/A' among numbers"),
        ("0\n1\n", "none of the images"),
    ],
)
def test_a_label_file_that_would_mislabel_is_refused(tree, text, message):
    root = tree({"flat/a.png": 1, "flat/b.png": 2, "labels.csv": text})
    with pytest.raises(InputError, match=message):
        open_dataset(root / "flat", labels=root / "labels.csv")
