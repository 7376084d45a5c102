"""Flags and config files, derived from a dataclass whose fields are made with `settings.setting`."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import Field, fields
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import jsonargparse
import yaml

from certens.errors import InputError

T = TypeVar("T")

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


for _tag in ("int", "float", "timestamp"):
    _Verbatim.add_constructor(f"tag:yaml.org,2002:{_tag}", _Verbatim.construct_scalar)
jsonargparse.set_loader("certens", _load, (yaml.YAMLError,))


def parse(kind: type[T], command: str, arguments: Sequence[str], positional: str | None = None) -> T:
    """The settings from the flags, and else from `--config FILE`. `kind`'s docstring is the help."""
    declared = sorted(fields(kind), key=lambda field: field.name not in _FIRST)  # type: ignore[arg-type]
    parser = jsonargparse.ArgumentParser(
        prog=f"certens {command}",
        usage=f"certens {command} {f'{positional.upper()} ' if positional else ''}[--FLAG VALUE ...]",
        description=kind.__doc__,
        parser_mode="certens",
        exit_on_error=False,
        print_config=None,
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    for field in declared:
        name = field.name if field.name == positional else f"--{field.name.replace('_', '-')}"
        parser.add_argument(name, **_flag(field, field.name == positional))
    parser.add_argument("--config", action="config", metavar="FILE", help="these settings as YAML; flags win")

    # The later of two values wins, so the files go first.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("--config", action="append", default=[])
    try:
        found, rest = early.parse_known_args(arguments)
        given = parser.parse_args([*(f"--config={path}" for path in found.config), *rest])
    except _Mistake as mistake:
        raise InputError(str(mistake)) from None
    except argparse.ArgumentError as error:
        raise InputError(f"{' '.join(str(error).split())}\nSee certens {command} --help.") from None
    for name in (field.name for field in declared if field.type is bool):
        if not isinstance(given[name], bool | None):
            raise InputError(
                f"In a config file {name} is true or false, with no quotes, not {given[name]!r}."
            )
    return kind(**{field.name: given[field.name] for field in declared if given[field.name] is not None})


def _whole(text: object) -> int:
    """Also as in `--n 1e5`."""
    if not (found := re.fullmatch(r"(-?\d[\d_]*)(?:[eE]\+?(\d\d?))?", str(text).strip())):
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(found[1]) * 10 ** int(found[2] or 0)


def _flag(field: "Field[Any]", positional: bool) -> dict[str, Any]:
    kind: Any = field.type
    usual = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    shown = "" if usual is None or usual is False or usual == "" else f" (default: {usual})"
    flag: dict[str, Any] = {"help": f"{field.metadata['help']}{shown}".replace("%", "%%")}
    if kind is bool:
        return flag | {"action": "store_true"}
    if isinstance(kind, UnionType):
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is not None:
        kind, flag["nargs"] = get_args(kind)[0], "*" if positional else "+"
    elif positional:
        flag["nargs"] = "?"
    choices = ",".join(map(str, field.metadata["choices"]))
    kind = _whole if kind is int else kind
    return flag | {"type": kind, "metavar": f"{{{choices}}}" if choices else field.name.upper()}
