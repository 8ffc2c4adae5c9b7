"""`fewshot train-siamese`"""

from dataclasses import dataclass
from typing import Literal

from fewshot_jax import recipes
from fewshot_jax.cli import runs
from fewshot_jax.cli.runs import Training
from fewshot_jax.recipes.settings import SiameseRecipe
from fewshot_jax.reporting import tables


@dataclass(frozen=True, kw_only=True)
class TrainSiamese(Training):
    """Train a one-shot encoder."""

    recipe: Literal["fast", "best", "koch"]
    """Sets the default of every other flag."""
    training: SiameseRecipe


def run(arguments: list[str]) -> None:
    job = runs.training(TrainSiamese, "train-siamese", recipes.SIAMESE, "omniglot", arguments)
    from fewshot_jax.recipes.train_siamese import train_siamese

    runs.show(train_siamese(*job), tables.oneshot_tables)
