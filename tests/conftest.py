import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this as it is imported, and then runs kernels in NumPy
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The folder of real checkpoints and images that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real test data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def on_hub():
    """Skips a test unless this model can be downloaded, or has been."""

    def fetch(repository):
        hub = pytest.importorskip("huggingface_hub")
        try:
            return hub.snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])
        except Exception as error:
            pytest.skip(f"cannot download {repository}: {type(error).__name__}")

    return fetch
