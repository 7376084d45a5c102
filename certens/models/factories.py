"""Objects that the user's own code builds: `package.module:function` or `file.py:function`.

Literal arguments may follow in brackets, and then `@FILE` for the weights.
"""

import ast
import hashlib
import importlib.util
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from certens.errors import InputError

_FACTORY = re.compile(r"([^@(]+\.py|[\w.]+):([\w.]+)(\(.*?\))?(?:@(.+))?")


@dataclass(frozen=True)
class Factory:
    module: str  # a dotted name, or the path of a .py file
    function: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    weights: str | None  # the path after @

    @staticmethod
    def parse(source: str | os.PathLike[str]) -> "Factory | None":
        """None if the source is no factory. A file that exists is never taken for one."""
        text = os.fspath(source)
        found = None if os.path.exists(text) else _FACTORY.fullmatch(text)
        if found is None:
            return None
        module, function, brackets, weights = found.groups()
        try:
            call: Any = ast.parse(f"f{brackets or '()'}", mode="eval").body
            arguments = tuple(map(ast.literal_eval, call.args))
            keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        except (SyntaxError, ValueError, AttributeError, TypeError):
            raise InputError(
                f"The arguments of {text} are not Python literals. "
                """Write them as in "nets:make(28, kind='wide')", with text in quotes."""
            ) from None
        return Factory(module, function, arguments, keywords, weights)

    @property
    def name(self) -> str:
        """The function and its arguments, in one spelling and without the file's folder."""
        module = Path(self.module).stem if self.module.endswith(".py") else self.module
        keywords = (f"{key}={value!r}" for key, value in sorted(self.keywords.items()))
        arguments = ", ".join([*map(repr, self.arguments), *keywords])
        return f"{module}:{self.function}({arguments})" if arguments else f"{module}:{self.function}"

    def asks_for(self, parameter: str) -> bool:
        """Whether the function has this parameter, and its arguments leave it open."""
        with self._running() as function:
            return takes(function, parameter) and parameter not in self._bound(function)

    def argument(self, parameter: str) -> Any:
        """What the source gives for this parameter, or None."""
        with self._running() as function:
            return self._bound(function).get(parameter)

    def __call__(self, **more: Any) -> Any:
        with self._running() as function:
            return function(*self.arguments, **self.keywords, **more)

    def network(self, **more: Any) -> nn.Module:
        built = self(**more)
        if not isinstance(built, nn.Module):
            raise InputError(f"The factory returned a {type(built).__name__}. It must return an nn.Module.")
        return built

    def _bound(self, function: Callable[..., Any]) -> dict[str, Any]:
        return self.keywords | inspect.signature(function).bind_partial(*self.arguments).arguments

    @contextmanager
    def _running(self) -> Iterator[Callable[..., Any]]:
        """The function, with the working folder and a file's own on the path, and torch's generator kept."""
        file = Path(self.module).expanduser().resolve() if self.module.endswith(".py") else None
        folders = [str(file.parent), os.getcwd()] if file else [os.getcwd()]
        sys.path.extend(folders)
        try:
            with torch.random.fork_rng(devices=[]):
                module = _import_file(file) if file else importlib.import_module(self.module)
                yield operator.attrgetter(self.function)(module)
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"The factory failed with {type(error).__name__}: {error}\n"
                "Name it as package.module:function or file.py:function, with any arguments in brackets."
            ) from error
        finally:
            for folder in folders:  # the last of its entries, since the path may have held it before
                del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _import_file(path: Path) -> ModuleType:
    """Under a name of its own, since many projects have a `model.py`."""
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()
    name = f"{path.stem.replace('.', '_')}_{digest[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
