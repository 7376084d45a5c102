"""Reading and writing checkpoint files. Reading never runs code from the file."""

import argparse
import collections
import io
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from certens.errors import InputError
from certens.models.classifier import Classifier
from certens.storage import whole_file

_SAVE_WEIGHTS = "Save the weights alone, with torch.save(model.state_dict(), path)."
_TRUNCATED = "is truncated or damaged. Copy or download it again."
_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # opens torch's pre-1.6 format
_FOREIGN = {
    rb"\Z": "is empty. Copy or download it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.",
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page, probably from a failed download. Download it again.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it, and name the checkpoint in it.",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it, and name the checkpoint in it.",
    rb"\x89HDF": "is an HDF5 file, as Keras writes. Convert the model to PyTorch.",
    rb"\x93NUMPY": "is a NumPy array, not a checkpoint.",
    rb"\x89PNG|\xff\xd8\xff": "is an image, not a checkpoint.",
    rb"(?s)\x08.\x12": f"looks like an ONNX model, not a PyTorch checkpoint. {_SAVE_WEIGHTS}",
    rb"\x80[\x02-\x05]": f"is a plain pickle, which could run code when loaded. {_SAVE_WEIGHTS}",
    rb"[\t\n\r -~]+\Z": "is a text file, not a checkpoint.",
    rb"": "is neither a PyTorch checkpoint nor a safetensors file.",
}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The dictionary in a `torch.save` or safetensors file, on the CPU. The content decides the format."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None

    if head.startswith(_ZIP):
        _check_archive(path)
        content = _read_torch(path)
    elif _LEGACY_MAGIC in head[:32]:
        content = _read_torch(path)
    elif head[4:9] == b"\0\0\0\0{":  # safetensors: the header's length, then its JSON
        content = _read_safetensors(path)
    else:
        raise InputError(f"{path} {next(what for start, what in _FOREIGN.items() if re.match(start, head))}")
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not named weights. {_SAVE_WEIGHTS}")
    return content


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Classifier,
    *,
    sigma: float | None,
    epoch: int,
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
        "normalization": asdict(model.normalization),
    }
    buffer = io.BytesIO()  # torch would turn a full disk into a RuntimeError that does not say so
    torch.save(content, buffer)
    with whole_file(Path(path).expanduser()) as file:
        file.write(buffer.getbuffer())


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise InputError(f"{path} {_TRUNCATED}") from None
    if "constants.pkl" in names:
        raise InputError(
            f"{path} is a TorchScript program, and loading it would run its code. {_SAVE_WEIGHTS}"
        )
    if "data.pkl" not in names:
        arrays = all(name.endswith(".npy") for name in names)
        what = "NumPy archive, not a checkpoint" if arrays else "zip archive, not a checkpoint. Unpack it"
        raise InputError(f"{path} is a {what}.")


def _read_torch(path: Path) -> Any:
    # On leaving, `safe_globals` forgets all that it was given, so it gets nothing that the caller allowed.
    allowed = torch.serialization.get_safe_globals()
    plain = [each for each in _plain_data() if each not in allowed]
    try:
        with path.open("rb") as file, torch.serialization.safe_globals(plain), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if found := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            cause = f"holds a Python object ({found[1] or found[2]}), and loading that could run code"
        elif "Unsupported operand 149" in str(error):  # FRAME, which opens protocols 4 and 5
            cause = "was saved with a pickle protocol that torch cannot load safely"
        else:
            raise InputError(f"{path} {_TRUNCATED}") from error
        raise InputError(f"{path} {cause}. {_SAVE_WEIGHTS}") from None


def _plain_data() -> list[Any]:
    """The inert types that training scripts save beside the weights: their flags, paths and NumPy metrics."""
    builders = (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0])
    return [
        *(argparse.Namespace, type(Path()), collections.defaultdict, dict, list, range, np.ndarray, np.dtype),
        (type(Path()), f"pathlib.{type(Path()).__name__}"),
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
        *(
            (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
            for builder in builders
            for core in ("core", "_core")
        ),
    ]


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        # The copies outlive the file, which is mapped into memory and may be overwritten during a run.
        return {name: value.clone() for name, value in load_file(path).items()}
    except SafetensorError as error:
        raise InputError(f"{path} {_TRUNCATED}") from error
