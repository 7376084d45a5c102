import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from certens.cli import main
from certens.errors import InputError
from certens.models import Classifier, at_sigma, fingerprint, load_denoiser, load_model
from certens.runs.loading import load
from certens.runs.sources import SourceSettings

NETS = """
import torch
from torch import nn

class Shrink(nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self.gain, self.sigma = nn.Parameter(torch.ones(())), sigma
    def forward(self, x):
        return self.gain * x / (1 + self.sigma)

class Told(nn.Module):
    def forward(self, x, sigma):
        return x / (1 + sigma)

def blind():
    return Shrink(0.5)

def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
"""
IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("denoise_nets.py").write_text(NETS)
    np.savez("data.npz", images=IMAGES.numpy(), labels=[0, 1])
    yield
    sys.modules.pop("denoise_nets", None)


def denoised(denoiser):
    return load_model("denoise_nets:classifier", denoiser=denoiser)


@pytest.mark.parametrize("factory", ["Shrink", "Told", "Shrink(sigma=0.5)", "blind"])
def test_a_factorys_denoiser_runs_before_the_classifier_and_gets_sigma_if_it_asks(factory):
    (model,) = at_sigma([denoised(f"denoise_nets:{factory}")], 0.5)
    torch.testing.assert_close(model(IMAGES), denoised(None)(IMAGES / 1.5))
    assert model.source == f"denoise_nets:classifier, denoised by denoise_nets:{factory}"


def test_a_denoiser_takes_weights_which_the_fingerprint_covers():
    torch.save({"state_dict": {"module.gain": torch.tensor(3.0)}}, "gain.pt")
    model, plain = at_sigma([denoised("denoise_nets:Shrink@gain.pt"), denoised("denoise_nets:Shrink")], 0.5)
    torch.testing.assert_close(model.denoiser(IMAGES), 2 * IMAGES)
    assert fingerprint(model) != fingerprint(plain)


def test_a_denoiser_never_runs_at_another_sigma_in_silence():
    model = denoised("denoise_nets:Told")
    with pytest.raises(InputError, match="does not know σ"):
        model(IMAGES)
    with pytest.raises(InputError, match="built for another σ"):
        at_sigma([denoised("denoise_nets:Shrink(0.5)")], 0.25)
    with pytest.raises(InputError, match="inside the Sequential is not set"):
        at_sigma([nn.Sequential(*at_sigma([model], 0.5))], 0.25)


def test_setting_sigma_keeps_the_callers_models_their_weights_and_what_they_share():
    shared, plain, bare = load_denoiser("denoise_nets:Shrink"), denoised(None), nn.Linear(2, 2)
    given = at_sigma([denoised(shared), denoised(shared)], 1.0)
    first, second, *rest = at_sigma([*given, plain, bare], 0.25)
    assert first.denoiser is second.denoiser and first.network is given[0].network
    assert rest[0] is plain and rest[1] is bare
    torch.testing.assert_close(first.denoiser(IMAGES), IMAGES / 1.25)
    torch.testing.assert_close(given[0].denoiser(IMAGES), IMAGES / 2)
    assert at_sigma([first], 0.25)[0] is first


def test_a_module_that_asks_for_sigma_gets_it():
    told = load_denoiser("denoise_nets:Told").network
    (model,) = at_sigma([Classifier(nn.Flatten(), "none", denoiser=told.train())], 1.0)
    assert told.training
    torch.testing.assert_close(model(IMAGES), IMAGES.flatten(1) / 2)


def test_the_command_line_loads_one_denoiser_for_all_members_and_certifies():
    members, denoiser = ["denoise_nets:classifier"] * 2, "denoise_nets:Shrink"
    first, second = load(
        SourceSettings(checkpoints=members, data="data.npz", out="x", sigma=0.5, denoiser=denoiser)
    ).members
    assert first.denoiser is second.denoiser and first.denoiser.sigma == 0.5
    flags = f"--data data.npz --sigma 0.5 --n 50 --out run --denoiser {denoiser}"
    assert main(["certify", *members, *flags.split()]) == 0


def saved_diffusion(prediction="epsilon", **options):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=2, **blocks, **options).eval()
    learned = "learned_range" if "out_channels" in options else "fixed_small"
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type=prediction, variance_type=learned
    )
    unet.save_pretrained("ddpm/unet")
    scheduler.save_pretrained("ddpm/scheduler")
    return unet, scheduler


@pytest.mark.parametrize(
    ("prediction", "options"), [("epsilon", {"out_channels": 6}), ("v_prediction", {}), ("sample", {})]
)
def test_a_diffusion_model_gives_the_clean_image_that_its_own_scheduler_predicts(prediction, options):
    unet, scheduler = saved_diffusion(prediction, **options)
    first, second = at_sigma([denoised("ddpm"), denoised("ddpm")], 0.25)
    assert first.denoiser is second.denoiser

    kept = scheduler.alphas_cumprod
    step = int((kept > 1 / (1 + 0.5**2)).sum())
    state = kept[step].sqrt() * (2 * IMAGES - 1)
    clean = scheduler.step(unet(state, step).sample, step, state).pred_original_sample
    torch.testing.assert_close(first.denoiser(IMAGES), (clean + 1) / 2)


def test_what_a_diffusion_model_cannot_denoise_is_refused():
    saved_diffusion()
    with pytest.raises(InputError, match="schedule ends"):
        at_sigma([denoised("ddpm")], 1e6)
    with pytest.raises(InputError, match=r"takes images of shape \(3, 8, 8\)"):
        load_model("denoise_nets:classifier", denoiser="ddpm", images=torch.zeros(1, 1, 12, 16))
    with pytest.raises(InputError, match="is no denoiser"):
        denoised("data.npz")
    saved_diffusion(num_class_embeds=10)
    with pytest.raises(InputError, match="unconditional"):
        denoised("ddpm")


def test_the_published_ddpm_takes_the_steps_of_carlini_et_al_and_removes_most_of_the_noise(on_hub):
    pytest.importorskip("diffusers")
    on_hub("google/ddpm-cifar10-32")
    denoiser = load_denoiser("hf:google/ddpm-cifar10-32")
    assert [denoiser.at(sigma).step for sigma in (0.25, 0.5, 1.0)] == [145, 259, 396]
    clean = nn.functional.interpolate(IMAGES[:, :, :3, :3], 32, mode="bilinear")
    noisy = clean + 0.25 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert (denoiser.at(0.25)(noisy) - clean).square().mean().sqrt() < 0.05
