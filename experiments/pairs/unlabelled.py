"""An encoder from images without labels, then a gallery of ten labelled examples a class."""

import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments import dependence
from experiments.lab import Lab, Outputs, Record, mean_over_seeds
from experiments.mcr import fashion
from fewshot_jax import Gallery, cli, load_model, recipes
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.reporting.tables import Table

_SHOTS, _DRAWS, _SEEDS = 10, 5, 3


@cache
def _data(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "fashion":
        return fashion.read(*{"train": ("train", 60_000), "test": ("t10k", 10_000)}[split])
    data = open_source("mnist").load(split, Preprocessing())
    return np.asarray(data.images)[..., 0], data.labels


def _examples(name: str, draw: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _data(name, "train")
    rng = np.random.default_rng(draw)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == c))[:_SHOTS] for c in range(10)]
    )
    return images[rows], labels[rows]


def _with_gallery(name: str, model: Any, seed: int) -> float:
    images, labels = _data(name, "test")
    queries, right = model.embed(images), []
    for draw in range(seed * _DRAWS, (seed + 1) * _DRAWS):
        gallery, (x, y) = Gallery(model), _examples(name, draw)
        for label in range(10):
            gallery.add(label, x[y == label])
        right.append([answer.label for answer in gallery.match(queries, 0.05, 0)] == labels)
    return 100 * float(np.mean(right))


def _train(command: str, folder: str, flags: str, **arrays: np.ndarray) -> Any:
    np.savez(Path(folder, "data.npz"), allow_pickle=False, **arrays)
    given = ["--dataset", f"{folder}/data.npz", "--out", f"{folder}/run", "--no-report"]
    assert cli.run([command, *given, *flags.split()]) == 0
    return load_model(f"{folder}/run")


def measure(name: str, smoke: bool, seed: int) -> Record:
    flags = f"--seed {seed}" + " --steps 4" * smoke
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        began, pile = time.monotonic(), _data(name, "train")[0][: 500 if smoke else None]
        encoder = _train("train-siamese", first, f"--recipe unlabelled {flags}", images=pile)
        found = {"seconds": time.monotonic() - began}
        (x, y), (test_x, test_y) = _examples(name, seed * _DRAWS), _data(name, "test")
        # Given a test split, `--samples` keeps all the examples for training.
        only = f"--recipe fast --loss hscore --samples {len(x)} {flags}"
        alone = _train(
            "train-mcr", second, only, x_train=x, y_train=y, x_test=test_x[:50], y_test=test_y[:50]
        )
        if name == "mnist":  # The shipped encoder refuses photographs.
            found["shipped"] = _with_gallery(name, load_model(), seed)
        return found | {
            "pile": _with_gallery(name, encoder, seed),
            "alone": 100 * float(np.mean(alone.predict(test_x) == test_y)),
        }


def build(lab: Lab) -> Outputs:
    recipe, rows = recipes.SIAMESE["unlabelled"], []
    for name, title in {"mnist": "MNIST", "fashion": "Fashion-MNIST"}.items():
        here = lab if name == "mnist" or fashion.DEBIAN_PACKAGE.exists() else lab.without_running()
        runs = here.repeated(
            f"unlabelled-{name}",
            _SEEDS,
            recipe.flat(),
            partial(measure, name, lab.smoke),
            partial(dependence.behaviour, recipe),
        )
        cells = [mean_over_seeds(runs, key, 1) for key in ("pile", "alone")]
        shipped = mean_over_seeds(runs, "shipped", 1) if name == "mnist" else "refuses photographs"
        rows.append([title, *cells, shipped])
    header = [
        "test accuracy, %",
        "encoder from the pile",
        "the 100 labels alone",
        "shipped encoder",
    ]
    return {"unlabelled": Table("", header, rows)}
