"""The folder of a published model: `timm:NAME`, `hf:OWNER/NAME`, or one that was downloaded before.

Only configurations and weights are fetched, and no code in them is run.
"""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from certens.errors import InputError, first_line

# `timm:create_model(...)` and `hf:make` are factories.
_NAME = re.compile(r"(?:timm:(?P<timm>[\w./-]+)|hf:(?P<hf>[\w.-]+/[\w./-]+))(?:@(?P<revision>[\w./-]+))?")
# transformers takes an implementation with a slash in it for a repository of kernels, and imports that.
_KERNELS = re.compile(r'_implementation\w*":\s*(\{[^}]*?)?"[^"]*/')


@dataclass(frozen=True)
class Published:
    folder: Path
    origin: str | None  # a hub's name with the revision; None for a folder of the user's

    def config(self, *names: str) -> dict[str, Any]:
        """The first of these JSON files that the folder has."""
        path = next((self.folder / name for name in names if (self.folder / name).is_file()), None)
        if path is None:
            raise InputError(f"It has no {names[0]}. Name the folder that the model was saved or fetched to.")
        try:
            content = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"Its {path.name} is damaged: {error}. Download it again.") from None
        if _KERNELS.search(json.dumps(content)):
            raise InputError(f"Its {path.name} names code on a hub. Remove that entry, or use a factory.")
        return content

    def source(self, architecture: str, *configs: dict[str, Any]) -> str:
        """The name and revision, or else the architecture and a digest of the configurations."""
        digest = hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()
        return self.origin or f"{architecture}, configuration {digest[:12]}"


def is_published(source: str | os.PathLike[str]) -> bool:
    text = os.fspath(source)
    if os.path.isdir(os.path.expanduser(text)):
        return True
    return _NAME.fullmatch(text) is not None and not os.path.exists(text)


def fetch(source: str | os.PathLike[str], extra: str) -> Published:
    """The model's folder, downloaded unless it is at hand. `extra` is the one that reads `hf:` names."""
    path = Path(source).expanduser()
    named = _NAME.fullmatch(os.fspath(source))
    if path.is_dir() or named is None:
        return Published(path, None)
    repository = named["hf"] or _timm_repository(named["timm"])
    hub = library("huggingface_hub", "timm" if named["timm"] else extra)

    def download(revision: str | None, *patterns: str) -> Path:
        others = ["*.fp16.*", "*.non_ema.*", "onnx/*"]
        return Path(
            hub.snapshot_download(
                repository, revision=revision, allow_patterns=patterns, ignore_patterns=others
            )
        )

    try:
        folder = download(named["revision"], "*.json", "*.safetensors")
        if not any(folder.rglob("*.safetensors")):
            folder = download(folder.name, "*pytorch_model*.bin")
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"Cannot download {repository}: {first_line(error):.200}\n"
            "Check the name, the revision and the network, or name a folder that it was downloaded to."
        ) from error
    return Published(folder, f"hf:{repository}@{folder.name}")


def library(name: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}. Install it with: pip install 'certens[{extra or name}]'"
        ) from error


@contextmanager
def building(name: str) -> Iterator[None]:
    """Keep torch's generator as it was, and turn this library's failure into a message."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except Exception as error:  # a foreign or damaged folder can raise anything
        raise InputError(
            f"{name} cannot load it: {first_line(error):.200}\n"
            "If the files are whole and the model has code of its own, build it in a factory."
        ) from error


def check_complete(report: dict[str, Any]) -> None:
    """transformers and diffusers fill the weights that a file lacks at random."""
    if missing := sorted(map(str, [*report["missing_keys"], *report["mismatched_keys"]])):
        raise InputError(
            f"It has no weights for {', '.join(missing[:3])}, which would be random. "
            "Name a model that was trained for this task."
        )


def _timm_repository(name: str) -> str:
    if "/" in name:
        return name
    try:
        config = library("timm").get_pretrained_cfg(name)
    except RuntimeError:  # the architecture has no such tag
        config = None
    if config is None or not config.hf_hub_id:
        raise InputError(f"timm has no pretrained model {name}. timm.list_pretrained() gives their names.")
    return "/".join(config.hf_hub_id.split("/")[:2])
