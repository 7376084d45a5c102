"""From a file, a factory or a published model's name to a classifier."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.maths.noises import NOISES
from certens.models import hub, stored, weights
from certens.models.checkpoints import SAVE_WEIGHTS, read_checkpoint
from certens.models.classifier import Classifier
from certens.models.denoisers import Denoiser, FactoryDenoiser
from certens.models.diffusion import DiffusionDenoiser, load_diffusion
from certens.models.evidence import Choice, choose_normalization
from certens.models.factories import Factory
from certens.models.normalization import NONE, Normalization
from certens.models.pretrained import load_pretrained
from certens.models.resnets import load_resnet
from certens.models.scores import check_scores

Source = str | os.PathLike[str]


def load_model(
    source: Source,
    *,
    normalize: str | Normalization | tuple[Any, Any] = "auto",
    denoiser: Source | nn.Module | None = None,
    layout: str | None = None,
    images: Tensor | None = None,
) -> Classifier:
    """A classifier, on the CPU and in evaluation mode. Its `notes` say what was chosen, and why.

    `source` is a ResNet's checkpoint, `timm:NAME`, `hf:OWNER/NAME`, the folder of such a model, or a factory:
    `package.module:function` or `file.py:function`, with any `(arguments)`, and `@FILE` for weights. No code
    in a checkpoint or on a hub is ever run.

    `normalize` is a name, the text `MEAN/STD` or a pair. With "auto" it is what the model's files store, or
    else what a ResNet's batch norms show; a factory's model gets none. `layout` is likewise for the parts of
    a ResNet that have no weights. `denoiser` is a module, or a source for `load_denoiser`. `images`, a clean
    float batch, is checked against the model and adds evidence. Torch's global random state stays as it was.
    """
    asked = None if normalize == "auto" else Normalization.named(normalize)
    if images is not None:
        _check_batch(images)
    if hub.is_published(source):
        with _about(source):
            model = load_pretrained(hub.fetch(source, "transformers"), asked)
    else:
        model = _from_weights(source, asked, layout, images)
    model.cpu().eval()
    if denoiser is not None:
        _add_denoiser(model, denoiser if isinstance(denoiser, nn.Module) else load_denoiser(denoiser), images)
    if images is not None:
        with _about(source):
            _try_on(model, images)
    return model


def load_denoiser(source: Source) -> Denoiser:
    """A diffusers model, as `hf:OWNER/NAME` or its folder, or a factory. Several members can share it."""
    if hub.is_published(source):
        with _about(source):
            return load_diffusion(hub.fetch(source, "diffusers"))
    factory = Factory.parse(source)
    if factory is None:
        raise InputError(
            f"{source} is no denoiser. Give hf:OWNER/NAME, a diffusers model's folder, or a factory.\n"
            "For a file of weights, name the function that builds it: package.module:function@FILE."
        )
    checkpoint = {} if factory.weights is None else read_checkpoint(factory.weights)
    with _about(source):
        state, unused = _state(checkpoint, required=factory.weights is not None)
        denoiser = FactoryDenoiser(factory, state).eval()
    denoiser.notes += _unused_note(unused)
    return denoiser


def _from_weights(
    source: Source, asked: Normalization | None, layout: str | None, images: Tensor | None
) -> Classifier:
    factory = Factory.parse(source)
    path = source if factory is None else factory.weights
    checkpoint = {} if path is None else read_checkpoint(path)
    with _about(source):
        state, unused = _state(checkpoint, required=path is not None)
        given = None
        if asked:
            given = asked, "as asked"
        elif recorded := stored.recorded_normalization(checkpoint):
            given = recorded, "recorded in the checkpoint"
        listed = None if given else stored.listed_normalization(checkpoint)
        if factory is None:
            if images is not None:
                _check_range(images)  # before they serve as evidence
            state, of_training = weights.without_training(state)
            model = load_resnet(
                state,
                given=given,
                listed=listed,
                layout=layout,
                saved_layout=checkpoint.get("layout"),
                images=images,
            )
        else:
            built = factory.network()
            state, of_training = weights.without_training(state, weights.names(built))
            model = _from_factory(built, factory, state, given, listed, images)
    model.notes += _unused_note([*unused, *of_training])
    if (sigma := stored.recorded_sigma(checkpoint)) is not None:
        model.sigma = sigma
    if isinstance(noise := checkpoint.get("noise"), str) and noise in NOISES:
        model.noise = noise
    return model


def _from_factory(
    built: nn.Module,
    factory: Factory,
    state: weights.State,
    choice: Choice | None,
    listed: Normalization | None,
    images: Tensor | None,
) -> Classifier:
    """The classifier of a factory's module. If that is one already, its settings stand."""
    own = built if isinstance(built, Classifier) else Classifier(built, NONE, takes_images=False)
    own.cpu().eval()
    layer = weights.fill_from_any_prefix(own.network, state) if state else None
    if choice:
        normalization, reason = choice
    elif layer:
        normalization, reason = layer, "saved with the weights"
    elif own is built:
        normalization, reason = own.normalization, "the factory's own"
    elif listed and not listed.is_identity and (images is None or images.ndim == 4):
        # The module may apply these constants itself.
        if images is not None:
            _try_on(Classifier(built, listed), images)
        references = [] if images is None else [images]
        normalization, reason = choose_normalization([built], [listed, NONE], references, "saved in the file")
    else:
        normalization = NONE
        reason = "a factory's model gets its inputs as they are unless --normalize is given"
    return Classifier(
        own.network,
        normalization,
        denoiser=own.denoiser,
        size=own.size,
        interpolation=own.interpolation,
        preprocessing=own.preprocessing,
        takes_images=own.takes_images or not normalization.is_identity,
        architecture=factory.name,
        sigma=own.sigma,
        noise=own.noise,
        notes=[
            f"{type(own.network).__name__}, built by {factory.name}.",
            f"Normalisation {normalization.name}: {reason}.",
        ],
    )


