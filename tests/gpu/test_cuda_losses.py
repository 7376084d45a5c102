"""The training losses on a real GPU. `make gpu-check` runs these."""

import pytest
import torch

from certens import losses
from certens.models import CifarResNet

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@pytest.mark.parametrize("name", losses.__all__)
@pytest.mark.parametrize("by_channel", [False, True])
def test_a_loss_never_waits(name, by_channel):
    model, images, labels = CifarResNet(8).cuda(), torch.rand(4, 3, 32, 32).cuda(), torch.arange(4).cuda()
    sigma = torch.full((3, 1, 1), 0.25).cuda() if by_channel else 0.25

    def step():
        with torch.autocast("cuda"):
            loss = getattr(losses, name)(model, images, labels, sigma)
        loss.backward()
        return loss

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert first.isfinite() and second.isfinite()
