import pytest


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
