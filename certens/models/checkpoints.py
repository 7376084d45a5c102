"""Reading and writing checkpoint files. Reading never runs code from the file."""

import io
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from certens.errors import InputError
from certens.models.classifier import Classifier
from certens.models.pickles import read_pickle, unreadable
from certens.storage import whole_file

SAVE_WEIGHTS = "Save the weights alone, with torch.save(model.state_dict(), path)."


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The dictionary in a `torch.save` or safetensors file, on the CPU. The content decides the format."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[4:] == b"\0\0\0\0{"  # the header's length, then its JSON
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    content = _read_safetensors(path) if is_safetensors else read_pickle(path, SAVE_WEIGHTS)
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not named weights. {SAVE_WEIGHTS}")
    return content


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Classifier,
    *,
    sigma: float | None,
    epoch: int,
    noise: str = "gaussian",
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write the reference format, plus the training noise, the normalisation and the `extra` entries.

    Whenever the process dies, `path` holds either its old content or all of the new.
    """
    content = {
        **(extra or {}),
        "arch": model.architecture,
        "epoch": epoch,
        "state_dict": {f"1.{name}": value.cpu() for name, value in model.network.state_dict().items()},
        "sigma": None if sigma is None else float(sigma),
        "noise": noise,
        "normalization": asdict(model.normalization),
    }
    buffer = io.BytesIO()  # torch would turn a full disk into a RuntimeError that does not say so
    torch.save(content, buffer)
    with whole_file(Path(path).expanduser()) as file:
        file.write(buffer.getbuffer())


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        # The copies outlive the file, which is mapped into memory and may be overwritten during a run.
        return {name: value.clone() for name, value in load_file(path).items()}
    except SafetensorError as error:
        raise unreadable(path) from error
