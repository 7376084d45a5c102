"""Class scores, from whatever a module returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from certens.errors import InputError

_KEYS = ("logits", "logit", "scores")
_REMEDY = "Wrap the model in a module that returns only its (batch, classes) scores."
_TWO_SCORES = "Return the logit before the sigmoid, or two scores, as in torch.cat([1 - p, p], 1)."


def as_scores(output: Any) -> Tensor:
    """The (batch, classes) scores in a tensor, in `.logits`, in a dict or in a tuple.

    A single score for each input is the logit of class 1 against class 0. Only types and shapes are read,
    so this never waits for a GPU; `check_scores` reads values. torch.fx records it as one call.
    """
    if not isinstance(output, fx.Proxy):
        output = getattr(output, "logits", output)
    return _scores(output)


def check_scores(model: Callable[[Tensor], Any], batch: Tensor) -> None:
    """Refuse a model whose single output may be a probability, which as a logit would always be class 1.

    A logit leaves [0, 1] on `batch`, or at least on inputs that lie far from it.
    """
    with torch.no_grad():
        scores = as_scores(model(batch.clone()))
        if scores.shape[1] != 2 or scores[:, 0].any():  # these are not from a single output
            return
        noise = torch.randn(batch.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(batch)
        for distance in (0, 1, -1, 30, -30, 1000, -1000):
            logit = as_scores(model(batch + distance * noise))[:, 1]
            if ((logit < 0) | (logit > 1)).any():
                return
    raise InputError(f"The model's one output stays in [0, 1], so it may be a probability.\n{_TWO_SCORES}")


@fx.wrap
def _scores(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        named = [output[key] for key in _KEYS if key in output]
        output = named[0] if named else _only_candidate(dict(output))
    elif isinstance(output, tuple | list):
        output = _only_candidate(dict(enumerate(output)))
    if not isinstance(output, Tensor):
        raise InputError(f"The model returns a {type(output).__name__}, with no scores in it. {_REMEDY}")
    if output.ndim == 2 and output.shape[1] > 1:
        return output
    if not _may_be_scores(output):
        raise InputError(f"The model returns {output.dtype} of shape {tuple(output.shape)}. {_REMEDY}")
    logit = output.reshape(-1, 1)
    return torch.cat([torch.zeros_like(logit), logit], 1)


def _only_candidate(parts: dict[Any, Any]) -> Tensor:
    found = {key: part for key, part in parts.items() if _may_be_scores(part)}
    if len(found) != 1:
        shapes = " and ".join(f"{key}: {tuple(part.shape)}" for key, part in found.items())
        listed = f" ({shapes})" if found else ""
        raise InputError(
            f"The model returns {len(found)} tensors that could be its scores{listed}.\n{_REMEDY}"
        )
    ((key, part),) = found.items()
    if "prob" in str(key).lower() and part.shape[1:].numel() == 1:
        raise InputError(f"The model's one output is named {key}, so it is no logit.\n{_TWO_SCORES}")
    return part


def _may_be_scores(part: Any) -> bool:
    if not (isinstance(part, Tensor) and part.is_floating_point()):
        return False
    return part.ndim == 1 or (part.ndim == 2 and part.shape[1] > 0)
