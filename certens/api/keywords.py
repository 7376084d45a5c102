"""The settings as keywords. Each is declared once, in a settings class, and shown from there by `help()`."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from certens.runs.settings import RunSettings

F = TypeVar("F", bound=Callable[..., Any])


def declared(kind: Any, *more: str) -> dict[str, Field[Any]]:
    """The fields of a settings class, and `more` of a run's."""
    of_a_run = {field.name: field for field in fields(RunSettings)}
    return {field.name: field for field in fields(kind)} | {name: of_a_run[name] for name in more}


def lists_keywords(keywords: Mapping[str, Field[Any]]) -> Callable[[F], F]:
    """Put these in the place of a function's `**settings`, in its signature and its docstring."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = [field for name, field in keywords.items() if name not in signature.parameters]
        listed = [
            inspect.Parameter(
                each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type
            )
            for each in added
        ]
        function.__signature__ = signature.replace(parameters=[*own, *listed])  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *map(_described, added)])
        return function

    return decorate


def checked(function: str, given: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The keywords, with tensors, arrays and NumPy's numbers as the plain values that a run can store."""
    for name in given:
        if name not in known:
            guesses = get_close_matches(name, known, 1)
            advice = f"Did you mean {guesses[0]!r}?" if guesses else f"See help(certens.{function})."
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}. {advice}")
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in given.items()}
    if hasattr(given.get("deviations"), "tolist"):  # one array for all members, and not a row for each
        plain["deviations"] = [given["deviations"]]
    return plain


def _described(field: Field[Any]) -> str:
    choices = ", ".join(map(str, field.metadata["choices"]))
    text = f"{field.name}: {field.metadata['help']}" + (f" ({choices})" if choices else "")
    return textwrap.fill(text, 100, subsequent_indent="    ")