def _add_denoiser(model: Classifier, denoiser: nn.Module, images: Tensor | None) -> None:
    if model.denoiser is not None:
        raise InputError("The factory's model has a denoiser already. Leave out --denoiser.")
    model.denoiser = denoiser
    model.notes.append(f"Denoised by {getattr(denoiser, 'source', type(denoiser).__name__)}.")
    if isinstance(denoiser, Denoiser):
        model.notes += denoiser.notes
    if isinstance(denoiser, DiffusionDenoiser):
        model.takes_images = True
        model.preprocessing = denoiser.preprocessing()
        if images is not None:
            model.notes += denoiser.suitability(images)


def _try_on(model: Classifier, images: Tensor) -> None:
    """The denoiser is left out, since it waits for σ."""
    if model.takes_images:
        _check_range(images)
    dtypes = (each.dtype for each in model.network.parameters() if each.is_floating_point())
    dtype = next(dtypes, torch.float32)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            check_scores(model.classify, images[:2].to("cpu", dtype))
    except InputError:
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        raise InputError(f"It cannot take inputs of shape {tuple(images.shape[1:])}: {error}") from error


def _state(checkpoint: dict[str, Any], *, required: bool) -> tuple[weights.State, list[str]]:
    state, unused = weights.find_state(checkpoint)
    if required and not state:
        raise InputError(f"It holds no weights. {SAVE_WEIGHTS}")
    return state, unused


def _unused_note(names: Sequence[str]) -> list[str]:
    return [f"In the file, and not used: {', '.join(names)}."] if names else []


def _check_batch(images: Tensor) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim > 1 and images.numel()):
        raise InputError("`images` must be a float tensor with a batch of images. See certens.data.to_float.")
    if not images.isfinite().all():
        raise InputError("The images have values that are not finite. Mend or drop those images.")


def _check_range(images: Tensor) -> None:
    low, high = map(float, images.detach().aminmax())
    if low < Classifier.input_range[0] - 1e-3 or high > Classifier.input_range[1] + 1e-3:
        raise InputError(
            f"The images run from {low:.3g} to {high:.3g}, so σ would be in the wrong units. "
            "Give them in [0, 1] or as uint8, and not normalised."
        )


@contextmanager
def _about(source: Source) -> Iterator[None]:
    """Put the source's name before any message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__
