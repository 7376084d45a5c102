"""Robustness certificates for smoothed classifiers and their ensembles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from certens.errors import InputError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from certens.api.calls import certify as certify
    from certens.api.calls import predict as predict
    from certens.api.plane import plot_plane as plot_plane
    from certens.api.result import Result as Result
    from certens.api.stored import load_run as load_run
    from certens.certification.monitor import Monitor as Monitor
    from certens.certification.smooth import Smooth as Smooth
    from certens.geometry import best_weights as best_weights
    from certens.maths.gaussian.first_order import first_order_radius as first_order_radius
    from certens.maths.regimes import regimes as regimes
    from certens.maths.threats import Threat as Threat
    from certens.models import load_model as load_model

# Each name is imported when it is first used, so that the command line starts without torch.
_HOMES = {
    "certify": "api.calls",
    "predict": "api.calls",
    "plot_plane": "api.plane",
    "Monitor": "certification.monitor",
    "Smooth": "certification.smooth",
    "Result": "api.result",
    "best_weights": "geometry",
    "first_order_radius": "maths.gaussian.first_order",
    "regimes": "maths.regimes",
    "Threat": "maths.threats",
    "load_model": "models",
    "load_run": "api.stored",
}
__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("geometry", "losses"):
        return import_module(f"certens.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'certens' has no attribute {name!r}")
    return getattr(import_module(f"certens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "geometry", "losses", "__version__"]
