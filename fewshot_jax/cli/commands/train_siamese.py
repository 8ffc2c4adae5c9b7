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
    """Sets the default of every other flag. By default: adapt for photographs, on a backbone;
    unlabelled for other images without labels; or else fast."""
    training: SiameseRecipe


@dataclass(frozen=True, kw_only=True)
class OnBackbone(TrainSiamese):
    """Train on a pretrained backbone. `--recipe fast --help` shows training from scratch."""

    training: BackboneEncoder  # type: ignore[assignment]


def run(arguments: list[str]) -> None:
    families = (TrainSiamese, recipes.SIAMESE), (OnBackbone, recipes.BACKBONE_SIAMESE)
    job = runs.training("train-siamese", "omniglot", arguments, *families)
    if isinstance(job[0], BackboneEncoder):
        from fewshot_jax.recipes.train_on_backbone import encoder

        return runs.show(encoder(*job), tables.oneshot_tables)
    from fewshot_jax.recipes.train_siamese import train_siamese

    runs.show(train_siamese(*job), tables.oneshot_tables)
