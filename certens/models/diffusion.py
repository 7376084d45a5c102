"""A diffusion model of diffusers as a denoiser, in one step (Carlini et al. 2023)."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from certens.errors import InputError
from certens.models import hub
from certens.models.classifier import Preprocessing
from certens.models.denoisers import Denoiser

_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_NEEDS_FACTORY = "Name an unconditional DDPM of pixels, or build the denoiser in a factory."


class DiffusionDenoiser(Denoiser):
    """Takes a noisy image for the diffusion's state at the first step that has at least as much noise.

    `cumulative` is the schedule ᾱ. The diffusion works in [−1, 1], where our noise has deviation 2σ. No
    noise is added, so this is a fixed function of the noisy image.
    """

    def __init__(
        self, unet: nn.Module, cumulative: Sequence[float], prediction: str, shape: Sequence[int], source: str
    ) -> None:
        super().__init__(unet, source)
        self.cumulative = tuple(cumulative)
        self.prediction = prediction
        self.shape = tuple(shape)  # of its training images
        self.step = 0

    def at(self, sigma: float) -> Self:
        levels = [math.sqrt((1 - kept) / kept) for kept in self.cumulative if kept > 0]
        if 2 * sigma > levels[-1]:
            raise InputError(f"The denoiser's schedule ends at σ = {levels[-1] / 2:.3g}. Use a smaller σ.")
        other = super().at(sigma)
        other.step = next(step for step, level in enumerate(levels) if level >= 2 * sigma)
        return other

    def forward(self, images: Tensor) -> Tensor:
        unet = self.ready()
        signal = math.sqrt(self.cumulative[self.step])
        noise = math.sqrt(1 - self.cumulative[self.step])
        state = signal * (2 * images - 1)
        step = torch.full((1,), self.step, device=images.device)
        output = unet(state, step, return_dict=False)[0][:, : self.shape[0]]  # a learned variance may follow
        if self.prediction == "epsilon":
            clean = (state - noise * output) / signal
        elif self.prediction == "v_prediction":
            clean = signal * state - noise * output
        else:
            clean = output
        return (clean.clamp(-1, 1) + 1) / 2

    def suitability(self, images: Tensor) -> list[str]:
        """Refuse images that the network cannot take, and remark on a size that is not its own."""
        channels, height, width = self.shape
        if images.shape[1:] == self.shape:
            return []
        multiple = 2 ** (len(self.get_submodule("network.down_blocks")) - 1)  # type: ignore[arg-type]
        if (
            images.ndim != 4
            or images.shape[1] != channels
            or any(side % multiple for side in images.shape[2:])
        ):
            raise InputError(
                f"The denoiser takes images of shape {self.shape}, or any sides that {multiple} divides, "
                f"and these are {tuple(images.shape[1:])}. Use one that was trained on such data."
            )
        return [f"The denoiser was trained on {height}×{width} images, and does best on those."]

    def preprocessing(self) -> Preprocessing:
        """Photographs are best given at the size that the diffusion model knows."""
        from torchvision import transforms

        _, height, width = self.shape
        steps = [transforms.Resize(max(height, width)), transforms.CenterCrop((height, width))]
        description = f"scaled and cropped to the denoiser's {height}×{width}"
        return Preprocessing(description, transforms.Compose([*steps, transforms.PILToTensor()]))


def load_diffusion(published: hub.Published) -> DiffusionDenoiser:
    """From a pipeline's folder, with the network and the schedule side by side or in folders of their own."""
    diffusers = hub.library("diffusers")
    network = published.config("unet/config.json", "config.json")
    conditional = network.get("num_class_embeds") or network.get("class_embed_type")
    latent = any((published.folder / name).is_dir() for name in ("vae", "vqvae"))
    if network.get("_class_name") != "UNet2DModel" or conditional or latent:
        raise InputError(f"It is not a UNet2DModel that takes only an image and a step.\n{_NEEDS_FACTORY}")
    schedule = published.config("scheduler/scheduler_config.json", "scheduler_config.json")
    implied = "epsilon" if schedule.get("predict_epsilon", True) else "sample"  # by older configurations
    prediction = schedule.get("prediction_type", implied)
    if prediction not in _PREDICTIONS or not (schedule.get("beta_schedule") or schedule.get("trained_betas")):
        raise InputError(f"Its {schedule.get('_class_name')} is not a DDPM's schedule.\n{_NEEDS_FACTORY}")

    folder = published.folder
    if (folder / "unet/config.json").is_file():
        folder = folder / "unet"
    with hub.building("diffusers"):
        unet, report = diffusers.UNet2DModel.from_pretrained(
            folder, local_files_only=True, low_cpu_mem_usage=False, output_loading_info=True
        )
        hub.check_complete(report)
        cumulative = diffusers.DDPMScheduler.from_config(schedule).alphas_cumprod.tolist()
        size = unet.config.sample_size
        shape = (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
    source = published.source("UNet2DModel", network, schedule)
    return DiffusionDenoiser(unet, cumulative, prediction, shape, source).eval()
