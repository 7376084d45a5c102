"""Reading what `torch.save` wrote, without running any code from the file."""

import argparse
import collections
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from certens.errors import InputError

_LIGHTNING = {"pytorch-lightning_version", "hyper_parameters"}


def read_pickle(path: Path, remedy: str) -> Any:
    """The file's tensors and plain data, on the CPU. `remedy` says how to save a file that holds more."""
    try:
        return _load(path, _plain_data())
    except Exception as error:  # a damaged pickle can raise anything
        if found := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            if (content := _load_lightning(path)) is not None:
                return content
            cause = f"holds a Python object ({found[1] or found[2]}), and loading that could run code"
        elif "TorchScript" in str(error):
            cause = "is a TorchScript program, and loading it would run its code"
        elif "Unsupported operand 149" in str(error):  # FRAME, which opens protocols 4 and 5
            cause = "was saved with a pickle protocol that torch cannot load safely"
        else:
            raise unreadable(path) from error
        raise InputError(f"{path} {cause}. {remedy}") from None


def unreadable(path: Path) -> InputError:
    """Its first bytes show a reader what it is: a web page, for one, or a Git LFS pointer."""
    with path.open("rb") as file:
        start = repr(file.read(24))[1:]
    return InputError(
        f"{path} is truncated, or not from torch.save or safetensors: it starts with {start}.\n"
        "Download it again (in a Git clone, with `git lfs pull`), or unpack it if it is an archive."
    )


class _StandIn:
    """Takes the place of a class or function that a file names, and keeps only an object's items."""

    def __new__(cls, *arguments: object) -> Any:
        return collections.OrderedDict()


def _load_lightning(path: Path) -> dict[str, Any] | None:
    """Lightning saves a module's arguments, of whatever class, beside its weights. None for another file."""
    try:
        with torch.serialization.safe_globals(_not_yet_allowed(_plain_data())):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        content = _load(path, [*_plain_data(), *((_StandIn, name) for name in names)])
    except Exception:  # the caller reports why the first attempt failed
        return None
    return content if isinstance(content, dict) and _LIGHTNING & content.keys() else None


def _load(path: Path, types: Iterable[Any]) -> Any:
    allowed = torch.serialization.safe_globals(_not_yet_allowed(types))
    with path.open("rb") as file, allowed, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(file, map_location="cpu", weights_only=True)


def _not_yet_allowed(types: Iterable[Any]) -> list[Any]:
    """On leaving, `safe_globals` forgets all that it was given, so it gets none of the caller's types."""
    allowed = torch.serialization.get_safe_globals()
    return [each for each in types if each not in allowed]


def _plain_data() -> list[Any]:
    """The inert types that scripts save beside tensors: their flags, paths and NumPy metrics."""
    path = type(Path())
    types: list[Any] = [argparse.Namespace, collections.defaultdict, dict, list, range, TensorDataset]
    types += [path, (path, f"pathlib.{path.__name__}")]
    types += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]
    # The functions that rebuild a scalar and an array, under their names in NumPy 1 and 2.
    builders: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    for core in ("core", "_core"):
        types += [(builder, f"numpy.{core}.multiarray.{builder.__name__}") for builder in builders]
    return types
