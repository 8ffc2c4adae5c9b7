"""Every `train-siamese --loss` at one short budget, on the validation alphabets."""

import typing

from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.recipes import SIAMESE
from fewshot_jax.recipes.settings import SiameseLoss
from fewshot_jax.reporting.tables import Table

RECIPE = SIAMESE["fast"].updated(steps=600, composites=0, validate_every=0)


def build(lab: Lab) -> Outputs:
    rows = []
    for loss in lab.some(typing.get_args(SiameseLoss)):
        recipe = RECIPE.updated(loss=loss, examples=4 if loss == "soft-hgr" else 2)
        runs = lab.seeds(f"loss-{loss}", 1, recipe, "omniglot")
        cells = [
            accuracy(runs, "splits", "validation", p) for p in ("within-alphabet", "unstructured")
        ]
        rows.append([f"`{loss}`", *cells])
    note = (
        "20-way one-shot accuracy on the validation alphabets, %. The `fast` network and "
        f"augmentation, {RECIPE.steps} steps of 128 images, whitening, 8 views, one seed; ± "
        "is over classes and images, which the rows share."
    )
    return {"losses": Table("", ["`--loss`", "within-alphabet", "unstructured"], rows, note)}
