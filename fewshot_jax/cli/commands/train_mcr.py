"""`fewshot train-mcr`"""

from dataclasses import dataclass
from typing import Literal

from fewshot_jax import recipes
from fewshot_jax.cli import runs
from fewshot_jax.cli.runs import Training
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.reporting import tables


@dataclass(frozen=True, kw_only=True)
class TrainMCR(Training):
    """Train an H-score classifier and its log-loss baseline."""

    recipe: Literal["fast", "sprint", "best", "paper"]
    """Sets the default of every other flag."""
    training: MCRRecipe


def run(arguments: list[str]) -> None:
    job = runs.training(TrainMCR, "train-mcr", recipes.MCR, "mnist", arguments)
    from fewshot_jax.recipes.train_mcr import train_mcr

    runs.show(train_mcr(*job), tables.classifier_tables)
