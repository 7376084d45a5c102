import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from certens.errors import InputError
from certens.models import load_model
from certens.runs.loading import load
from certens.runs.sources import SourceSettings

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def photographs(tmp_path):
    """A wide and a tall one, in two class folders."""
    for name, size in (("a", (340, 250)), ("b", (230, 301))):
        coarse = np.random.default_rng(size).integers(256, size=(20, 20, 3), dtype=np.uint8)
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(coarse).resize(size).save(tmp_path / "photos" / name / "1.png")
    return sorted((tmp_path / "photos").glob("*/*"))


def scores(source, files):
    """As the command line would load the model and the files."""
    loaded = load(
        SourceSettings(checkpoints=[source], data=str(files[0].parents[1]), out="unused", sigma=0.1)
    )
    with torch.no_grad():
        return loaded.members[0], loaded.members[0](loaded.examples)


def test_a_timm_model_gives_the_scores_of_timms_own_pipeline(on_hub, photographs):
    folder = on_hub("timm/resnet50.a1_in1k")
    model, found = scores("timm:resnet50.a1_in1k", photographs)
    network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = network(torch.stack([transform(Image.open(file)) for file in photographs]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert model.source.startswith(f"hf:timm/resnet50.a1_in1k@{Path(folder).name}")


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_transformers_model_gives_the_scores_of_its_own_pipeline(on_hub, photographs, name):
    on_hub(name)
    _, found = scores(f"hf:{name}", photographs)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    with torch.no_grad():
        expected = network(
            **processor([Image.open(file) for file in photographs], return_tensors="pt")
        ).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture
def folder(tmp_path):
    """A tiny ViT of 16 pixels, as `save_pretrained` writes it."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=2, initializer_range=0.5)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    constants = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    transformers.ViTImageProcessor(size=16, **constants).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_small_images_keep_their_size_and_are_resized_inside_the_model(folder, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    file = tmp_path / "small" / "a" / "1.png"
    file.parent.mkdir(parents=True)
    Image.fromarray(pixels).save(file)
    loaded = load(
        SourceSettings(checkpoints=[str(folder)], data=str(tmp_path / "small"), out="unused", sigma=0.1)
    )
    assert loaded.examples.shape == (1, 3, 8, 8)

    noisy = loaded.examples[0] + torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    planes = [np.array(Image.fromarray(p.numpy()).resize((16, 16), Image.Resampling.BILINEAR)) for p in noisy]
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]).view(2, 3, 1, 1)
    network = transformers.ViTForImageClassification.from_pretrained(folder)
    expected = network((torch.tensor(np.stack(planes))[None] - mean) / std).logits
    torch.testing.assert_close(loaded.members[0](noisy[None]), expected, atol=1e-4, rtol=0)


def test_a_folders_source_follows_its_configuration_and_not_its_place(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "elsewhere")
    state = torch.get_rng_state()
    assert load_model(copy).source == load_model(folder).source
    assert torch.equal(state, torch.get_rng_state())
    edit(copy / "config.json", hidden_act="relu")
    assert load_model(copy).source != load_model(folder).source


def test_code_in_a_folder_is_never_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(InputError, match="build it in a factory"):
        load_model(folder)
    assert not (tmp_path / "ran").exists()
    edit(folder / "config.json", model_type="vit", _attn_implementation="someone/kernel")
    with pytest.raises(InputError, match="names code on a hub"):
        load_model(folder)


def test_a_model_without_a_trained_head_is_refused(folder):
    transformers.ViTModel.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(InputError, match=r"no weights for classifier\.bias"):
        load_model(folder)


def test_a_processor_that_does_more_than_normalise_is_refused(folder):
    edit(folder / "preprocessor_config.json", rescale_factor=1 / 127.5)
    with pytest.raises(InputError, match="does more to colours"):
        load_model(folder)


def test_a_missing_model_or_library_is_named(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no network")

    with pytest.raises(InputError, match="no pretrained model resnet51"):
        load_model("timm:resnet51")
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(InputError, match="Cannot download owner/name: no network"):
        load_model("hf:owner/name")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install 'certens\[timm\]'"):
        load_model("timm:resnet50")
