"""Learning from few examples in JAX: maximal correlation regression and one-shot recognition."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewshot_jax import losses, mcr, optim
    from fewshot_jax.errors import FewshotError
    from fewshot_jax.estimator import MCRClassifier
    from fewshot_jax.inference.gallery import Gallery
    from fewshot_jax.model import load_model

__all__ = ["FewshotError", "Gallery", "MCRClassifier", "load_model", "losses", "mcr", "optim"]

# Loaded on first use, so that the losses and `--help` do not pay for Flax or scikit-learn.
_HOMES = {
    "FewshotError": "errors",
    "Gallery": "inference.gallery",
    "MCRClassifier": "estimator",
    "load_model": "model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
