"""Finding the file of `--config`, and reading its YAML as its writer meant it."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from certens import targets
from certens.errors import InputError

# The names under which jsonargparse knows `_load` and `_load_sweep`.
LOADER = "certens"
SWEEP_LOADER = "certens-sweep"

_CONFIGS = Path(__file__).parents[1] / "configs"  # in a checkout, a link to the folder at its top


def config_path(text: str) -> str:
    """A file of the user's wins over one of ours with the same name."""
    ours = {path.stem: path for path in sorted(_CONFIGS.glob("*.yaml"))}
    if os.path.exists(text) and not os.path.isdir(text):
        return text
    name = text.removeprefix("configs/").removesuffix(".yaml")
    if name in ours:
        return str(ours[name])
    if re.fullmatch(r"[\w.-]+", text):
        raise InputError(f"There is no config file {text}.\nGive a path, or one of {', '.join(ours)}.")
    return text


class _Verbatim(yaml.SafeLoader):
    """Leaves a number as it is written, for its setting's type to read: `account: 2024_17` is a name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        names = [key.value.replace("-", "_") for key in keys]
        for position, key in enumerate(keys):
            if names[position] in names[:position]:
                raise _mistake(key, f"sets {key.value} a second time. Keep one of the two.")
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> Any:
        """YAML reads `[0,25, 0,5]` as four numbers."""
        neighbours = list(pairwise(node.value))
        tight = [
            (left, right) for left, right in neighbours if right.start_mark.index == left.end_mark.index + 1
        ]
        for left, right in tight:
            whole = all(isinstance(each.value, str) and each.value.isdecimal() for each in (left, right))
            if whole and (left.value == "0" or len(tight) < len(neighbours)):
                raise _mistake(
                    left,
                    f"has {left.value},{right.value}, which could be one number or two. "
                    f"Write {left.value}.{right.value}, or put a space after the comma.",
                )
        return super().construct_sequence(node, deep)


class ConfigMistake(Exception):
    """Is no ValueError, which jsonargparse would catch and reword."""


def _mistake(node: yaml.Node, what: str) -> ConfigMistake:
    return ConfigMistake(f"Line {node.start_mark.line + 1} of the config file {what}")


def _load(text: str) -> Any:
    """jsonargparse calls this for a whole file, and again for each value of a setting that is no text."""
    found = jsonargparse.get_loader("yaml")(text)
    return yaml.load(text, _Verbatim) if isinstance(found, dict) else found


def _load_sweep(text: str) -> Any:
    """`sigma: 0.25` is a list of one, and targets may be listed by threat."""
    found = _load(text)
    if not isinstance(found, dict):
        return found
    for name in ("sigma", "radii", "tolerance"):
        given = found.get(name)
        if isinstance(given, dict) and name != "sigma":
            found[name] = list(map(str, targets.as_stored(targets.by_threat(given, ""), "")))
        elif not isinstance(given, list | None):
            found[name] = [given]
    return found


for _tag in ("int", "float", "timestamp"):
    _Verbatim.add_constructor(f"tag:yaml.org,2002:{_tag}", _Verbatim.construct_scalar)
jsonargparse.set_loader(LOADER, _load, (yaml.YAMLError,))
jsonargparse.set_loader(SWEEP_LOADER, _load_sweep, (yaml.YAMLError,))
