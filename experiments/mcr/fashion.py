"""The default `train-mcr` on Fashion-MNIST, brought as a user would bring it: in an .npz."""

from pathlib import Path

import numpy as np

from experiments.lab import Lab, Outputs, Record, accuracy
from fewshot_jax import load_model, recipes
from fewshot_jax.data.sources import open_source
from fewshot_jax.data.tfds.archives import read_idx
from fewshot_jax.evaluation.trials import proportion
from fewshot_jax.reporting.tables import Table

DEBIAN_PACKAGE = Path("/usr/share/datasets/fashion-mnist")
NPZ = Path("runs/fashion-mnist.npz")


def read(prefix: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(DEBIAN_PACKAGE / f"{prefix}-images-idx3-ubyte.gz", (count, 28, 28))
    return images, read_idx(DEBIAN_PACKAGE / f"{prefix}-labels-idx1-ubyte.gz", (count,))


def on_test_set(folder: Path) -> Record:
    images, labels = read("t10k", 10_000)
    return {"test": proportion(load_model(folder).predict(images) == labels)._asdict()}


def build(lab: Lab) -> Outputs:
    if not DEBIAN_PACKAGE.exists():
        return {}
    if not NPZ.exists():
        NPZ.parent.mkdir(exist_ok=True)
        images, labels = read("train", 60_000)
        np.savez(NPZ, images=images, labels=labels)
    recipe = recipes.adapted(recipes.MCR["fast"], open_source(NPZ)).updated(loss="hscore")
    runs = lab.seeds("fashion", 3, recipe, str(NPZ), on_test_set)
    row = [
        accuracy(runs, "models", "hscore", "accuracy"),
        accuracy(runs, "test"),
        str(len(runs)),
    ]
    note = (
        f"H-score model, {recipe.epochs:g} epochs over 50,000 images, slight affine jitter, one "
        "view."
    )
    return {
        "fashion": Table("", ["held-out accuracy, %", "test accuracy, %", "seeds"], [row], note)
    }
