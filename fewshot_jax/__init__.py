"""Learning from few examples in JAX: maximal correlation regression and one-shot recognition."""

from typing import TYPE_CHECKING

from fewshot_jax._runtime import lazy

if TYPE_CHECKING:
    from fewshot_jax import episodic, losses, mcr, metrics, optim
    from fewshot_jax.embedding.model_file import load_model
    from fewshot_jax.errors import FewshotError
    from fewshot_jax.estimators.classifier import MCRClassifier
    from fewshot_jax.estimators.correlation import MaximalCorrelation
    from fewshot_jax.estimators.regressor import MCRRegressor
    from fewshot_jax.evaluation.embeddings import evaluate
    from fewshot_jax.gallery.gallery import Gallery
    from fewshot_jax.gallery.pile import Pile
    from fewshot_jax.training.api import train

__all__ = [
    "FewshotError",
    "Gallery",
    "MCRClassifier",
    "MCRRegressor",
    "MaximalCorrelation",
    "Pile",
    "episodic",
    "evaluate",
    "load_model",
    "losses",
    "mcr",
    "metrics",
    "optim",
    "train",
]
__getattr__ = lazy.names(
    __name__,
    {
        "FewshotError": "errors",
        "Gallery": "gallery.gallery",
        "MCRClassifier": "estimators.classifier",
        "MCRRegressor": "estimators.regressor",
        "MaximalCorrelation": "estimators.correlation",
        "Pile": "gallery.pile",
        "evaluate": "evaluation.embeddings",
        "load_model": "embedding.model_file",
        "train": "training.api",
        **{name: name for name in ("episodic", "losses", "mcr", "metrics", "optim")},
    },
)


def __dir__() -> list[str]:
    return __all__
