"""Models that the user's own code builds: `package.module:function`, or `package.module:function@FILE`."""

import os
import pkgutil
import re
import sys

import torch
from torch import nn

from certens.errors import InputError

_FACTORY = re.compile(r"([\w.]+:[\w.]+)(?:@(.+))?")


def split_source(source: str | os.PathLike[str]) -> tuple[str | None, str | None]:
    """The factory and the file that a source names. A file that exists is never taken for a factory."""
    text = os.fspath(source)
    match = None if os.path.exists(text) else _FACTORY.fullmatch(text)
    return (match[1], match[2]) if match else (None, text)


def call_factory(name: str) -> nn.Module:
    """Import `package.module:function`, from the working folder too, and call it with no arguments."""
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        with torch.random.fork_rng(devices=[]):
            model = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"The factory failed with {type(error).__name__}: {error}\n"
            "Name an importable function that needs no arguments, as package.module:function."
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    if not isinstance(model, nn.Module):
        raise InputError(f"The factory returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model
