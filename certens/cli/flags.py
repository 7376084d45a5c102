"""Flags and config files, derived from a dataclass whose fields are made with `settings.setting`."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import Field, fields
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import jsonargparse
import yaml

from certens import targets
from certens.errors import InputError
from certens.runs import sweep
from certens.runs.settings import RunSettings

T = TypeVar("T")
S = TypeVar("S", bound=RunSettings)

_CONFIGS = Path(__file__).parents[1] / "configs"  # in a checkout, a link to the folder at its top
_FIRST = ("data", "out", "sigma")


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


class _Mistake(Exception):
    """Is no ValueError, which jsonargparse would catch and reword."""


def _mistake(node: yaml.Node, what: str) -> _Mistake:
    return _Mistake(f"Line {node.start_mark.line + 1} of the config file {what}")


def _load(text: str) -> Any:
    """jsonargparse calls this for a whole file, and again for each value of a setting that is no text."""
    found = jsonargparse.get_loader("yaml")(text)
    return yaml.load(text, _Verbatim) if isinstance(found, dict) else found


def _load_sweep(text: str) -> Any:
    """`sigma: 0.25` is a list of one, and targets may be listed by threat."""
    found = _load(text)
    for name in ("sigma", "radii", "tolerance") if isinstance(found, dict) else ():
        given = found.get(name)
        if isinstance(given, dict) and name != "sigma":
            found[name] = list(map(str, targets.as_stored(targets.by_threat(given, ""), "")))
        elif not isinstance(given, list | None):
            found[name] = [given]
    return found


for _tag in ("int", "float", "timestamp"):
    _Verbatim.add_constructor(f"tag:yaml.org,2002:{_tag}", _Verbatim.construct_scalar)
jsonargparse.set_loader("certens", _load, (yaml.YAMLError,))
jsonargparse.set_loader("certens-sweep", _load_sweep, (yaml.YAMLError,))


def parse(kind: type[T], command: str, arguments: Sequence[str], positional: str | None = None) -> T:
    """The settings from the flags, and else from `--config FILE`. `kind`'s docstring is the help."""
    return kind(**_given(kind, command, arguments, positional, is_sweep=False))


def parse_sweep(kind: type[S], command: str, arguments: Sequence[str]) -> tuple[str, list[S]]:
    """For a command whose `--sigma` takes several values: `--out`, and the settings of each run."""
    given = _given(kind, command, arguments, "checkpoints", is_sweep=True)
    sigmas = given.pop("sigma", [])
    settings = kind(**given)
    return settings.out, sweep.expand(settings, sigmas)


def _given(
    kind: type, command: str, arguments: Sequence[str], positional: str | None, *, is_sweep: bool
) -> dict[str, Any]:
    declared = sorted(fields(kind), key=lambda field: field.name not in _FIRST)
    parser = jsonargparse.ArgumentParser(
        prog=f"certens {command}",
        usage=f"certens {command} {f'{positional.upper()} ' if positional else ''}[--FLAG VALUE ...]",
        description=kind.__doc__,
        parser_mode="certens-sweep" if is_sweep else "certens",
        exit_on_error=False,
        print_config=None,
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    for field in declared:
        name = field.name if field.name == positional else f"--{field.name.replace('_', '-')}"
        flag = _SIGMAS if is_sweep and field.name == "sigma" else _flag(field, field.name == positional)
        parser.add_argument(name, **flag)
        if opposite := field.metadata["opposite"]:
            parser.add_argument(f"--{opposite}", action="store_true", help=f"the opposite of {name}")
    parser.add_argument(
        "--config",
        action="config",
        metavar="FILE",
        help="these settings as YAML, or a paper's by name; flags win",
    )

    # The later of two values wins, so the files go first.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("--config", action="append", default=[])
    try:
        found, rest = early.parse_known_args(arguments)
        given = parser.parse_args([*(f"--config={_config_path(path)}" for path in found.config), *rest])
    except _Mistake as mistake:
        raise InputError(str(mistake)) from None
    except argparse.ArgumentError as error:
        raise InputError(f"{' '.join(str(error).split())}\nSee certens {command} --help.") from None
    for field in filter(_is_switch, declared):
        opposite = field.metadata["opposite"].replace("-", "_")
        for name in filter(None, (field.name, opposite)):
            if not isinstance(given[name], bool | None):
                raise InputError(
                    f"In a config file {name} is true or false, with no quotes, not {given[name]!r}."
                )
        if opposite and given[opposite]:
            given[field.name] = False
    return {field.name: given[field.name] for field in declared if given[field.name] is not None}


def _config_path(text: str) -> str:
    """A file of the user's wins over one of ours with the same name."""
    ours = {path.stem: path for path in sorted(_CONFIGS.glob("*.yaml"))}
    if os.path.exists(text) and not os.path.isdir(text):
        return text
    if (name := text.removeprefix("configs/").removesuffix(".yaml")) in ours:
        return str(ours[name])
    if re.fullmatch(r"[\w.-]+", text):
        raise InputError(f"There is no config file {text}.\nGive a path, or one of {', '.join(ours)}.")
    return text


def _number_as_written(text: object) -> str:
    try:
        float(str(text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number, not {text!r}. Checkpoints go before the flags."
        ) from None
    return str(text).strip()


_SIGMAS = {
    "nargs": "+",
    "type": _number_as_written,
    "metavar": "SIGMA",
    "help": "deviation of the noise, in input units; else the checkpoints' own. Several are a sweep, "
    f"with a run for each in OUT/sigma-SIGMA, and {sweep.PLACEHOLDER} in a checkpoint's name stands for each",
}


def _whole(text: object) -> int:
    """Also as in `--n 1e5`."""
    if not (found := re.fullmatch(r"(-?\d[\d_]*)(?:[eE]\+?(\d\d?))?", str(text).strip())):
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(found[1]) * 10 ** int(found[2] or 0)


def _target(text: object) -> str:
    _number_as_written(str(text).rpartition("=")[2])
    return str(text)


def _is_switch(field: "Field[Any]") -> bool:
    return field.type is bool or bool(field.metadata["opposite"])


def _flag(field: "Field[Any]", positional: bool) -> dict[str, Any]:
    kind: Any = field.type
    usual = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    shown = "" if usual is None or usual is False or usual == "" else f" (default: {usual})"
    flag: dict[str, Any] = {"help": f"{field.metadata['help']}{shown}".replace("%", "%%")}
    if _is_switch(field):
        return flag | {"action": "store_true", "default": field.default}
    if Sequence[float | str] in get_args(kind):
        return flag | {"nargs": "+", "type": _target, "metavar": "[THREAT=]RADIUS"}
    if isinstance(kind, UnionType):
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is not None:
        kind, flag["nargs"] = get_args(kind)[0], "*" if positional else "+"
    elif positional:
        flag["nargs"] = "?"
    choices = ",".join(map(str, field.metadata["choices"]))
    kind = _whole if kind is int else kind
    return flag | {"type": kind, "metavar": f"{{{choices}}}" if choices else field.name.upper()}
