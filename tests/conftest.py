from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real checkpoints and images that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real test data in ../shared/data")
    return folder
