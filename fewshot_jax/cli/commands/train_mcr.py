"""`fewshot train-mcr`"""

from dataclasses import dataclass
from typing import Literal

from fewshot_jax import recipes
from fewshot_jax.cli import runs
from fewshot_jax.cli.runs import Training
from fewshot_jax.recipes.settings import BackboneClassifier, MCRRecipe
from fewshot_jax.reporting import tables


@dataclass(frozen=True, kw_only=True)
class TrainMCR(Training):
    """Train an H-score classifier and its log-loss baseline."""

    recipe: Literal["fast", "sprint", "best", "paper", "frozen", "finetune"]
    """Sets the default of every other flag. Photographs default to frozen, on a backbone."""
    training: MCRRecipe


@dataclass(frozen=True, kw_only=True)
class OnBackbone(TrainMCR):
    """Train on a pretrained backbone. `--recipe fast --help-all` shows training from scratch."""

    training: BackboneClassifier  # type: ignore[assignment]


def run(arguments: list[str]) -> None:
    families = (TrainMCR, recipes.MCR), (OnBackbone, recipes.BACKBONE_MCR)
    runs.training("train-mcr", "mnist", arguments, families, tables.classifier_tables)
