"""`fewshot train-siamese`"""

from dataclasses import dataclass
from typing import Literal

from fewshot_jax import recipes
from fewshot_jax.cli import runs
from fewshot_jax.cli.runs import Training
from fewshot_jax.recipes.settings import BackboneEncoder, SiameseRecipe
from fewshot_jax.reporting import tables


@dataclass(frozen=True, kw_only=True)
class TrainSiamese(Training):
    """Train a one-shot encoder."""

    recipe: Literal["fast", "best", "koch", "unlabelled", "adapt"]
    """Sets the default of every other flag. The data may choose adapt, or unlabelled."""
    training: SiameseRecipe


@dataclass(frozen=True, kw_only=True)
class OnBackbone(TrainSiamese):
    """Train on a pretrained backbone. `--recipe fast --help-all` shows training from scratch."""

    training: BackboneEncoder  # type: ignore[assignment]


def run(arguments: list[str]) -> None:
    families = (TrainSiamese, recipes.SIAMESE), (OnBackbone, recipes.BACKBONE_SIAMESE)
    runs.training("train-siamese", "omniglot", arguments, families, tables.oneshot_tables)
