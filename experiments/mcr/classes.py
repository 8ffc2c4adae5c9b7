"""The default `train-mcr` from 2 to 1,000 classes: accuracy, confidence, and what is known."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from experiments.lab import NOT_MEASURED, Lab, Outputs, Record, values
from fewshot_jax import load_model, recipes
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.trials import proportion
from fewshot_jax.evaluation.verification import calibration_error
from fewshot_jax.reporting.tables import LOSS_NAMES, Table, percent

CLASSES = (2, 10, 100, 1000)
GIVEN, STRANGERS = 15, 100  # drawings of each class that train-mcr gets; classes left out
FILES = {"hscore": "model.safetensors", "logloss": "logloss.safetensors"}
RATES = (0.05, 0.01)


@cache
def characters() -> np.ndarray:
    """(classes, 20, 105, 105): the background characters in random order, and some turned."""
    data, rng = open_source("omniglot").load("train", Preprocessing(105)), np.random.default_rng(0)
    classes = rng.permutation(len(data.class_names))
    upright = data.images[data.row(classes[:, None], np.arange(20))][..., 0]
    turned = np.rot90(upright[: max(CLASSES) + STRANGERS - len(upright)], axes=(2, 3))
    return np.concatenate([upright[:-STRANGERS], turned, upright[-STRANGERS:]])


def flat(drawings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(drawings), np.arange(len(drawings)).repeat(drawings.shape[1])


def on_other_drawings(classes: int, folder: Path) -> Record:
    models = {loss: load_model(folder / name) for loss, name in FILES.items()}
    images, labels = flat(characters()[:classes, GIVEN:])
    members = models["hscore"].prepare(images)
    strangers = models["hscore"].prepare(flat(characters()[-STRANGERS:])[0])
    found = {}
    for loss, model in models.items():
        features = {"members": members, "strangers": strangers}
        features = {who: model.embed_prepared(each) for who, each in features.items()}
        probabilities = model.probabilities(features["members"])
        right = probabilities.argmax(1) == labels
        found[loss] = {
            "accuracy": proportion(right)._asdict(),
            "calibration_error": calibration_error(probabilities.max(1), right),
            **{
                who: [model.known(each, rate).mean() for rate in RATES]
                for who, each in features.items()
            },
        }
    return {"test": found}


def cells(runs: list[Record], loss: str) -> list[str]:
    if not runs:
        return [NOT_MEASURED] * (2 + len(RATES))
    error, members, strangers = (
        values(runs, "test", loss, key).mean(0)
        for key in ("calibration_error", "members", "strangers")
    )
    known = (f"{100 * a:.0f} / {100 * b:.1f}" for a, b in zip(members, strangers, strict=True))
    # Seeds share their test drawings, so their agreement would say too little.
    accuracy = {
        key: values(runs, "test", loss, "accuracy", key).mean() for key in ("mean", "interval")
    }
    return [percent(accuracy), f"{error:.3f}", *known]


def build(lab: Lab) -> Outputs:
    rows = []
    for classes in lab.some(CLASSES):
        if not (path := Path(f"runs/characters-{classes}.npz")).exists():
            path.parent.mkdir(exist_ok=True)
            images, labels = flat(characters()[:classes, :GIVEN])
            np.savez(path, images=images, labels=labels)
        recipe = recipes.adapted(recipes.MCR["fast"], open_source(path))
        recipe = recipe.updated(samples=2 * classes) if lab.smoke else recipe
        measure = partial(on_other_drawings, classes)
        runs = lab.seeds(f"classes-{classes}", 3, recipe, str(path), measure)
        rows += [[f"{classes:,}", name, *cells(runs, loss)] for loss, name in LOSS_NAMES.items()]
    header = ["classes", "loss", "accuracy, %", "calibration error"]
    header += [f"known at {rate:.0%}" for rate in RATES]
    note = (
        f"Means of 3 seeds, on the {20 - GIVEN} drawings of each class that the run was not given; "
        "± is over those drawings. "
        f"Known: percent of those / of the drawings of {STRANGERS} other characters."
    )
    return {"mcr-classes": Table("", header, rows, note)}
