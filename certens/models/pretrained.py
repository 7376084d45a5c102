"""Classifiers of timm and transformers, each with the preprocessing of its own configuration."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from certens.errors import InputError
from certens.models import hub
from certens.models.classifier import Classifier, Preprocessing
from certens.models.normalization import NONE, Normalization

_PILLOW_FILTERS = {0: "nearest", 2: "bilinear"}  # torch has these and bicubic, which stands for the rest


def load_pretrained(published: hub.Published, asked: Normalization | None) -> Classifier:
    config = published.config("config.json")
    if "_diffusers_version" in config:
        raise InputError("It is a diffusion model. Give it as --denoiser, and a classifier here.")
    load = _from_timm if "architecture" in config else _from_transformers
    model = load(published, config, asked)
    reason = "as asked" if asked else "from its configuration"
    model.notes = [f"{model.source}.", f"Normalisation {model.normalization.name}: {reason}.", *model.notes]
    return model


def _from_timm(published: hub.Published, config: dict[str, Any], asked: Normalization | None) -> Classifier:
    timm = hub.library("timm")
    from torchvision.transforms import Compose

    with hub.building("timm"):
        network = timm.create_model(f"local-dir:{published.folder}", pretrained=True)
        data = timm.data.resolve_model_data_config(network)
        transform = Compose(timm.data.create_transform(**data, normalize=False).transforms)
    if not network.num_classes:
        raise InputError("It gives features, and has no classes. Name a model that was trained to classify.")
    _, height, width = data["input_size"]
    description = (
        f"scaled ({data['interpolation']}) and cropped ({data['crop_mode']}, {data['crop_pct']:g}) "
        f"to {height}×{width}, as timm does"
    )
    interpolation = data["interpolation"] if data["interpolation"] in _PILLOW_FILTERS.values() else "bicubic"
    return Classifier(
        network,
        asked or Normalization.named((data["mean"], data["std"])),
        size=(height, width),
        interpolation=interpolation,
        preprocessing=Preprocessing(description, transform),
        architecture=config["architecture"],
        source=published.source(config["architecture"], config),
    )


def _from_transformers(
    published: hub.Published, config: dict[str, Any], asked: Normalization | None
) -> Classifier:
    transformers = hub.library("transformers")
    from PIL import Image

    processor_config = published.config("preprocessor_config.json")
    safely = {"trust_remote_code": False, "local_files_only": True}
    with hub.building("transformers"):
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            published.folder, dtype=torch.float32, weights_only=True, output_loading_info=True, **safely
        )
        hub.check_complete(report)
        processor = transformers.AutoImageProcessor.from_pretrained(published.folder, **safely)
        normalization = NONE
        if getattr(processor, "do_normalize", False):
            normalization = Normalization.named((processor.image_mean, processor.image_std))
        colour = (200, 120, 30)
        theirs = processor(Image.new("RGB", (300, 300), colour), return_tensors="pt")["pixel_values"][0]

    _, height, width = theirs.shape
    ours = (torch.tensor(colour) / 255 - torch.tensor(normalization.mean)) / torch.tensor(normalization.std)
    if not torch.allclose(theirs[:, height // 2, width // 2].float(), ours, atol=1e-3):
        raise InputError(
            "Its image processor does more to colours than normalise them. Build the model in a factory that "
            "takes RGB images in [0, 1]."
        )
    interpolation = _PILLOW_FILTERS.get(getattr(processor, "resample", 2), "bicubic")
    description = f"brought to {height}×{width} ({interpolation}) by its {type(processor).__name__}"
    unused = sorted({key.partition(".")[0] for key in report["unexpected_keys"]})
    return Classifier(
        network,
        asked or normalization,
        size=(height, width),
        interpolation=interpolation,
        preprocessing=Preprocessing(description, partial(_pixels, processor)),
        source=published.source(type(network).__name__, config, processor_config),
        notes=[f"Weights under {', '.join(unused)} in its file are not used."] if unused else [],
    )


def _pixels(processor: Any, image: Any) -> Tensor:
    batch = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
    pixels: Tensor = batch[0].float().round().clamp(0, 255).to(torch.uint8)
    return pixels
